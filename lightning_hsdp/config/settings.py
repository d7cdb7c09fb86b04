"""The record of a strategy's arguments, which are checked once, here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.config import ddp, fsdp1, options
from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.config.options import Dtypes, Policy, TensorPlan

GroupPair = tuple[dist.ProcessGroup, dist.ProcessGroup]


@dataclass(frozen=True)
class MeshRequest:
    """What the user asked for: sizes, a mesh or groups."""

    shard_size: int | None
    replicate_size: int | None
    strategy: str = "HYBRID_SHARD"
    device_mesh: Any = None
    process_group: Any = None
    tensor_size: int = 1

    def checked(self) -> "MeshRequest":
        for argument in ("shard_size", "replicate_size"):
            if getattr(self, argument) is not None:
                options.count(argument, getattr(self, argument))
        if self.device_mesh is not None and self.process_group is not None:
            raise ValueError("`device_mesh` and `process_group` both describe the mesh. Give only one of them.")
        is_made = isinstance(self.device_mesh, DeviceMesh) or callable(self.device_mesh)
        if options.count("tensor_parallel_size", self.tensor_size) > 1 and (is_made or self.process_group is not None):
            raise ValueError(
                "`tensor_parallel_size` cannot be added to a mesh or to groups of your own. Use `shard_size` instead."
            )
        if self.device_mesh is None or is_made:
            return self
        return replace(self.with_sizes("device_mesh", self.device_mesh), device_mesh=None)

    def with_sizes(self, argument: str, sizes: Any) -> "MeshRequest":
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
    replica_sync: Any = None
    ignored: Any = None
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
    start_method: str
    unshard_after_run: bool | str
    optimizer_layout: str

    @classmethod
    def parse(cls, arguments: Mapping[str, Any], replica_sync: Any) -> "Settings":
        """From a strategy's arguments by name. ``replica_sync`` has been parsed by the package of that name."""
        given = SimpleNamespace(**arguments)
        fsdp1.check_fixed_behavior(given)
        ddp.check(given.ddp_arguments)
        name = options.sharding_strategy(given.sharding_strategy)
        sizes = given.shard_size, given.replicate_size
        mesh = MeshRequest(*sizes, name, given.device_mesh, given.process_group, given.tensor_parallel_size).checked()
        sharding = ShardingOptions(
            name in ("HYBRID_SHARD", "FULL_SHARD"),
            options.policy("auto_wrap_policy", given.auto_wrap_policy),
            fsdp1.checkpointing_policy(given.activation_checkpointing_policy, given.activation_checkpointing),
            options.cpu_offload(given.cpu_offload),
            options.backward_prefetch(given.backward_prefetch),
            options.flag("forward_prefetch", given.forward_prefetch),
            options.flag("accumulate_unsharded", given.accumulate_unsharded),
            options.flag("find_unused_parameters", given.find_unused_parameters),
            replica_sync,
            fsdp1.ignored(given.ignored_modules, given.ignored_states),
            options.tensor_plan(given.tensor_parallel_plan, mesh.tensor_size),
            ddp.buffer_sync(given.ddp_arguments),
        )
        return cls(
            mesh,
            sharding,
            options.mixed_precision(given.mixed_precision),
            options.state_dict_type(given.state_dict_type),
            options.flag("async_save", given.async_save),
            None if given.weights_only is None else options.flag("weights_only", given.weights_only),
            options.pretrained(given.pretrained),
            given.param_init_fn,
            options.duration("timeout", given.timeout),
            options.duration("stuck_exit_delay", given.stuck_exit_delay),
            options.start_method(given.start_method),
            options.unshard_after_run(given.unshard_after_run),
            options.optimizer_layout(given.optimizer_layout),
        )
