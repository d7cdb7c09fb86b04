"""Where Lightning has no hook for us. `support/patches.py` has the reason for each patch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint, throughput_monitor
from lightning.pytorch.core import saving
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch import nn

from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.support.messages import RIGHT_IMPORTS
from lightning_hsdp.support.patches import PERMANENT, Patches
from lightning_hsdp.trainer import last
from lightning_hsdp.trainer.job import TrainerJob
from lightning_hsdp.trainer.last_round import LastRound
from lightning_hsdp.trainer.precision import HSDPPrecision
from lightning_hsdp.trainer.preemption import STOP, note_signal
from lightning_hsdp.weights.init.initialization import building_on_host


def install(trainer: Trainer, run: TrainerJob) -> None:
    """For one run. The last act of the Trainer's teardown undoes them."""
    patches, resume, fit, epoch = run.patches, run.resume, trainer.fit_loop, trainer.fit_loop.epoch_loop
    patches.wrap(throughput_monitor, "throughput_monitor._plugin_to_compute_dtype", _compute_dtype)
    patches.wrap(trainer._checkpoint_connector, "_CheckpointConnector.resume_start", _search_then_resume)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            patches.replace(callback, "ModelCheckpoint._link_checkpoint", run.saving.link)
            patches.replace(callback, "ModelCheckpoint.file_exists", run.saving.file_exists)
    patches.wrap(fit, "_FitLoop.setup_data", resume.set_up_loaders)
    patches.after(fit, "_FitLoop._load_combined_loader_states", resume.before_loaders_start)
    patches.wrap(fit, "_FitLoop.on_advance_end", run.end_epoch)
    patches.wrap(epoch, "_TrainingEpochLoop.on_run_start", resume.start_epoch)
    patches.replace(epoch, "_TrainingEpochLoop._broadcast_sigterm_tensor", resume.before_fetch)
    patches.after(epoch, "_TrainingEpochLoop.on_advance_end", run.end_batch)
    for loop in (epoch.val_loop, trainer.validate_loop, trainer.test_loop):
        patches.before(loop, "_EvaluationLoop._store_dataloader_outputs", run.end_evaluation)
    patches.after(epoch.val_loop, "_EvaluationLoop.on_run_start", run.share_buffers)
    patches.before(trainer.predict_loop, "_PredictionLoop.on_run_end", run.end_prediction)
    for callback in trainer.callbacks if run.repeats_another_rank else ():  # type: ignore[attr-defined]
        if isinstance(callback, BasePredictionWriter):
            patches.replace(callback, "BasePredictionWriter.on_predict_batch_end", lambda *_, **__: None)
    for target in ("_DataFetcher.__iter__", "_DataFetcher.__next__") if run.topology.shares_batches else ():
        patches.wrap(_DataFetcher, target, partial(_fetch_alike, trainer, run))
    if run.link.local_sgd:
        _finish_last_round_in_time(trainer, run.last_round, patches)
    patches.replace(trainer._signal_connector, "_SignalConnector._sigterm_notifier_fn", partial(note_signal, STOP))
    patches.after(trainer._signal_connector, "_SignalConnector.teardown", patches.close)
    patches.wrap(call, "call._interrupt", partial(_interrupt, trainer, run))


def _finish_last_round_in_time(trainer: Trainer, last_round: LastRound, patches: Patches) -> None:
    fit, epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for loop in (epoch.automatic_optimization, epoch.manual_optimization):
        patches.before(loop, "_OptimizationLoop.run", last_round.before_batch)
        patches.after(loop, "_OptimizationLoop.run", last_round.after_batch)
    patches.before(epoch.val_loop, "_EvaluationLoop.run", last_round.before_validation)
    patches.before(fit, "_FitLoop.on_advance_end", last_round.before_epoch_end)
    patches.before(trainer._checkpoint_connector, "_CheckpointConnector.dump_checkpoint", last_round.before_save)
    patches.before(fit, "_FitLoop.on_run_end", last_round.before_train_end)


def _fetch_alike(trainer: Trainer, run: TrainerJob, original: Callable[[Any], Any], fetcher: _DataFetcher) -> Any:
    """Another Trainer may be running in a callback, on one rank."""
    fit = trainer.fit_loop
    loops = fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    # An evaluation or a prediction keeps its fetcher only once it has started it.
    if any(fetcher._combined_loader is loop._combined_loader for loop in loops):
        run.inputs.before_drawing("loads a batch")
    return original(fetcher)


def _interrupt(
    own: Trainer, run: TrainerJob, original: Callable[..., None], trainer: Trainer, error: BaseException
) -> None:
    try:
        original(trainer, error)
    except BaseException:
        if trainer is own:
            with run.patches:
                if not run.saving.has_failed:
                    run.fail(error)
                trainer._teardown()
        raise


def support_manual_optimization(model: ShardedModel, patches: Patches) -> None:
    """A manual step may toggle and zero gradients while modules hold gathered copies of the parameters."""
    patches.after(model.module, "LightningModule.toggle_optimizer", model.pass_on_freezing)
    patches.after(model.module, "LightningModule.untoggle_optimizer", model.pass_on_freezing)
    for module in model.module.modules():
        if type(module).zero_grad is nn.Module.zero_grad:
            patches.replace(module, "Module.zero_grad", partial(model.zero_grad, module))


def _compute_dtype(original: Callable[[Any], torch.dtype], plugin: Any) -> torch.dtype:
    return plugin.dtypes.compute if isinstance(plugin, HSDPPrecision) else original(plugin)


def _search_then_resume(original: Callable[..., None], checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
    original(checkpoint_path() if isinstance(checkpoint_path, partial) else checkpoint_path, *args, **kwargs)


def install_on_import() -> None:
    """These decisions come before any of the strategy's hooks. They are unchanged for other strategies."""
    requeue_path: Any = _CheckpointConnector._hpc_resume_path

    def precision(original: Callable[[Any], Any], connector: Any) -> Any:
        is_ours = isinstance(connector.strategy, BaseStrategy) and connector._precision_plugin_flag is None
        return HSDPPrecision(connector._precision_flag) if is_ours else original(connector)

    def check_callbacks(
        original: Callable[..., None], connector: Any, callbacks: Any, *args: Any, **kwargs: Any
    ) -> None:
        for callback in callbacks if isinstance(callbacks, list | tuple) else [callbacks]:
            if type(callback).__module__.startswith("lightning_hsdp.") and not isinstance(callback, Callback):
                raise TypeError(f"`{type(callback).__name__}` is for another Lightning package. {RIGHT_IMPORTS}")
        original(connector, callbacks, *args, **kwargs)

    def path(original: Callable[..., Any], connector: Any, fn: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of a path that takes a search, the search itself. It runs once the ranks have connected."""
        trainer, by_lightning = connector.trainer, partial(original, connector, fn, given, *args, **kwargs)
        is_ours = isinstance(trainer.strategy, BaseStrategy) and last.needs_search(trainer, given)
        return partial(last.search, trainer, given, by_lightning) if is_ours else by_lightning()

    def requeue(connector: Any) -> str | None:
        return None if isinstance(connector.trainer.strategy, BaseStrategy) else requeue_path.fget(connector)

    def load_module(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with building_on_host():
            return original(*args, **kwargs)

    PERMANENT.wrap(saving, "saving._load_state", load_module)
    PERMANENT.wrap(_AcceleratorConnector, "_AcceleratorConnector._check_and_init_precision", precision)
    PERMANENT.wrap(_CallbackConnector, "_CallbackConnector.on_trainer_init", check_callbacks)
    PERMANENT.wrap(_CheckpointConnector, "_CheckpointConnector._parse_ckpt_path", path)
    PERMANENT.replace(_CheckpointConnector, "_CheckpointConnector._hpc_resume_path", property(requeue))
