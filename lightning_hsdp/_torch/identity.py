"""Turning a parameter into a shard, a gathered copy and back, while it stays the same Python object.

Python changes an object's class only to one with the same slots, and ``DTensor`` has two that a parameter lacks. So such
an object gets a *slotless* class. That has all the members of the class that it imitates, and reports that class as its
``__class__``, but keeps the two values in the object's ``__dict__``.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.autograd import profiler
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import (
    LOCAL_SHARD,
    SPEC,
    Slotless,
    by_dtensors_rules,
    from_local_and_spec,
    local_and_spec,
    subclass_tables,
)
from lightning_hsdp._torch.tensors import OpOverload, set_type, without_overrides
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches

_NOT_COPIED = {"__slots__", "__new__", "__init__", "__dict__", "__weakref__"}
# Torch then lets a daemon start its profiler at any moment, unseen by Python.
_IS_PROFILED_ON_DEMAND = bool(os.environ.get("KINETO_USE_DAEMON"))
_set_backward_hooks = vars(torch._C.TensorBase)["_backward_hooks"].__set__
_set_post_accumulate_hooks = vars(torch._C.TensorBase)["_post_accumulate_grad_hooks"].__set__


class _PlainDTensor(DTensor):
    """What a slotless tensor needs to act as torch's own class, whose code asks for the exact type."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return by_dtensors_rules(func, args, kwargs or {})

    @classmethod
    def __tensor_unflatten__(cls, *args: Any, **kwargs: Any) -> Tensor:
        """Compiled code checks that an input has the type of the copy that it was traced with."""
        like = DTensor.__tensor_unflatten__(*args, **kwargs)
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=like.device, requires_grad=like.requires_grad
        )
        vars(tensor)[LOCAL_SHARD], vars(tensor)[SPEC] = local_and_spec(like)
        return tensor

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.detach(), memo).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return from_local_and_spec(*local_and_spec(self)).__reduce_ex__(protocol)


def _slotless(cls: type, parameter_class: type) -> type:
    """The slotless class that imitates ``cls``. ``parameter_class`` is a base too, if it is one of the user's."""
    slotless = _make_slotless(cls, parameter_class)
    if subclass_tables.current is not None:
        subclass_tables.current.add(slotless, is_traceable=cls is DTensor)  # An optimizer's step may be compiled.
    return slotless


@functools.cache
def _make_slotless(cls: type, parameter_class: type) -> type:
    def set_class(tensor: Tensor, new: type) -> None:
        set_type(tensor, _slotless(new, parameter_class))

    order = (_PlainDTensor if cls is DTensor else cls).__mro__
    members: dict[str, object] = {}
    for base in reversed(order[: order.index(Tensor)]):
        slots = DTensor.__slots__ if base is DTensor else ()
        members |= {name: member for name, member in vars(base).items() if name not in (*_NOT_COPIED, *slots)}
    members["__class__"] = property(lambda _: cls, set_class)
    bases = (Slotless,) if parameter_class is nn.Parameter else (Slotless, parameter_class)
    return type(cls.__name__, bases, members)


@contextmanager
def unprofiled() -> Iterator[None]:
    """Hides set-up and its reverse from the profiler. One that records shapes would keep `become` from every tensor that it sees."""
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
    if not _swap_impls(old, new):
        warn_of_profiler()
        return False
    attributes = dict(vars(new))
    if isinstance(new, DTensor):
        attributes[LOCAL_SHARD], attributes[SPEC] = local_and_spec(new)
    set_type(old, _slotless(type(new), parameter_class) if isinstance(new, DTensor) else parameter_class)
    old.__dict__ = attributes
    old._backward_hooks = new._backward_hooks
    old._post_accumulate_grad_hooks = new._post_accumulate_grad_hooks
    return True


def swap_contents(one: Tensor, other: Tensor) -> bool:
    """Exchange the contents, classes and hooks of two tensors with one ``__dict__``. Returns whether that was possible.

    Both then have the ``requires_grad`` of ``one``.
    """
    with without_overrides():
        if other.requires_grad != one.requires_grad:
            Tensor.requires_grad_(other, one.requires_grad)
        before = one._backward_hooks, other._backward_hooks
        after = one._post_accumulate_grad_hooks, other._post_accumulate_grad_hooks
        if not _swap_impls(one, other):
            return False
        classes = type(one), type(other)
        set_type(one, classes[1])
        set_type(other, classes[0])
        if before != (None, None):
            _set_backward_hooks(other, before[0])
            _set_backward_hooks(one, before[1])
        if after != (None, None):
            _set_post_accumulate_hooks(other, after[0])
            _set_post_accumulate_hooks(one, after[1])
    return True


def _swap_impls(one: Tensor, other: Tensor) -> bool:
    """Torch refuses while anything has a weak reference to either: the profiler, or autocast's cache."""
    try:
        torch._C._swap_tensor_impl(one, other)
    except RuntimeError:
        torch.clear_autocast_cache()
        try:
            torch._C._swap_tensor_impl(one, other)
        except RuntimeError:
            return False
    return True


def warn_of_profiler() -> None:
    rank_zero_warn(
        "Torch's profiler refers to some parameters, or may come to, so other objects take their place, which `is` and `id` tell from the old ones."
        " If your code relies on that, profile without `record_shapes`, `with_stack`, `with_flops` and `KINETO_USE_DAEMON`."
    )


class ProfilerWatch:
    """Knows of profilers that keep references to the tensors that they see, and calls ``callback`` before one starts."""

    def __init__(self, callback: Callable[[], None], patches: Patches) -> None:
        self._callback = callback
        self._keeps_references = profiler._is_profiler_enabled and _is_referred_to_after_a_call()
        patches.wrap(profiler.profile, "profile._start_trace", self._start)

    def _start(self, original: Callable[[profiler.profile], None], profile: profiler.profile) -> None:
        self._keeps_references = profile.record_shapes or profile.with_stack
        if self._keeps_references:
            self._callback()
        original(profile)

    @property
    def is_recording(self) -> bool:
        """Whether a tensor that is used from now on might refuse `swap_contents` afterwards."""
        return _IS_PROFILED_ON_DEMAND or (profiler._is_profiler_enabled and self._keeps_references)


@torch.no_grad()
def _is_referred_to_after_a_call() -> bool:
    """Probes whether a running profiler keeps references to tensors, since it does not tell its options."""
    probe = nn.PReLU(device="cpu")
    probe(probe.weight)
    return not _swap_impls(probe.weight, torch.empty(0))
