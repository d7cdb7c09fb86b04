"""`FullTensor`, the unsharded result of an operation on sharded tensors, and helpers for ``__torch_function__``."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, SupportsIndex, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import Slotless, SubclassDispatch
from lightning_hsdp._torch.tensors import compiled_only_inline, set_own_data, tree_leaves, without_overrides
from lightning_hsdp.engine.proxy.writable_copy import note_raw_access, write_back_everywhere
from lightning_hsdp.weights.replaced import ReplacedTensor

T = TypeVar("T")

_ATTRIBUTES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag"}
_IN_PLACE_METHODS = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ipow", "imod")}


def is_in_place(function: object) -> bool:
    name = getattr(function, "__name__", "")
    return (name.endswith("_") and not name.endswith("__")) or name in _IN_PLACE_METHODS


def is_lookup(function: Any) -> bool:
    """Whether it gets an attribute that does not depend on the values, such as ``shape``."""
    if getattr(function, "__name__", "") != "__get__":
        return False
    return getattr(function.__self__, "__name__", "") not in _ATTRIBUTES_WITH_VALUES


def classes_in(types: Sequence[type], args: tuple[Any, ...]) -> list[type[Any]]:
    """For ``a == b``, torch gives a ``__torch_function__`` only the class of ``a``."""
    return [*types, *map(type, args)]


@torch.compiler.disable
def call_natively(
    function: Callable[..., Any],
    types: Sequence[type],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Call it from inside a ``__torch_function__``. Torch then asks no other class, so none of ``types`` may be a proxy."""
    needs_mode = SubclassDispatch.IS_NEEDED and any(
        issubclass(cls, DTensor | Slotless) for cls in classes_in(types, args)
    )
    with without_overrides(), SubclassDispatch() if needs_mode and not is_lookup(function) else nullcontext():
        return function(*args, **(kwargs or {}))


@torch.compiler.disable
def call_after_proxies(
    function: Callable[..., Any],
    types: Sequence[type],
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """`call_natively`, after each proxy among the arguments has had its turn to put the real tensor in its place."""
    for cls in classes_in(types, args):
        if issubclass(cls, ReplacedTensor) or hasattr(cls, "IS_PROXY"):
            return cls.__torch_function__(function, types, args, kwargs)
    return call_natively(function, types, args, kwargs)


class FullTensor(Tensor):
    """An ordinary tensor, on which code that expects a ``DTensor`` can still call ``full_tensor()`` and ``to_local()``.

    Whatever is computed from it has this class too, unless a plain tensor of the user's is another operand.
    """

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
        return _call(func, types, args, kwargs)

    def full_tensor(self, **_: object) -> Tensor:
        with without_overrides():
            return self.as_subclass(Tensor)

    to_local = full_tensor

    @property
    def data(self) -> Tensor:
        """Unlike torch's own, it shares the version counter, so that its edits are found and written back."""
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

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return repr(self.full_tensor())

    def __format__(self, spec: str) -> str:
        return format(self.full_tensor(), spec)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.full_tensor().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.full_tensor().detach().clone().requires_grad_(self.requires_grad)


@torch.compiler.disable
def _call(
    function: Callable[..., Any], types: Sequence[type], args: tuple[Any, ...], kwargs: dict[str, Any] | None
) -> Any:
    if is_in_place(function):  # All ranks then write edits back in the order in which they were made.
        write_back_everywhere()
    result = call_after_proxies(function, types, args, kwargs)
    if is_lookup(function) or any(map(is_plain, tree_leaves((args, kwargs)))):
        return result
    return as_full_tensor(result)


def is_plain(value: object) -> bool:
    """Whether it is a tensor of the user's own, which may differ between ranks."""
    return isinstance(value, Tensor) and not isinstance(value, FullTensor | DTensor)


def as_full_tensor(result: T) -> T:
    """Turn a plain tensor, or those in a list or tuple, into `FullTensor`s in place."""
    for each in result if isinstance(result, list | tuple) else [result]:
        if type(each) is Tensor:
            each.__class__ = FullTensor
    return result
