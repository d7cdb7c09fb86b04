"""Tensors as flat memory, so that one collective carries many."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.tensors import foreach_copy, own_data


@contextmanager
def flattened(tensors: list[Tensor], device: torch.device, non_blocking: bool = False) -> Iterator[Tensor]:
    """The tensors as one flat tensor on ``device``, whose values are written back afterwards.

    With ``non_blocking``, pinned tensors are read and written by the current stream alone, and the host does not wait.
    """
    flat = torch.cat([(t.to(device, non_blocking=True) if non_blocking else t).reshape(-1) for t in tensors]).to(device)
    yield flat
    pieces = (flat if non_blocking else flat.to(tensors[0].device)).split([tensor.numel() for tensor in tensors])
    foreach_copy(
        tensors, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)], non_blocking
    )


def for_each_dtype(tensors: list[Tensor], device: torch.device, collective: Callable[[Tensor], object]) -> None:
    """Run an in-place collective once for all the tensors of a dtype. Those on the host get one of their own."""
    kinds: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.is_cpu), []).append(tensor)
    for kind in kinds.values():
        with torch.no_grad(), flattened(list(map(own_data, kind)), device) as flat:
            if flat.numel():
                collective(flat)


def mean_over(group: dist.ProcessGroup | None, tensors: list[Tensor], device: torch.device) -> None:
    if (size := dist.get_world_size(group)) > 1:
        for_each_dtype(tensors, device, lambda flat: dist.all_reduce(flat.div_(size), group=group))


def bounds_over(group: dist.ProcessGroup | None, values: Tensor) -> tuple[Tensor, Tensor]:
    """The elementwise minimum and maximum over the group, in one all-reduce on the device."""
    both = torch.stack([-values, values])
    dist.all_reduce(both, dist.ReduceOp.MAX, group)
    return -both[0], both[1]


def is_packed(value: object) -> bool:
    """Whether it is a tensor that keeps its values in others, as a quantized one does."""
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not isinstance(value, DTensor)


def unpacked(tensor: Tensor) -> Tensor:
    """With its values in ordinary memory."""
    if not is_packed(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def as_bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory, or a copy of any other's. Every backend can send bytes, but not every dtype."""
    if not (count := tensor.numel()):
        return tensor.new_empty(0, dtype=torch.uint8)
    # A dimension of size 1 may have any stride, which `view` would refuse.
    return tensor.detach().contiguous().as_strided((count,), (1,)).view(torch.uint8)


def as_words(tensor: Tensor, word: torch.dtype = torch.int64) -> Tensor:
    """A tensor's bits, in which a NaN equals itself. They are wide integers, which are quicker, if they line up."""
    raw = as_bytes(tensor)
    return raw if raw.numel() % word.itemsize or raw.storage_offset() % word.itemsize else raw.view(word)


def checksum(tensor: Tensor) -> Tensor:
    """A wrapping sum of the bits. It is exact, so it does not depend on the order in which a device adds."""
    return as_words(tensor, torch.int32).sum(dtype=torch.int32)


def ordered_checksum(tensor: Tensor) -> Tensor:
    """Unlike `checksum`, it tells apart the same values in other places, as two masks of one density have."""
    dense = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return as_words(dense, torch.int32).cumsum(0).sum()


def fingerprint(tensor: Tensor) -> int:
    return int(ordered_checksum(tensor))
