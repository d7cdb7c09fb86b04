"""One call of ``fit``, ``validate``, ``test`` or ``predict``: its barriers, and where its ranks may stop."""

import gc
from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.protocol.labels import ENDING, EPOCH_END, EVALUATED, EVALUATING
from lightning_hsdp.job import Job, StrategyView
from lightning_hsdp.runtime import pending_signals
from lightning_hsdp.trainer import internals
from lightning_hsdp.trainer.last_round import LastRound
from lightning_hsdp.trainer.preemption import STOP, handle_requeue_signal, stop, stop_if_agreed
from lightning_hsdp.trainer.resume import Resume
from lightning_hsdp.trainer.saving import Saving
from lightning_hsdp.trainer.unsharding import fits_on_host, unshard
from lightning_hsdp.trainer.workers import WorkerShield


class TrainerJob(Job):
    """A job that a Trainer drives."""

    def __init__(self, trainer: Trainer, strategy: StrategyView, precision: ShardedPrecision) -> None:
        super().__init__(strategy, precision, lambda: trainer.interrupted)
        self._trainer = trainer
        self._unshard_after_run = strategy.settings.unshard_after_run
        self._local_ranks = strategy.num_processes
        self.resume = Resume(trainer, self.topology.device, self.patches)
        self.saving = Saving(trainer, self, self.resume, self.settings)
        self.last_round = LastRound(trainer, self, self.saving)
        self.workers = WorkerShield(self.topology.data_parallel.rank)
        handle_requeue_signal(trainer, self.patches)

    def start_batch(self, model: ShardedModel, index: int) -> None:
        """A last batch ends a window and an epoch, so ranks must find out before it that they disagree."""
        trainer = self._trainer
        self.saving.has_trained = True
        ends_run = trainer.global_step + 1 == trainer.max_steps and (index + 1) % trainer.accumulate_grad_batches == 0
        last = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch and not ends_run
        if trainer.lightning_module.automatic_optimization:
            starts_step = index % trainer.accumulate_grad_batches == 0
        else:
            starts_step = not model.has_unaveraged_gradients
        name = f"training batch {index + 1}{', its last' if last else ''}"
        if starts_step and not last and trainer.num_training_batches < index + trainer.accumulate_grad_batches:
            # Before a window that ends early, replicas must agree on that.
            name += f" of {trainer.num_training_batches}"
        self.barriers.before_training_call(name, starts_step=starts_step)

    def end_batch(self) -> None:
        """Stop for a signal, if an optimizer step has just ended and the epoch goes on."""
        trainer = self._trainer
        at_end = internals.epoch_data_is_used_up(trainer) or trainer.global_step == trainer.max_steps
        if not (at_end or internals.is_accumulating(trainer)):
            stop_if_agreed(trainer, self)

    def end_epoch(self, original: Callable[[], None]) -> None:
        self.barriers.wait_for_all(EPOCH_END)
        original()
        if not self._trainer.fit_loop.done:
            stop_if_agreed(self._trainer, self)

    def start_evaluation(self, model: ShardedModel) -> None:
        self.barriers.wait_for_all(EVALUATING)
        self.resume.on_validation()
        model.reshard()

    def share_buffers(self) -> None:
        """As under DDP, after the hooks that come before a validation's first batch."""
        if model := ShardedModel.of(self._trainer.lightning_module):
            model.buffers.before_validation()

    def start_evaluation_batch(self) -> None:
        """Outside ``fit`` nothing is there to save, and no barrier lies between batches, so each rank stops by itself."""
        if pending_signals.bits & STOP and self._trainer.state.fn != TrainerFn.FITTING:
            stop(self._trainer, self)

    def end_evaluation(self) -> None:
        """Epoch-end hooks reduce metrics, which would block a rank that another still needs for its batches."""
        self.barriers.wait_for_all(EVALUATED)

    def end_prediction(self) -> None:
        """The other ranks of a tensor group have the same predictions, so they look like ranks without a batch."""
        self.end_evaluation()
        if self.repeats_another_rank:
            internals.drop_predictions(self._trainer)

    def fail(self, error: BaseException) -> None:
        self.saving.has_failed = True
        super().fail(error)

    def finish(self) -> None:
        """The strategy's teardown. After an exception it runs no collective, since the other ranks may be gone."""
        self.saving.is_over = True
        model = ShardedModel.of(self._trainer.lightning_module)
        if not self._trainer.interrupted:
            self.barriers.wait_for_all(ENDING)
            # Lightning skips `on_train_end` if the checkpoint that it has resumed leaves no step to take.
            is_skipped = self._trainer.state.fn == TrainerFn.FITTING and not self.saving.has_trained
            if is_skipped and model and self.link.local_sgd:
                self.last_round.finish(applies_round=True)
            self.checkpoints.saver.wait()
        self.workers.close()
        self.end_run(is_in_order=not self._trainer.interrupted)
        if model:
            model.reset()
            if not self._trainer.interrupted and self._unshards(model):
                self.saving.unsharded = unshard(model, self._trainer.optimizers)
                internals.set_device_mesh(self._trainer.lightning_module, None)
                del model
                gc.collect()  # The shards lie in reference cycles, and the next run needs their memory.

    def _unshards(self, model: ShardedModel) -> bool:
        if self._unshard_after_run == "auto":
            return fits_on_host(model, self._trainer.optimizers, self._local_ranks)
        return bool(self._unshard_after_run)
