"""An exponential moving average of the weights, kept shard by shard."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from typing_extensions import override

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import foreach_lerp
from lightning_hsdp.config import options
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.mesh.placement import conform, with_part
from lightning_hsdp.trainer.last_round import ShardedAverage
from lightning_hsdp.trainer.patches import lease_callback_checks
from lightning_hsdp.weights.slots import plain_name


class EMA(Callback, ShardedAverage):
    """Averages the trainable weights, and runs validation, test and predict with the average.

    Lightning's ``WeightAveraging`` keeps a whole copy of the model on each rank. A checkpoint's weights are
    the trained ones; the average is in this callback's state, and is restored on any mesh.

    Args:
        decay: The share of the old average that an update keeps.
        every: Optimizer steps between updates.
        keep_average: Whether the model holds the average when ``fit`` ends.
    """

    def __init__(self, decay: float = 0.999, every: int = 1, keep_average: bool = True) -> None:
        if not 0 <= decay < 1:
            raise ValueError(f"`decay` must be at least 0 and below 1, but is {decay!r}.")
        self.decay = decay
        self.every = options.count("every", every)
        self.keep_average = keep_average
        self._leases = lease_callback_checks()
        self._average: dict[str, Tensor] = {}
        # While the model holds the average: its own weights.
        self._trained: dict[str, Tensor] = {}
        self._updated_at = 0

    def _pairs(self, module: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
        """This rank's part of each averaged parameter and of its average, which is kept in at least float32."""
        if model := ShardedModel.of(module):  # Inside an accumulation window, it may hold gathered copies.
            model.reshard()
        pairs = {}
        for wrapped_name, param in module.named_parameters():
            name = plain_name(wrapped_name)
            if name not in self._average:
                continue
            part = local(param).detach()
            average = conform(self._average[name], param)
            wide = torch.promote_types(part.dtype, torch.float32)
            self._average[name] = with_part(param, local(average).to(part.device, wide))
            pairs[name] = part, local(self._average[name])
        return pairs

    @override
    def local_averages(self, module: nn.Module) -> list[Tensor]:
        """This rank's shard of each average. DiLoCo's last round averages them across replicas."""
        return [average for _, average in self._pairs(module).values()]

    @override
    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object, **__: object) -> None:
        """Update the average, if ``every`` optimizer steps have passed."""
        if trainer.global_step - self._updated_at < self.every:
            return
        self._updated_at = trainer.global_step
        if pairs := self._pairs(pl_module).values():
            foreach_lerp([mean for _, mean in pairs], [part.to(mean.dtype) for part, mean in pairs], 1 - self.decay)
        for name, param in pl_module.named_parameters():
            if param.requires_grad and plain_name(name) not in self._average:
                self._average[plain_name(name)] = with_part(param, local(param).detach().clone())

    @override
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Count from this run's step, if the callback has served a longer run before."""
        self._updated_at = min(self._updated_at, trainer.global_step)

    def _use_average(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Put the average into the model, for an evaluation."""
        for name, (part, average) in self._pairs(pl_module).items():
            self._trained[name] = part.clone()
            part.copy_(average)

    def _use_trained(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        """Put the trained weights back, after an evaluation."""
        for name, (part, _average) in self._pairs(pl_module).items():
            if name in self._trained:
                part.copy_(self._trained.pop(name))

    # Checkpoint callbacks come last, so they save after the trained weights are back.
    on_validation_start = _use_average
    on_test_start = _use_average
    on_predict_start = _use_average
    on_validation_end = _use_trained
    on_test_end = _use_trained
    on_predict_end = _use_trained

    @override
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Leave the average in the model, if ``keep_average`` is set."""
        if not self.keep_average:
            return
        for part, average in self._pairs(pl_module).values():
            part.copy_(average)

    @override
    def state_dict(self) -> dict[str, Any]:
        """The average, as shards, and the step of its latest update."""
        return {"average": dict(self._average), "updated_at": self._updated_at}

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        """A save in the middle of an evaluation, as on an exception, must still hold the trained weights."""
        for name in self._trained.keys() & checkpoint["state_dict"].keys():
            checkpoint["state_dict"][name] = with_part(checkpoint["state_dict"][name], self._trained[name])

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the average from a checkpoint. It is fitted to this run's mesh when it is first used."""
        self._average = state_dict["average"]
        self._updated_at = state_dict["updated_at"]
