"""Swaps a parameter between its shard and its gathered copy, which user code must not notice by ``is`` or ``id``.

A module has one Python object for each parameter. While the unit is in use, that object has the contents of the gathered
copy, and a spare object has the shard's. Otherwise it is the other way round. So code that needs one of the two asks the
`ParameterRecord` each time, or calls `swap_in_shards_of` first. Swapping the shard in is always correct, and only slower.

Where torch cannot swap contents, as under some profilers, the module gets the other object instead, as in plain FSDP2.
"""

from collections.abc import Iterable
from weakref import WeakSet

from torch import Tensor

from lightning_hsdp import runtime
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.identity import ProfilerWatch, warn_of_profiler
from lightning_hsdp._torch.tensors import set_type
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.support.patches import Patches


class ParameterSwapper:
    """Swaps one model's parameters, a unit at a time."""

    def __init__(
        self, parameters: dict[Unit, list[ParameterRecord]], coordinator: GatherCoordinator, patches: Patches
    ) -> None:
        self._parameters = parameters
        self._coordinator = coordinator
        # The units whose gathered copies are swapped in.
        self.units: set[Unit] = set()
        swappers = _swappers.keep_for(patches)
        swappers.all.add(self)
        self._profiler = swappers.profiler

    def swap_in_gathered(self, unit: Unit) -> None:
        """The unit must be unsharded. Its copies become plain parameters."""
        if unit not in self.units:
            self.units.add(unit)
            may_swap_contents = not self._profiler.is_recording
            for parameter in self._parameters[unit]:
                _swap_in_gathered(parameter, may_swap_contents)
        make_plain(self._parameters[unit])

    def swap_in_shards(self, unit: Unit) -> None:
        if unit in self.units:
            self.units.remove(unit)
            for parameter in self._parameters[unit]:
                _swap_in_shard(parameter)

    def end_use(self, unit: Unit) -> None:
        """Swap the shards in. Code that still has a gathered copy, in the spare object, then gets the shard's values."""
        self.swap_in_shards(unit)
        make_proxies(self._parameters[unit])

    def swap_in_all_shards(self) -> None:
        for unit in list(self.units):
            self.swap_in_shards(unit)

    def swap_in_shards_of(self, ids: set[int]) -> None:
        """Swap in the shards of each unit that has a parameter with one of these identities."""
        # In a backward, a unit swaps its shards in once its gradients are reduced.
        if self._coordinator.in_backward or self._coordinator.is_other_thread:
            return
        for unit in list(self.units):
            if any(id(parameter.public) in ids for parameter in self._parameters[unit]):
                self.swap_in_shards(unit)

    def stop_swapping_contents(self) -> None:
        """The modules keep their gathered copies, but in the spare objects."""
        if self._coordinator.is_other_thread:
            return
        for unit in self.units:
            for parameter in self._parameters[unit]:
                _swap_in_shard(parameter)
                _swap_in_gathered(parameter, may_swap_contents=False)


def _swap_in_gathered(parameter: ParameterRecord, may_swap_contents: bool) -> None:
    if parameter.is_for_its_layer:
        return
    fsdp_param = parameter.fsdp_param
    if parameter.can_swap_contents:
        if may_swap_contents and fsdp_param.swap_contents(parameter.shard):
            parameter.gathered = fsdp_param.gathered
            parameter.has_swapped_contents = True
            return
        parameter.can_swap_contents = False
        warn_of_profiler()
    fsdp_param.replace_in_modules(parameter.shard, parameter.gathered)


def _swap_in_shard(parameter: ParameterRecord) -> None:
    if parameter.is_for_its_layer:
        return
    fsdp_param = parameter.fsdp_param
    if not parameter.has_swapped_contents:
        fsdp_param.replace_in_modules(parameter.gathered, parameter.shard)
    elif fsdp_param.swap_contents(parameter.public):
        parameter.gathered = fsdp_param.gathered
        parameter.has_swapped_contents = False
    else:
        raise RuntimeError(
            f"A profiler that was started outside the training thread has recorded {parameter.label}, which now cannot turn back into a shard."
            " Take such a trace without `record_shapes` and `with_stack`."
        )


def make_plain(parameters: Iterable[ParameterRecord]) -> None:
    """Give the gathered copies the user's own class, for their module's forward and for backward."""
    for parameter in parameters:
        if parameter.gathered is not None:
            set_type(parameter.gathered, parameter.parameter_class)


def make_proxies(parameters: Iterable[ParameterRecord]) -> None:
    """Make the gathered copies `GatheredParameter`s, which check each use."""
    for parameter in parameters:
        if parameter.gathered is not None:
            set_type(parameter.gathered, parameter.proxy_class)


def swap_in_shards_of(params: list[Tensor]) -> None:
    """An optimizer has the same objects as the modules, and may be used in the middle of a step."""
    if _swappers.current is None:
        return
    for swapper in _swappers.current.all:
        if swapper.units:
            swapper.swap_in_shards_of(set(map(id, params)))


class _Swappers:
    """The swappers of all models. They stop swapping contents when a profiler is about to record tensors."""

    def __init__(self, patches: Patches) -> None:
        self.all: WeakSet[ParameterSwapper] = WeakSet()
        self.profiler = ProfilerWatch(self._stop_swapping_contents, patches)

    def _stop_swapping_contents(self) -> None:
        for swapper in self.all:
            swapper.stop_swapping_contents()


@runtime.shared
def _swappers(patches: Patches) -> _Swappers:
    return _Swappers(patches)
