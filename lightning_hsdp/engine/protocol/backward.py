"""What the ranks agree on before a backward, so that it needs no message while it runs, and usually none after it.

The main thing is to find the units that they cannot pass through in one order. Those are *pinned*: unsharded before the
backward starts, and reduced when it ends. Units and parameters are given by their numbers here.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from lightning_hsdp.engine.protocol.barriers import Barriers
from lightning_hsdp.mesh.host import HostGroup

# The units that a backward enters (True) and leaves (False), in turn.
Order = tuple[tuple[int, bool], ...]


class GradientForecast(NamedTuple):
    """What one rank's graph says of the backward that averages the gradients."""

    # The root's parameters whose gradients are complete before the first unit is entered.
    early: tuple[int, ...] = ()
    # Whether exactly the trainable parameters will have gradients, each from a backward that we see.
    fills_all_gradients: bool = False
    # Parameters with a gradient from an earlier micro-batch, which has not left this replica yet.
    unsent: tuple[int, ...] = ()
    # For each model, a digest of the buffers that have changed.
    buffers: tuple[int, ...] = ()


class BackwardNeeds(NamedTuple):
    """What one rank's backward needs."""

    order: Order = ()
    # Units whose weights are used outside their calls, or have been edited.
    pinned: tuple[int, ...] = ()
    # Units that have gradients from an earlier backward, which have not been reduced yet.
    unreduced: tuple[int, ...] = ()
    unsharded: tuple[int, ...] = ()
    # Parameters whose shards are leaves of the graph, and those whose gathered copies the forward has edited.
    shards_in_graph: tuple[int, ...] = ()
    edited: tuple[int, ...] = ()
    # Split parameters whose hooks must see the full gradient.
    hooked: tuple[int, ...] = ()
    # Parameters whose `.data` a forward has had to gather, as its recomputation will.
    data_read: tuple[int, ...] = ()
    may_gather_in_backward: bool = False
    forecast: GradientForecast = GradientForecast()


class BackwardAgreement(NamedTuple):
    """The needs of all ranks that take part. A field of the same name has what any of them needs."""

    ranks: HostGroup
    # Whether every rank had the same needs.
    is_unanimous: bool
    # Units without which all ranks have the same order. They are among the pinned ones.
    differing: set[int]
    pinned: set[int]
    unreduced: set[int]
    have_same_units_unsharded: bool
    shards_in_graph: set[int]
    edited: set[int]
    hooked: set[int]
    data_read: set[int]
    may_gather_in_backward: bool
    # Those that are early on every rank.
    early: set[int]
    fills_all_gradients: bool
    unsent: set[int]
    have_same_buffers: bool


def agree_on_backward(barriers: Barriers, mine: BackwardNeeds, averages: bool) -> BackwardAgreement:
    """In lock step. If all ranks need the same, which is usual, the barrier's message is the only one."""
    ranks, is_unanimous = barriers.before_backward(hash(mine), averages, has_edits=bool(mine.edited))
    needs = [mine] if is_unanimous else ranks.gather(mine)
    forecasts = [each.forecast for each in needs]
    differing = _used_differently({each.order for each in needs})
    shards_in_graph = _union(each.shards_in_graph for each in needs)
    may_gather = any(each.may_gather_in_backward for each in needs)
    return BackwardAgreement(
        ranks=ranks,
        is_unanimous=is_unanimous,
        differing=differing,
        pinned=differing | _union(each.pinned for each in needs),
        unreduced=_union(each.unreduced for each in needs),
        have_same_units_unsharded=len({each.unsharded for each in needs}) == 1,
        shards_in_graph=shards_in_graph,
        edited=_union(each.edited for each in needs),
        hooked=_union(each.hooked for each in needs),
        data_read=_union(each.data_read for each in needs),
        may_gather_in_backward=may_gather,
        early=set.intersection(*(set(each.early) for each in forecasts)) - shards_in_graph,
        fills_all_gradients=all(each.fills_all_gradients for each in forecasts) and not may_gather,
        unsent=_union(each.unsent for each in forecasts),
        have_same_buffers=len({each.buffers for each in forecasts}) == 1,
    )


def ranks_that_skipped(agreement: BackwardAgreement, called: set[int]) -> dict[int, list[int]]:
    """For each unit that is used differently, the ranks that have not ``called`` it in this step at all."""
    by_rank = agreement.ranks.gather(called)
    return {
        unit: [rank for rank, units in enumerate(by_rank) if unit not in units] for unit in sorted(agreement.differing)
    }


def _union(groups: Iterable[tuple[int, ...]]) -> set[int]:
    return set[int]().union(*groups)


def _used_differently(orders: set[Order]) -> set[int]:
    """First the units that the ranks use a different number of times, and then those at which the orders part."""
    if len(orders) == 1:
        return set()
    counts = [Counter(unit for unit, _ in order) for order in orders]
    found = {unit for count in counts for unit in count if any(other[unit] != count[unit] for other in counts)}
    while True:
        left = {tuple(event for event in order if event[0] not in found) for order in orders}
        if len(left) == 1:
            return found
        first_difference = next(events for events in zip(*left, strict=True) if len(set(events)) > 1)
        found |= {unit for unit, _ in first_difference}
