"""Checking that ranks which should hold the same weights do."""

import torch
from torch import Tensor

from lightning_hsdp._compat import local
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.ranks import name_ranks
from lightning_hsdp.sharding.slots import listed
from lightning_hsdp.tensors import as_words


def _checksum(tensor: Tensor) -> Tensor:
    """A wrapping sum of the bits. It is exact, so it does not depend on the order in which a device adds."""
    return as_words(local(tensor), torch.int32).sum(dtype=torch.int32)


def check_replicas(model: ShardedModel) -> None:
    """Raise on every rank if ranks that should hold the same values do not. One number a parameter crosses the link."""
    topology = model.topology
    model.scope.reshard()
    sums = torch.stack([_checksum(param).to(topology.device) for param in model.params.values()]).tolist()
    by_rank = topology.world.gather(sums)
    columns, everyone = topology.mesh.mesh.T.tolist(), [list(range(topology.world.size))]
    whole, found = set(map(id, model.replicated)), []
    for index, (name, param) in enumerate(model.params.items()):
        for first, *others in everyone if id(param) in whole else columns:
            if differing := [rank for rank in others if by_rank[rank][index] != by_rank[first][index]]:
                found.append(f"`{name}` on {name_ranks(differing)} differs from rank {first}'s")
    if found:
        model.flaw = "the replicas no longer agree"
        raise RuntimeError(
            f"The replicas no longer agree: {listed(found, 6)}."
            " Look for code that changes weights or the learning rate on some ranks only, or for faulty hardware, and resume from a checkpoint."
        )
