"""Whether a parameter is its shard or its gathered copy, which user code must not be able to tell by `is` or `id`.

A module holds one object for each parameter. While the unit is in use, that object has the contents of the gathered copy,
and a spare object has the shard's. Otherwise it is the other way round. So code that needs one of the two asks its
`Parameter` each time, or calls `show_shards_of` first. Showing the shard is always right, and only slower.
"""

import functools
from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor

from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.identity import ProfilerWatch
from lightning_hsdp._torch.tensors import set_type
from lightning_hsdp.engine.gathering import ShardGroup
from lightning_hsdp.engine.whole.parameters import Parameter

_showing: "WeakSet[Showing]" = WeakSet()


class Showing:
    """For one model. A gathered copy is a plain parameter in its module's forward and in backward, else a `StandIn`."""

    def __init__(self, parameters: dict[Unit, list[Parameter]], group: ShardGroup) -> None:
        self._parameters = parameters
        self._group = group
        # Those whose gathered copies are shown.
        self.units: set[Unit] = set()
        _showing.add(self)
        self._profiler = _watch_profiler()

    def show_copies(self, unit: Unit) -> None:
        """Of a unit that is gathered."""
        if unit not in self.units:
            self.units.add(unit)
            may_trade = not self._profiler.is_recording
            for parameter in self._parameters[unit]:
                parameter.show_copy(may_trade)
        make_plain(self._parameters[unit])

    def show_shards(self, unit: Unit) -> None:
        if unit in self.units:
            self.units.remove(unit)
            for parameter in self._parameters[unit]:
                parameter.show_shard()

    def put_away(self, unit: Unit) -> None:
        """Once it is not in use. Whoever still holds a copy in the spare object then gets the shard's values."""
        self.show_shards(unit)
        make_stand_ins(self._parameters[unit])

    def show_all_shards(self) -> None:
        for unit in list(self.units):
            self.show_shards(unit)

    def show_shards_of(self, ids: set[int]) -> None:
        if self._group.in_backward or self._group.is_other_thread:  # A unit shows its shards once it is reduced.
            return
        for unit in list(self.units):
            if any(id(parameter.public) in ids for parameter in self._parameters[unit]):
                self.show_shards(unit)

    def stop_trading(self) -> None:
        """The modules go on showing the copies, in the spare objects."""
        for unit in () if self._group.is_other_thread else self.units:
            for parameter in self._parameters[unit]:
                parameter.show_shard()
                parameter.show_copy(may_trade=False)


def make_plain(parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        if parameter.gathered is not None:
            set_type(parameter.gathered, parameter.whole_class)


def make_stand_ins(parameters: Iterable[Parameter]) -> None:
    for parameter in parameters:
        if parameter.gathered is not None:
            set_type(parameter.gathered, parameter.stand_in_class)


def show_shards_of(params: list[Tensor]) -> None:
    """An optimizer holds the same objects as the modules, and may be used in the middle of a step."""
    for showing in _showing:
        if showing.units:
            showing.show_shards_of(set(map(id, params)))


@functools.cache
def _watch_profiler() -> ProfilerWatch:
    def stop_trading() -> None:
        for showing in _showing:
            showing.stop_trading()

    return ProfilerWatch(stop_trading)
