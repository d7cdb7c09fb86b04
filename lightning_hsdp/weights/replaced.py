"""Keeping a reference alive whose object cannot change its class, such as a shard from the user's own ``fully_shard``.

Another object takes its place, and the old one passes every use on to that successor.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.autograd import take_over_hooks
from lightning_hsdp._torch.tensors import set_own_data, set_type, tree_map_only
from lightning_hsdp.weights.slots import REPLACED

T = TypeVar("T")

_SUCCESSOR = "_hsdp_successor"
_OWN = {"__class__", "__dict__", "__deepcopy__", "__torch_function__", "__torch_dispatch__", REPLACED}


class ReplacedTensor:
    """The first base of a tensor that another has replaced. It sends every use to that successor."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        if name not in _OWN:
            with suppress(AttributeError):  # A shard keeps what only a `DTensor` has.
                return getattr(successor(self), name)
        return super().__getattribute__(name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(successor(self), name, successor(value))

    def __delattr__(self, name: str) -> None:
        delattr(successor(self), name)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(successor(self), memo)

    def __repr__(self) -> str:
        return repr(successor(self))

    def full_tensor(self, **_: object) -> Tensor:
        return successor(self)

    to_local = full_tensor

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., T],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> T:
        args, kwargs = tree_map_only(ReplacedTensor, successor, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(
        cls,
        func: Callable[..., T],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> T:
        """For a call from C++, such as a collective's."""
        return cls.__torch_function__(func, types, args, kwargs)


def successor(tensor: Any) -> Any:
    """The tensor that is in its place now. That is the tensor itself, unless it has been replaced."""
    while isinstance(tensor, ReplacedTensor):
        tensor = vars(tensor)[_SUCCESSOR]
    return tensor


@functools.cache
def _replaced_class(cls: type) -> type:
    return type(cls.__name__, (ReplacedTensor, cls), {"__slots__": ()})


def redirect_to(old: Tensor, new: Tensor) -> None:
    """From now on, ``old`` acts as ``new``. A plain one gives up its memory."""
    if not isinstance(old, DTensor):
        set_own_data(old, old.new_full((), torch.nan if old.is_floating_point() else 0).expand(old.shape))
    if old.requires_grad and old.is_leaf:
        take_over_hooks(old, {0: functools.partial(_refuse_gradient, getattr(old, REPLACED, "a parameter"))}, None)
    vars(old)[_SUCCESSOR] = new
    set_type(old, _replaced_class(type(old)))


def _refuse_gradient(name: str, grad: Tensor) -> NoReturn:
    """``autograd.Function.apply`` does not ask a tensor's class."""
    raise RuntimeError(
        f"A custom autograd function was given an old reference to `{name}`, and its gradient would be lost."
        " Take the parameter from its module."
    )
