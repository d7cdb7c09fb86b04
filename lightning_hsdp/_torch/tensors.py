"""Plain tensors and the operators on them."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import SkipFrame
from torch._dynamo.variables import TensorVariable
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from lightning_hsdp._torch.names import require
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches

__all__ = ["OpOverload", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

F = TypeVar("F", bound=Callable[..., Any])

_DATA_IS_EAGER = "A function that uses a sharded parameter's `.data` or `.grad` runs uncompiled, since those must reach the shards. If it only reads the weight, use `.detach()`."

without_dispatch_modes = _disable_current_modes
foreach_copy = torch._foreach_copy_
foreach_mul = torch._foreach_mul_
foreach_norm = torch._foreach_norm
# What `storage_id` gives, without running a subclass's code, which a callback of the garbage collector must not do.
storage_address: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]
without_autocast = torch._C._DisableAutocast
no_torch_function: Any = torch._C._disabled_torch_function_impl
without_overrides = torch._C.DisableTorchFunctionSubclass
# A mode, such as that of `torch.set_default_device`, would send `own_data` of a parameter back to our patch on `data`.
without_overrides_or_modes = torch._C.DisableTorchFunction

# What the properties do for a plain tensor, whatever a subclass or `watch_data` has put in their place.
_base: Any = vars(torch._C.TensorBase)
own_grad = _base["grad"].__get__
set_own_grad = _base["grad"].__set__
use_count: Callable[[Tensor], int] = _base["_use_count"]
own_version: Callable[[Tensor | None], int] = _base["_version"].__get__
own_data = _base["data"].__get__
set_own_data = _base["data"].__set__
# Sets the real class, also of an object whose class overrides `__class__`.
set_type = vars(object)["__class__"].__set__


def refuse_pointers(tensor: Tensor) -> None:
    """Make it an error to take the pointer of a tensor without memory, since a kernel would follow that null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)


def without_memory(
    cls: type, shape: Sequence[int], stride: Sequence[int], offset: int, dtype: torch.dtype, device: torch.device
) -> Any:
    """A tensor with no storage, of a subclass that handles all of its operators."""
    return Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)


def set_geometry(tensor: Tensor, like: Tensor) -> None:
    """Give a tensor `without_memory` the shape, strides and offset of another."""
    with no_dispatch():
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def give_full_tensors_to_flex_attention(cls: type, to_full: Callable[[Any], Tensor], patches: Patches) -> None:
    """Flex attention is no ordinary operator, and needs a rule for each subclass."""

    def run(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(cls, to_full, (args, kwargs))
        return operator(*args, **kwargs)

    for operator in (torch.ops.higher_order.flex_attention, torch.ops.higher_order.flex_attention_backward):
        operator.py_impl(cls)(functools.partial(run, operator))
        patches.undo_with("flex_attention.py_impl", operator.python_key_table.pop, cls)


def function_modes() -> list[object]:
    return torch.overrides._get_current_function_mode_stack()


def decomposed(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In inference mode, an operator arrives that autograd would have broken up. For others this is ``NotImplemented``."""
    return operator.decompose(*args, **kwargs) if _is_composite(operator) else NotImplemented


@functools.cache
def _is_composite(operator: OpOverload) -> bool:
    """Some, such as ``silu_backward``, also have a kernel, which is faster."""
    keys = torch._C.DispatchKey
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU)


def is_traced(tensor: Tensor) -> bool:
    """Whether the compiler is recording what is done with it."""
    return torch.compiler.is_compiling() or is_fake(tensor)


def argument(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], names: Sequence[str]) -> Any:
    """The first argument that has one of these names, or None if the operator has none."""
    for index, each in enumerate(operator._schema.arguments):
        if each.name in names:
            return args[index] if index < len(args) else kwargs.get(each.name, each.default_value)
    return None


def foreach_lerp(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    require("`EMA`")
    torch._foreach_lerp_(tensors, ends, weight)


def fake_tensors() -> AbstractContextManager[object]:
    require("`lightning-hsdp plan`")
    return torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def views_like(flat: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    """Views of a flat tensor, with the shapes of some others that are not empty."""
    require("A tensor axis, or an optimizer on owners,")
    return torch._C._nn.unflatten_dense_tensors(flat, tensors)


def watch_data(get: Callable[[Tensor], Tensor], put: Callable[[Tensor, Tensor], None], patches: Patches) -> None:
    """Make these two every tensor's ``data``."""
    patches.replace(Tensor, "Tensor.data", property(get, put))


def skip_frames_with_data(applies: Callable[[], bool], patches: Patches) -> None:
    """While it ``applies``, a function that takes a parameter's ``data`` or ``grad`` is not compiled."""

    def get_attribute(original: Callable[..., Any], variable: Any, *args: Any) -> Any:
        if issubclass(variable.class_type, torch.nn.Parameter) and applies():
            rank_zero_warn(_DATA_IS_EAGER)
            raise SkipFrame(_DATA_IS_EAGER)
        return original(variable, *args)

    if not hasattr(TensorVariable, "method_attr_grad"):  # Torch 2.11 would use one, and takes None for no answer.
        patches.replace(TensorVariable, "TensorVariable.method_attr_grad", lambda *_: None)
    for target in ("TensorVariable.method_attr_data", "TensorVariable.method_attr_grad"):
        patches.wrap(TensorVariable, target, get_attribute)


def compiled_only_inline(function: F) -> F:
    """The compiler may trace it as a part of its caller. When eager code calls it, it runs as it is written."""
    skip_code(function.__code__)
    return function


def in_dispatch() -> bool:
    """Whether we are inside a ``__torch_dispatch__``, which lies below autograd and user code."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.PythonTLSSnapshot)


def version(tensor: Tensor) -> int:
    """Counts the edits in place, of the tensor and its views, except those through ``.data``."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    with without_overrides():
        return [tensor._version for tensor in tensors]


def storage_users(tensor: Tensor) -> int:
    """The use count of its storage, which includes every view and the storage's own Python object."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def any_is_referenced_by_torch(tensors: Iterable[Tensor]) -> bool:
    """Whether C++ code refers to any. A graph does to each of its leaves, also to one that no operator has seen."""
    with without_overrides():
        return any(use_count(tensor) > 1 for tensor in tensors)


def has_one_user(tensor: Tensor) -> bool:
    """Whether no other tensor refers to its memory. The count includes the storage's own Python object."""
    return storage_users(tensor) <= 2


def is_in_no_tensor(storage: torch.UntypedStorage) -> bool:
    return torch._C._storage_Use_Count(storage._cdata) == 1


def storage_id(tensor: Tensor) -> int:
    """The storage's identity. It tells meta tensors apart too, whose data pointers are all zero."""
    return tensor.untyped_storage()._cdata


def written_arguments(operator: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_places(operator)]


@functools.cache
def _written_places(operator: OpOverload) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


def operator_name(operator: OpOverload) -> str:
    """The name that all of its overloads share, such as "add_"."""
    return operator._schema.name.rpartition(":")[2]
