"""Stopping all ranks at one step boundary when any of them gets SIGTERM or SLURM's requeue signal."""

import os
import subprocess
from collections.abc import Callable

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_hsdp import _compat
from lightning_hsdp.ranks import Ranks

_STOP, _REQUEUE = 1, 2


class Preemption:
    """A handler only sets ``signalled``. The ranks pass that around when they next meet, which sets ``agreed``."""

    def __init__(self, trainer: Trainer, world: Ranks, wait_for_saves: Callable[[], None]) -> None:
        self._trainer, self._world, self._wait_for_saves = trainer, world, wait_for_saves
        self.signalled = self.agreed = 0
        _compat.replace_signal_handlers(trainer, lambda: self._note(_STOP), lambda: self._note(_REQUEUE))

    def _note(self, wish: int) -> None:
        self.signalled = max(self.signalled, wish)

    def stop_if_agreed(self) -> None:
        if not self.agreed:
            return
        trainer = self._trainer
        rank_zero_info(f"A rank was signalled, so all ranks stop after step {trainer.global_step}.")
        if self.agreed == _REQUEUE:
            trainer.save_checkpoint(_compat.requeue_path(trainer), weights_only=False)
            self._wait_for_saves()
            self._world.on_first(_requeue)
        _compat.mark_sigterm(trainer)
        raise SIGTERMException


def _requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    subprocess.run(["scontrol", "requeue", job], check=True)
