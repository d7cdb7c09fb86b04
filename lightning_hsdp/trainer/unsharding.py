"""Whether a run ends with the whole model on every rank."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.optimizers.contents import innermost, leaves
from lightning_hsdp.health.memory import free_host_memory
from lightning_hsdp.support.messages import rank_zero_info, size_text

# Of the host's free memory. The rest is for the script, which may have kept copies of the weights or may make some.
_LARGEST_SHARE = 0.5


def fits_on_host(model: ShardedModel, optimizers: Sequence[Optimizer], local_ranks: int) -> bool:
    """On all ranks, which get one answer. None of them takes any memory before all have measured."""
    needed = local_ranks * _bytes_per_rank(model, optimizers)
    needed, negated_free = model.topology.world.maximum([needed, -free_host_memory()])
    free = -negated_free
    if needed <= _LARGEST_SHARE * free:
        return True
    rank_zero_info(
        f"The model stays sharded, since a whole one on each of a node's {local_ranks} ranks would take {size_text(needed)} of the host's {size_text(free)} of free memory."
        " Pass `unshard_after_run=True` to get it all the same, or `False` to silence this."
    )
    return False


def _bytes_per_rank(model: ShardedModel, optimizers: Sequence[Optimizer]) -> int:
    """The whole weights and buffers, and this rank's part of the optimizer state, which moves to the host with them."""
    states = [list(inner.state.values()) for optimizer in optimizers for inner in innermost(optimizer)]
    parts = [local(leaf) for leaf in leaves(states).values() if isinstance(leaf, Tensor)]
    tensors = [*model.params.values(), *model.module.buffers(), *(part for part in parts if not part.is_cpu)]
    return sum(tensor.shape.numel() * tensor.dtype.itemsize for tensor in tensors)
