"""The interface of a mode, and the default one: torch's own all-reduce."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.replica_sync.link import Link


class ReplicaSync:
    """How one model's replicas agree. The hooks are called in the same order on every rank.

    Gradients arrive averaged over the shard group only, unless the mode ``runs_in_fsdp``.
    """

    runs_in_fsdp = False
    # The name under which checkpoints hold this mode's state. Released checkpoints fix it.
    saved_as: str | None = None
    # Whether the run is known to end with this batch, so that its step must leave no round in flight.
    is_last_batch = False
    # In a mode with a delay, the one that would have hidden the last round.
    delay_needed: int | None = None

    def __init__(self, link: Link, params: Mapping[str, Tensor]) -> None:
        self._link = link
        self._params = params
        self._names = {id(param): name for name, param in params.items()}
        # Raises if another replica will never send what this one waits for. The job that runs the model sets it.
        self.check_others: Callable[[], None] = lambda: None

    @property
    def in_round(self) -> bool:
        """Whether weights differ between the replicas right now."""
        return False

    @property
    def is_due(self) -> bool:
        """Whether `advance` has a round to send or to apply."""
        return False

    @property
    def is_warming_up(self) -> bool:
        """Whether replicas that will train independently still average each gradient."""
        return False

    def before_backward(self, loss_scale: Callable[[], Tensor | None]) -> None:
        """``loss_scale`` gives what 16-mixed multiplies this backward's gradients by."""

    def start(self, params: Sequence[Tensor], ready: torch.Event | None) -> None:
        """These gradients are final. On an accelerator they may be read after the event ``ready``, if there is one."""

    def start_late(self, params: Sequence[Tensor]) -> None:
        """These had gradients earlier in the accumulation window, but none in its last backward."""
        self.start(params, None)

    def wait_for(self, params: Sequence[Tensor]) -> None:
        """These gradients are about to be added to."""

    def finish(self) -> None:
        """Backward has ended, and the gradients are about to be used."""

    def after_backward(self) -> None:
        """The gradients are final inside the replica, and those that it has not used are None."""

    def before_step(self, optimizer: Optimizer) -> None:
        """This optimizer is about to step."""

    def after_step(self) -> None:
        """An optimizer step has ended."""

    def advance(self) -> None:
        """Sends or applies a round that is due. Any weight may change here, since no backward needs it any more."""

    def apply_round(self) -> None:
        """Applies the round in flight, if there is one, without waiting for its step."""

    def restart(self) -> None:
        """Drops the state before a run that resumes nothing, and so has new optimizers too."""
        self.load_state({}, None)

    def finish_round(self) -> bool:
        """Leaves the replicas in agreement. Returns whether this rank's weights have changed for that."""
        return False

    def shared_state(self) -> dict[str, Any]:
        """State that all replicas have alike. It is restored on any mesh."""
        return {}

    def own_state(self) -> dict[str, Any]:
        """State of this rank alone. It is restored on the same mesh only."""
        return {}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        """``own`` is None on another mesh, and ``shared`` empty to start afresh. Returns what was reset, if anything."""
        return None


class AllReduce(ReplicaSync):
    """FSDP2 all-reduces each unit's gradients after their reduce-scatter, on a stream of its own."""

    runs_in_fsdp = True

    def start_late(self, params: Sequence[Tensor]) -> None:
        self._link.average_over_replicas([local(param.grad) for param in params if param.grad is not None])
