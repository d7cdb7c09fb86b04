"""Lets sharded tensors look plain to an optimizer, so that it runs the code that it would run under DDP.

A `FacadeTensor` is no ``DTensor``, and gives no access to a local shard. The usual elementwise functions run straight on
the local shards. For any other use it turns back into the `ShardedTensor` that it is, which acts as the full tensor.
"""

import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import DTensorSpec, from_local_and_spec, hide_dtensor_slots, subclass_tables
from lightning_hsdp._torch.tensors import OpOverload, own_grad, refuse_pointers, set_type, without_overrides
from lightning_hsdp.engine.protocol.gathers import UNNAMED
from lightning_hsdp.engine.proxy.full_tensor import FullTensor, is_lookup
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of, required_record
from lightning_hsdp.engine.proxy.sharded import FACADE, ShardedTensor
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.proxy.writable_copy import is_view_of_full_copy
from lightning_hsdp.weights.slots import RECORD

_UNARY = "abs neg sign sqrt rsqrt square reciprocal exp log log1p tanh sigmoid clamp clamp_min clamp_max nan_to_num"
_BINARY = "add sub mul div pow lerp addcmul addcdiv maximum minimum gt ge lt le"
_OTHERS = "copy_ zero_ fill_ clone zeros_like ones_like full_like __rsub__ __rdiv__ __rtruediv__ __pow__"
_ELEMENTWISE = {
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in (*_OTHERS.split(), *(each + end for each in f"{_UNARY} {_BINARY}".split() for end in ("", "_")))
    if hasattr(owner, name)
}
_KEYWORDS = {"alpha", "value", "weight", "min", "max", "dtype", "memory_format", "non_blocking"}
_METADATA = {"size", "dim", "numel", "nelement", "element_size", "is_complex", "is_floating_point", "__len__"}
# These have a meaning only for a tensor with memory of its own.
_NEED_MEMORY = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "share_memory_", "numpy", "__array__", "__dlpack__"),
    *("resize_", "resize_as_", "as_strided_", "squeeze_", "unsqueeze_", "t_", "transpose_", "swapaxes_"),
}


@hide_dtensor_slots
class FacadeTensor(Tensor):
    """The class of a `ShardedTensor` while an optimizer on demand has it."""

    # Python changes an object's class only to one with the same slots.
    __slots__ = DTensor.__slots__
    IS_PROXY = True

    @property
    def grad(self) -> Tensor | None:
        return own_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        vars(self)[FACADE].call(_set_grad, (self, value), {})

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> Tensor:
        return vars(self)[FACADE].call(_get_data, (self,), {})

    @data.setter
    def data(self, value: Tensor) -> None:
        facade = vars(self)[FACADE]
        if (value.shape, value.dtype) == (self.shape, self.dtype):
            facade.call(_set_data, (self, value), {})
        else:
            facade.tracker.before_memory_use()
            self.data = value

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """Torch does not ask ``__torch_function__`` about it."""
        vars(self)[FACADE].tracker.before_memory_use()
        return torch.ops.aten.set_(self, *args, **kwargs)

    @property
    def __cuda_array_interface__(self) -> Any:
        if not self.is_cuda:
            raise AttributeError("__cuda_array_interface__")
        vars(self)[FACADE].tracker.before_memory_use()
        return self.__cuda_array_interface__

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _ELEMENTWISE and (result := _on_local_shards(func, args, kwargs)) is not None:
            return result
        name = getattr(func, "__name__", "")
        if name in _METADATA or is_lookup(func):
            with without_overrides():
                return func(*args, **kwargs)
        facade = vars(_facade_tensors_in([args, kwargs])[0])[FACADE]
        if name == "data_ptr" and getattr(record_of(args[0]), "has_false_pointer", False):
            raise RuntimeError(
                "An optimizer takes a sharded parameter's `data_ptr()` in its step, and has or may have kept one from before, which is not the same."
                " Tell parameters apart by `id`, and take pointers only in the step."
            )
        if name in _NEED_MEMORY or any(isinstance(each, Tensor) and each.is_sparse for each in args):
            facade.tracker.before_memory_use()
            if not _facade_tensors_in([args, kwargs]):
                return _own_method(func, name, args)(*args, **kwargs)
        return facade.call(_own_method(func, name, args), args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """Only a call from C++ comes here."""
        return vars(_facade_tensors_in([args, kwargs])[0])[FACADE].call(func, args, kwargs or {})


class Facade:
    """The tensors that one optimizer has or has made. They look plain from `apply` to `remove`."""

    def __init__(self, tracker: ShardTracker) -> None:
        self.tracker = tracker
        self.coordinator = tracker.coordinator
        self._lease = subclass_tables.lease()
        self._lease.state.add(FacadeTensor, is_traceable=False)
        self._tensors: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        # Whether the package's own code is running, for a call of the optimizer's.
        self.is_in_call = False

    def apply(self, tensors: Iterable[object]) -> None:
        for tensor in [*tensors, *self._tensors.values()]:
            if tensor.__class__ is ShardedTensor:
                self._cover(tensor)

    def remove(self) -> list[Tensor]:
        """Returns the tensors that had the facade."""
        tensors: list[Tensor] = [tensor for tensor in self._tensors.values() if tensor.__class__ is FacadeTensor]
        for tensor in tensors:
            self._uncover(tensor)
        # `Module.to` swaps these, which torch refuses while anything refers to them weakly.
        for param in [tensor for tensor in tensors if isinstance(tensor, torch.nn.Parameter)]:
            self._tensors.pop(id(param))
            self._tensors.pop(id(own_grad(param)), None)
        return tensors

    @contextmanager
    def suspended(self, tensors: Iterable[object]) -> Iterator[None]:
        covered: list[Any] = list({id(each): each for each in tensors if each.__class__ is FacadeTensor}.values())
        for tensor in covered:
            self._uncover(tensor)
        try:
            yield
        finally:
            for tensor in covered:
                self._cover(tensor)

    def _cover(self, tensor: Tensor) -> None:
        refuse_pointers(tensor)
        tensor.__class__ = FacadeTensor
        vars(tensor)[FACADE] = self
        self._tensors[id(tensor)] = tensor

    def _uncover(self, tensor: Tensor) -> None:
        tensor.__class__ = ShardedTensor
        del vars(tensor)[FACADE]

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call it with the arguments as `ShardedTensor`s, and make the results look plain."""
        given = list({id(tensor): tensor for tensor in _facade_tensors_in([args, kwargs])}.values())
        for tensor in given:
            self.add_to_digest(function, tensor)
            self._uncover(tensor)
        was_in_call = self.is_in_call
        self.is_in_call = True
        try:
            result = function(*args, **kwargs)
        finally:
            self.is_in_call = was_in_call
            for tensor in given:
                self._cover(tensor)
        results = result if isinstance(result, list | tuple) else (result,)
        for each in results:
            if each.__class__ is ShardedTensor:
                self._cover(each)
            elif type(each) is FullTensor and not is_view_of_full_copy(each):
                set_type(each, Tensor)
        if function is _set_grad and (grad := own_grad(args[0])).__class__ is ShardedTensor:
            self._cover(grad)
        return result

    def add_to_digest(self, function: Callable[..., Any], tensor: Tensor) -> None:
        """The ranks compare this digest of their work. It ignores the order, which elementwise work is free to choose."""
        number = required_record(tensor).number
        self.coordinator.work_digest = (self.coordinator.work_digest + hash((_code_of(function), number))) % 2**61

    def sharded_like(self, record: ShardRecord, local_shard: Tensor) -> Tensor:
        tensor = from_local_and_spec(local_shard, record.spec)
        vars(tensor)[RECORD] = ShardRecord(self.tracker, UNNAMED, tensor, "a tensor that the optimizer has made")
        self._cover(tensor)
        return tensor


def _on_local_shards(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Returns None unless all operands are numbers, or are sharded alike."""
    if not args or args[0].__class__ is not FacadeTensor or not kwargs.keys() <= _KEYWORDS:
        return None
    first = args[0]
    like = required_record(first)
    is_recorded = torch.is_grad_enabled()
    operands = []
    for value in (*args, *kwargs.values()):
        if value.__class__ is FacadeTensor:
            record = required_record(value)
            if not _are_alike(record.spec, like.spec) or (is_recorded and value.requires_grad):
                return None
            operands.append(record.local_shard)
        elif isinstance(value, Tensor) and (type(value) is not Tensor or value.ndim or value.requires_grad):
            return None
        else:
            operands.append(value)
    facade = vars(first)[FACADE]
    facade.tracker.write_back()
    if like.has_full_copies:  # A view of a full copy may have to follow.
        return None
    facade.add_to_digest(function, first)
    result = function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))
    return first if result is like.local_shard else facade.sharded_like(like, result)


def _are_alike(one: DTensorSpec, other: DTensorSpec) -> bool:
    return one is other or (one.shape == other.shape and one.placements == other.placements)


def _facade_tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        members = value.values() if isinstance(value, dict) else value
        return [tensor for member in members for tensor in _facade_tensors_in(member)]
    return [value] if value.__class__ is FacadeTensor else []


def _own_method(function: Callable[..., Any], name: str, args: tuple[Any, ...]) -> Callable[..., Any]:
    """`ShardedTensor` has some methods of its own, such as ``tolist``."""
    is_method = (
        bool(args) and args[0].__class__ in (FacadeTensor, ShardedTensor) and function is getattr(Tensor, name, None)
    )
    return vars(ShardedTensor).get(name, function) if is_method else function


@functools.cache
def _code_of(function: Callable[..., Any]) -> int:
    return zlib.crc32(getattr(function, "__name__", "").encode())


def _get_data(tensor: Tensor) -> Tensor:
    return tensor.data


def _set_data(tensor: Tensor, value: Tensor) -> None:
    tensor.data = value


def _set_grad(tensor: Tensor, value: Tensor | None) -> None:
    tensor.grad = value
