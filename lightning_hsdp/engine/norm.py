"""The norm of a sharded gradient, without making the host wait for it."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import foreach_norm
from lightning_hsdp.mesh.placement import counts_once
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.state import gradients


class Norm(NamedTuple):
    """A gradient's norm, and this rank's parts of the gradient, in lists that foreach kernels take on their fast path."""

    value: Tensor
    parts: list[list[Tensor]]


def gradient_norm(optimizer: Optimizer, topology: Topology, order: float) -> Norm:
    """Of this replica's whole gradient. Replicas hold the same one, so only the shard group is summed."""
    shards: dict[tuple[bool, torch.dtype], list[Tensor]] = {}
    whole: dict[tuple[bool, torch.dtype], list[Tensor]] = {}
    # The parts that another rank with the same batch has too, and counts.
    copies: dict[tuple[bool, torch.dtype], list[Tensor]] = {}
    for grad in (grads := gradients(optimizer)):
        if (part := local(grad)).numel():
            kind = whole if part is grad else shards if not topology.shares_batches or counts_once(grad) else copies
            kind.setdefault((part.is_cpu, part.dtype), []).append(part)
    is_max = order == math.inf

    def add(total: Tensor, kinds: Iterable[list[Tensor]]) -> Tensor:
        for parts in kinds:
            norms = torch.stack(foreach_norm(parts, order, torch.promote_types(parts[0].dtype, torch.float32))).double()
            term = (norms.max() if is_max else norms.pow(order).sum()).to(topology.device, non_blocking=True)
            total = total.maximum(term) if is_max else total.add_(term)
        return total

    total = add(torch.zeros((), dtype=torch.float64, device=topology.device), shards.values())
    topology.world.mark_progress()
    if topology.replica.size > 1:
        total = total.nan_to_num(math.inf, math.inf) if is_max else total  # A backend's maximum may drop a NaN.
        dist.all_reduce(total, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, topology.replica.group)
    norm = add(total, whole.values()).pow(1 if is_max else 1 / order)
    wide = any(grad.dtype is torch.float64 for grad in grads)
    return Norm(norm if wide else norm.float(), [*shards.values(), *whole.values(), *copies.values()])
