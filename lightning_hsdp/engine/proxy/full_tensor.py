"""What an operation on a sharded tensor returns when its result is whole."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import Slotless, SubclassDispatch
from lightning_hsdp._torch.tensors import compiled_only_inline, set_own_data, tree_leaves, without_overrides
from lightning_hsdp.engine.proxy.records import note_raw_access, write_back_everywhere
from lightning_hsdp.weights.replaced import ReplacedTensor

_COMPUTED = {"T", "mT", "H", "mH", "real", "imag"}
_WRITING = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "imod")}


def is_in_place(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return (name.endswith("_") and not name.endswith("__")) or name in _WRITING


def is_lookup(function: Any) -> bool:
    """Whether it gets an attribute that does not depend on the values, such as ``shape``."""
    return (
        getattr(function, "__name__", "") == "__get__" and getattr(function.__self__, "__name__", "") not in _COMPUTED
    )


def classes_in(types: Any, args: Any) -> list[Any]:
    """For ``a == b``, torch gives a ``__torch_function__`` only the class of ``a``."""
    return [*types, *map(type, args)]


@torch.compiler.disable
def call_natively(function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """From inside a ``__torch_function__``. Torch then asks no other class, so none of ``types`` may stand in."""
    needs_mode = SubclassDispatch.IS_NEEDED and any(
        issubclass(cls, DTensor | Slotless) for cls in classes_in(types, args)
    )
    with without_overrides(), SubclassDispatch() if needs_mode and not is_lookup(function) else nullcontext():
        return function(*args, **(kwargs or {}))


@torch.compiler.disable
def call_last(function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A tensor that stands in for another must first have its turn, to put that one in its place."""
    for cls in classes_in(types, args):
        if issubclass(cls, ReplacedTensor) or hasattr(cls, "IS_PROXY"):
            return cls.__torch_function__(function, types, args, kwargs)
    return call_natively(function, types, args, kwargs)


class FullTensor(Tensor):
    """An ordinary tensor, on which code that expects a ``DTensor`` can still call ``full_tensor()`` and ``to_local()``.

    So is whatever is computed from it, until that meets a tensor of the user's.
    """

    @classmethod
    @compiled_only_inline
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with without_overrides():
                return func(*args, **(kwargs or {}))
        return _call(func, types, args, kwargs)

    def full_tensor(self, **_: Any) -> Tensor:
        with without_overrides():
            return self.as_subclass(Tensor)

    to_local = full_tensor

    @property
    def data(self) -> Tensor:
        """Unlike the usual one, it counts its edits."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        with without_overrides():
            set_own_data(self, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.full_tensor().numpy(force=force)
        if self.is_cpu:
            note_raw_access(self.full_tensor())
        return array

    def data_ptr(self) -> int:
        note_raw_access(self.full_tensor())
        return self.full_tensor().data_ptr()

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.numpy().__array__(*args, **kwargs)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    def __format__(self, spec: str) -> str:
        return format(self.full_tensor(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.full_tensor().detach().clone().requires_grad_(self.requires_grad)


@torch.compiler.disable
def _call(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if is_in_place(function):  # So the ranks write edits back in the order of their making, whenever each looks.
        write_back_everywhere()
    result = call_last(function, types, args, kwargs)
    return result if is_lookup(function) or any(map(is_plain, tree_leaves((args, kwargs)))) else as_full_tensor(result)


def is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, FullTensor | DTensor)


def as_full_tensor(result: Any) -> Any:
    for each in result if isinstance(result, list | tuple) else [result]:
        if type(each) is Tensor:
            each.__class__ = FullTensor
    return result
