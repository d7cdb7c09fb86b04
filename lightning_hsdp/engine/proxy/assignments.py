"""Intercepts ``.data``, ``to()`` and the replacement of a parameter, none of which torch's version counters show."""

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


class _AccessCount:
    """How often one tensor's ``.data`` has been used."""

    count = 0


class DataAccess:
    """What the patch on ``Tensor.data`` needs to know."""

    def __init__(self) -> None:
        # How often `.data` was used, by the identity of each tensor that is being watched.
        self.counts: WeakValueDictionary[int, _AccessCount] = WeakValueDictionary()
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
        self.tensor = tensor
        self._version = version(tensor)
        access = data_access.current
        self._accesses = _AccessCount() if access is None else access.counts.setdefault(id(tensor), _AccessCount())
        self._seen = self._accesses.count

    def is_outdated(self, tensor: Tensor) -> bool:
        return self._accesses.count != self._seen or tensor is not self.tensor or version(tensor) != self._version


def _note_access(tensor: Tensor) -> ParameterRecord | None:
    """Count a use of ``.data``. Returns the parameter's record if the tensor is a gathered copy."""
    access = data_access.current
    if access is not None and (accesses := access.counts.get(id(tensor))):
        accesses.count += 1
    if not issubclass(tensor.__class__, nn.Parameter):
        return None
    return record_of(tensor)  # type: ignore[return-value]


@torch.compiler.disable
def _get_data(tensor: Tensor) -> Tensor:
    parameter = _note_access(tensor)
    if parameter is None or in_dispatch():  # The compiler's checks read it in an operator, and need a plain tensor.
        return own_data(tensor)
    return parameter.gathered_data()


@torch.compiler.disable
def _set_data(tensor: Tensor, value: Tensor) -> None:
    value = unsplit(value)
    if parameter := _note_access(tensor):
        parameter.assign_data(value)
    elif tensor.__class__ is DTensor and record_of(tensor):  # In an optimizer's step.
        tensor.detach().copy_(value)
    elif isinstance(value, DTensor) and not isinstance(tensor, DTensor) and (record := record_of(value)):
        set_own_data(tensor, record.fetch())
    else:
        set_own_data(tensor, value)


def _parameter_to_register(module: nn.Module, name: str, new: nn.Parameter) -> nn.Parameter:
    """Refuses to replace a sharded parameter, since FSDP2 would put the old one back at the next all-gather."""
    old = own_parameters(module).get(name)
    old_record = None if old is None else record_of(old)
    new_record = record_of(new)
    parameter = old_record or new_record
    if old_record is new_record or not isinstance(parameter, ParameterRecord):
        return new
    if parameter.coordinator.mode is not Mode.RUNNING:
        return new
    if old_record and old is not None and not (old.requires_grad or new.requires_grad):
        with torch.no_grad():
            old.data = new.data
        return old
    raise RuntimeError(
        f"{parameter.label} is sharded, so it cannot be replaced or renamed during a run, as pruning and `ModelPruning` would do."
        " Assign to its `.data`, or make the change before the run."
    )


def _convert(
    module: nn.Module,
    parameters: list[ParameterRecord],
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
    for parameter in parameters:
        empty = local(parameter.shard).new_empty(0)
        if fn(empty) is not empty:
            parameter.detach_aliases()  # On a plain parameter, torch assigns to `.data`.
            parameter.coordinator.request_write(parameter.number, f"converts {parameter.label}")
    convert(module, converted, *args, **kwargs)
    for parameter in parameters:
        parameter.fsdp_param.follow_shard()
    return module


def follow_conversions(
    module: nn.Module, parameters: list[ParameterRecord], unit: Unit | None, patches: Patches
) -> None:
    """Torch gives a shard the contents of a new tensor in each ``to()``, even one that changes nothing."""
    patches.replace(module, "Module._apply", functools.partial(_convert, module, parameters, unit))


def _register_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    if isinstance(param, nn.Parameter):
        param = _parameter_to_register(module, name, param)
    type(module).register_parameter(module, name, param)


def refuse_replacements(modules_with_shards: set[nn.Module], patches: Patches) -> None:
    """``modules_with_shards`` are those that have a sharded parameter somewhere below them."""
    for module in modules_with_shards:
        patches.replace(module, "Module.register_parameter", functools.partial(_register_parameter, module))
