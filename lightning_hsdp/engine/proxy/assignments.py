"""Noticing ``.data``, ``to()`` and the replacement of a parameter, none of which autograd's versions count."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import Slotless, local
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.modules import convert, own_parameters
from lightning_hsdp._torch.tensors import (
    in_dispatch,
    own_data,
    set_own_data,
    skip_frames_with_data,
    version,
    watch_data,
)
from lightning_hsdp.engine.protocol.gathers import Mode
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.parallel import unsplit
from lightning_hsdp.support.patches import Patches


class _Touches:
    count = 0


class DataAccess:
    """What the patch on ``Tensor.data`` needs to know."""

    def __init__(self) -> None:
        # How often `.data` was used, by the identity of each tensor that is being watched.
        self.touches: WeakValueDictionary[int, _Touches] = WeakValueDictionary()
        self.units: WeakSet[Unit] = WeakSet()

    def is_in_a_forward(self) -> bool:
        """Whether a module of any sharded model is being called."""
        return any(not unit.is_idle for unit in self.units)


@runtime.shared
def data_access(patches: Patches) -> DataAccess:
    access = DataAccess()
    watch_data(_get_data, _set_data, patches)
    skip_frames_with_data(access.is_in_a_forward, patches)
    return access


class EditWatch:
    """Tells whether a plain tensor may have been edited since this was made."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, version(tensor)
        access = data_access.current
        self._touches = _Touches() if access is None else access.touches.setdefault(id(tensor), _Touches())
        self._seen = self._touches.count

    def is_outdated(self, tensor: Tensor) -> bool:
        return self._touches.count != self._seen or tensor is not self.tensor or version(tensor) != self._version


def _touch(tensor: Tensor) -> ParameterRecord | None:
    """If it is a gathered copy, its parameter."""
    access = data_access.current
    if access is not None and (touches := access.touches.get(id(tensor))):
        touches.count += 1
    return record_of(tensor) if issubclass(tensor.__class__, nn.Parameter) else None  # type: ignore[return-value]


@torch.compiler.disable
def _get_data(tensor: Tensor) -> Tensor:
    """The compiler's checks read it during an operator, and take only a plain tensor."""
    return parameter.gathered_data() if (parameter := _touch(tensor)) and not in_dispatch() else own_data(tensor)


@torch.compiler.disable
def _set_data(tensor: Tensor, value: Tensor) -> None:
    value = unsplit(value)
    if parameter := _touch(tensor):
        return parameter.assign_data(value)
    if tensor.__class__ is DTensor and record_of(tensor):  # In an optimizer's step.
        tensor.detach().copy_(value)
        return None
    record = record_of(value) if isinstance(value, DTensor) and not isinstance(tensor, DTensor) else None
    return set_own_data(tensor, record.fetch() if record else value)


def _parameter_to_register(module: nn.Module, name: str, new: nn.Parameter) -> nn.Parameter:
    """FSDP2 would put the old one back at the next gather."""
    old = own_parameters(module).get(name)
    was, comes = (None if param is None else record_of(param) for param in (old, new))
    parameter = was or comes
    if was is comes or not isinstance(parameter, ParameterRecord) or parameter.coordinator.mode is not Mode.RUNNING:
        return new
    if was and old is not None and not (old.requires_grad or new.requires_grad):
        with torch.no_grad():
            old.data = new.data
        return old
    raise RuntimeError(
        f"{parameter.label} is sharded, so it cannot be replaced or renamed during a run, as pruning and `ModelPruning` would do."
        " Assign to its `.data`, or make the change before the run."
    )


def _convert(
    module: nn.Module,
    held: list[ParameterRecord],
    unit: Unit | None,
    fn: Callable[[Tensor], Tensor],
    *args: Any,
    **kwargs: Any,
) -> nn.Module:
    def converted(tensor: Tensor) -> Tensor:
        """Torch makes a new parameter of the result, which it refuses to do for a slotless tensor."""
        result = fn(tensor)
        return result.detach() if issubclass(type(result), Slotless) else result

    if unit is not None:
        unit.methods.reshard()
    for parameter in held:
        empty = local(parameter.shard).new_empty(0)
        if fn(empty) is not empty:
            parameter.detach_aliases()  # On a plain parameter, torch assigns to `.data`.
            parameter.coordinator.request_write(parameter.number, f"converts {parameter.label}")
    convert(module, converted, *args, **kwargs)
    for parameter in held:
        parameter.fsdp_param.follow_shard()
    return module


def follow_conversions(module: nn.Module, held: list[ParameterRecord], unit: Unit | None, patches: Patches) -> None:
    """Torch gives a shard the insides of a new tensor in each ``to()``, even one that changes nothing."""
    patches.replace(module, "Module._apply", functools.partial(_convert, module, held, unit))


def _register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    if isinstance(param, nn.Parameter):
        param = _parameter_to_register(module, name, param)
    type(module).register_parameter(module, name, param)


def refuse_replacements(holders: set[nn.Module], patches: Patches) -> None:
    """``holders`` are the modules that have a sharded parameter somewhere below them."""
    for module in holders:
        patches.replace(module, "Module.register_parameter", functools.partial(_register_parameter, module))
