"""Parameters that stay whole, since something relies on their memory, their place in autograd or their class.

A shard has its own of each. So a view that was kept in ``__init__`` would keep the first values.
"""

import gc
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from lightning_hsdp._torch import aliases
from lightning_hsdp._torch.autograd import has_kept_accumulator
from lightning_hsdp._torch.modules import is_scripted
from lightning_hsdp._torch.tensors import any_is_referenced_by_torch, has_one_user, storage_id
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights.slots import Slot, slots_of

# What a subclass of `nn.Parameter` may define and still be sharded: those that any class has, and three more.
_HARMLESS = {*vars(type("Empty", (), {})), "__annotations__", "__firstlineno__", "__static_attributes__"}
_HARMLESS |= {"__new__", "__init__", "__repr__"}


def find_aliased(root: nn.Module, topology: Topology) -> set[str]:
    """On all ranks: the names of those that have an alias on any. A move to the device ends an alias under DDP too."""
    by_storage: dict[int, list[Slot]] = defaultdict(list)
    for slot in slots_of(root):
        if slot.is_parameter and _stays_in_place(slot.tensor, topology.device) and not has_one_user(slot.tensor):
            by_storage[storage_id(slot.tensor)].append(slot)
    own = [slot.tensor for slots in by_storage.values() for slot in slots]
    referenced = aliases.referenced_anywhere(by_storage, own) if by_storage else set()
    mine = {
        slot.name for storage, slots in by_storage.items() if storage in referenced or _overlap(slots) for slot in slots
    }
    names = sorted(set[str]().union(*topology.world.gather(mine)))
    if names:
        rank_zero_warn(
            f"These parameters share their memory with other tensors, so they stay whole on every rank: {listed(names, 3)}."
            " To have them sharded, clone or delete what you have kept of them, such as a `state_dict()` or `.data`."
        )
    return set(names)


def find_pinned(root: nn.Module, topology: Topology) -> set[str]:
    """On all ranks: the names of those that any rank cannot shard for another reason than their memory."""
    slots = [slot for slot in slots_of(root) if slot.is_parameter and issubclass(slot.tensor.__class__, nn.Parameter)]
    scripted = _in_scripted_modules(root) if any_is_referenced_by_torch(slot.tensor for slot in slots) else set()
    reasons: dict[str, Callable[[Tensor], bool]] = {
        "belong to a traced or scripted module too. To have them sharded, trace a `copy.deepcopy`": (
            lambda param: id(param) in scripted
        ),
        "have hooks on their nodes in autograd. To have them sharded, use `register_post_accumulate_grad_hook`": (
            lambda param: _stays_in_place(param, topology.device) and has_kept_accumulator(param)
        ),
        "have a class that overrides a tensor's methods. To have them sharded, use `nn.Parameter`": _overrides_tensor,
    }
    mine = {reason: {slot.name for slot in slots if applies(slot.tensor)} for reason, applies in reasons.items()}
    everyones = topology.world.gather(mine)
    found: set[str] = set()
    for reason in reasons:
        if names := set[str]().union(*(each[reason] for each in everyones)):
            rank_zero_warn(f"Parameters such as `{min(names)}` stay whole on every rank, since they {reason}.")
            found |= names
    return found


def _in_scripted_modules(root: nn.Module) -> set[int]:
    """The identities of the parameters of all scripted modules in the process, apart from the model's own."""
    gc.collect()
    own = set(map(id, root.modules()))
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and id(each) not in own]
    return {id(param) for module in filter(is_scripted, modules) for param in module.parameters()}


def _overrides_tensor(param: Tensor) -> bool:
    order = type(param).__mro__
    names = {name for cls in order[: order.index(nn.Parameter)] for name in vars(cls)} - _HARMLESS
    return "__slots__" in names or any(hasattr(nn.Parameter, name) for name in names)


def _stays_in_place(param: Tensor, device: torch.device) -> bool:
    is_plain = issubclass(param.__class__, nn.Parameter) and param.layout == torch.strided
    return is_plain and param.device == device and param.numel() > 0


def _overlap(slots: list[Slot]) -> bool:
    """Parts of one flat buffer, as cuDNN makes them, do not."""
    reached = 0
    for start, end in sorted(byte_span(slot.tensor) for slot in slots):
        if start < reached:
            return True
        reached = end
    return False


def byte_span(tensor: Tensor) -> tuple[int, int]:
    """Where it begins and ends in its storage."""
    start = int(tensor.storage_offset())
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.itemsize, (start + length) * tensor.itemsize
