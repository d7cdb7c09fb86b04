"""Logging where the time and memory go, and checking that replicas agree."""

import resource
import sys

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from lightning_hsdp.config import options
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.health.agreement import check_replicas
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.stopwatch import Stopwatch
from lightning_hsdp.trainer.patches import lease_callback_checks


class Monitor(Callback):
    """Logs these to the Trainer's loggers, as means over the optimizer steps since the last time.

    - ``hsdp/step_time``: seconds from the start of a step's first batch to the end of its last.
    - ``hsdp/replica_wait``: seconds of that in which gradients waited on other replicas, on the rank with most.
    - ``hsdp/peak_memory``: bytes on the fullest rank: allocated GPU memory, or on CPU the resident set.
    - ``hsdp/grad_norm``: at the latest step.
    - ``hsdp/slowest_rank`` and ``hsdp/slowest_rank_lag``: the rank that the others waited for most, and for how long.
    - ``hsdp/delay_needed``: under ``DiLoCo(delay=...)``, the steps that the latest round's all-reduce took.

    With a delay, each replica measures itself alone, so that none waits for another, and the loggers get the first's.

    Args:
        log_every: Optimizer steps between logs. Defaults to the Trainer's ``log_every_n_steps``.
        check_every: Optimizer steps between checks that replicas hold the same weights, or None for no checks.
    """

    def __init__(self, log_every: int | None = None, check_every: int | None = 100) -> None:
        self.log_every = None if log_every is None else options.count("log_every", log_every)
        self.check_every = None if check_every is None else options.count("check_every", check_every)
        self._leases = lease_callback_checks()
        self._logged_at = 0
        self._checked_at = 0
        self._batches = Stopwatch(torch.device("cpu"))
        self._has_warned = False

    @staticmethod
    def _model(module: LightningModule) -> ShardedModel:
        if (model := ShardedModel.of(module)) is None:
            raise ValueError("`Monitor` needs `HSDPStrategy`, but the Trainer has another strategy.")
        return model

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Start timing the waits. A Trainer with another strategy is refused here."""
        self._logged_at = trainer.global_step
        self._checked_at = trainer.global_step
        model = self._model(pl_module)
        self._batches = Stopwatch(model.topology.device)
        self._batches.enabled = True
        model.time_waits(True)
        model.take_waits()

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop timing the waits."""
        self._model(pl_module).time_waits(False)

    @override
    def on_train_batch_start(self, *_: object, **__: object) -> None:
        """Start the step's clock."""
        self._batches.start()

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        """Log, and compare the replicas, if either is due."""
        model = self._model(pl_module)
        step = trainer.global_step
        self._batches.stop()
        if step - self._logged_at >= (self.log_every or trainer.log_every_n_steps or 50):  # type: ignore[attr-defined]
            self._log(trainer, model, step - self._logged_at)
            self._logged_at = step
        if self.check_every and step - self._checked_at >= self.check_every and not model.sync.in_round:
            self._checked_at = step
            trainer.strategy.barrier()
            check_replicas(model)

    def _log(self, trainer: Trainer, model: ShardedModel, steps: int) -> None:
        topology = model.topology
        mine = (self._batches.take(), *model.take_waits(), _peak_memory(topology.device), model.sync.delay_needed)
        if model.link.async_rounds:
            group = topology.replica.host
            model.coordinator.serve_until_all_arrive()
        else:
            group = topology.world
            trainer.strategy.barrier()
        everyones = agreements.reports(group, (topology.world.rank, *mine))
        ranks, seconds, replica_waits, waits, peaks, delays = zip(*everyones, strict=True)
        metrics = {
            "hsdp/step_time": max(seconds) / steps,
            "hsdp/replica_wait": max(replica_waits) / steps,
            "hsdp/peak_memory": float(max(peaks)),
            "hsdp/slowest_rank": float(ranks[waits.index(min(waits))]),
            "hsdp/slowest_rank_lag": (max(waits) - min(waits)) / steps,
        }
        if (norm := trainer.strategy.grad_norm) is not None:  # type: ignore[attr-defined]
            metrics["hsdp/grad_norm"] = norm.item()
        if None not in delays:
            metrics["hsdp/delay_needed"] = float(max(delays))
            assert isinstance(model.link.mode, DiLoCo)
            self._warn_of_short_delay(model.link.mode, max(delays))
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)

    def _warn_of_short_delay(self, mode: DiLoCo, needed: int) -> None:
        if needed > mode.delay and not self._has_warned:
            self._has_warned = True
            cures = f"Raise `delay` to {needed} or more"
            if needed >= mode.every:
                cures += ", and `every` above that"
            if mode.wire != "int4":
                cures += ", or send less with `wire='int4'`"
            rank_zero_warn(
                f"`delay={mode.delay}` is too short for the link: a round took {needed} steps to cross, so training waited for it. {cures}."
                " If `hsdp/delay_needed` grows with `delay`, the cause is a replica that is slower than this one."
            )


def _peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
