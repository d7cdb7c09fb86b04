"""Uncompressed means over replicas that otherwise train independently, among the ranks that hold the same shard."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import own_grad
from lightning_hsdp.mesh.flat import ordered_checksum
from lightning_hsdp.mesh.placement import with_part
from lightning_hsdp.replica_sync.link import Link

# Elements averaged at once, which bounds the memory that it takes.
BUCKET = 2**24


def checksums(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    sums = [ordered_checksum(part).to(device) for part in parts]
    return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.long, device=device)


def can_average(part: Tensor) -> bool:
    return part.is_floating_point() or part.is_complex()


@torch.no_grad()
def average_what_differs(parts: Sequence[Tensor], link: Link) -> bool:
    """Weights that are alike, such as frozen ones, cost a checksum each. Returns whether there were others."""
    if not parts:
        return False
    flags = link.differ_across_replicas(checksums(parts, link.topology.device))
    chosen = [part for part, flag in zip(parts, flags, strict=True) if flag]
    link.copy_from_first([part for part in chosen if not can_average(part)], link.topology.same_shard.group)
    _average(list(filter(can_average, chosen)), link)
    return bool(chosen)


@torch.no_grad()
def average_gradients(params: Sequence[Tensor], link: Link) -> None:
    """A replica that has not used a parameter counts with zeros."""
    is_used = torch.tensor([own_grad(param) is not None for param in params], device=link.topology.device).int()
    dist.all_reduce(is_used, dist.ReduceOp.MAX, link.topology.same_shard.group)
    used = [param for param, flag in zip(params, is_used.tolist(), strict=True) if flag]
    for param in used:
        if own_grad(param) is None:
            param.grad = with_part(param, torch.zeros_like(local(param)))
    _average([local(own_grad(param)) for param in used], link)


def _average(parts: list[Tensor], link: Link) -> None:
    """Averages in place, computing in at least float32."""
    bucket: list[Tensor] = []
    size = 0
    for part in parts:
        bucket.append(part)
        size += part.numel()
        if size >= BUCKET or part is parts[-1]:
            wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in bucket]
            link.average_over_replicas(wide)
            for each, mean in zip(bucket, wide, strict=True):
                each.copy_(mean)
            bucket = []
            size = 0
