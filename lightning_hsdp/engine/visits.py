"""Which units a backward will pass through, and in which order.

Autograd numbers its nodes as forward makes them, so each call of a unit owns a range of numbers. A backward needs the
unit's weights just while it runs nodes of that range, however their results have left the unit: as outputs, through a
list that was passed in, or as a loss that the unit keeps on itself.
"""

import bisect
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hsdp._torch.autograd import Leaf, in_custom_function, next_number, skip_number, walk
from lightning_hsdp._torch.fsdp2.unit import Unit

# Optimizer steps for which a graph that no backward has used may still get one.
_LIFETIME = 16


@dataclass(eq=False, slots=True)
class Visit:
    """The nodes from ``start`` up to, but without, ``end`` may read the unit's weights."""

    unit: Unit
    start: int
    end: int
    step: int
    # A call has its place in the order. For any other use, the unit is pinned from the start of backward to its end.
    is_call: bool = True
    # A shard that gets a gradient from a backward inside these nodes, as under reentrant checkpointing.
    shard_in_graph: Tensor | None = None
    # For a call on an accelerator, the stream on which it ran, and on which its backward will.
    stream: torch.Stream | None = None


class UnitEvent(NamedTuple):
    """Backward enters or leaves a unit when it has come down to ``number``."""

    number: int
    unit: Unit
    enters: bool


class Visits:
    """One model's uses of its units that a backward may still come to."""

    def __init__(self) -> None:
        self._visits: list[Visit] = []
        self._step = 0
        self._thread = 0
        # Inside a custom function: the last number that we skipped there, and the function's own.
        self._skipped = -1
        self._function = -1

    def __iter__(self) -> Iterator[Visit]:
        return iter(self._visits if self._thread == threading.get_ident() else ())

    def start(self) -> int:
        """The first number of a use that begins now. A custom function runs backward as one node, made before."""
        if not in_custom_function():
            return next_number()
        if (latest := next_number() - 1) != self._skipped:
            self._function = latest
        return self._function

    def add_call(self, unit: Unit, start: int, stream: torch.Stream | None) -> None:
        if start < next_number():
            end = skip_number()
            self._skipped = end if in_custom_function() else -1
            self._add(Visit(unit, start, end, self._step, stream=stream))

    def add_use(self, unit: Unit, start: int, shard_in_graph: Tensor | None = None) -> None:
        self._add(Visit(unit, start, next_number(), self._step, False, shard_in_graph))

    def _add(self, visit: Visit) -> None:
        self._thread = threading.get_ident()
        self._visits.append(visit)

    def remove(self, used: Iterable[Visit]) -> None:
        gone = set(used)
        self._visits = [visit for visit in self._visits if visit not in gone]

    def units_called_in_this_step(self) -> set[int]:
        return {visit.unit.number for visit in self._visits if visit.step == self._step}

    def next_step(self) -> None:
        self._step += 1
        self._visits = [visit for visit in self._visits if self._step - visit.step <= _LIFETIME]

    def clear(self) -> None:
        self._visits = []


def search(roots: Sequence[Leaf], visits: list[Visit], everything: bool) -> tuple[list[Visit], list[Tensor]]:
    """The visits that a backward from ``roots`` comes to, and the leaves that it ends in.

    Unless it is to search ``everything``, it stops once it has found all the visits, a few nodes into each.
    """
    borders = sorted({number for visit in visits for number in (visit.start, visit.end)})
    between: dict[int, list[Visit]] = {}
    for visit in visits:
        for place in range(bisect.bisect(borders, visit.start), bisect.bisect(borders, visit.end)):
            between.setdefault(place, []).append(visit)
    missing = set(visits)
    leaves = []
    for number, leaf in walk(roots):
        if not (missing or everything):
            break
        missing.difference_update(between.pop(bisect.bisect(borders, number), ()))
        if leaf is not None:
            leaves.append(leaf)
    return [visit for visit in visits if visit not in missing], leaves


def events_of(calls: Sequence[Visit]) -> list[UnitEvent]:
    """In the order of backward. Where they have one number, a unit is left before the next is entered."""
    timed = [(-call.end, 1, 0, UnitEvent(call.end, call.unit, True)) for call in calls]
    timed += [(1 - call.start, 0, call.end, UnitEvent(call.start - 1, call.unit, False)) for call in calls]
    return [event for *_, event in sorted(timed, key=lambda each: each[:3])]
