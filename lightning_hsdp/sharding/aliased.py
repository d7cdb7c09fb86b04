"""Parameters whose memory other tensors share, such as a view that was kept in ``__init__``.

A shard has memory of its own, so those tensors would keep the first values. Such a parameter stays whole.
"""

from collections import defaultdict

import torch
from torch import Tensor, nn

from lightning_hsdp._torch import aliases
from lightning_hsdp._torch.tensors import has_one_user, storage_id
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.sharding.slots import Slot, slots_of
from lightning_hsdp.support.messages import listed, rank_zero_warn


def find_aliased(root: nn.Module, topology: Topology) -> set[str]:
    """On all ranks: the names of those that have an alias on any. A move to the device ends an alias under DDP too."""
    by_storage: dict[int, list[Slot]] = defaultdict(list)
    for slot in slots_of(root):
        if slot.is_parameter and _stays_in_place(slot.tensor, topology.device) and not has_one_user(slot.tensor):
            by_storage[storage_id(slot.tensor)].append(slot)
    own = [slot.tensor for slots in by_storage.values() for slot in slots]
    held = aliases.held_anywhere(by_storage, own) if by_storage else set()
    mine = {slot.name for storage, slots in by_storage.items() if storage in held or _overlap(slots) for slot in slots}
    names = sorted(set[str]().union(*topology.world.gather(mine)))
    if names:
        rank_zero_warn(
            f"These parameters share their memory with other tensors, so they stay whole on every rank: {listed(names, 3)}."
            " To have them sharded, clone or delete what you have kept of them, such as a `state_dict()` or `.data`."
        )
    return set(names)


def _stays_in_place(param: Tensor, device: torch.device) -> bool:
    is_plain = issubclass(param.__class__, nn.Parameter) and param.layout == torch.strided
    return is_plain and param.device == device and param.numel() > 0


def _overlap(slots: list[Slot]) -> bool:
    """Parts of one flat buffer, as cuDNN makes them, do not."""
    reached = 0
    for start, end in sorted(_span(slot.tensor) for slot in slots):
        if start < reached:
            return True
        reached = end
    return False


def _span(tensor: Tensor) -> tuple[int, int]:
    start = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + length) * tensor.itemsize
