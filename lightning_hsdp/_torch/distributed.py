"""Process groups, their store, and the index of a distributed checkpoint."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import SubclassDispatch
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.support.patches import PERMANENT

StorageInfo = _StorageInfo
default_store = dist.distributed_c10d._get_default_store
set_timeout = dist.distributed_c10d._set_pg_timeout


def collectives_begun(group: Any, device: torch.device) -> int | None:
    """How many collectives this rank has begun on the group, if its backend counts them."""
    try:
        return group._get_backend(device)._get_sequence_number_for_group()
    except RuntimeError:
        return None


def _is_subclass(value: object) -> bool:
    return isinstance(value, DTensor) and type(value) is not DTensor


@functools.cache
def before_collectives(callback: Callable[[dist.ProcessGroup], None]) -> None:
    """From now on, call ``callback`` with the group before each collective that Python code starts."""

    def wrapped(original: Callable[..., Any]) -> Callable[..., Any]:
        def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
            callback(group)
            has_subclass = SubclassDispatch.IS_NEEDED and any(map(_is_subclass, tree_leaves(args)))
            with SubclassDispatch() if has_subclass else nullcontext():
                return original(group, *args, **kwargs)

        return collective

    kinds = ("allreduce", "allgather", "all_gather", "alltoall", "all_to_all", "broadcast", "barrier", "gather")
    for name, original in list(vars(dist.ProcessGroup).items()):
        if name.lstrip("_").startswith((*kinds, "reduce", "scatter", "monitored_barrier")):
            PERMANENT.undo_with("ProcessGroup.collectives", setattr, dist.ProcessGroup, name, original)
            setattr(dist.ProcessGroup, name, wrapped(original))
