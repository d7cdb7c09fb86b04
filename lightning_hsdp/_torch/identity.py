"""Turning a parameter into a shard and back, while it stays the same Python object.

Python changes an object's class only to one with the same slots, and ``DTensor`` has two that a parameter lacks. So such
an object gets a *slotless* class. That has all the members of the class that it stands for, and says that it is that
class, but keeps the two values in the object's ``__dict__``.
"""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import (
    PART,
    SPEC,
    Slotless,
    allow_foreach,
    by_dtensors_rules,
    keep_out_of_graphs,
    layout_of,
    rebuilt,
)
from lightning_hsdp._torch.tensors import set_type
from lightning_hsdp.support.messages import rank_zero_warn

_NOT_COPIED = {"__slots__", "__new__", "__init__", "__dict__", "__weakref__", *DTensor.__slots__}


class _Plain(DTensor):
    """What a slotless tensor needs to act as torch's own class, whose code asks for the exact type."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return by_dtensors_rules(func, args, kwargs or {})

    @classmethod
    def __tensor_unflatten__(cls, *args: Any, **kwargs: Any) -> Tensor:
        """Compiled code checks that an input has the type of the copy that it was traced with."""
        like = DTensor.__tensor_unflatten__(*args, **kwargs)
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=like.device, requires_grad=like.requires_grad
        )
        vars(tensor)[PART], vars(tensor)[SPEC] = layout_of(like)
        return tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach(), memo).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rebuilt(*layout_of(self)).__reduce_ex__(protocol)


@functools.cache
def _slotless(cls: type, parameter_class: type) -> type:
    """``parameter_class`` is a base too, if it is one of the user's."""

    def set_class(tensor: Tensor, new: type) -> None:
        set_type(tensor, _slotless(new, parameter_class))

    order = (_Plain if cls is DTensor else cls).__mro__
    members: dict[str, Any] = {}
    for base in reversed(order[: order.index(Tensor)]):
        members |= {name: member for name, member in vars(base).items() if name not in _NOT_COPIED}
    members["__class__"] = property(lambda _: cls, set_class)
    bases = (Slotless,) if parameter_class is nn.Parameter else (Slotless, parameter_class)
    slotless = type(cls.__name__, bases, members)
    allow_foreach(slotless)
    if cls is not DTensor:  # An optimizer's step may be compiled.
        keep_out_of_graphs(slotless)
    return slotless


@contextmanager
def unprofiled() -> Iterator[None]:
    """Around set-up and its reverse. A profiler that records shapes would keep `become` from every tensor that it sees."""
    torch.autograd._enable_record_function(False)
    try:
        yield
    finally:
        torch.autograd._enable_record_function(True)


def become(old: Tensor, new: Tensor, parameter_class: type) -> bool:
    """Give ``old`` the contents, attributes and hooks of ``new``, which is of no use afterwards.

    Returns whether that was possible. It is not for a tensor with slots, or one that torch's profiler has recorded.
    """
    is_plain_parameter = issubclass(type(old), nn.Parameter) and not getattr(type(old), "__slots__", ())
    if not (issubclass(type(old), Slotless) or is_plain_parameter):
        return False
    torch.clear_autocast_cache()  # It refers to the tensor as the profiler does.
    try:
        torch._C._swap_tensor_impl(old, new)
    except RuntimeError:
        rank_zero_warn(
            "A result of torch's profiler still refers to some parameters, so other objects take their place, which `is` and `id` tell from the old ones."
            " To keep them, profile without `record_shapes` and `with_flops`, or delete the result first."
        )
        return False
    attributes = dict(vars(new))
    if isinstance(new, DTensor):
        attributes[PART], attributes[SPEC] = layout_of(new)
    set_type(old, _slotless(type(new), parameter_class) if isinstance(new, DTensor) else parameter_class)
    old.__dict__ = attributes
    old._backward_hooks = new._backward_hooks
    old._post_accumulate_grad_hooks = new._post_accumulate_grad_hooks
    return True
