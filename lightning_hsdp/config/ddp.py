"""The arguments that only ``DDPStrategy`` and ``DistributedDataParallel`` have."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, TypedDict

from lightning_hsdp.config import options
from lightning_hsdp.support.messages import rank_zero_warn


class DDPArguments(TypedDict, total=False):
    """None is the same as leaving one out. ``Any`` lets LightningCLI pass on a value, so that `check` can explain it.

    Each type includes None, since jsonargparse before 4.50 would otherwise require the key.
    """

    broadcast_buffers: bool | None
    forward_sync_buffers: bool | None
    init_sync: bool | None
    static_graph: bool | None
    gradient_as_bucket_view: bool | None
    bucket_cap_mb: float | None
    bucket_cap_mb_list: list[int] | None
    lazy_bucket_allocation: bool | None
    batched_grad_copy: bool | None
    skip_all_reduce_unused_params: bool | None
    delay_all_reduce_named_params: Any | None
    param_to_hook_all_reduce: Any | None
    check_reduction: bool | None
    dim: int | None
    device_ids: Any | None
    output_device: Any | None
    ddp_comm_hook: Any | None
    ddp_comm_state: Any | None
    ddp_comm_wrapper: Any | None
    model_averaging_period: int | None


class BufferSync(Enum):
    """When the ranks take rank 0's buffers during training."""

    ALWAYS = auto()
    AT_START = auto()
    NEVER = auto()


_BY_UNIT = "gradients are reduced a unit at a time, and `auto_wrap_policy` chooses the units"
_NO_BUCKETS = "a rank keeps only its shard of each gradient, and no buckets"
# DDP's default, which needs no word, and why any other value changes nothing here.
_NOT_NEEDED = {
    "init_sync": (True, "every rank always starts from rank 0's weights"),
    "static_graph": (False, "any graph works, and `find_unused_parameters=True` lets ranks skip units"),
    "gradient_as_bucket_view": (False, _NO_BUCKETS),
    "lazy_bucket_allocation": (False, _NO_BUCKETS),
    "bucket_cap_mb": (None, _BY_UNIT),
    "bucket_cap_mb_list": (None, _BY_UNIT),
    "batched_grad_copy": (False, "a unit's gradients are always copied together"),
    "skip_all_reduce_unused_params": (False, _BY_UNIT),
    "delay_all_reduce_named_params": (None, _BY_UNIT),
    "param_to_hook_all_reduce": (None, _BY_UNIT),
    "check_reduction": (False, "DDP ignores it too"),
    "dim": (0, "each rank has one device, so no input is scattered"),
}
_DEVICES = "Choose GPUs with `Trainer(devices=[...])`, or in Fabric."
_COMPRESSION = (
    "To compress gradients, use `replica_sync='bf16'`, 'int8' or 'int4', and for local SGD `replica_sync=DiLoCo(...)`."
)
# What to use in its place.
_REFUSED = {
    "device_ids": _DEVICES,
    "output_device": _DEVICES,
    "ddp_comm_hook": _COMPRESSION,
    "ddp_comm_state": _COMPRESSION,
    "ddp_comm_wrapper": _COMPRESSION,
    "model_averaging_period": "Use `replica_sync=DiLoCo(every=...)`.",
}


def check(given: Mapping[str, object]) -> None:
    """Refuse or warn of each argument that would have no effect."""
    for argument, value in given.items():
        if argument not in DDPArguments.__annotations__:
            raise TypeError(f"`HSDPStrategy` got an unexpected keyword argument {argument!r}.")
        if value is None:
            continue
        if argument in _REFUSED:
            raise ValueError(f"`{argument}` must be left out, since it works only under DDP. {_REFUSED[argument]}")
        if argument in _NOT_NEEDED:
            default, fact = _NOT_NEEDED[argument]
            if default is None or value != default:
                rank_zero_warn(f"`{argument}` is not needed, and has no effect: {fact}. Leave it out.")


def buffer_sync(given: Mapping[str, object]) -> BufferSync:
    """As in torch, ``forward_sync_buffers`` wins over the older name, and leaves the first broadcast alone."""
    for argument, if_false in (("forward_sync_buffers", BufferSync.AT_START), ("broadcast_buffers", BufferSync.NEVER)):
        if given.get(argument) is not None:
            return BufferSync.ALWAYS if options.flag(argument, given[argument]) else if_false
    return BufferSync.ALWAYS
