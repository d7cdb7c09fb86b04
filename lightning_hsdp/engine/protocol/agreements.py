"""The messages that ranks send while they are in lock step. Every rank of the group makes each call."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.topology import Topology

T = TypeVar("T")


# Gradients and buffers


def used_parameters(ranks: HostGroup, is_used: list[bool], has_late_gradients: bool) -> tuple[list[bool], bool]:
    """Which parameters have a gradient on any rank, and whether any rank got one after its unit was reduced."""
    has_late_gradients, *is_used = ranks.anywhere([has_late_gradients, *is_used])
    return is_used, has_late_gradients


def changed_buffers(ranks: HostGroup, has_changed: list[bool]) -> list[bool]:
    """For each module, whether any rank has changed its buffers."""
    return ranks.anywhere(has_changed)


def same_buffer_shapes(ranks: HostGroup, digests: list[int]) -> list[bool]:
    return [each.is_equal for each in ranks.bounds(digests)]


# Edits of weights


def same_forward_edit(ranks: HostGroup, checksum: int) -> bool:
    return ranks.all_equal(checksum)


def edited_on_any_rank(world: HostGroup, flags: list[bool]) -> list[bool]:
    """For each parameter. It is sent for those that may differ between replicas, and again for those that do."""
    return world.anywhere(flags)


def differently_edited(topology: Topology, digests: list[int]) -> list[bool]:
    """For each parameter, whether the ranks of any replica have different digests of their edits."""
    if not digests:
        return []
    differs = [not each.is_equal for each in topology.replica.host.bounds(digests)]
    return topology.world.anywhere(differs)


# Ranks that share a batch


def same_inputs(same_batch: HostGroup, batch_digest: int, random_digest: int) -> tuple[bool, bool]:
    """Whether they have the same batch, and whether they have the same random state."""
    batches, states = same_batch.bounds([batch_digest, random_digest])
    return batches.is_equal, states.is_equal


def first_random_state(same_batch: HostGroup, state: T) -> T:
    return same_batch.first(state)


def different_actions(same_batch: HostGroup, digest: int, action: str) -> list[str]:
    """Each rank's action if the digests differ, and otherwise none."""
    return [] if same_batch.all_equal(digest) else same_batch.gather(action)


# Optimizers


class LayoutVotes(NamedTuple):
    # The highest, which is the safest.
    layout: int
    is_known: bool
    have_same_settings: bool
    have_same_parameters: bool


def optimizer_layout(ranks: HostGroup, layout: int, is_known: bool, settings: int, parameters: int) -> LayoutVotes:
    """``settings`` and ``parameters`` are digests."""
    layouts, known, all_settings, all_parameters = ranks.bounds([layout, is_known, settings, parameters])
    return LayoutVotes(layouts.highest, bool(known.lowest), all_settings.is_equal, all_parameters.is_equal)


def optimizer_seed(ranks: HostGroup, seed: int) -> int:
    return ranks.first(seed)


def from_all_owners(replica: HostGroup, news: T) -> list[T]:
    """What each rank has to tell of the optimizer state that it owns."""
    return replica.gather(news)


# Tensors that user code keeps, by their numbers


def numbers_on_any_rank(replica: HostGroup, numbers: Iterable[int]) -> list[int]:
    return sorted(set[int]().union(*replica.gather(set(numbers))))


def numbers_on_every_rank(replica: HostGroup, numbers: Iterable[int]) -> list[int]:
    return sorted(set.intersection(*replica.gather(set(numbers))))


# Decisions


def on_any_rank(world: HostGroup, flag: bool) -> bool:
    return world.anywhere([flag])[0]


def on_every_rank(world: HostGroup, flag: bool) -> bool:
    return not on_any_rank(world, not flag)


def same_late_parameters(world: HostGroup, digest: int) -> bool:
    return world.all_equal(digest)


def worst_host_memory(world: HostGroup, needed: int, free: int) -> tuple[int, int]:
    """The most bytes that any host needs, and the fewest that any has free."""
    all_needed, all_free = world.bounds([needed, free])
    return all_needed.highest, all_free.lowest


# Monitoring


def same_checksums(topology: Topology, of_shards: int, of_copies: int, of_replicated: int) -> bool:
    """Whether each digest is the same wherever it should be.

    That is on the ranks that hold the same shard, on those and the ranks that share their batches, and on all.
    """
    replica = topology.replica
    by_shard: list[int | None] = [None] * replica.size
    by_shard[replica.rank] = of_shards
    by_batch: list[int | None] = [None] * (replica.size // topology.same_batch.size)
    by_batch[replica.rank // topology.same_batch.size] = of_copies
    return topology.world.all_equal(*by_shard, *by_batch, of_replicated)


def reports(ranks: HostGroup, mine: T) -> Sequence[T]:
    """Each rank's timings, checksums or description of its input, for a log or an error message."""
    return ranks.gather(mine)
