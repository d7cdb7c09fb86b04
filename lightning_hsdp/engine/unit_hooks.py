"""What the engine does at each point of a unit's step. FSDP2 calls these through `HSDPParamGroup`."""

from contextlib import AbstractContextManager

from typing_extensions import override

from lightning_hsdp._torch.fsdp2.group import UnitHooks
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.engine.backward.gradients import Gradients
from lightning_hsdp.engine.schedule import GatherSchedule, Phase


class EngineHooks(UnitHooks):
    def __init__(self, unit: Unit, schedule: GatherSchedule, gradients: Gradients) -> None:
        self._unit = unit
        self._schedule = schedule
        self._gradients = gradients
        # The root's "forward" is the user's whole step, which `GatherSchedule.forward` surrounds.
        self._is_root = unit is schedule.root

    @override
    def waiting_for_peers(self) -> AbstractContextManager[None]:
        return self._gradients.peer_wait.running()

    @override
    def before_all_gather(self) -> None:
        self._schedule.coordinator.request_unshard(self._unit, is_training=self._schedule.phase is Phase.FORWARD)

    @override
    def reading_shards(self) -> AbstractContextManager[None]:
        return self._schedule.ordering.gathering()

    @override
    def joining_all_gather(self) -> AbstractContextManager[None]:
        return self._schedule.parameters.keeping_edits(self._unit)

    @override
    def after_all_gather(self) -> None:
        self._schedule.parameters.after_all_gather(self._unit)

    @override
    def before_forward(self) -> None:
        if not self._is_root:
            self._schedule.start_call(self._unit)

    @override
    def after_forward(self) -> None:
        if not self._is_root:
            self._schedule.end_call(self._unit)

    @override
    def before_reshard(self) -> None:
        self._schedule.parameters.before_reshard(self._unit)

    @override
    def reduce_gradients(self) -> None:
        self._gradients.reduce(self._unit)
