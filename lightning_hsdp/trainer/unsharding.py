"""Ending a run with the full model on the host of every rank, and nothing of it on the device."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import tree_map_only
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.unsharding import FormerModel, unshard_for_good
from lightning_hsdp.health.memory import free_host_memory
from lightning_hsdp.mesh.placement import with_part
from lightning_hsdp.optim.state import innermost, leaves
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import rank_zero_info, size_text

# Of the host's free memory. The rest is for the script, which may have kept copies of the weights or may make some.
_LARGEST_SHARE = 0.5


def fits_on_host(model: ShardedModel, optimizers: Sequence[Optimizer], local_ranks: int) -> bool:
    """All ranks must call it, and get one answer. None of them takes any memory before all have measured."""
    needed = local_ranks * _bytes_per_rank(model, optimizers)
    needed, free = agreements.worst_host_memory(model.topology.world, needed, free_host_memory())
    if needed <= _LARGEST_SHARE * free:
        return True
    rank_zero_info(
        f"The model stays sharded, since a whole one on each of a node's {local_ranks} ranks would take {size_text(needed)} of the host's {size_text(free)} of free memory."
        " Pass `unshard_after_run=True` to get it all the same, or `False` to silence this."
    )
    return False


def _bytes_per_rank(model: ShardedModel, optimizers: Sequence[Optimizer]) -> int:
    """The full weights and buffers, and this rank's part of the training state, which moves to the host with them."""
    states = [list(inner.state.values()) for optimizer in optimizers for inner in innermost(optimizer)]
    sync_states = [model.sync.shared_state(), model.sync.own_state()]
    parts = [local(leaf) for leaf in leaves([states, sync_states]).values() if isinstance(leaf, Tensor)]
    tensors = [*model.params.values(), *model.module.buffers(), *(part for part in parts if not part.is_cpu)]
    return sum(tensor.shape.numel() * tensor.dtype.itemsize for tensor in tensors)


def unshard(model: ShardedModel, optimizers: Sequence[Optimizer]) -> FormerModel:
    """All ranks must call it. The shards are garbage once the caller has dropped ``model``."""
    kept = _KeptState(model.link, model.sync)
    return replace(unshard_for_good(model, optimizers), sync=kept)


class _KeptState(ReplicaSync):
    """A mode's state on the host, for checkpoints and the next run. The mode itself would keep the shards alive."""

    def __init__(self, link: Link, sync: ReplicaSync) -> None:
        super().__init__(link, {})
        self.saved_as = sync.saved_as
        self._shared = _on_host(sync.shared_state())
        self._own = _on_host(sync.own_state())

    def shared_state(self) -> dict[str, Any]:
        return self._shared

    def own_state(self) -> dict[str, Any]:
        return self._own


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    return tree_map_only(Tensor, lambda tensor: with_part(tensor, local(tensor).cpu()), state)
