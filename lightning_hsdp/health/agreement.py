"""Checking that ranks which should hold the same weights do."""

import hashlib

import torch
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.mesh.axes import AXES, REPLICATE, TENSOR, groups_along
from lightning_hsdp.mesh.flat import checksum
from lightning_hsdp.mesh.placement import is_copied
from lightning_hsdp.support.messages import listed, name_ranks


def _digest(sums: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(str(sums).encode(), digest_size=7).digest(), "little")


def check_replicas(model: ShardedModel) -> None:
    """Raise on every rank if ranks that should hold the same values do not. The sums travel only if so."""
    topology, found = model.topology, []
    model.reshard()
    sums = torch.stack([checksum(local(param)).to(topology.device) for param in model.params.values()]).tolist()
    # For each parameter, the axes along which the ranks hold the same values.
    kinds = (REPLICATE,), (REPLICATE, TENSOR), AXES
    alike = [kinds[2 if not isinstance(param, DTensor) else is_copied(param)] for param in model.params.values()]
    if agreements.same_checksums(
        topology, *(_digest([s for s, axes in zip(sums, alike, strict=True) if axes == k]) for k in kinds)
    ):
        return
    by_rank, groups = (
        agreements.reports(topology.world, sums),
        {k: groups_along(k, topology.mesh.mesh.tolist()) for k in kinds},
    )
    for index, (name, axes) in enumerate(zip(model.params, alike, strict=True)):
        for first, *others in groups[axes]:
            if differing := [rank for rank in others if by_rank[rank][index] != by_rank[first][index]]:
                found.append(f"`{name}` on {name_ranks(differing)} differs from rank {first}'s")
    if found:
        model.unsafe_to_save_because = "the replicas no longer agree"
        raise RuntimeError(
            f"The replicas no longer agree: {listed(found, 6)}."
            " Look for code that changes weights or the learning rate on some ranks only, or for faulty hardware, and resume from a checkpoint."
        )
