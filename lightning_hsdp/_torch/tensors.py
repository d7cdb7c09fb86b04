"""Plain tensors and the operators on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

without_dispatch_modes = _disable_current_modes
foreach_copy = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp_
foreach_mul = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def revision(tensor: Tensor) -> tuple[int, int]:
    """A value that changes when the tensor is replaced or edited in place, except through ``.data``."""
    return tensor._version, tensor.data_ptr()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """Tells meta tensors apart too, whose data pointers are all zero."""
    return tensor.untyped_storage()._cdata


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
