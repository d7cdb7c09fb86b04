"""Checking that ranks which should hold the same weights do."""

import hashlib

import torch
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.mesh.axes import Grid, groups_along
from lightning_hsdp.mesh.flat import checksum
from lightning_hsdp.mesh.placement import is_copied
from lightning_hsdp.mesh.roles import Role
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import listed, name_ranks

# The roles that a parameter's values are the same in: for a shard, for a shard of which every rank that shares a batch
# has a copy, and for a parameter that every rank has in full. `agreements.same_checksums` takes them in this order.
_SHARDED = (Role.SAME_SHARD,)
_COPIED = (Role.SAME_SHARD, Role.SAME_BATCH)
_REPLICATED = (Role.SAME_SHARD, Role.REPLICA)
_KINDS: tuple[tuple[Role, ...], ...] = (_SHARDED, _COPIED, _REPLICATED)


def check_replicas(model: ShardedModel) -> None:
    """Raises on every rank if ranks that should hold the same values do not.

    Only three digests are sent, unless they differ. Each parameter's checksum then follows, to name the culprit.
    """
    topology = model.topology
    model.reshard()
    sums = torch.stack([checksum(local(param)).to(topology.device) for param in model.params.values()]).tolist()
    kinds = [_kind_of(param) for param in model.params.values()]
    digests = [_digest([each for each, its in zip(sums, kinds, strict=True) if its == kind]) for kind in _KINDS]
    if agreements.same_checksums(topology, *digests):
        return
    by_rank = agreements.reports(topology.world, sums)
    groups = {kind: _groups_across(kind, topology) for kind in _KINDS}
    found = []
    for index, (name, kind) in enumerate(zip(model.params, kinds, strict=True)):
        for first, *others in groups[kind]:
            differing = [rank for rank in others if by_rank[rank][index] != by_rank[first][index]]
            if differing:
                found.append(f"`{name}` on {name_ranks(differing)} differs from rank {first}'s")
    if found:
        model.unsafe_to_save_because = "the replicas no longer agree"
        raise RuntimeError(
            f"The replicas no longer agree: {listed(found, 6)}."
            " Look for code that changes weights or the learning rate on some ranks only, or for faulty hardware, and resume from a checkpoint."
        )


def _kind_of(param: torch.Tensor) -> tuple[Role, ...]:
    if not isinstance(param, DTensor):
        return _REPLICATED
    return _COPIED if is_copied(param) else _SHARDED


def _groups_across(roles: tuple[Role, ...], topology: Topology) -> Grid:
    """The groups of global ranks that are connected through any of these roles."""
    return groups_along([axis for role in roles for axis in role.value], topology.mesh.mesh.tolist())


def _digest(sums: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(str(sums).encode(), digest_size=7).digest(), "little")
