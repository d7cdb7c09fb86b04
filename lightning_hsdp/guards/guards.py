"""The points at which ranks meet, and find out whether they are all doing the same thing."""

import sys
import warnings
import zlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint.manager import Checkpoints
from lightning_hsdp.guards.failures import Failures
from lightning_hsdp.guards.preemption import Preemption
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.ranks import Ranks, name_ranks, who_says_what

SAVING, LOADING = "`save_checkpoint`", "loading a checkpoint"
_SAME_PATH = "Every rank must find the checkpoint, so keep it on storage that all nodes share."
_SAVE_ON_ALL = (
    "Each rank holds a part of the model, so call `save_checkpoint` on every rank, not under `is_global_zero`."
)
_SAME_BATCHES = "Every rank must run the same number of training batches and the same collective calls. Even out the data, or set `limit_train_batches` or `max_steps`."
# Seconds that ranks get to reach a save inside a training step, where a missing one is stuck in FSDP2.
_SAVE_IN_STEP_WITHIN = 20.0


class Guards:
    def __init__(self, trainer: Trainer, world: Ranks, checkpoints: Checkpoints) -> None:
        self._trainer, self._world, self._checkpoints = trainer, world, checkpoints
        self.failures = Failures(world)
        self._preemption = Preemption(trainer, world, checkpoints.saver.wait)
        fit = trainer.fit_loop
        _compat.replace_sigterm_broadcast(trainer, checkpoints.resume.before_fetch)
        _compat.around(fit.epoch_loop, "on_advance_end", self._end_batch)
        _compat.around(fit, "on_advance_end", self._end_epoch)
        for loop in (fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            _compat.around(loop, "run", self._evaluate)
            _compat.around_end_of_batches(loop, self._end_evaluation)

    @property
    def _model(self) -> ShardedModel | None:
        return ShardedModel.of(self._trainer.lightning_module)

    def meet(self, place: str) -> bool:
        """Wait for all ranks, and raise on all if they are at different places.

        Returns False, without waiting, if this rank is handling an exception that has left the others out of reach.
        """
        if self._trainer.state.status == TrainerStatus.INTERRUPTED and not self.failures.failed_together(
            sys.exc_info()[1]
        ):
            return False
        model = self._model
        in_step = model is not None and model.scope.training
        if in_step and place == SAVING and (absent := self.failures.roll_call(_SAVE_IN_STEP_WITHIN)):
            raise RuntimeError(
                f"{SAVING} was called in a training step, but not by {name_ranks(absent)}. {_SAVE_ON_ALL}"
            )
        code = zlib.crc32(place.encode())
        try:
            if model is not None:
                model.scope.gathering.settle()
            mine = [code, -code, self._preemption.signalled, self._checkpoints.saver.failed]
            highest, lowest, self._preemption.agreed, save_failed = self._world.maximum(mine)
        except RuntimeError as error:
            if place != SAVING:
                raise
            raise RuntimeError(f"Other ranks have left or do not answer. {_SAVE_ON_ALL}") from error
        if highest != -lowest:
            places = self._world.gather(place)
            advice = _SAVE_ON_ALL if SAVING in places else _SAME_PATH if LOADING in places else _SAME_BATCHES
            raise RuntimeError(f"The ranks are at different points ({who_says_what(places)}). {advice}")
        if save_failed:
            self._checkpoints.saver.wait()
        return True

    def fail(self, error: BaseException) -> None:
        try:
            self._checkpoints.close()  # The other ranks' writers still need this one's.
        except Exception as save_error:
            warnings.warn(f"A checkpoint that was being saved in the background failed: {save_error!r}", stacklevel=1)
        self.failures.spread(error)

    def finish(self) -> None:
        model = self._model
        if self._trainer.state.status != TrainerStatus.INTERRUPTED:
            self.meet("the end of the run")
            self._checkpoints.close()
        self.failures.stop()
        if model is not None:
            model.scope.reset()
            model.gradients.reset()

    def start_batch(self, index: int) -> None:
        """A last batch ends an accumulation window, so ranks must find out before it that they disagree."""
        last = self._trainer.fit_loop.epoch_loop.batch_progress.is_last_batch
        self.meet(f"training batch {index + 1}{', its last' if last else ''}")

    def _end_batch(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        trainer = self._trainer
        at_end = _compat.epoch_data_is_used_up(trainer) or trainer.global_step == trainer.max_steps
        if not (at_end or _compat.is_accumulating(trainer)):
            self._preemption.stop_if_agreed()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.meet("the end of the epoch")
        original()
        if not self._trainer.fit_loop.done:
            self._preemption.stop_if_agreed()

    def _evaluate(self, original: Callable[[], Any]) -> Any:
        self.meet("the start of evaluation")
        self._checkpoints.resume.on_validation()
        if model := self._model:
            model.buffers.share(everything=True)
        return original()

    def _end_evaluation(self, original: Callable[[], Any]) -> Any:
        """Epoch-end hooks reduce metrics, which would block a rank that another still needs for its batches."""
        if model := self._model:
            model.scope.gathering.settle()
        return original()
