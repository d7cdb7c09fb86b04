"""`GatheredParameter`, the class that a gathered copy has outside its module's own forward."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.autograd import in_backward, in_custom_function
from lightning_hsdp._torch.tensors import (
    compiled_only_inline,
    tree_leaves,
    tree_map_only,
    without_overrides,
)
from lightning_hsdp.engine.proxy.full_tensor import call_natively, classes_in, is_in_place, is_lookup
from lightning_hsdp.weights.replaced import ReplacedTensor
from lightning_hsdp.weights.slots import RECORD

if TYPE_CHECKING:
    from lightning_hsdp.engine.proxy.parameters import ParameterRecord

_WITHOUT_VALUES = {"__set__", "numel", "nelement", "size", "dim", "element_size"}


def _parameter(copy: Tensor) -> "ParameterRecord":
    return vars(copy)[RECORD]


class GatheredParameter(nn.Parameter):
    """A proxy that passes a use on to the shard if the copy is freed, rounded, or unknown to backward."""

    # Its `__torch_function__` must run before that of our other classes.
    IS_PROXY = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def __hash__(self) -> int:
        """In a dict or a set it is the same key as its parameter, even while it is another object."""
        return id(_parameter(self).public)

    def requires_grad_(self, mode: bool = True) -> "GatheredParameter":
        _parameter(self).shard.requires_grad_(mode)
        with without_overrides():
            return super().requires_grad_(mode)  # type: ignore[return-value]

    def full_tensor(self, **_: object) -> Tensor:
        """For code that has kept the parameter, and takes it for a shard."""
        return _parameter(self).shard.full_tensor()

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _parameter(self).shard.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _parameter(self).shard.__reduce_ex__(protocol)

    @classmethod
    @compiled_only_inline
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if torch.compiler.is_compiling():
            with without_overrides():
                return func(*args, **(kwargs or {}))
        return _call(func, types, args, kwargs or {})


@functools.cache
def proxy_class_for(parameter_class: type[nn.Parameter]) -> type[GatheredParameter]:
    """The proxy for a user's subclass of ``nn.Parameter`` is still an instance of that subclass."""
    if parameter_class is nn.Parameter:
        return GatheredParameter
    return type(parameter_class.__name__, (GatheredParameter, parameter_class), {})


@torch.compiler.disable
def _call(function: Callable[..., Any], types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if any(issubclass(cls, ReplacedTensor) for cls in classes_in(types, args)):
        return ReplacedTensor.__torch_function__(function, types, args, kwargs)
    if is_lookup(function) or (name := getattr(function, "__name__", "")) in _WITHOUT_VALUES:
        return call_natively(function, (), args, kwargs)
    copies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GatheredParameter)]
    if copies:
        first = _parameter(copies[0])
        first.coordinator.refuse_other_threads(f"uses {first.label}")
        first.tracker.write_back()
    if name in ("__eq__", "eq") and any(_parameter(copy).shard is other for copy in copies for other in args):
        return torch.tensor(True)  # A dict or a list is comparing the two objects of one parameter.
    if function is Tensor.detach:  # The result must have the stored values.
        return _parameter(args[0]).gathered_data()

    edited_in_place = (*args, *kwargs.values())[0] if is_in_place(function) else ()
    targets = tree_leaves(kwargs.get("out", edited_in_place))
    if any(isinstance(each, GatheredParameter) for each in targets) or any(map(_needs_shard, copies)):
        args, kwargs = tree_map_only(GatheredParameter, lambda copy: _parameter(copy).shard, (args, kwargs))
    elif any(map(_would_round, copies)):
        args, kwargs = tree_map_only(GatheredParameter, _stored_weights, (args, kwargs))
    else:
        return call_natively(function, types, args, kwargs)
    if args and isinstance(args[0], DTensor) and getattr(Tensor, name, None) is function:
        function = getattr(type(args[0]), name)  # `ShardedTensor` overrides some methods.
    result = function(*args, **kwargs)
    return targets[0] if targets and isinstance(result, Tensor) else result


def _needs_shard(copy: GatheredParameter) -> bool:
    """Backward would not know that a graph reads a unit's copy outside the unit's own forward."""
    parameter = _parameter(copy)
    is_covered = parameter.unit.in_forward or parameter.coordinator.in_backward or not torch.is_grad_enabled()
    return not (parameter.has_values and is_covered)


def _would_round(copy: GatheredParameter) -> bool:
    """Code that reads a weight outside any module and any graph may write it back, or keep an average of it."""
    parameter = _parameter(copy)
    if torch.is_grad_enabled() or parameter.tracker.open_calls or in_custom_function() or in_backward():
        return False
    return parameter.gathered_values().dtype != parameter.local_shard.dtype


def _stored_weights(copy: GatheredParameter) -> Tensor:
    """The weights in the stored dtype and on the copy's device, where an offloaded shard is not."""
    parameter = _parameter(copy)
    return (
        parameter.shard
        if parameter.gathered_values().device == parameter.local_shard.device
        else parameter.gathered_data()
    )
