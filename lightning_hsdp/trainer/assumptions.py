"""What the adapter assumes of the Trainer, as checks on plain Trainers. `lightning_check.py` runs them."""

import os
import signal
import tempfile
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ThroughputMonitor, throughput_monitor
from lightning.pytorch.core import saving
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from lightning.pytorch.trainer import call
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.utils.data import DataLoader

from lightning_hsdp.lightning_check import expect, expect_calls, expect_signatures, replaced
from lightning_hsdp.trainer import internals
from lightning_hsdp.trainer.names import SIGNATURES


class _TinyModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def training_step(self, batch: Tensor) -> Tensor:
        return self.layer(batch).sum()

    def validation_step(self, batch: Tensor) -> None:
        pass

    def predict_step(self, batch: Tensor) -> Tensor:
        return batch

    def configure_optimizers(self) -> Optimizer:
        return SGD(self.parameters(), 0.1)


def _loader(batches: int = 1) -> DataLoader:
    data: Any = torch.ones(batches, 1)
    return DataLoader(data)


class _Experiment:
    """A Trainer and a module, with names for the objects whose calls are checked."""

    def __init__(self, *callbacks: Callback, epochs: int = 1) -> None:
        self.module = _TinyModule()
        self.trainer = Trainer(
            accelerator="cpu",
            devices=1,
            plugins=[LightningEnvironment()],
            callbacks=list(callbacks),
            max_epochs=epochs,
            num_sanity_val_steps=0,
            logger=False,
            enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=tempfile.mkdtemp(dir="."),
        )
        epoch_loop = self.trainer.fit_loop.epoch_loop
        self.owners = {
            "module": self.module,
            "strategy": self.trainer.strategy,
            "fit": self.trainer.fit_loop,
            "epoch": epoch_loop,
            "automatic": epoch_loop.automatic_optimization,
            "manual": epoch_loop.manual_optimization,
            "validation": epoch_loop.val_loop,
            "prediction": self.trainer.predict_loop,
            "checkpoints": self.trainer._checkpoint_connector,
            "signals": self.trainer._signal_connector,
            "saver": self.trainer.checkpoint_callback,
            "fetcher": _DataFetcher,
            "call": call,
            "throughput": throughput_monitor,
        }

    def fit(self, calls: str = "", validates: bool = False, ckpt_path: str | None = None) -> None:
        """Each epoch has one batch. ``calls`` is as in `expect_calls`."""
        with expect_calls(self.owners, calls):
            self.trainer.fit(self.module, _loader(), _loader() if validates else None, ckpt_path=ckpt_path)

    def saved(self) -> str:
        """The path of a checkpoint from after a `fit`."""
        self.fit()
        path = os.path.join(self.trainer.default_root_dir, "hpc_ckpt_1.ckpt")
        self.trainer.save_checkpoint(path)
        return path


def _signatures() -> None:
    expect_signatures(SIGNATURES)


def _construction() -> None:
    plugin = DoublePrecision()

    def choose(connector: _AcceleratorConnector) -> DoublePrecision:
        expect("the choice so far", (connector._precision_flag, connector._precision_plugin_flag), ("32-true", None))
        expect("whether the strategy exists", hasattr(connector, "strategy"), True)
        return plugin

    with (
        replaced(_AcceleratorConnector, "_check_and_init_precision", choose),
        expect_calls({"callbacks": _CallbackConnector}, "callbacks.on_trainer_init"),
    ):
        expect("the precision plugin", _Experiment().trainer.precision_plugin, plugin)


def _set_up_order() -> None:
    _Experiment().fit(
        "checkpoints._parse_ckpt_path strategy.setup_environment module.setup checkpoints.resume_start"
        " strategy.load_checkpoint /checkpoints.resume_start module.on_load_checkpoint strategy.load_model_state_dict"
        " strategy.setup strategy.load_optimizer_state_dict fit.setup_data",
        ckpt_path=_Experiment().saved(),
    )


def _deferred_search() -> None:
    path = _Experiment().saved()
    experiment = _Experiment()
    connector = experiment.trainer._checkpoint_connector
    resume_start = connector.resume_start
    with (
        replaced(_CheckpointConnector, "_parse_ckpt_path", lambda *_, **__: None),
        replaced(connector, "resume_start", lambda _, **kwargs: resume_start(path, **kwargs)),
    ):
        experiment.fit("strategy.load_checkpoint", ckpt_path="last")
    expect("`trainer.ckpt_path`", experiment.trainer.ckpt_path, path)
    with replaced(_CheckpointConnector, "_hpc_resume_path", property(lambda _: "chosen")):
        expect("the requeue path", connector._parse_ckpt_path(TrainerFn.FITTING, "hpc", True, True), "chosen")


def _loader_order() -> None:
    _Experiment(epochs=2).fit(
        "fit.setup_data strategy.process_dataloader fit._load_combined_loader_states fetcher.__iter__ /fit.setup_data"
        " strategy.on_train_start fit.setup_data /fit.setup_data epoch.on_run_start /epoch.on_run_start"
        " fit.setup_data /fit.setup_data epoch.on_run_start fetcher.__iter__ /epoch.on_run_start"
    )


def _before_fetch() -> None:
    experiment = _Experiment()
    calls = "epoch.on_run_start" + " epoch._broadcast_sigterm_tensor fetcher.__next__ module.training_step" * 2
    with (
        replaced(experiment.trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
        replaced(experiment.trainer.strategy, "world_size", 2),
        replaced(dist, "is_initialized", lambda: True),
        expect_calls(experiment.owners, calls),
    ):
        # A `DataLoader` would ask for the process group that does not exist.
        experiment.trainer.fit(experiment.module, torch.ones(2, 1))


def _training_order() -> None:
    _Experiment().fit(
        "strategy.on_train_batch_start automatic.run strategy.optimizer_step strategy.training_step strategy.backward"
        " module.on_before_optimizer_step module.configure_gradient_clipping /automatic.run module.on_train_batch_end"
        " epoch.on_advance_end validation.run /epoch.on_advance_end"
        " fit.on_advance_end module.on_train_epoch_end /fit.on_advance_end"
        " fit.on_run_end module.on_train_end strategy.on_train_end strategy.teardown signals.teardown module.on_fit_end",
        validates=True,
    )


def _manual_order() -> None:
    experiment = _Experiment()
    experiment.module.automatic_optimization = False
    experiment.fit("manual.run strategy.training_step /manual.run module.on_train_batch_end")
    experiment = _Experiment()
    experiment.fit()
    with expect_calls(experiment.owners, "module.on_before_optimizer_step module.configure_gradient_clipping"):
        internals.run_hooks_and_clip(experiment.module, experiment.trainer.optimizers[0])


def _evaluation_order() -> None:
    _Experiment().fit(
        "validation.on_run_start strategy.on_validation_start module.on_validation_epoch_start /validation.on_run_start"
        " strategy.validation_step validation._store_dataloader_outputs module.on_validation_epoch_end",
        validates=True,
    )


def _prediction_order() -> None:
    experiment = _Experiment()
    with expect_calls(experiment.owners, "strategy.predict_step prediction.on_run_end module.on_predict_epoch_end"):
        experiment.trainer.predict(experiment.module, _loader())
    expect("the number of predictions", len(experiment.trainer.predict_loop.predictions), 1)
    internals.drop_predictions(experiment.trainer)
    expect("the dropped predictions", experiment.trainer.predict_loop.predictions, [])


def _saving_order() -> None:
    save = "saver.file_exists checkpoints.dump_checkpoint strategy.save_checkpoint"
    saver = ModelCheckpoint(save_last="link")
    _Experiment(saver).fit(f"{save} saver.file_exists saver._link_checkpoint")
    expect("the latest checkpoint", internals.last_saved(saver), saver.best_model_path)


def _saved_step() -> None:
    class Marking(Callback):
        def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
            if trainer.global_step == 1:
                internals.mark_step_saved(trainer)

    _Experiment(Marking(), ModelCheckpoint(every_n_train_steps=1), epochs=2).fit("strategy.save_checkpoint")


def _exception_order() -> None:
    class Failing(Callback):
        def on_train_start(self, *_: object, **__: object) -> None:
            raise ZeroDivisionError

    experiment = _Experiment(Failing())
    calls = "call._interrupt strategy.on_exception /call._interrupt strategy.teardown signals.teardown"
    with expect_calls(experiment.owners, calls), suppress(ZeroDivisionError):
        experiment.fit()
    expect("`trainer.interrupted`", experiment.trainer.interrupted, True)


def _sigterm() -> None:
    class Signaling(Callback):
        def on_train_start(self, *_: object, **__: object) -> None:
            handler = signal.getsignal(signal.SIGTERM)
            if callable(handler):
                handler(signal.SIGTERM, None)

    experiment = _Experiment(Signaling())
    with replaced(experiment.trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: None):
        experiment.fit("signals._sigterm_notifier_fn module.training_step")
    expect("`trainer.received_sigterm` without the notifier", experiment.trainer.received_sigterm, False)
    internals.mark_sigterm(experiment.trainer)
    expect("`trainer.received_sigterm`", experiment.trainer.received_sigterm, True)


def _written_attributes() -> None:
    module = _TinyModule()
    internals.set_device(module, torch.device("meta"))
    expect("`module.device`", module.device, torch.device("meta"))
    written = object()
    for owner, name in (
        (module, "device_mesh"),
        (FSDPStrategy(), "launcher"),
        (FSDPStrategy(), "process_group_backend"),
    ):
        vars(owner)[f"_{name}"] = written
        expect(f"`{name}` after a write to `_{name}`", getattr(owner, name), written)
    strategy = DDPStrategy()
    Trainer(accelerator="cpu", devices=1, strategy=strategy, sync_batchnorm=True, logger=False)
    expect("whether `sync_batchnorm` sets `_layer_sync`", strategy._layer_sync is not None, True)


def _written_loaders() -> None:
    experiment = _Experiment()
    experiment.fit()
    trainer = experiment.trainer
    loaders = trainer.fit_loop._combined_loader
    assert loaders is not None
    with internals.with_train_loaders(trainer, [["replaced"]]):
        expect("the first batch", next(iter(loaders))[0], "replaced")
    with replaced(trainer, "reload_dataloaders_every_n_epochs", 1):
        for made_in, reloads in ((trainer.current_epoch, False), (trainer.current_epoch - 1, True)):
            internals.set_loaders_made_in(trainer, made_in)
            expect("whether the loaders are made anew", bool(trainer.fit_loop._should_reload_train_dl), reloads)


def _counters() -> None:
    seen = []

    class Looking(Callback):
        def on_train_batch_end(self, trainer: Trainer, *_: object, **__: object) -> None:
            ends_epoch = internals.epoch_data_is_used_up(trainer)
            seen.append(
                (ends_epoch, internals.validation_follows(trainer), internals.has_reached_a_limit(trainer, ends_epoch))
            )

    experiment = _Experiment(Looking(), epochs=2)
    experiment.trainer.fit(experiment.module, _loader(2), _loader())
    within = (False, False, False)
    expect(
        "each batch's (ends epoch, validates, ends run)",
        seen,
        [within, (True, True, False), within, (True, True, True)],
    )


def _other_callers() -> None:
    sampler = DistributedSamplerWrapper([0, 1], num_replicas=1, rank=0)
    with expect_calls({"order": sampler.dataset}, "order.reset"):
        list(sampler)
    path = _Experiment().saved()
    with expect_calls({"saving": saving}, "saving._load_state"):
        _TinyModule.load_from_checkpoint(path)
    _Experiment(ThroughputMonitor(len)).fit("throughput._plugin_to_compute_dtype")


ASSUMPTIONS = {
    "the functions that we override, wrap or replace have the parameters that we know": _signatures,
    "a new Trainer takes its precision plugin and its callbacks from the methods that we wrap": _construction,
    "a run parses `ckpt_path`, connects, loads, sets up and restores its optimizers in this order": _set_up_order,
    "the path that `resume_start` gets is the one that is loaded, and `_hpc_resume_path` alone finds a requeue": _deferred_search,
    "the loaders are started after their state is loaded, and again in each later epoch's `on_run_start`": _loader_order,
    "with several ranks, `_broadcast_sigterm_tensor` is called before each batch is fetched": _before_fetch,
    "a batch, its validation, the epoch's end and the run's end come in the order that our barriers need": _training_order,
    "manual optimization runs its step in its loop's `run`, and `_after_closure` runs the hooks and clips": _manual_order,
    "an evaluation stores its outputs after its last batch, and before its closing hooks": _evaluation_order,
    "a prediction's `on_run_end` comes before its closing hooks, and returns the predictions that we may drop": _prediction_order,
    "`ModelCheckpoint` looks for files and links them through the methods that we replace": _saving_order,
    "`ModelCheckpoint` skips the step that `_last_global_step_saved` names": _saved_step,
    "an exception goes through `_interrupt` to the strategy, and then to the teardown": _exception_order,
    "SIGTERM reaches the Trainer only through `_sigterm_notifier_fn` and `received_sigterm`": _sigterm,
    "Lightning reads the attributes that we write on a module and a strategy": _written_attributes,
    "the fit loop reads the loaders and the reload epoch that a resume writes": _written_loaders,
    "the loops' counters say where an epoch and the run end": _counters,
    "a wrapped sampler, `load_from_checkpoint` and `ThroughputMonitor` call the functions that we wrap": _other_callers,
}
