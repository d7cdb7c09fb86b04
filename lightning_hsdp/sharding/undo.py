"""Turning a sharded model back into a plain one, and carrying what users have put on a parameter to its successor."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.autograd import gradient_hooks, take_over_hooks
from lightning_hsdp._torch.dtensor import LOCAL_SHARD, SPEC
from lightning_hsdp._torch.fsdp2.modules import remove_fsdp
from lightning_hsdp._torch.identity import become, unprofiled
from lightning_hsdp.mesh.placement import whole
from lightning_hsdp.weights.replaced import redirect_to
from lightning_hsdp.weights.slots import CLASS, HOOKS, RECORD, REPLACED, Slot, slots_of

# Set on a shard that no unit manages any more.
_LEFT_OVER = "_hsdp_left_over"
_NOT_THE_USERS = {RECORD, HOOKS, CLASS, REPLACED, LOCAL_SHARD, SPEC, _LEFT_OVER, "_is_param"}


def release(root: nn.Module) -> None:
    """Undo ``fully_shard``, but leave the shards in place, so that they can be gathered one at a time."""
    remove_fsdp(root)
    for param in root.parameters():
        if isinstance(param, DTensor):
            vars(param)[_LEFT_OVER] = True


def is_managed(tensor: Tensor) -> bool:
    """Whether it is the shard of a unit."""
    return isinstance(tensor, DTensor) and _LEFT_OVER not in vars(tensor)


@unprofiled()
def make_whole(root: nn.Module) -> None:
    """After `release`: turn each shard into the whole parameter, on the host."""
    for slot in slots_of(root):
        if isinstance(shard := slot.tensor, DTensor):
            empty = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
            slot.put(plain_parameter(shard, empty if shard.is_meta else whole(shard).cpu()))
            take_place_of(shard, slot)


def plain_parameter(shard: Tensor, value: Tensor) -> nn.Parameter:
    param = nn.Parameter(value, shard.requires_grad)
    param.__class__ = whole_class(shard)
    vars(param).update(_tags(shard))
    return param


def whole_class(param: Tensor) -> type[nn.Parameter]:
    """The class that it has when it is whole."""
    return param.__class__ if issubclass(param.__class__, nn.Parameter) else vars(param).get(CLASS, nn.Parameter)


def _tags(param: Tensor) -> dict[str, object]:
    others = _NOT_THE_USERS | {key for key in vars(param) if key.startswith("_") and "fsdp" in key}
    return {key: value for key, value in vars(param).items() if key not in others}


def take_place_of(old: Tensor, slot: Slot) -> None:
    """The slot has been given another tensor. Its modules get the old object back, with that one's contents."""
    new = slot.tensor
    _copy_hooks_and_tags(old, new)
    if become(old, new, whole_class(old)):
        slot.put(old)
    else:
        setattr(old, REPLACED, slot.name)
        redirect_to(old, new)


def _copy_hooks_and_tags(old: Tensor, new: Tensor) -> None:
    """Keep its gradient hooks, and the tags that users put on parameters, such as one for no weight decay."""
    vars(new).update(_tags(old))
    if isinstance(new, DTensor) and whole_class(old) is not nn.Parameter:
        vars(new)[CLASS] = whole_class(old)
    before, after = gradient_hooks(old)
    before = vars(old).get(HOOKS, before)
    if before and isinstance(new, DTensor):  # They belong on the gathered copy, which does not exist yet.
        vars(new)[HOOKS] = before
        before = None
    take_over_hooks(new, before, after)
