"""Sends the shards of tensors to their owners and back, with one all-to-all each way, for the layout "owners"."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import foreach_copy, views_like
from lightning_hsdp.mesh.flat import as_bytes
from lightning_hsdp.mesh.placement import peers_boxes
from lightning_hsdp.mesh.topology import Topology

# For each rank of the replica, the tensors that it is to have in full. All have one dtype and lie on one device.
Bucket = list[list[DTensor]]


def gather_to_owners(bucket: Bucket, topology: Topology) -> list[Tensor]:
    """Returns the full tensors that this rank owns."""
    owned = bucket[topology.replica.host.rank]
    full_tensors = [local(tensor).new_empty(tensor.shape) for tensor in owned]
    _all_to_all(_local_shards(bucket), _regions_by_rank(owned, full_tensors, topology), topology)
    return full_tensors


def scatter_from_owners(bucket: Bucket, full_tensors: list[Tensor], topology: Topology) -> None:
    """Write the full tensors that this rank owns into every rank's shards."""
    owned = bucket[topology.replica.host.rank]
    _all_to_all(_regions_by_rank(owned, full_tensors, topology), _local_shards(bucket), topology)


def _local_shards(bucket: Bucket) -> list[list[Tensor]]:
    return [list(map(local, tensors)) for tensors in bucket]


def _regions_by_rank(tensors: list[DTensor], full_tensors: list[Tensor], topology: Topology) -> list[list[Tensor]]:
    """For each rank, the views of the full tensors that are its shards."""
    pairs = [(peers_boxes(tensor), full.detach()) for tensor, full in zip(tensors, full_tensors, strict=True)]
    return [[full[boxes[rank]] for boxes, full in pairs] for rank in range(topology.replica.size)]


@torch.no_grad()
def _all_to_all(sent: list[list[Tensor]], filled: list[list[Tensor]], topology: Topology) -> None:
    """Both lists have an entry for each rank. Offloaded tensors travel by way of the device."""
    sources = [each for tensors in sent for each in tensors if each.numel()]
    targets = [each for tensors in filled for each in tensors if each.numel()]
    like = next(tensors[0] for tensors in (*sent, *filled) if tensors)
    device = topology.device
    outgoing = like.new_empty(sum(each.numel() for each in sources))
    incoming = like.new_empty(sum(each.numel() for each in targets))
    _copy(views_like(outgoing, sources), sources)
    outgoing = outgoing.to(device)
    received = incoming if incoming.device == device else torch.empty_like(incoming, device=device)
    topology.world.mark_progress()
    dist.all_to_all_single(
        as_bytes(received), as_bytes(outgoing), _sizes(filled), _sizes(sent), group=topology.replica.group
    )
    if received is not incoming:
        incoming.copy_(received)
    _copy(targets, views_like(incoming, targets))


def _sizes(by_rank: list[list[Tensor]]) -> list[int]:
    return [sum(tensor.nbytes for tensor in tensors) for tensors in by_rank]


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        foreach_copy(targets, sources)
