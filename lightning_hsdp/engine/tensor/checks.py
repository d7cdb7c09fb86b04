"""When in a step a tensor group checks what. Without a tensor axis, none of it does anything."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_hsdp.engine.schedule import GatherSchedule, Phase
from lightning_hsdp.engine.tensor.lockstep import Lockstep
from lightning_hsdp.engine.tensor.rehearsal import Rehearsals
from lightning_hsdp.sharding.tensor.split import Split


class TensorChecks:
    """For one model."""

    def __init__(
        self, root: nn.Module, units: set[nn.Module], split: Split, schedule: GatherSchedule, lockstep: Lockstep | None
    ) -> None:
        self._split, self._schedule, self._lockstep = split, schedule, lockstep
        self._rehearsals = Rehearsals(root, units, split, lockstep.topology) if lockstep and split.layers else None

    def install(self) -> list[RemovableHandle]:
        if self._lockstep and self._split.layers:
            self._schedule.before_outer_call = self._before_outer_call
            self._split.after_uneven_region = self._lockstep.inputs.share_random_state
        return self._rehearsals.install() if self._rehearsals else []

    def _before_outer_call(self) -> None:
        assert self._lockstep is not None
        self._lockstep.inputs.before_drawing("calls the model")
        self._split.on_next_input = self._lockstep.inputs.check_call

    def before_batch(self, batch: Any) -> None:
        if self._lockstep and self._schedule.phase not in (Phase.UNSHARDED, Phase.BACKWARD):
            self._split.on_next_input = None
            self._lockstep.inputs.start_batch(batch)

    def after_batch(self) -> None:
        if self._rehearsals:
            self._rehearsals.warn_of_missed()

    def before_backward(self, loss: Tensor) -> None:
        if self._lockstep and self._split.layers:
            self._lockstep.check_loss(loss, self._split)

    def finish(self) -> None:
        """Wait for the checks that run on the device."""
        self._schedule.untraced.finish()
        if self._lockstep:
            self._lockstep.inputs.verdicts.read(wait=True)
