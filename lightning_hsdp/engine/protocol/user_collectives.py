"""Keeping the protocol's rule before a collective that user code runs.

That holds on the default group, the data-parallel one, and a group of the user's that spans the replica. On the mesh's other
groups a collective cannot be told from FSDP2's own, and on a smaller group not all ranks of the replica would come.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch.distributed as dist

from lightning_hsdp import runtime
from lightning_hsdp._torch.distributed import before_collectives
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.mesh.groups import is_own_group
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.patches import Patches


@dataclass(eq=False)
class ActiveRun:
    coordinator: GatherCoordinator
    topology: Topology
    before_collective_of_all: Callable[[], None]
    lease: runtime.Lease[None] | None


class Coordinators:
    """The coordinators of this process, one for each set of ranks that has been a replica. Models outlive their runs."""

    def __init__(self) -> None:
        self._by_replica: dict[HostGroup, GatherCoordinator] = {}
        # In the order of their start. A Trainer may run in the middle of a Fabric script, on the same ranks.
        self.runs: list[ActiveRun] = []
        # Those whose last run has ended on all ranks alike.
        self._just_ended: list[GatherCoordinator] = []
        self.unit_numbers = itertools.count()

    @staticmethod
    def current() -> "Coordinators":
        return runtime.for_this_world(Coordinators)

    def of(self, replica: HostGroup) -> GatherCoordinator:
        if replica not in self._by_replica:
            self._by_replica[replica] = GatherCoordinator(replica)
        return self._by_replica[replica]

    def start_run(self, topology: Topology, before_collective_of_all: Callable[[], None]) -> ActiveRun:
        """The callback comes before each collective on the groups in which user code reduces by default."""
        coordinator = self.of(topology.replica.host)
        coordinator.start_run(topology.world, topology.same_batch.size)
        run = ActiveRun(coordinator, topology, before_collective_of_all, intercepted_collectives.lease())
        self.runs.append(run)
        return run

    def end_run(self, run: ActiveRun, is_in_order: bool) -> None:
        """Another run on the same ranks then goes on. ``is_in_order`` is whether all ranks get here."""
        if run not in self.runs:
            return
        self.runs.remove(run)
        run.lease = None
        coordinator = run.coordinator
        coordinator.end_run()
        self._just_ended = [each for each in self._just_ended if each is not coordinator]
        if is_in_order:
            self._just_ended.append(coordinator)
        if (other := self._latest_runs().get(coordinator)) is not None:
            coordinator.start_run(other.topology.world, other.topology.same_batch.size)

    def _latest_runs(self) -> dict[GatherCoordinator, ActiveRun]:
        return {run.coordinator: run for run in self.runs}

    def serve_late_reads(self) -> None:
        """Before a run: a rank may still be reading a weight by itself, in a hook such as ``on_fit_end``."""
        for coordinator in self._just_ended:
            coordinator.serve_until_all_arrive()
        self._just_ended = []

    def before_collective(self, group: dist.ProcessGroup) -> None:
        for coordinator, run in self._latest_runs().items():
            if group is run.topology.replica.group:  # FSDP2's own all-gathers must not wait.
                continue
            if group is dist.group.WORLD or group is run.topology.data_parallel.group:
                run.before_collective_of_all()
            elif coordinator.may_be_needed and _is_joined_by_replica(group, run.topology):
                coordinator.serve_until_all_arrive()


@runtime.shared
def intercepted_collectives(patches: Patches) -> None:
    before_collectives(lambda group: Coordinators.current().before_collective(group), patches)


def _is_joined_by_replica(group: dist.ProcessGroup, topology: Topology) -> bool:
    """Whether it is a group of the user's own, to whose collectives every rank of this replica will come."""
    if is_own_group(group) or any(group is each for each in topology.groups.values()):
        return False
    try:
        ranks = dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # It was not made through `torch.distributed`.
        return False
    return set(topology.replica.members) <= set(ranks)
