"""Which units a backward will pass through, and in which order.

Autograd numbers its nodes as forward makes them, so each call of a unit owns a range of numbers. A backward needs the
unit's weights just while it runs nodes of that range, however their results have left the unit: as outputs, through a
list that was passed in, or as a loss that the unit keeps on itself.
"""

import itertools
import threading
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from lightning_hsdp._torch.autograd import Graph, in_custom_function, next_number, skip_number
from lightning_hsdp._torch.fsdp2.unit import Unit

# Optimizer steps for which a graph that no backward has used may still get one.
_LIFETIME = 16


@dataclass(eq=False, slots=True)
class UnitUse:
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


class _Token:
    """Lives as long as the graph whose nodes hold it."""


class UnitUses:
    """One model's uses of its units that a backward may still come to."""

    def __init__(self) -> None:
        self._uses: list[UnitUse] = []
        # Those in graphs that a backward has run only in part.
        self._in_graphs: WeakKeyDictionary[_Token, list[UnitUse]] = WeakKeyDictionary()
        self._step = 0
        self._thread = 0
        # Inside a custom function: the last number that we skipped there, and the function's own.
        self._skipped = -1
        self._function = -1

    def __iter__(self) -> Iterator[UnitUse]:
        if self._thread != threading.get_ident():
            return iter(())
        in_graphs = {use: None for uses in self._in_graphs.values() for use in uses}
        return itertools.chain(self._uses, in_graphs)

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
            self._add(UnitUse(unit, start, end, self._step, stream=stream))

    def add_use(self, unit: Unit, start: int, shard_in_graph: Tensor | None = None) -> None:
        self._add(UnitUse(unit, start, next_number(), self._step, False, shard_in_graph))

    def _add(self, use: UnitUse) -> None:
        self._thread = threading.get_ident()
        self._uses.append(use)

    def remove(self, used: Iterable[UnitUse]) -> None:
        gone = set(used)
        self._uses = [use for use in self._uses if use not in gone]

    def keep_while_alive(self, used: Iterable[UnitUse], graph: Graph) -> None:
        """For a backward that stops at its ``inputs``, and leaves the rest of the graph to a later one."""
        own = set(self)
        kept = [use for use in used if use in own]
        self.remove(kept)
        token = _Token()
        self._in_graphs[token] = kept
        graph.keep_alive(id(self), token)

    def units_called_in_this_step(self) -> set[int]:
        return {use.unit.number for use in self._uses if use.step == self._step}

    def next_step(self) -> None:
        self._step += 1
        self._uses = [use for use in self._uses if self._step - use.step <= _LIFETIME]

    def clear(self) -> None:
        self._uses = []
        self._in_graphs.clear()


def reached_in(graph: Graph, uses: Iterable[UnitUse]) -> list[UnitUse]:
    return [use for use in uses if graph.has_node_in(use.start, use.end)]


def is_in_order(graph: Graph, uses: Sequence[UnitUse]) -> bool:
    """Whether backward comes to the calls in the order of their numbers, as it does if one thread has made the graph.

    One thread makes inversions too, for a view whose base has been edited, but never across the start or end of a call.
    """
    if not graph.inversions:
        return True
    borders = sorted(number for use in uses if use.is_call for number in (use.start, use.end))
    return all(bisect(borders, lower) == bisect(borders, higher) for lower, higher in graph.inversions)


def events_of(calls: Sequence[UnitUse]) -> list[UnitEvent]:
    """In the order of backward. Where they have one number, a unit is left before the next is entered."""
    timed = [(-call.end, 1, 0, UnitEvent(call.end, call.unit, True)) for call in calls]
    timed += [(1 - call.start, 0, call.end, UnitEvent(call.start - 1, call.unit, False)) for call in calls]
    return [event for *_, event in sorted(timed, key=lambda each: each[:3])]
