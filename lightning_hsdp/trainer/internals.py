"""What the adapter reads from, and writes to, Lightning's private state."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, _set_sampler_epoch
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.core.saving import _load_state
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import move_metrics
from lightning_hsdp.support.patches import temporarily

random_state = _collect_rng_states
set_random_state = _set_rng_states
add_worker_seeding = _auto_add_worker_init_fn
set_sampler_epoch = _set_sampler_epoch
instantiate_from_checkpoint = _load_state


def set_device(root: nn.Module, device: torch.device) -> None:
    """What ``root.to(device)`` would do, apart from moving parameters and buffers."""
    for module in root.modules():
        if isinstance(module, _DeviceDtypeModuleMixin):
            module._device = device
    move_metrics(root, device)


def set_device_mesh(module: LightningModule, mesh: DeviceMesh | None) -> None:
    module._device_mesh = mesh


def callbacks(trainer: Trainer) -> list[Callback]:
    """The Trainer does not declare this attribute."""
    return vars(trainer)["callbacks"]


def run_hooks_and_clip(module: LightningModule, optimizer: Optimizer) -> None:
    module.trainer.precision_plugin._after_closure(module, optimizer)


def checkpoint_folder(callback: ModelCheckpoint, trainer: Trainer) -> str:
    return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))  # type: ignore[attr-defined]


def mark_step_saved(trainer: Trainer) -> None:
    """After a resume, ``ModelCheckpoint`` would save the same step again, in the middle of the next accumulation."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps:
            callback._last_global_step_saved = trainer.global_step


def has_been_run_by(module: LightningModule, strategy: object) -> bool:
    trainer = module._trainer
    return trainer is not None and trainer.strategy is strategy and trainer.state.fn is not None


def uploads_checkpoints(logger: object) -> bool:
    return bool(getattr(logger, "_log_model", False))


def drop_predictions(trainer: Trainer) -> None:
    for kept in (*trainer.predict_loop._predictions, *trainer.predict_loop.epoch_batch_indices):
        kept.clear()


def mark_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def epoch_data_is_used_up(trainer: Trainer) -> bool:
    """A stream may end before ``limit_train_batches``, which only the fetcher notices."""
    loop = trainer.fit_loop
    return loop.epoch_loop._num_ready_batches_reached() or getattr(loop._data_fetcher, "done", False)


def _epochs_done(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_progress.current.processed  # type: ignore[attr-defined]


def has_reached_a_limit(trainer: Trainer, ends_epoch: bool, more_steps: int = 0) -> bool:
    """With ``ends_epoch``, Lightning must not have counted that epoch yet."""
    epochs = _epochs_done(trainer) + 1
    is_last_epoch = ends_epoch and 0 <= (trainer.max_epochs or 0) <= epochs
    return is_last_epoch or 0 <= trainer.max_steps <= trainer.global_step + more_steps


def may_stop_early(trainer: Trainer, ends_epoch: bool) -> bool:
    epochs = _epochs_done(trainer) + ends_epoch
    return epochs >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)


def last_saved(callback: ModelCheckpoint) -> str:
    """What a link named ``last.ckpt`` points to."""
    return callback._last_checkpoint_saved


def averaged_weights(trainer: Trainer) -> list[Tensor]:
    """Of callbacks that keep a running average of the model, such as ``WeightAveraging``."""
    models = [getattr(callback, "_average_model", None) for callback in callbacks(trainer)]
    return [local(param) for model in models if isinstance(model, nn.Module) for param in model.parameters()]


def validation_follows(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def train_loaders(trainer: Trainer) -> list[Any]:
    loader = trainer.fit_loop._combined_loader
    return loader.flattened if loader is not None else []


def samplers(loader: object) -> list[object]:
    """A loader's samplers, including one that Lightning has wrapped to split it between ranks."""
    found = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
    wrappers = [sampler for sampler in found if isinstance(sampler, DistributedSamplerWrapper)]
    return found + [vars(wrapper.dataset)["_sampler"] for wrapper in wrappers]


def with_train_loaders(trainer: Trainer, loaders: Sequence[object]) -> AbstractContextManager[None]:
    return temporarily(trainer.fit_loop._combined_loader, "_flattened", loaders)


def iterator_has_ended(state: object) -> bool | None:
    """What the state of torchdata's loader says, or None for any other."""
    return state.get("_iterator_finished") if isinstance(state, dict) else None


def loaders_made_in(trainer: Trainer) -> float:
    """The epoch from which ``reload_dataloaders_every_n_epochs`` counts."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_loaders_made_in(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def reads_ahead(trainer: Trainer) -> bool:
    """Lightning fetches one batch early from a loader without a length, to know which batch is the last."""
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))


def validation_loaders(trainer: Trainer) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating = True
    loop.setup_data()
    trainer.training = True
    return loop._combined_loader.flattened if loop._combined_loader is not None else []
