"""Process groups, their store, and the index of a distributed checkpoint."""

import functools
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_gather_inplace, all_reduce_inplace
from torch.distributed.checkpoint import filesystem
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import SubclassDispatch
from lightning_hsdp._torch.names import require
from lightning_hsdp._torch.tensors import OpOverload, tree_leaves
from lightning_hsdp.support.patches import Patches

default_store = dist.distributed_c10d._get_default_store
_COLLECTIVE = re.compile("_?(all_?(reduce|gather|to)|broadcast|(monitored_)?barrier|gather|reduce|scatter)")
_Callback = Callable[[dist.ProcessGroup], None]


def storage_info(file: str, offset: int, length: int) -> "filesystem._StorageInfo":
    require("Saving a sharded checkpoint")
    return filesystem._StorageInfo(file, offset, length)


def collectives_begun(group: dist.ProcessGroup, device: torch.device) -> int | None:
    """How many collectives this rank has begun on the group, if its backend counts them."""
    try:
        backend: Any = group._get_backend(device)  # Torch's stubs lack the method.
        return backend._get_sequence_number_for_group()
    except RuntimeError:
        return None


def _is_subclass(value: object) -> bool:
    return isinstance(value, DTensor) and type(value) is not DTensor


def before_collectives(callback: _Callback, patches: Patches) -> None:
    """Call ``callback`` with the group before each collective, also a functional or compiled one."""

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            callback(group)
            has_subclass = SubclassDispatch.IS_NEEDED and any(map(_is_subclass, tree_leaves(args)))
            with SubclassDispatch() if has_subclass else nullcontext():
                return original(group, *args, **kwargs)

        return collective

    for name, original in list(vars(dist.ProcessGroup).items()):
        if _COLLECTIVE.match(name):
            patches.undo_with("ProcessGroup.collectives", setattr, dist.ProcessGroup, name, original)
            setattr(dist.ProcessGroup, name, wrapped(original))

    library = torch.library.Library("_c10d_functional", "IMPL")
    patches.undo_with("_c10d_functional.collectives", library._destroy)
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "_c10d_functional" and _COLLECTIVE.match(name):
            operator = getattr(torch.ops._c10d_functional, name).default
            library.impl(name, functools.partial(_functional, callback, operator), "BackendSelect", with_keyset=True)


@torch.compiler.disable
def _functional(
    callback: _Callback, operator: OpOverload, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any
) -> Any:
    """The dispatcher comes here just before the device's kernel. The compiler also does, with meta tensors."""
    if not keys.has(torch._C.DispatchKey.Meta):
        group = args[-1]
        callback(group if isinstance(group, dist.ProcessGroup) else dist.distributed_c10d._resolve_process_group(group))
    return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args, **kwargs)


def all_reduce_in_graph(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    all_reduce_inplace(tensor, "sum", group)


def all_gather_in_graph(parts: list[torch.Tensor], tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    all_gather_inplace(parts, tensor, group)
