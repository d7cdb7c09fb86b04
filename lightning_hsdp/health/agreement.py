"""Checking that ranks which should hold the same weights do."""

import hashlib

import torch

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.mesh.axes import REPLICATE, groups_along
from lightning_hsdp.mesh.flat import checksum
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import listed, name_ranks


def _digest(sums: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(str(sums).encode(), digest_size=7).digest(), "little")


def _all_agree(topology: Topology, in_column: int, everywhere: int) -> bool:
    """Whether one digest is the same in each column of the mesh, and another on all ranks."""
    # Numbers are equal if their maximum is their minimum. Each rank leaves the other columns' places far below both.
    values = [-(2**62)] * (2 * topology.shards) + [everywhere, -everywhere]
    place = 2 * topology.shard_peers.rank
    values[place : place + 2] = in_column, -in_column
    highest = topology.world.maximum(values)
    return all(high + negated_low <= 0 for high, negated_low in zip(highest[::2], highest[1::2], strict=True))


def check_replicas(model: ShardedModel) -> None:
    """Raise on every rank if ranks that should hold the same values do not. The sums travel only if so."""
    topology = model.topology
    model.reshard()
    sums = torch.stack([checksum(local(param)).to(topology.device) for param in model.params.values()]).tolist()
    whole, found = set(map(id, model.gradients.replicated)), []
    of_whole = [value for value, param in zip(sums, model.params.values(), strict=True) if id(param) in whole]
    if _all_agree(topology, _digest(sums), _digest(of_whole)):
        return
    by_rank = topology.world.gather(sums)
    columns, everyone = groups_along(REPLICATE, topology.mesh.mesh.tolist()), [list(range(topology.world.size))]
    for index, (name, param) in enumerate(model.params.items()):
        for first, *others in everyone if id(param) in whole else columns:
            if differing := [rank for rank in others if by_rank[rank][index] != by_rank[first][index]]:
                found.append(f"`{name}` on {name_ranks(differing)} differs from rank {first}'s")
    if found:
        model.unsafe_to_save_because = "the replicas no longer agree"
        raise RuntimeError(
            f"The replicas no longer agree: {listed(found, 6)}."
            " Look for code that changes weights or the learning rate on some ranks only, or for faulty hardware, and resume from a checkpoint."
        )
