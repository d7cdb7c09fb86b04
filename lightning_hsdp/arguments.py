"""The arguments that all of the package's ``HSDPStrategy`` classes take. `strategy.py` documents them."""

import functools
import inspect
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    StateDictType,
)
from typing_extensions import Unpack

from lightning_hsdp.config import ddp, fsdp1, options
from lightning_hsdp.config.options import DEFAULT_TIMEOUT, Policy, TensorPlan
from lightning_hsdp.config.settings import GroupPair, MeshRequest, Settings, ShardingOptions
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.modes import parse_mode

P = ParamSpec("P")


def parse_arguments(
    shard_size: int | None = None,
    replicate_size: int | None = None,
    *,
    device_mesh: tuple[int, int] | DeviceMesh | Callable[[], DeviceMesh] | None = None,
    process_group: GroupPair | Callable[[], GroupPair] | None = None,
    sharding_strategy: str | int | ShardingStrategy = "HYBRID_SHARD",
    auto_wrap_policy: Policy = "auto",
    activation_checkpointing_policy: Policy = None,
    cpu_offload: bool | CPUOffload | None = False,
    mixed_precision: dict[str, str | None] | MixedPrecision | MixedPrecisionPolicy | None = None,
    backward_prefetch: str | int | BackwardPrefetch | None = "BACKWARD_PRE",
    forward_prefetch: bool = False,
    accumulate_unsharded: bool = False,
    find_unused_parameters: bool = False,
    replica_sync: str | DiLoCo | None = None,
    state_dict_type: str | int | StateDictType = "full",
    async_save: bool = False,
    weights_only: bool | None = None,
    pretrained: str | dict[str, str] | None = None,
    param_init_fn: Callable[[nn.Module], None] | None = None,
    ignored_modules: str | list[str] | Iterable[nn.Module] | None = None,
    ignored_states: Iterable[nn.Module] | Iterable[nn.Parameter] | None = None,
    timeout: float | timedelta | None = DEFAULT_TIMEOUT,
    stuck_exit_delay: float | timedelta | None = 15.0,
    process_group_backend: str | None = None,
    start_method: str = "popen",
    unshard_after_run: bool | str = "auto",
    optimizer_layout: str = "auto",
    tensor_parallel_size: int = 1,
    tensor_parallel_plan: TensorPlan = "auto",
    activation_checkpointing: bool | Policy = None,
    use_orig_params: bool = True,
    sync_module_states: bool = True,
    limit_all_gathers: bool = True,
    device_id: int | None = None,
    **ddp_arguments: object,
) -> Settings:
    """Check each argument once, under the user's name for it."""
    fsdp1.check_fixed_behavior(use_orig_params, sync_module_states, limit_all_gathers, device_id)
    ddp.check(ddp_arguments)
    strategy_name = options.sharding_strategy(sharding_strategy)
    mesh = MeshRequest(
        shard_size=shard_size,
        replicate_size=replicate_size,
        strategy=strategy_name,
        device_mesh=device_mesh,
        process_group=process_group,
        tensor_size=tensor_parallel_size,
    ).checked()
    sharding = ShardingOptions(
        reshard_after_forward=strategy_name in ("HYBRID_SHARD", "FULL_SHARD"),
        wrap_policy=options.policy("auto_wrap_policy", auto_wrap_policy),
        checkpointing_policy=fsdp1.checkpointing_policy(activation_checkpointing_policy, activation_checkpointing),
        cpu_offload=options.cpu_offload(cpu_offload),
        backward_prefetch=options.backward_prefetch(backward_prefetch),
        forward_prefetch=options.flag("forward_prefetch", forward_prefetch),
        accumulate_unsharded=options.flag("accumulate_unsharded", accumulate_unsharded),
        find_unused_parameters=options.flag("find_unused_parameters", find_unused_parameters),
        replica_sync=parse_mode(replica_sync),
        ignored=fsdp1.ignored(ignored_modules, ignored_states),
        tensor_plan=options.tensor_plan(tensor_parallel_plan, mesh.tensor_size),
        buffer_sync=ddp.buffer_sync(ddp_arguments),
    )
    return Settings(
        mesh=mesh,
        sharding=sharding,
        mixed_precision=options.mixed_precision(mixed_precision),
        state_dict_type=options.state_dict_type(state_dict_type),
        async_save=options.flag("async_save", async_save),
        weights_only=None if weights_only is None else options.flag("weights_only", weights_only),
        pretrained=options.pretrained(pretrained),
        param_init_fn=param_init_fn,
        timeout=options.duration("timeout", timeout),
        stuck_exit_delay=options.duration("stuck_exit_delay", stuck_exit_delay),
        process_group_backend=process_group_backend,
        start_method=options.start_method(start_method),
        unshard_after_run=options.unshard_after_run(unshard_after_run),
        optimizer_layout=options.optimizer_layout(optimizer_layout),
    )


def settings_from(
    parse: Callable[P, Settings],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, P], None]]:
    """Decorates an ``__init__(self, settings, *, ...)``, so that it takes the arguments of ``parse`` for ``settings``.

    The method's own keyword arguments are those whose names or types belong to one Lightning package. The result has
    the joined signature, which ``help()`` and LightningCLI read.
    """

    def decorate(init: Callable[..., None]) -> Callable[Concatenate[Any, P], None]:
        instance, _settings, *own = inspect.signature(init).parameters.values()
        *common, rest = inspect.signature(parse).parameters.values()
        parameters = [*common, *own, rest.replace(annotation=Unpack[ddp.DDPArguments])]

        @functools.wraps(init)
        def init_with_arguments(self: object, /, *args: P.args, **kwargs: P.kwargs) -> None:
            own_arguments = {each.name: kwargs.pop(each.name) for each in own if each.name in kwargs}
            init(self, parse(*args, **kwargs), **own_arguments)

        vars(init_with_arguments)["__signature__"] = inspect.Signature([instance, *parameters], return_annotation=None)
        init_with_arguments.__annotations__ = {each.name: each.annotation for each in parameters} | {"return": None}
        return init_with_arguments

    return decorate
