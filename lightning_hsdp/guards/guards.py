"""The points at which ranks meet, and find out whether they are all doing the same thing."""

import sys
import warnings
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint.manager import Checkpoints
from lightning_hsdp.guards.failures import Failures
from lightning_hsdp.guards.preemption import STOP, Preemption
from lightning_hsdp.guards.watchdog import Position
from lightning_hsdp.guards.workers import Workers
from lightning_hsdp.mesh import Topology
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.ranks import name_ranks, who_says_what
from lightning_hsdp.store import is_from_a_collective

SAVING, LOADING, _EVALUATED = "`save_checkpoint`", "loading a checkpoint", "the end of an evaluation loader"
_SAVE_ON_ALL = (
    "Each rank holds a part of the model, so call `save_checkpoint` on every rank, not under `is_global_zero`."
)
# When ranks are at different places, the advice for the first of these that any is at.
_ADVICE = {
    SAVING: _SAVE_ON_ALL,
    LOADING: "Every rank must find the checkpoint, so keep it on storage that all nodes share.",
    _EVALUATED: "Evaluation may be uneven if each loader gives every rank a batch and no step talks to other ranks. Log with `on_step=False`.",
}
_SAME_BATCHES = "Every rank must run the same number of training batches and the same collective calls. Even out the data, or set `limit_train_batches` or `max_steps`."
# Seconds between looks for ranks that went past a save inside a training step, and are now stuck in FSDP2.
_SAVE_IN_STEP_WITHIN = 20.0


class Guards:
    def __init__(
        self, trainer: Trainer, topology: Topology, checkpoints: Checkpoints, exit_delay: timedelta | None
    ) -> None:
        self._trainer, self._world, self._checkpoints = trainer, topology.world, checkpoints
        self._topology = topology
        self._meetings = 0
        self._has_trained = self._has_failed = False
        self._failures = Failures(self._world, self._position, self._collectives_begun, topology.timeout, exit_delay)
        self._preemption = Preemption(trainer, self._world, checkpoints.saver.wait)
        self.workers = Workers(self._world.rank)
        fit = trainer.fit_loop
        _compat.around(fit.epoch_loop, "on_advance_end", self._end_batch)
        _compat.around(fit, "on_advance_end", self._end_epoch)
        for loop in (fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            _compat.around(loop, "run", self._evaluate)
            _compat.around_end_of_batches(loop, self._end_evaluation)
        _compat.after_teardown(trainer, self._close)

    @property
    def _model(self) -> ShardedModel | None:
        return ShardedModel.of(self._trainer.lightning_module)

    @property
    def _interrupted(self) -> bool:
        return self._trainer.state.status == TrainerStatus.INTERRUPTED

    def _position(self) -> Position:
        return [self._meetings, model.scope.collectives if (model := self._model) else 0]

    def _collectives_begun(self) -> dict[str, int | None]:
        """For each group that carries the model's data, by a name that its members share."""
        topology, model = self._topology, self._model
        groups = {"world": dist.group.WORLD, "shard": topology.shard_group, "replicate": topology.replicate_group}
        if dist.get_backend() == "gloo":
            del groups["world"]  # Gloo also counts the user's sends and receives, which need not be even.
        if model is not None and model.sync is not None and topology.device.type == "cpu":
            del groups["replicate"]  # A thread begins these, in its own time.
        return {
            f"{role} {dist.get_process_group_ranks(group)[0]}": _compat.collectives_begun(group, topology.device)
            for role, group in groups.items()
        }

    def meet(self, place: str) -> bool:
        """Wait for all ranks, and raise on all if they are at different places.

        Returns False, without waiting, if this rank is handling an exception that has left the others out of reach.
        """
        if self._interrupted:
            self._checkpoints.saver.drain()  # A verdict starts the watchdogs' clocks, which a save must not race.
            if not self._failures.failed_together(sys.exc_info()[1]):
                return False
        self._meetings += 1
        code, model = zlib.crc32(place.encode()), self._model
        if model is not None:
            model.scope.collectives = 0
            model.scope.gathering.settle()
        mine = [code, -code, self._preemption.signalled, self._checkpoints.saver.failed]
        highest, lowest, wish, save_failed = self._world.maximum(mine)
        self._preemption.agree(wish)
        if highest != -lowest:
            places = self._world.gather(place)
            advice = next((advice for known, advice in _ADVICE.items() if known in places), _SAME_BATCHES)
            raise RuntimeError(f"The ranks are at different points ({who_says_what(places)}). {advice}")
        if save_failed:
            self._checkpoints.saver.wait()
        return True

    def meet_to_save(self, path: str) -> bool:
        """Whether the checkpoint can be saved. If not, a warning has said why."""
        model = self._model
        in_step = model is not None and model.scope.in_training_batch
        try:
            if in_step and (absent := self._failures.roll_call(_SAVE_IN_STEP_WITHIN)):
                raise RuntimeError(
                    f"{SAVING} was called in a training step, but not by {name_ranks(absent)}. {_SAVE_ON_ALL}"
                )
            met = self.meet(SAVING)
        except RuntimeError as error:
            if not is_from_a_collective(error):
                raise
            raise RuntimeError(f"Other ranks have left or do not answer. {_SAVE_ON_ALL}") from error
        if not met:
            flaw: str | None = "a checkpoint takes every rank, and only some have stopped here"
        elif self._interrupted and not (self._has_trained or self._has_failed):
            # From an `on_exception` hook. The Trainer's step and optimizers may not belong to these weights.
            flaw = "the exception came before any training in this run, so earlier checkpoints hold more"
        elif self._interrupted and model is not None:
            flaw = next(filter(None, self._world.gather(model.flaw)), None)
        else:
            flaw = None
        if flaw:
            self._checkpoints.refuse(path, flaw)
        return not flaw

    def start_batch(self, index: int) -> None:
        """A last batch ends a window and an epoch, so ranks must find out before it that they disagree."""
        trainer, self._has_trained = self._trainer, True
        ends_run = trainer.global_step + 1 == trainer.max_steps and (index + 1) % trainer.accumulate_grad_batches == 0
        last = trainer.fit_loop.epoch_loop.batch_progress.is_last_batch and not ends_run
        self.meet(f"training batch {index + 1}{', its last' if last else ''}")

    def _end_batch(self, original: Callable[..., None], *args: Any) -> None:
        original(*args)
        trainer = self._trainer
        at_end = _compat.epoch_data_is_used_up(trainer) or trainer.global_step == trainer.max_steps
        if not (at_end or _compat.is_accumulating(trainer)):
            self._stop_if_agreed()

    def _end_epoch(self, original: Callable[[], None]) -> None:
        self.meet("the end of the epoch")
        original()
        if not self._trainer.fit_loop.done:
            self._stop_if_agreed()

    def _stop_if_agreed(self) -> None:
        if self._preemption.agreed:
            self.meet("stopping for a signal")
            try:
                self._preemption.stop_training()
            except SystemExit:
                self._failures.expect()
                raise

    def _evaluate(self, original: Callable[[], Any]) -> Any:
        self.meet("the start of evaluation")
        self._checkpoints.resume.on_validation()
        if model := self._model:
            model.buffers.share(everything=True)
        return original()

    def start_evaluation_batch(self) -> None:
        """Outside ``fit`` nothing is there to save, and ranks do not meet between batches, so each stops by itself."""
        if self._preemption.signalled & STOP and self._trainer.state.fn != TrainerFn.FITTING:
            self._preemption.stop()

    def _end_evaluation(self, original: Callable[[], Any]) -> Any:
        """Epoch-end hooks reduce metrics, which would block a rank that another still needs for its batches."""
        self.meet(_EVALUATED)
        return original()

    def fail(self, error: BaseException) -> None:
        self._has_failed = True
        try:
            self._checkpoints.close()  # The other ranks' writers still need this one's.
        except Exception as save_error:
            warnings.warn(f"A checkpoint that was being saved in the background failed: {save_error!r}", stacklevel=1)
        self._failures.spread(error)

    def finish(self) -> None:
        if not self._interrupted:
            self.meet("the end of the run")
            self._checkpoints.close()
        self.workers.close()
        if model := self._model:
            model.scope.reset()
            model.gradients.reset()

    def _close(self) -> None:
        """Last of all, since freeing GPU memory can wait for ever on a collective that another rank has left."""
        self._failures.watchdog.stop()
        self._preemption.close()
