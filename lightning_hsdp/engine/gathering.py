"""Letting the ranks of a shard group need different units at different times.

An all-gather takes every rank of the group. Training keeps them in lockstep, but evaluation does not: one rank has
fewer batches, another generates more tokens, a callback samples on rank 0 alone. So outside training a rank first says
which unit it wants, and the others join that gather. A rank that wants nothing more keeps joining, in `settle`, until
no rank does. The talking is done on the host, between the ranks of one node.
"""

import functools
import itertools
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

from lightning_hsdp._torch.fsdp2 import Unit
from lightning_hsdp.mesh.host import HostGroup

_NOTHING = -1


class UnevenGathers:
    """The gathers of one shard group, for all of its models, since a rank may wait in one while another runs."""

    def __init__(self, peers: HostGroup) -> None:
        self._peers = peers
        # By a number that all ranks give alike.
        self._units: WeakValueDictionary[int, Unit] = WeakValueDictionary()
        self._numbers = itertools.count()
        self._asked = self._diverged = False

    def add(self, units: list[Unit], in_lockstep: Callable[[], bool]) -> None:
        for unit, index in zip(units, self._numbers, strict=False) if self._peers.size > 1 else ():
            self._units[index] = unit
            unit.before_gather(partial(self._before_gather, index, in_lockstep))

    def _before_gather(self, index: int, in_lockstep: Callable[[], bool]) -> None:
        if in_lockstep():
            self.settle_if_asked()
        else:
            self._asked = True
            self._serve_until(index)

    def _serve_until(self, wanted: int) -> None:
        # The latest unit goes first, so that a rank that is behind catches up with those that started a new forward.
        while True:
            try:
                latest, earliest = self._peers.maximum([wanted, -wanted])
            except RuntimeError as error:
                if wanted == _NOTHING:
                    raise
                raise RuntimeError(
                    "Running a sharded model takes every rank of its shard group, but one has left or does not answer."
                    " After `fit`, call the model on every rank, inside `with trainer.strategy.unsharded():` if they may do different things."
                ) from error
            self._diverged |= latest != -earliest
            if latest == wanted:
                return
            self._units[latest].join_gather()

    def settle(self) -> None:
        """Join the others' gathers until all have arrived here. Must come before any other collective."""
        self._serve_until(_NOTHING)
        if self._diverged:  # Lockstep relies on every rank having the same units gathered.
            for unit in self._units.values():
                if unit.is_idle:
                    unit.reshard()
        self._asked = self._diverged = False

    def settle_if_asked(self) -> None:
        if self._asked:
            self.settle()


gathers_among = functools.cache(UnevenGathers)
