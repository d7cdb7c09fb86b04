"""``HSDPStrategy`` for Fabric: its hooks, in the order that a script calls them."""

import copy
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch
from lightning.fabric.accelerators import Accelerator
from lightning.fabric.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy, ParallelStrategy, Strategy
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from typing_extensions import override

from lightning_hsdp.arguments import parse_arguments, settings_from
from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.checkpoint.optimizers import accept_whole_state, put_shards_in
from lightning_hsdp.config.settings import Settings
from lightning_hsdp.engine import step
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol.labels import LOADING
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.engine.summary import describe
from lightning_hsdp.engine.unsharding import unsharded
from lightning_hsdp.fabric import checkpoints, internals, names, process
from lightning_hsdp.fabric.checkpoints import full_tensors
from lightning_hsdp.fabric.matching import OptionMatcher
from lightning_hsdp.fabric.module import AFTER_TEARDOWN, ShardedModuleWrapper, modules_reached_by
from lightning_hsdp.fabric.precision import HSDPPrecision
from lightning_hsdp.job import Job
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.optim.state import parameters
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.support.libraries import is_original
from lightning_hsdp.support.messages import listed, rank_zero_info, rank_zero_warn
from lightning_hsdp.support.patches import Patches, temporarily
from lightning_hsdp.weights.init.initialization import Initialization
from lightning_hsdp.weights.replaced import ReplacedTensor
from lightning_hsdp.weights.slots import plain_name

_Path = str | os.PathLike[str]


class HSDPStrategy(BaseStrategy, DDPStrategy):
    """Shard each model inside each group of ``shard_size`` ranks, and replicate it across the groups.

    The arguments are those of ``lightning_hsdp.HSDPStrategy``, with Fabric's ``precision`` in place of
    ``precision_plugin``.
    """

    _NOT_COPIED = ("_job", "_launch", "_matcher", "_modules", "_optimizers")
    _CHILD_LAUNCHER = internals.FabricLauncher
    # None before `fabric.launch()`, and after `teardown`.
    _launch: process.Launch | None = None

    @settings_from(parse_arguments)
    def __init__(
        self,
        settings: Settings,
        *,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision: Precision | None = None,
    ) -> None:
        super().__init__(
            settings,
            accelerator=accelerator,
            parallel_devices=parallel_devices,
            cluster_environment=cluster_environment,
            checkpoint_io=checkpoint_io,
            precision=precision,
        )
        if settings.unshard_after_run is True:
            rank_zero_warn(
                "`unshard_after_run=True` has no effect under Fabric, whose run has no end. Use `full_state_dict`."
            )
        self._backward_sync_control = internals.AccumulationControl()
        # Whether we are in an optimizer step, or loading an optimizer's state.
        self._owns_optimizer = False

    def __getstate__(self) -> dict[str, Any]:
        """After the launch, a copy has no use for what was recorded of the models."""
        state = super().__getstate__()
        if self._job is not None:
            state["initialization"] = Initialization(self.settings.param_init_fn, self.settings.pretrained)
        return state

    @property
    def precision(self) -> HSDPPrecision:
        """The ``HSDPPrecision`` in use. One of Fabric's plain plugins is converted when it is set."""
        return self._precision or HSDPPrecision()  # type: ignore[return-value]

    @precision.setter
    def precision(self, plugin: Precision | None) -> None:
        self._precision = None if plugin is None else HSDPPrecision.replacing(plugin)

    # Launching

    @override
    def setup_environment(self) -> None:
        """Connect the ranks, build the mesh and install the process's hooks."""
        if self._launch is not None:  # `launch` has been called again.
            return
        names.check_version()
        ParallelStrategy.setup_environment(self)
        self._set_world_ranks()
        self._connect()

    @override
    def _start_job(self) -> None:
        self._job = Job(self, self.precision, interrupted=lambda: False)
        self._matcher = OptionMatcher()
        # Weakly, so that a model which the script has dropped is freed.
        self._modules: WeakValueDictionary[int, ShardedModuleWrapper] = WeakValueDictionary()
        self._optimizers: WeakKeyDictionary[ShardedModel, WeakSet[Optimizer]] = WeakKeyDictionary()
        self._count = 0
        self.initialization.await_model(True)  # A script may set up another model until `teardown`.
        self._launch = process.start(self)

    def _refuse_after_teardown(self) -> None:
        if self._job is not None and self._launch is None:
            raise RuntimeError(AFTER_TEARDOWN)

    # Setting up

    @contextmanager
    @override
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Build on the host, or with ``empty_init`` on the meta device: a full model may not fit on the accelerator."""
        with self._building_model(empty_init, self.precision.module_init_context):
            yield

    @override
    def module_to_device(self, module: nn.Module) -> None:
        """Move a module that is not sharded. Sharding moves the others, a unit at a time."""
        is_sharded = any(ShardedModel.of(each) for each in module.modules())
        if module is not self.precision.setting_up and not is_sharded:
            super().module_to_device(module)

    @override
    def setup_module(self, module: nn.Module) -> ShardedModuleWrapper:  # type: ignore[override]
        """Shard a module in place, and return the wrapper through which Fabric calls it."""
        self.precision.setting_up = None
        self._refuse_after_teardown()
        self._wait_for_all_ranks("`fabric.setup`")
        known = {key for model in self._models() if model.module is not module for key in model.names}
        if shared := [name for name, p in module.named_parameters() if id(p) in known or isinstance(p, ReplacedTensor)]:
            raise ValueError(
                f"These parameters belong to a model that has already been set up: {listed(shared, 3)}."
                " Put models that share weights into one `nn.Module`, and set that up."
            )
        self._count += 1
        pretrained = self._matcher.pretrained_for(module, self.settings.pretrained, is_first=self._count == 1)
        initialization = replace(self.initialization, pretrained=self.topology.world.first(pretrained))
        model = self.job.shard(module, self._matcher.options_for(module, self.job.options), initialization)
        rank_zero_info(describe(model))
        internals.set_device_mesh(module, self.device_mesh)
        wrapper = ShardedModuleWrapper(model, self._count, self.job, self._matcher.check)
        self._modules[self._count] = wrapper
        return wrapper

    @override
    def process_dataloader(self, dataloader: DataLoader) -> DataLoader:
        """Seed the workers alike on ranks that share a batch. Fabric has seeded them by the global rank."""
        if getattr(dataloader.worker_init_fn, "func", None) is pl_worker_init_function:
            seed_worker = partial(pl_worker_init_function, rank=self.topology.data_parallel.rank)
            # Like Fabric's own function, it stays for as long as the loader.
            Patches().replace(dataloader, "DataLoader.worker_init_fn", seed_worker)
        return dataloader

    def _models(self, optimizer: Optimizer | None = None) -> list[ShardedModel]:
        """All of them, or those that an optimizer trains."""
        models = dict.fromkeys(module.model for module in self._modules.values())
        return [m for m in models if optimizer is None or any(id(param) in m.names for param in parameters(optimizer))]

    @override
    def setup_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Point an optimizer at the shards, and choose its layout. It may have been built before sharding."""
        self._refuse_after_teardown()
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
            handle = optimizer.register_load_state_dict_pre_hook(self._lay_out_state)
            self.job.patches.undo_with("Optimizer.register_load_state_dict_pre_hook", handle.remove)
        return optimizer

    def _runner_for(self, optimizer: Optimizer) -> OptimizerRunner:
        """Its patch is never undone, since the job would then keep an optimizer alive that the script has dropped."""
        return self.job.runner_for(optimizer, Patches())

    def _lay_out_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        return None if self._owns_optimizer else accept_whole_state(optimizer, saved)

    # Training

    @override
    def backward(self, tensor: Tensor, module: nn.Module | None, *args: Any, **kwargs: Any) -> None:
        """Run backward through the models that the loss comes from, unsharding each unit in turn."""
        self._refuse_after_teardown()
        modules = list(self._modules.values())
        if self._count > 1:
            modules = modules_reached_by(tensor, modules, self.job)
        for each in modules:
            each.trains_in_eval = not each.module.training
        models = list(dict.fromkeys(each.model for each in modules))
        run = super().backward
        hooks = self.precision.pre_backward, self.precision.backward, self.precision.post_backward
        is_plain = is_original(run, Strategy.__module__) and all(is_original(h, Precision.__module__) for h in hooks)
        has_hooks = bool(args or kwargs) or not is_plain
        loss = self.precision.scale(tensor)
        step.backward(models, self.precision, loss, lambda loss: run(loss, module, *args, **kwargs), has_hooks)

    def _is_outdated(self, optimizer: Optimizer) -> bool:
        """Whether it was set up before its model, or has been given more parameters since."""
        is_new = any(optimizer not in self._optimizers.get(model, ()) for model in self._models(optimizer))
        return is_new or any(isinstance(param, ReplacedTensor) for param in parameters(optimizer))

    def _trained_by(self, optimizer: Optimizer) -> list[ShardedModel]:
        self._refuse_after_teardown()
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
        """Clip the optimizer's gradients by their norm over all shards, and return that norm from before clipping."""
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
        """Clamp each of the optimizer's gradients to at most ``clip_val`` in size."""
        self._prepare_clipping(optimizer)
        self.precision.clip_grad_by_value(optimizer, clip_val)

    def _prepare_clipping(self, optimizer: Optimizer) -> None:
        for model in self._trained_by(optimizer):
            model.finish_reductions()
        self.precision.unscale_gradients(optimizer)

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """Finish the gradient reductions, and step the optimizer in its layout."""
        models = self._trained_by(optimizer)
        closure = kwargs.pop("closure", None)

        def update(prepare: Callable[[], Any]) -> Any:
            if closure is not None:
                return self.precision.optimizer_step(optimizer, closure=prepare, **kwargs)
            prepare()  # Outside the Trainer, an optimizer need not take a closure.
            return self.precision.optimizer_step(optimizer, **kwargs)

        runner = self._runner_for(optimizer)
        with temporarily(self, "_owns_optimizer", True):
            result = step.optimizer_step(models, self.precision, runner, closure or (lambda: None), update)
        for model in models:  # An evaluation may follow, with no barrier before it.
            model.buffers.note_step()
            model.buffers.share()
        return result

    def refuse_foreign_step(self, optimizer: Optimizer) -> None:
        """Raise if an optimizer of a sharded model is stepped without Fabric's wrapper. A global hook calls this."""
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
        """A context in which all models have their full weights, in their stored dtype.

        Every rank must enter it. Edits to the weights are kept.
        """
        self._wait_for_all_ranks("`unsharded()`")
        with ExitStack() as stack:
            for model in self._models():
                stack.enter_context(unsharded(model))
            yield

    @override
    def all_reduce(
        self, tensor: Any, group: ProcessGroup | None = None, reduce_op: ReduceOp | str | None = "mean"
    ) -> Any:
        """All-reduce a tensor over ``group``, which by default has one rank for each batch."""
        self._wait_before_reducing(tensor, group)
        return super().all_reduce(tensor, self._reduction_group(group), reduce_op)

    # Saving and loading

    def _reshard_all(self) -> None:
        for model in self._models():
            if model.phase is Phase.UNSHARDED:
                raise RuntimeError("A checkpoint cannot be used inside `strategy.unsharded()`. Do so after the block.")
            model.reshard()

    def full_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """Return a model's full weights on the host of every rank. Every rank must call it."""
        self._wait_for_all_ranks("`full_state_dict()`")
        self._reshard_all()
        return {plain_name(key): value for key, value in copy.deepcopy(full_tensors(module.state_dict())).items()}

    @override
    def save_checkpoint(
        self,
        path: _Path,
        state: dict[str, Any],
        storage_options: object = None,
        filter: checkpoints.Filters | None = None,
    ) -> None:
        """Write a checkpoint in the form that ``state_dict_type`` names. Every rank must call it."""
        plugin = self._plugin(storage_options)
        self.job.barriers.before_save(any(model.is_in_training_batch for model in self._models()))
        self._reshard_all()
        checkpoints.save(self.job, os.fspath(path), state, filter or {}, plugin)
        if self._launch is None:  # After `teardown`, nothing would wait for it when the script ends.
            self.wait_for_saves()

    @override
    def load_checkpoint(
        self, path: _Path, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a checkpoint into ``state``, on any mesh, and return its other entries. Every rank must call it."""
        if self._job is None:
            return checkpoints.load_without_ranks(os.fspath(path), state, weights_only, self._plugin())
        self._wait_for_all_ranks(LOADING)
        self._reshard_all()
        with temporarily(self, "_owns_optimizer", not isinstance(state, Optimizer)):
            return checkpoints.load(self.job, os.fspath(path), state, strict, weights_only, self._plugin())

    def wait_for_saves(self) -> None:
        """With ``async_save``, wait until this rank's checkpoints are committed, and raise if one has failed."""
        if self._job is not None:
            self._job.checkpoints.saver.wait()

    # Ending

    @override
    def teardown(self) -> None:
        """Wait for saves, end the run, and remove the strategy's hooks from the process. Every rank must call it.

        Fabric never calls this, and a script need not: the run otherwise ends with the process. Afterwards, models
        can still be evaluated, saved and read by all ranks together. Training needs a new ``fabric.launch()`` and
        ``fabric.setup``.

        While an exception is being handled, as in a ``finally`` block, it only waits for saves. The other ranks may
        not get here, and the hooks must still tell them of the failure.
        """
        self.wait_for_saves()
        if self._launch is not None and sys.exc_info()[1] is None:
            process.end(self._launch, self.job)
            self._launch = None
            self.initialization.await_model(False)
            for wrapper in self._modules.values():
                wrapper.end_training()
        super().teardown()


def _warn_of_rounds_in_a_batch(mode: object, optimizers: int) -> None:
    """Fabric does not say where a batch ends."""
    if isinstance(mode, DiLoCo) and (mode.every % optimizers or mode.delay % optimizers):
        rank_zero_warn(
            f"This model has {optimizers} optimizers, so DiLoCo may change all of its weights between two of their steps. A backward through an earlier forward would then be wrong."
            f" Make `every` ({mode.every}) and `delay` ({mode.delay}) multiples of the optimizer steps in a batch."
        )


HSDPStrategy.register_strategies(STRATEGY_REGISTRY)
