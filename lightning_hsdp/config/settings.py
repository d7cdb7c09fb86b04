"""The record of a strategy's arguments, once `arguments.py` has checked them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.config import options
from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.config.options import Dtypes, Policy, TensorPlan

GroupPair = tuple[dist.ProcessGroup, dist.ProcessGroup]


@dataclass(frozen=True)
class MeshRequest:
    """What the user asked for: sizes, a mesh or groups."""

    shard_size: int | None
    replicate_size: int | None
    strategy: str = "HYBRID_SHARD"
    device_mesh: tuple[int, int] | DeviceMesh | Callable[[], DeviceMesh] | None = None
    process_group: GroupPair | Callable[[], GroupPair] | None = None
    tensor_size: int = 1

    def checked(self) -> "MeshRequest":
        """The same request, with a ``device_mesh`` that is a pair of sizes turned into those sizes."""
        for argument in ("shard_size", "replicate_size"):
            if getattr(self, argument) is not None:
                options.count(argument, getattr(self, argument))
        if self.device_mesh is not None and self.process_group is not None:
            raise ValueError("`device_mesh` and `process_group` both describe the mesh. Give only one of them.")
        is_users_mesh = isinstance(self.device_mesh, DeviceMesh) or callable(self.device_mesh)
        if options.count("tensor_parallel_size", self.tensor_size) > 1 and (
            is_users_mesh or self.process_group is not None
        ):
            raise ValueError(
                "`tensor_parallel_size` cannot be added to a mesh or to groups of your own. Use `shard_size` instead."
            )
        if self.device_mesh is None or is_users_mesh:
            return self
        return replace(self.with_sizes("device_mesh", self.device_mesh), device_mesh=None)

    def with_sizes(self, argument: str, sizes: object) -> "MeshRequest":
        """The same request with the (replicate, shard) sizes that ``argument`` implies."""
        if not isinstance(sizes, tuple | list) or len(sizes) != 2:
            raise ValueError(
                f"`{argument}` must be a (replicate, shard) pair, a 2-D DeviceMesh or a function that returns one, but is {sizes!r}."
            )
        for name, size in zip(("replicate_size", "shard_size"), sizes, strict=True):
            if getattr(self, name) not in (None, options.count(argument, size)):
                raise ValueError(
                    f"`{name}` must agree with `{argument}`, whose sizes are {tuple(sizes)}, but is {getattr(self, name)}."
                    " Give only one of them."
                )
        return replace(self, replicate_size=sizes[0], shard_size=sizes[1])


@dataclass(frozen=True)
class ShardingOptions:
    """Everything that decides how a model is sharded. A second Trainer with equal options reuses the shards."""

    reshard_after_forward: bool = True
    wrap_policy: Policy = "auto"
    checkpointing_policy: Policy = None
    cpu_offload: bool = False
    backward_prefetch: bool = True
    forward_prefetch: bool = False
    accumulate_unsharded: bool = False
    find_unused_parameters: bool = False
    # A wire's name, a `DiLoCo` or None. That class is in a higher layer.
    replica_sync: Any = None
    ignored: list[str | nn.Module | nn.Parameter] | None = None
    tensor_plan: TensorPlan | None = None
    buffer_sync: BufferSync = BufferSync.ALWAYS
    # These two come from the Trainer.
    dtypes: Dtypes = Dtypes()
    syncs_layers: bool = False


@dataclass(frozen=True)
class Settings:
    """All that the user has told a strategy."""

    mesh: MeshRequest
    sharding: ShardingOptions
    mixed_precision: Dtypes | None
    state_dict_type: str
    async_save: bool
    weights_only: bool | None
    pretrained: dict[str, str] | None
    param_init_fn: Callable[[nn.Module], None] | None
    timeout: timedelta | None
    stuck_exit_delay: timedelta | None
    process_group_backend: str | None
    start_method: str
    unshard_after_run: bool | str
    optimizer_layout: str
