"""Bringing sharded tensors whole to their owners, and back, with one all-to-all each way."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import foreach_copy, views_like
from lightning_hsdp.mesh.flat import as_bytes
from lightning_hsdp.mesh.placement import peers_boxes
from lightning_hsdp.mesh.topology import Topology

# For each rank of the shard group, the tensors that it is to have whole. All have one dtype and lie on one device.
Bucket = list[list[DTensor]]


def collect(bucket: Bucket, topology: Topology) -> list[Tensor]:
    """This rank's tensors, whole."""
    mine = bucket[topology.replica.host.rank]
    wholes = [local(tensor).new_empty(tensor.shape) for tensor in mine]
    _exchange(_parts(bucket), _pieces(mine, wholes, topology), topology)
    return wholes


def hand_back(bucket: Bucket, wholes: list[Tensor], topology: Topology) -> None:
    """Write this rank's whole tensors into every rank's parts."""
    _exchange(_pieces(bucket[topology.replica.host.rank], wholes, topology), _parts(bucket), topology)


def _parts(bucket: Bucket) -> list[list[Tensor]]:
    return [list(map(local, tensors)) for tensors in bucket]


def _pieces(tensors: list[DTensor], wholes: list[Tensor], topology: Topology) -> list[list[Tensor]]:
    """For each rank, the views of the whole tensors that are its parts."""
    pairs = [(peers_boxes(tensor), whole.detach()) for tensor, whole in zip(tensors, wholes, strict=True)]
    return [[whole[boxes[rank]] for boxes, whole in pairs] for rank in range(topology.replica.size)]


@torch.no_grad()
def _exchange(sent: list[list[Tensor]], filled: list[list[Tensor]], topology: Topology) -> None:
    """Both are by rank."""
    records, places = ([each for tensors in side for each in tensors if each.numel()] for side in (sent, filled))
    like, device = next(tensors[0] for tensors in (*sent, *filled) if tensors), topology.device
    going, coming = (like.new_empty(sum(t.numel() for t in side)) for side in (records, places))
    _copy(views_like(going, records), records)
    going, arriving = going.to(device), coming if coming.device == device else torch.empty_like(coming, device=device)
    incoming, outgoing = [[sum(tensor.nbytes for tensor in tensors) for tensors in side] for side in (filled, sent)]
    topology.world.count_collective()
    dist.all_to_all_single(as_bytes(arriving), as_bytes(going), incoming, outgoing, group=topology.replica.group)
    _copy(places, views_like(coming if arriving is coming else coming.copy_(arriving), places))


def _copy(places: list[Tensor], records: list[Tensor]) -> None:
    if places:
        foreach_copy(places, records)
