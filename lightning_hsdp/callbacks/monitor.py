"""Logging where the time and memory go, and checking that replicas agree."""

import resource
import sys
import time
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from typing_extensions import override

from lightning_hsdp import options
from lightning_hsdp._compat import local
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.ranks import name_ranks
from lightning_hsdp.sharding.slots import listed
from lightning_hsdp.tensors import as_bytes


class Monitor(Callback):
    """Logs these to the Trainer's loggers, as means over the optimizer steps since the last time.

    - ``hsdp/step_time``: seconds from the start of a step's first batch to the end of its last.
    - ``hsdp/replica_wait``: seconds of that in which gradients waited on other replicas, on the rank with most.
    - ``hsdp/peak_memory``: bytes on the fullest rank: allocated GPU memory, or on CPU the resident set.
    - ``hsdp/grad_norm``: at the latest step.
    - ``hsdp/slowest_rank`` and ``hsdp/slowest_rank_lag``: the rank that the others waited for most, and for how long.

    Args:
        log_every: Optimizer steps between logs. Defaults to the Trainer's ``log_every_n_steps``.
        check_every: Optimizer steps between checks that replicas hold the same weights, or None for no checks.
    """

    def __init__(self, log_every: int | None = None, check_every: int | None = 100) -> None:
        self.log_every = None if log_every is None else options.count("log_every", log_every)
        self.check_every = None if check_every is None else options.count("check_every", check_every)
        self._logged_at = self._checked_at = 0
        self._seconds = self._started = 0.0

    @staticmethod
    def _model(module: LightningModule) -> ShardedModel:
        if (model := ShardedModel.of(module)) is None:
            raise ValueError("`Monitor` needs `HSDPStrategy`, but the Trainer has another strategy.")
        return model

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logged_at = self._checked_at = trainer.global_step
        model = self._model(pl_module)
        model.gradients.replica_wait.enabled = model.gradients.peer_wait.enabled = True
        for unit in model.units:
            unit.time_waits(model.gradients.peer_wait, model.gradients.replica_wait)
        _take_waits(model)

    @override
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        gradients = self._model(pl_module).gradients
        gradients.replica_wait.enabled = gradients.peer_wait.enabled = False

    @override
    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        model, step = self._model(pl_module), trainer.global_step
        self._seconds += time.perf_counter() - self._started
        if step - self._logged_at >= (self.log_every or trainer.log_every_n_steps or 50):  # type: ignore[attr-defined]
            self._log(trainer, model, step - self._logged_at)
            self._logged_at, self._seconds = step, 0.0
        in_round = model.sync is not None and model.sync.between_rounds
        if self.check_every and step - self._checked_at >= self.check_every and not in_round:
            self._checked_at = step
            trainer.strategy.barrier()
            check_replicas(model)

    def _log(self, trainer: Trainer, model: ShardedModel, steps: int) -> None:
        mine = (self._seconds, *_take_waits(model), _peak_memory(model.topology.device))
        trainer.strategy.barrier()
        seconds, replica_waits, waits, peaks = zip(*model.topology.world.gather(mine), strict=True)
        metrics = {
            "hsdp/step_time": max(seconds) / steps,
            "hsdp/replica_wait": max(replica_waits) / steps,
            "hsdp/peak_memory": float(max(peaks)),
            "hsdp/slowest_rank": float(waits.index(min(waits))),
            "hsdp/slowest_rank_lag": (max(waits) - min(waits)) / steps,
        }
        if (norm := trainer.strategy.grad_norm) is not None:  # type: ignore[attr-defined]
            metrics["hsdp/grad_norm"] = norm.item()
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for logger in trainer.loggers:
            logger.log_metrics(metrics, trainer.global_step)


def _take_waits(model: ShardedModel) -> tuple[float, float]:
    """Seconds since the last call that this rank waited on replicas, and on anyone."""
    waited = model.gradients.peer_wait.take()
    for ranks in (model.topology.world, model.topology.shard_peers):
        waited, ranks.waited = waited + ranks.waited, 0.0
    return model.gradients.replica_wait.take(), waited


def _peak_memory(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _checksum(tensor: Tensor) -> Tensor:
    """A wrapping sum of the bits. It is exact, so it does not depend on the order in which a device adds."""
    raw = as_bytes(local(tensor))
    word = torch.int32 if raw.numel() % 4 == 0 and raw.storage_offset() % 4 == 0 else torch.uint8
    return raw.view(word).sum(dtype=torch.int32)


def check_replicas(model: ShardedModel) -> None:
    """Raise on every rank if ranks that should hold the same values do not. One number a parameter crosses the link."""
    topology = model.topology
    model.scope.reshard()
    sums = torch.stack([_checksum(param).to(topology.device) for param in model.params.values()]).tolist()
    by_rank = topology.world.gather(sums)
    columns, everyone = topology.mesh.mesh.T.tolist(), [list(range(topology.world.size))]
    whole, found = set(map(id, model.replicated)), []
    for index, (name, param) in enumerate(model.params.items()):
        for first, *others in everyone if id(param) in whole else columns:
            if differing := [rank for rank in others if by_rank[rank][index] != by_rank[first][index]]:
                found.append(f"`{name}` on {name_ranks(differing)} differs from rank {first}'s")
    if found:
        raise RuntimeError(
            f"The replicas no longer agree: {listed(found, 6)}."
            " Look for code that changes weights or the learning rate on some ranks only, or for faulty hardware, and resume from a checkpoint."
        )
