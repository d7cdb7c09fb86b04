"""Where Lightning has no hook for us. `support/patch_table.py` has the reason for each patch.

`assumptions.py` states what these patches expect of Lightning's loops.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint, throughput_monitor
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.plugins import Precision
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.runtime import Lease, shared
from lightning_hsdp.support.messages import RIGHT_IMPORTS
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.trainer import internals
from lightning_hsdp.trainer.job import TrainerJob
from lightning_hsdp.trainer.last import CheckpointSearch, DefersCheckpointSearch, needs_search
from lightning_hsdp.trainer.last_round import LastRound
from lightning_hsdp.trainer.precision import HSDPPrecision
from lightning_hsdp.trainer.preemption import STOP, note_signal

# For as long as a strategy or a callback of ours exists


@shared
def before_set_up(patches: Patches) -> None:
    """These decisions come before any of the strategy's hooks. They are unchanged for other strategies."""
    patches.wrap(_AcceleratorConnector, "_AcceleratorConnector._check_and_init_precision", _choose_precision)
    patches.wrap(_CheckpointConnector, "_CheckpointConnector._parse_ckpt_path", _parse_or_defer_path)
    requeue_path = property(partial(_hide_requeue_path, vars(_CheckpointConnector)["_hpc_resume_path"]))
    patches.replace(_CheckpointConnector, "_CheckpointConnector._hpc_resume_path", requeue_path)


def _choose_precision(
    original: Callable[[_AcceleratorConnector], Precision], connector: _AcceleratorConnector
) -> Precision:
    if isinstance(connector.strategy, BaseStrategy) and connector._precision_plugin_flag is None:
        return HSDPPrecision(connector._precision_flag)
    return original(connector)


def _parse_or_defer_path(
    original: Callable[..., str | None],
    connector: _CheckpointConnector,
    state_fn: TrainerFn,
    ckpt_path: object,
    *args: Any,
    **kwargs: Any,
) -> str | None:
    """A search is left with the strategy, for `_search_then_resume`. Until then, Lightning has no path."""
    parse = partial(original, connector, state_fn, ckpt_path, *args, **kwargs)
    strategy = connector.trainer.strategy
    if not isinstance(strategy, DefersCheckpointSearch):
        return parse()
    if needs_search(connector.trainer, ckpt_path):
        strategy.checkpoint_search = CheckpointSearch(connector.trainer, ckpt_path, fallback=parse)
        return None
    strategy.checkpoint_search = None  # A run may have failed before its search.
    return parse()


def _hide_requeue_path(original: property, connector: _CheckpointConnector) -> str | None:
    if isinstance(connector.trainer.strategy, DefersCheckpointSearch):
        return None
    return original.__get__(connector)


@shared
def callback_check(patches: Patches) -> None:
    """Makes this Lightning package's Trainer refuse our callbacks for the other one."""
    patches.wrap(_CallbackConnector, "_CallbackConnector.on_trainer_init", _check_callbacks)


def lease_callback_checks() -> list[Lease[None]]:
    """For a callback, which may be given to the Trainer of either package. This file is loaded once for each."""
    copies = ("lightning_hsdp.trainer.patches", "lightning_hsdp.pytorch_lightning.trainer.patches")
    return [sys.modules[name].callback_check.lease() for name in copies if name in sys.modules]


def _check_callbacks(
    original: Callable[..., None], connector: _CallbackConnector, callbacks: object, *args: Any, **kwargs: Any
) -> None:
    given = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in given:
        if type(callback).__module__.startswith("lightning_hsdp.") and not isinstance(callback, Callback):
            raise TypeError(f"`{type(callback).__name__}` is for another Lightning package. {RIGHT_IMPORTS}")
    original(connector, callbacks, *args, **kwargs)


# For one run


def install(trainer: Trainer, job: TrainerJob) -> None:
    """Patch the Trainer for one run. The last act of its teardown undoes that."""
    _patch_checkpoints(trainer, job, job.patches)
    _patch_training_loop(trainer, job, job.patches)
    _patch_evaluation_loops(trainer, job, job.patches)
    if job.topology.shares_batches:
        _patch_for_shared_batches(trainer, job, job.patches)
    if job.link.local_sgd:
        _finish_last_round_in_time(trainer, job.last_round, job.patches)
    _patch_ending(trainer, job, job.patches)
    job.patches.wrap(throughput_monitor, "throughput_monitor._plugin_to_compute_dtype", _compute_dtype)


def _patch_checkpoints(trainer: Trainer, job: TrainerJob, patches: Patches) -> None:
    resume_start = partial(_search_then_resume, trainer, job)
    patches.wrap(trainer._checkpoint_connector, "_CheckpointConnector.resume_start", resume_start)
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint):
            patches.replace(callback, "ModelCheckpoint._link_checkpoint", job.saving.link)
            patches.replace(callback, "ModelCheckpoint.file_exists", job.saving.file_exists)


def _search_then_resume(
    trainer: Trainer,
    job: TrainerJob,
    original: Callable[..., None],
    checkpoint_path: object = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """The original goes on to the strategy's ``load_checkpoint``."""
    strategy = trainer.strategy
    assert isinstance(strategy, DefersCheckpointSearch)
    search = strategy.checkpoint_search
    strategy.checkpoint_search = None
    if search is not None and checkpoint_path is None:
        checkpoint_path = search.run(job)
    original(checkpoint_path, *args, **kwargs)


def _patch_training_loop(trainer: Trainer, job: TrainerJob, patches: Patches) -> None:
    """The patches are listed in the order in which a ``fit`` reaches them."""
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop
    patches.wrap(fit_loop, "_FitLoop.setup_data", job.resume.set_up_loaders)
    patches.after(fit_loop, "_FitLoop._load_combined_loader_states", job.resume.before_loaders_start)
    patches.wrap(epoch_loop, "_TrainingEpochLoop.on_run_start", job.resume.start_epoch)
    patches.replace(epoch_loop, "_TrainingEpochLoop._broadcast_sigterm_tensor", job.resume.before_fetch)
    patches.after(epoch_loop, "_TrainingEpochLoop.on_advance_end", job.end_batch)
    patches.wrap(fit_loop, "_FitLoop.on_advance_end", job.end_epoch)


def _patch_evaluation_loops(trainer: Trainer, job: TrainerJob, patches: Patches) -> None:
    validation_in_fit = trainer.fit_loop.epoch_loop.val_loop
    patches.after(validation_in_fit, "_EvaluationLoop.on_run_start", job.share_buffers)
    for loop in (validation_in_fit, trainer.validate_loop, trainer.test_loop):
        patches.before(loop, "_EvaluationLoop._store_dataloader_outputs", job.end_evaluation)
    patches.before(trainer.predict_loop, "_PredictionLoop.on_run_end", job.end_prediction)


def _patch_for_shared_batches(trainer: Trainer, job: TrainerJob, patches: Patches) -> None:
    for target in ("_DataFetcher.__iter__", "_DataFetcher.__next__"):
        patches.wrap(_DataFetcher, target, partial(_fetch_alike, trainer, job))
    for callback in internals.callbacks(trainer):
        if job.repeats_another_rank and isinstance(callback, BasePredictionWriter):
            patches.replace(callback, "BasePredictionWriter.on_predict_batch_end", lambda *_, **__: None)


def _patch_ending(trainer: Trainer, job: TrainerJob, patches: Patches) -> None:
    patches.replace(trainer._signal_connector, "_SignalConnector._sigterm_notifier_fn", partial(note_signal, STOP))
    patches.after(trainer._signal_connector, "_SignalConnector.teardown", patches.close)
    patches.wrap(call, "call._interrupt", partial(_interrupt, trainer, job))


def _finish_last_round_in_time(trainer: Trainer, last_round: LastRound, patches: Patches) -> None:
    fit = trainer.fit_loop
    epoch = fit.epoch_loop
    for loop in (epoch.automatic_optimization, epoch.manual_optimization):
        patches.before(loop, "_OptimizationLoop.run", last_round.before_batch)
        patches.after(loop, "_OptimizationLoop.run", last_round.after_batch)
    patches.before(epoch.val_loop, "_EvaluationLoop.run", last_round.before_validation)
    patches.before(fit, "_FitLoop.on_advance_end", last_round.before_epoch_end)
    patches.before(trainer._checkpoint_connector, "_CheckpointConnector.dump_checkpoint", last_round.before_save)
    patches.before(fit, "_FitLoop.on_run_end", last_round.before_train_end)


def _fetch_alike(
    trainer: Trainer, job: TrainerJob, original: Callable[[_DataFetcher], object], fetcher: _DataFetcher
) -> object:
    """Another Trainer may be running in a callback, on one rank."""
    fit = trainer.fit_loop
    loops = fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop
    # An evaluation or a prediction keeps its fetcher only once it has started it.
    if any(fetcher._combined_loader is loop._combined_loader for loop in loops):
        job.inputs.before_drawing("loads a batch")
    return original(fetcher)


def _interrupt(
    own: Trainer, job: TrainerJob, original: Callable[..., None], trainer: Trainer, error: BaseException
) -> None:
    """If an ``on_exception`` hook raises, still tell the other ranks and tear down."""
    try:
        original(trainer, error)
    except BaseException:
        if trainer is own:
            with job.patches:
                if not job.saving.has_failed:
                    job.fail(error)
                trainer._teardown()
        raise


def support_manual_optimization(model: ShardedModel, patches: Patches) -> None:
    """A manual step may toggle and zero gradients while modules have gathered copies of the parameters."""
    patches.after(model.module, "LightningModule.toggle_optimizer", model.pass_on_freezing)
    patches.after(model.module, "LightningModule.untoggle_optimizer", model.pass_on_freezing)
    for module in model.module.modules():
        if type(module).zero_grad is nn.Module.zero_grad:
            patches.replace(module, "Module.zero_grad", partial(model.zero_grad, module))


def _compute_dtype(original: Callable[[Precision], torch.dtype], plugin: Precision) -> torch.dtype:
    return plugin.dtypes.compute if isinstance(plugin, HSDPPrecision) else original(plugin)
