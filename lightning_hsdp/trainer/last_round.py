"""Finishing DiLoCo's last round as soon as it shows that a `fit` stops, so that all that follows sees the final weights.

That may show after any hook. Finishing again changes only what the hooks have made differ between the replicas since.
"""

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from lightning_hsdp.engine import step
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.labels import EPOCH_END, EVALUATING, TRAINED
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.job import Job
from lightning_hsdp.replica_sync.exact import average_what_differs
from lightning_hsdp.trainer import internals
from lightning_hsdp.trainer.saving import Saving


class ShardedAverage:
    """A callback that keeps a running average of the weights in shards, and so has one for each replica."""

    def local_averages(self, module: nn.Module) -> list[Tensor]:
        """This rank's shard of each average, to be edited in place."""
        raise NotImplementedError


class LastRound:
    """Each method is called on all ranks, and only under local SGD, that is DiLoCo."""

    def __init__(self, trainer: Trainer, job: Job, saving: Saving) -> None:
        self._trainer = trainer
        self._job = job
        self._saving = saving
        self._steps_before_batch = 0

    def before_batch(self) -> None:
        self._steps_before_batch = self._job.coordinator.optimizer_steps
        if model := ShardedModel.of(self._trainer.lightning_module):
            ends_epoch = internals.epoch_data_is_used_up(self._trainer)
            model.sync.is_last_batch = internals.has_reached_a_limit(self._trainer, ends_epoch, more_steps=1)

    def after_batch(self) -> None:
        """Before ``on_train_batch_end``, unless the optimizer's step may yet come in that hook.

        Replicas share no barrier here, so only a step or epoch limit counts, which all ranks know.
        """
        has_stepped = self._job.coordinator.optimizer_steps > self._steps_before_batch
        ends_epoch = internals.epoch_data_is_used_up(self._trainer)
        if has_stepped and self._is_between_steps and internals.has_reached_a_limit(self._trainer, ends_epoch):
            self.finish()

    def before_validation(self) -> None:
        if self._is_between_steps:
            self._job.barriers.wait_for_all(EVALUATING)
            self._finish_if_all_stop(ends_epoch=internals.epoch_data_is_used_up(self._trainer))

    def before_epoch_end(self) -> None:
        if self._is_between_steps:
            self._job.barriers.wait_for_all(EPOCH_END)
            self._finish_if_all_stop(ends_epoch=True)

    def before_save(self) -> None:
        """A callback, such as ``EarlyStopping``, may just have stopped the run."""
        if self._is_between_steps:
            self._job.barriers.before_save(is_in_training_batch=False)
            self._finish_if_all_stop(ends_epoch=False)

    def before_train_end(self) -> None:
        """Finish the round, and save the last step's checkpoints again if that has changed the weights."""
        self.finish()
        for callback in self._trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                stands_for_last = callback.monitor is None or callback.save_last == "link"
                latest = callback.best_model_path if callback.monitor is None else internals.last_saved(callback)
                self._saving.save_again_if_outdated(latest if stands_for_last else "")
                self._saving.save_again_if_outdated(callback.last_model_path)

    @property
    def _is_between_steps(self) -> bool:
        trainer = self._trainer
        model = ShardedModel.of(trainer.lightning_module)
        is_training = trainer.state.fn == TrainerFn.FITTING and self._saving.has_trained and not trainer.interrupted
        return is_training and model is not None and model.phase is Phase.IDLE

    def _finish_if_all_stop(self, ends_epoch: bool) -> None:
        """One rank may have set ``should_stop``, for a later hook to share."""
        trainer = self._trainer
        stops_early = trainer.should_stop and internals.may_stop_early(trainer, ends_epoch)
        stops = stops_early or internals.has_reached_a_limit(trainer, ends_epoch)
        if agreements.on_every_rank(self._job.topology.world, stops):
            self.finish()

    def finish(self, applies_round: bool = False) -> None:
        """Make the replicas' weights, and any running averages of them, equal."""
        model = ShardedModel.of(self._trainer.lightning_module)
        assert model is not None
        self._job.barriers.wait_for_all(TRAINED)
        step.between_batches(model)
        have_changed = step.finish_round(model, applies_round)
        averages = internals.averaged_weights(self._trainer)
        for callback in internals.callbacks(self._trainer):
            if isinstance(callback, ShardedAverage):
                averages += callback.local_averages(model.module)
        differed = average_what_differs(averages, self._job.link)
        if agreements.on_any_rank(self._job.topology.world, have_changed or differed):
            self._saving.outdate_this_steps_saves()
