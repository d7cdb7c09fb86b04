"""Finding the tensors that differ between ranks, which alone need rank 0's broadcast.

After a run that has made the model whole, none does, and so the next run sends no weights between replicas.
"""

import torch
from torch import Tensor, nn

from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.mesh.flat import as_words
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.weights.slots import Slot

# A tensor is hashed in about this many chunks, which keeps the device memory that it takes small.
_CHUNKS = 64
_SHORTEST_CHUNK = 2**10
_LONGEST_CHUNK = 2**18


def differing(slots: list[Slot], world: HostGroup) -> list[Slot]:
    """On all ranks. Shards and other subclasses of tensors always count as different."""
    if not slots or world.size == 1:
        return []
    hashes = [_hash(s.tensor) if type(s.tensor) in (Tensor, nn.Parameter) else world.rank for s in slots]
    return [slot for slot, bounds in zip(slots, world.bounds(hashes), strict=True) if not bounds.is_equal]


def own_buffers_of(slots: list[Slot], options: ShardingOptions, world: HostGroup) -> set[Slot]:
    """On all ranks: the buffers of which each keeps its own values. One that any rank has left empty is rank 0's."""
    buffers = [slot for slot in slots if not slot.is_parameter]
    if options.buffer_sync is not BufferSync.NEVER or not buffers:
        return set()
    empty = world.anywhere([slot.tensor.is_meta for slot in buffers])
    return {slot for slot, is_empty in zip(buffers, empty, strict=True) if not is_empty}


def _hash(tensor: Tensor) -> int:
    """Each word counts with a random 64-bit factor, since a plain sum would miss values that have changed places."""
    words = as_words(tensor, torch.int32)
    length = min(max(len(words) // _CHUNKS, _SHORTEST_CHUNK), _LONGEST_CHUNK)
    factors = torch.empty(length, dtype=torch.int64, device="cpu")
    factors = factors.random_(generator=torch.Generator().manual_seed(0)).to(words.device)
    sums = [(chunk * factors[: len(chunk)]).sum() for chunk in words.split(length)]
    return hash(tuple(torch.stack(sums).tolist()))
