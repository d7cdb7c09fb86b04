"""Whether a parameter is its shard or its gathered copy, which user code must not be able to tell by `is` or `id`.

A module holds one object for each parameter. While the unit is in use, that object has the contents of the gathered copy,
and a spare object has the shard's. Otherwise it is the other way round. So code that needs one of the two asks its
`ParameterRecord` each time, or calls `swap_in_shards_of` first. ParameterSwapper the shard is always right, and only slower.
"""

from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor

from lightning_hsdp import runtime
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.identity import ProfilerWatch
from lightning_hsdp._torch.tensors import set_type
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.support.patches import Patches


class ParameterSwapper:
    """For one model. A gathered copy is a plain parameter in its module's forward and in backward, else a `GatheredParameter`."""

    def __init__(
        self, parameters: dict[Unit, list[ParameterRecord]], coordinator: GatherCoordinator, patches: Patches
    ) -> None:
        self._parameters = parameters
        self._coordinator = coordinator
        # Those whose gathered copies are shown.
        self.units: set[Unit] = set()
        swappers = _swappers.keep_for(patches)
        swappers.all.add(self)
        self._profiler = swappers.profiler

    def swap_in_gathered(self, unit: Unit) -> None:
        """Of a unit that is gathered."""
        if unit not in self.units:
            self.units.add(unit)
            may_trade = not self._profiler.is_recording
            for parameter in self._parameters[unit]:
                parameter.swap_in_gathered(may_trade)
        make_plain(self._parameters[unit])

    def swap_in_shards(self, unit: Unit) -> None:
        if unit in self.units:
            self.units.remove(unit)
            for parameter in self._parameters[unit]:
                parameter.swap_in_shard()

    def end_use(self, unit: Unit) -> None:
        """Once it is not in use. Whoever still holds a copy in the spare object then gets the shard's values."""
        self.swap_in_shards(unit)
        make_proxies(self._parameters[unit])

    def swap_in_all_shards(self) -> None:
        for unit in list(self.units):
            self.swap_in_shards(unit)

    def swap_in_shards_of(self, ids: set[int]) -> None:
        if (
            self._coordinator.in_backward or self._coordinator.is_other_thread
        ):  # A unit shows its shards once it is reduced.
            return
        for unit in list(self.units):
            if any(id(parameter.public) in ids for parameter in self._parameters[unit]):
                self.swap_in_shards(unit)

    def stop_trading(self) -> None:
        """The modules go on swapper the copies, in the spare objects."""
        for unit in () if self._coordinator.is_other_thread else self.units:
            for parameter in self._parameters[unit]:
                parameter.swap_in_shard()
                parameter.swap_in_gathered(may_trade=False)


def make_plain(parameters: Iterable[ParameterRecord]) -> None:
    for parameter in parameters:
        if parameter.gathered is not None:
            set_type(parameter.gathered, parameter.parameter_class)


def make_proxies(parameters: Iterable[ParameterRecord]) -> None:
    for parameter in parameters:
        if parameter.gathered is not None:
            set_type(parameter.gathered, parameter.proxy_class)


def swap_in_shards_of(params: list[Tensor]) -> None:
    """An optimizer holds the same objects as the modules, and may be used in the middle of a step."""
    if _swappers.current is None:
        return
    for swapper in _swappers.current.all:
        if swapper.units:
            swapper.swap_in_shards_of(set(map(id, params)))


class _Swappers:
    """Those of all models. A profiler that is about to record tensors stops them from trading."""

    def __init__(self, patches: Patches) -> None:
        self.all: WeakSet[ParameterSwapper] = WeakSet()
        self.profiler = ProfilerWatch(self._stop_trading, patches)

    def _stop_trading(self) -> None:
        for swapper in self.all:
            swapper.stop_trading()


@runtime.shared
def _swappers(patches: Patches) -> _Swappers:
    return _Swappers(patches)
