"""``HSDPStrategy`` for Fabric: its hooks, in the order that a script calls them."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy, ParallelStrategy
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import (
    BackwardPrefetch,
    CPUOffload,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    StateDictType,
)
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import Unpack, override

from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.checkpoint.optimizers import accept_whole_state, put_shards_in
from lightning_hsdp.config.ddp import DDPArguments
from lightning_hsdp.config.options import DEFAULT_TIMEOUT, Policy, TensorPlan
from lightning_hsdp.config.settings import GroupPair, Settings
from lightning_hsdp.engine import step
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol.labels import LOADING
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.engine.summary import describe
from lightning_hsdp.engine.unsharding import unsharded
from lightning_hsdp.fabric import checkpoints, internals, process
from lightning_hsdp.fabric.checkpoints import full_tensors
from lightning_hsdp.fabric.matching import OptionMatcher
from lightning_hsdp.fabric.module import ShardedModuleWrapper, modules_reached_by
from lightning_hsdp.fabric.precision import HSDPPrecision
from lightning_hsdp.job import Job
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.optim.state import parameters
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.modes import parse_mode
from lightning_hsdp.support.messages import listed, rank_zero_info, rank_zero_warn
from lightning_hsdp.support.patches import Patches, temporarily
from lightning_hsdp.weights.init.initialization import Initialization, empty_init_if
from lightning_hsdp.weights.replaced import ReplacedTensor
from lightning_hsdp.weights.slots import plain_name

_Path = str | os.PathLike[str]


class HSDPStrategy(BaseStrategy, DDPStrategy):
    """Shard each model inside each group of ``shard_size`` ranks, and replicate it across the groups.

    The arguments are those of ``lightning_hsdp.HSDPStrategy``.
    """

    _NOT_COPIED = ("_job", "_matcher", "_modules", "_optimizers")

    def __init__(
        self,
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
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
        **ddp_arguments: Unpack[DDPArguments],
    ) -> None:
        self.settings = Settings.parse(locals(), parse_mode(replica_sync))
        super().__init__(
            accelerator,
            parallel_devices,
            cluster_environment,
            checkpoint_io,
            precision,
            process_group_backend,
            self.settings.timeout,
        )
        if unshard_after_run is True:
            rank_zero_warn(
                "`unshard_after_run=True` has no effect under Fabric, whose run has no end. Use `full_state_dict`."
            )
        self._backward_sync_control = internals.AccumulationControl()
        self._initialization = Initialization(self.settings.param_init_fn, self.settings.pretrained)
        # Whether we are in an optimizer step, or loading an optimizer's state.
        self._owns_optimizer = False

    def __getstate__(self) -> dict[str, Any]:
        """After the launch, a copy has no use for what was recorded of the models."""
        initialization = (
            self._initialization
            if self._job is None
            else Initialization(self.settings.param_init_fn, self.settings.pretrained)
        )
        return super().__getstate__() | {"_initialization": initialization}

    @property
    def precision(self) -> HSDPPrecision:
        return self._precision or HSDPPrecision()  # type: ignore[return-value]

    @precision.setter
    def precision(self, plugin: Precision | None) -> None:
        self._precision = plugin and HSDPPrecision.replacing(plugin)

    # Launching

    @override
    def _configure_launcher(self) -> None:
        super()._configure_launcher()
        if self.settings.start_method != "popen":
            self._launcher = internals.FabricLauncher(self, self.settings.start_method)  # type: ignore[arg-type]
        self._check_start_method()

    @override
    def setup_environment(self) -> None:
        if self._job is not None:  # `launch` has been called again.
            return
        ParallelStrategy.setup_environment(self)
        self._set_world_ranks()
        self._process_group_backend = self._get_process_group_backend()
        self._job = Job(self, self.precision, interrupted=lambda: False)
        self._matcher = OptionMatcher()
        # Weakly, so that a model which the script has dropped is freed.
        self._modules: WeakValueDictionary[int, ShardedModuleWrapper] = WeakValueDictionary()
        self._optimizers: WeakKeyDictionary[ShardedModel, WeakSet[Optimizer]] = WeakKeyDictionary()
        self._count = 0
        process.watch(self)
        self.topology.touch_groups()

    # Setting up

    @contextmanager
    @override
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """On the host, or with ``empty_init`` on the meta device: a whole model may not fit on the accelerator."""
        with self._initialization.building(), empty_init_if(empty_init), self.precision.module_init_context():
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        is_sharded = any(ShardedModel.of(each) for each in module.modules())
        if module is not self.precision.setting_up and not is_sharded:
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> ShardedModuleWrapper:  # type: ignore[override]
        self.precision.setting_up = None
        self._wait_for_all_ranks("`fabric.setup`")
        known = {key for model in self._models() if model.module is not module for key in model.names}
        if shared := [name for name, p in module.named_parameters() if id(p) in known or isinstance(p, ReplacedTensor)]:
            raise ValueError(
                f"These parameters belong to a model that has already been set up: {listed(shared, 3)}."
                " Put models that share weights into one `nn.Module`, and set that up."
            )
        self._count += 1
        pretrained = self._matcher.pretrained_for(module, self.settings.pretrained, is_first=self._count == 1)
        initialization = replace(self._initialization, pretrained=self.topology.world.first(pretrained))
        model = self.job.shard(module, self._matcher.options_for(module, self.job.options), initialization)
        rank_zero_info(describe(model))
        internals.set_device_mesh(module, self.device_mesh)
        self._modules[self._count] = stepped = ShardedModuleWrapper(model, self._count, self.job, self._matcher.check)
        return stepped

    @override
    def process_dataloader(self, dataloader: DataLoader) -> DataLoader:
        """Fabric has seeded its workers by the global rank."""
        if getattr(dataloader.worker_init_fn, "func", None) is pl_worker_init_function:
            dataloader.worker_init_fn = partial(pl_worker_init_function, rank=self.topology.data_parallel.rank)
        return dataloader

    def _models(self, optimizer: Optimizer | None = None) -> list[ShardedModel]:
        """All of them, or those that an optimizer trains."""
        models = dict.fromkeys(module.model for module in self._modules.values())
        return [m for m in models if optimizer is None or any(id(param) in m.names for param in parameters(optimizer))]

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        for model in self._models():
            model.schedule.swapper.swap_in_all_shards()
        by_copy = {key: shard for model in self._models() for key, shard in model.shards_by_copy().items()}
        new = [model for model in self._models() if optimizer not in self._optimizers.get(model, ())]
        put_shards_in(optimizer, by_copy, {key for model in new for key in model.names})
        for model in self._models(optimizer):
            model.add_optimizer(optimizer, self.job.patches)
            self._optimizers.setdefault(model, WeakSet()).add(optimizer)
            _warn_of_rounds_in_a_batch(self.job.link.mode, len(self._optimizers[model]))
        self._runner_for(optimizer)
        with suppress(AttributeError):  # A wrapper around another optimizer may have no hooks.
            optimizer.register_load_state_dict_pre_hook(self._lay_out_state)
        return optimizer

    def _runner_for(self, optimizer: Optimizer) -> OptimizerRunner:
        """Its patch is never undone, since the job would then keep an optimizer alive that the script has dropped."""
        return self.job.runner_for(optimizer, Patches())

    def _lay_out_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        return None if self._owns_optimizer else accept_whole_state(optimizer, saved)

    # Training

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        modules = list(self._modules.values())
        modules = modules_reached_by(tensor, modules, self.job) if self._count > 1 else modules
        for each in modules:
            each.trains_in_eval = not each.module.training
        models = list(dict.fromkeys(each.model for each in modules))
        run = super().backward
        has_hooks = bool(args or kwargs) or type(self.precision) is not HSDPPrecision
        loss = self.precision.scale(tensor)
        step.backward(models, self.precision, loss, lambda loss: run(loss, module, *args, **kwargs), has_hooks)

    def _is_outdated(self, optimizer: Optimizer) -> bool:
        """Whether it was set up before its model, or has been given more parameters since."""
        is_new = any(optimizer not in self._optimizers.get(model, ()) for model in self._models(optimizer))
        return is_new or any(isinstance(param, ReplacedTensor) for param in parameters(optimizer))

    def _trained_by(self, optimizer: Optimizer) -> list[ShardedModel]:
        self.job.coordinator.serve_until_all_arrive()
        if self._is_outdated(optimizer):
            self.setup_optimizer(optimizer)
        return self._models(optimizer)

    @override
    def clip_gradients_norm(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = True,
    ) -> Tensor:
        if not float(norm_type) > 0:
            raise ValueError(f"`norm_type` must be above 0, but is {norm_type!r}.")
        self._prepare_clipping(optimizer)
        norm = self.precision.clip_grad_by_norm(optimizer, max_norm, float(norm_type))
        if error_if_nonfinite and not norm.isfinite():
            raise RuntimeError(
                f"The gradient's norm is {norm.item()}, so it cannot be clipped. To go on all the same, as a loss scaler needs, pass `error_if_nonfinite=False`."
            )
        return norm

    @override
    def clip_gradients_value(self, module: nn.Module, optimizer: Optimizer, clip_val: float) -> None:
        self._prepare_clipping(optimizer)
        self.precision.clip_grad_by_value(optimizer, clip_val)

    def _prepare_clipping(self, optimizer: Optimizer) -> None:
        for model in self._trained_by(optimizer):
            model.finish_reductions()
        self.precision.unscale_gradients(optimizer)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        models, closure = self._trained_by(optimizer), kwargs.pop("closure", None)

        def update(prepare: Callable[[], Any]) -> Any:
            if closure is not None:
                return self.precision.optimizer_step(optimizer, closure=prepare, **kwargs)
            prepare()  # Outside the Trainer, an optimizer need not take a closure.
            return self.precision.optimizer_step(optimizer, **kwargs)

        runner = self._runner_for(optimizer)
        with temporarily(self, "_owns_optimizer", True):
            result = step.optimizer_step(models, self.precision, runner, closure or (lambda: None), update)
        for model in models:  # An evaluation may follow, before which the ranks do not meet.
            model.buffers.note_step()
            model.buffers.share()
        return result

    def refuse_foreign_step(self, optimizer: Optimizer) -> None:
        if not self._owns_optimizer and (self._models(optimizer) or self._is_outdated(optimizer)):
            raise RuntimeError(
                f"This {type(optimizer).__name__} trains a sharded model, so its steps must go through Fabric."
                " Call `optimizer = fabric.setup_optimizers(optimizer)`, and then `step()` on what that returns."
            )

    def finish_round(self) -> None:
        """Under DiLoCo, average the replicas now, as at the end of training. Every rank must call it."""
        self._wait_for_all_ranks("`finish_round()`")
        for model in self._models():
            step.finish_round(model, applies_round=True)

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        """Whole weights in all models, in their stored dtype. Every rank must enter; edits are kept."""
        self._wait_for_all_ranks("`unsharded()`")
        with ExitStack() as stack:
            for model in self._models():
                stack.enter_context(unsharded(model))
            yield

    @override
    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        self._may_reduce(tensor, group)
        return super().all_reduce(tensor, self._reduction_group(group), reduce_op)

    # Saving and loading

    def _put_shards_back(self) -> None:
        for model in self._models():
            if model.phase is Phase.UNSHARDED:
                raise RuntimeError("A checkpoint cannot be used inside `strategy.unsharded()`. Do so after the block.")
            model.reshard()

    def full_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """A model's whole weights on the host of every rank. Every rank must call it."""
        self._wait_for_all_ranks("`full_state_dict()`")
        self._put_shards_back()
        return {plain_name(key): value for key, value in copy.deepcopy(full_tensors(module.state_dict())).items()}

    @override
    def save_checkpoint(
        self, path: _Path, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        plugin = self._plugin(storage_options)
        self.job.barriers.before_save(any(model.is_in_training_batch for model in self._models()))
        self._put_shards_back()
        checkpoints.save(self.job, os.fspath(path), state, filter or {}, plugin)

    @override
    def load_checkpoint(
        self, path: _Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if self._job is None:
            return checkpoints.load_without_ranks(os.fspath(path), state, weights_only, self._plugin())
        self._wait_for_all_ranks(LOADING)
        self._put_shards_back()
        with temporarily(self, "_owns_optimizer", not isinstance(state, Optimizer)):
            return checkpoints.load(self.job, os.fspath(path), state, strict, weights_only, self._plugin())

    def wait_for_saves(self) -> None:
        """With ``async_save``, wait until this rank's checkpoints are committed, and raise if one has failed."""
        if self._job is not None:
            self._job.checkpoints.saver.wait()

    # Ending

    @override
    def teardown(self) -> None:
        self.wait_for_saves()
        super().teardown()


def _warn_of_rounds_in_a_batch(mode: object, optimizers: int) -> None:
    """Fabric does not say where a batch ends."""
    if isinstance(mode, DiLoCo) and (mode.every % optimizers or mode.delay % optimizers):
        rank_zero_warn(
            f"This model has {optimizers} optimizers, so DiLoCo may change all of its weights between two of their steps. A backward through an earlier forward would then be wrong."
            f" Make `every` ({mode.every}) and `delay` ({mode.delay}) multiples of the optimizer steps in a batch."
        )


HSDPStrategy.register_strategies(STRATEGY_REGISTRY)
