"""Joining the protocol's barriers to the failure handling and the background saves of one job."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import timedelta

import torch.distributed as dist

from lightning_hsdp._torch.distributed import collectives_begun
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.engine.protocol.barriers import Progress, Waiting
from lightning_hsdp.health.failures import Failures
from lightning_hsdp.health.watchdog import Position
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.patches import temporarily

# Seconds between checks for ranks that went past a save inside a training step, and are now stuck in FSDP2.
_SAVE_IN_STEP_WITHIN = 20.0


class Supervisor:
    """The `Health` of a job's `Barriers`. ``is_interrupted`` says whether the adapter is handling an exception."""

    def __init__(
        self, link: Link, saver: Saver, exit_delay: timedelta | None, is_interrupted: Callable[[], bool]
    ) -> None:
        self._link = link
        self._saver = saver
        self._is_interrupted = is_interrupted
        self.progress = Progress()
        topology = link.topology
        topology.world.collectives = 0
        self.failures = Failures(topology.world, self._position, self._collectives_begun, topology.timeout, exit_delay)

    @property
    def is_interrupted(self) -> bool:
        return self._is_interrupted()

    @property
    def save_has_failed(self) -> bool:
        return self._saver.failed

    def have_all_failed_here(self) -> bool:
        self._saver.drain()  # A verdict starts the watchdogs' clocks, which a save must not race.
        return self.failures.failed_together(sys.exc_info()[1], enters_barrier=True)

    def raise_failed_save(self) -> None:
        self._saver.wait()

    def absent_ranks(self) -> list[int]:
        return self.failures.absent_ranks(_SAVE_IN_STEP_WITHIN)

    def waiting_at(self, barrier: Waiting) -> AbstractContextManager[None]:
        return temporarily(self.failures.watchdog, "waiting", barrier)

    def close(self) -> None:
        self.failures.watchdog.stop()

    def _position(self) -> Position:
        collectives = self._link.topology.world.collectives
        return Position(self.progress.world_barriers, self.progress.replica_barriers, collectives)

    def _collectives_begun(self) -> dict[str, int | None]:
        """The count for each group that carries the model's data, by a name that its members share."""
        topology = self._link.topology
        uncounted = []
        if dist.get_backend() == "gloo":  # It also counts the user's sends and receives, which need not be even.
            uncounted.append(dist.group.WORLD)
        if self._link.mode is not None and topology.device.type == "cpu":  # A thread begins these, in its own time.
            uncounted.append(topology.same_shard.group)
        return {
            f"{name} {dist.get_process_group_ranks(group)[0]}": collectives_begun(group, topology.device)
            for name, group in topology.groups.items()
            if all(group is not each for each in uncounted)
        }
