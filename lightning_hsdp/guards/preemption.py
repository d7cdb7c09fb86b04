"""Stopping all ranks at one step boundary when any of them gets SIGTERM or SLURM's requeue signal."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint import last
from lightning_hsdp.ranks import Ranks

# Bits, since a process may get both signals. A requeue outranks a stop when the ranks take their maximum.
STOP, REQUEUE = 1, 2


class Preemption:
    """A handler only sets ``signalled``. The ranks pass that around when they next meet, which sets ``agreed``."""

    # A signal is for the process. One that comes too late for a run stops the next.
    signalled = 0

    def __init__(self, trainer: Trainer, world: Ranks, wait_for_saves: Callable[[], None]) -> None:
        self._trainer, self._world, self._wait_for_saves = trainer, world, wait_for_saves
        self.agreed = 0
        _compat.replace_signal_handlers(trainer, lambda: self.note(STOP), lambda: self.note(REQUEUE))
        # Lightning listens only once set-up is over. Until then, the requeue signal would kill the job for good.
        self._early = _unhandled_requeue_signal(trainer)
        if self._early is not None:
            signal.signal(self._early, self._on_requeue)

    def _on_requeue(self, *_: object) -> None:
        self.note(REQUEUE)

    def close(self) -> None:
        if self._early is not None and signal.getsignal(self._early) == self._on_requeue:
            signal.signal(self._early, signal.SIG_DFL)

    @staticmethod
    def note(wish: int) -> None:
        Preemption.signalled |= wish

    def agree(self, wish: int) -> None:
        self.agreed = wish
        self.note(wish)

    def stop_training(self) -> NoReturn:
        """On all ranks at once."""
        trainer = self._trainer
        rank_zero_info(f"A rank was signalled, so all ranks stop after step {trainer.global_step}.")
        if self.agreed & REQUEUE:
            path = self._world.on_first(lambda: last.reserve_requeue(trainer))
            trainer.save_checkpoint(path, weights_only=False)
            self._wait_for_saves()
            self._world.on_first(lambda: last.note_requeue(trainer, path))
            self._world.on_first(_requeue)
        self.stop()

    def stop(self) -> NoReturn:
        Preemption.signalled = self.agreed = 0
        _compat.mark_sigterm(self._trainer)
        raise SIGTERMException


def _unhandled_requeue_signal(trainer: Trainer) -> signal.Signals | None:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if not (isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal):
        return None
    is_free = signal.getsignal(environment.requeue_signal) == signal.SIG_DFL
    return environment.requeue_signal if is_free and threading.current_thread() is threading.main_thread() else None


def _requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        rank_zero_warn(
            f"SLURM job {job} was not requeued, because `scontrol` failed: {str(error).rstrip('.')}."
            " Its checkpoint is saved, so submit it again to go on from there."
        )
