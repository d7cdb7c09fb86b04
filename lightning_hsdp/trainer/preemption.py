"""Stopping all ranks at one step boundary when any of them gets SIGTERM or SLURM's requeue signal.

A handler only notes the signal. The ranks share that at their next barrier, and act on it after the batch.
"""

import os
import signal
import subprocess
import threading
from functools import partial
from typing import NoReturn

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from lightning.pytorch.utilities.exceptions import SIGTERMException

from lightning_hsdp.job import Job
from lightning_hsdp.runtime import pending_signals
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.trainer import internals, last

# Bits, since a process may get both signals. A requeue outranks a stop when the ranks take their maximum.
STOP = 1
REQUEUE = 2


def note_signal(bit: int, *_: object) -> None:
    pending_signals.bits |= bit


def handle_requeue_signal(trainer: Trainer, patches: Patches) -> None:
    """Lightning leaves a signal alone that has a handler. Its own would come after set-up, and save at any point."""
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if not (isinstance(environment, SLURMEnvironment) and environment.auto_requeue and environment.requeue_signal):
        return
    number = environment.requeue_signal
    if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
        previous = signal.signal(number, partial(note_signal, REQUEUE))
        patches.undo_with("signal.signal", signal.signal, number, previous)


def stop_if_agreed(trainer: Trainer, job: Job) -> None:
    """Stop, after a requeue checkpoint if one is due, if any rank was signalled. All ranks must call it."""
    if not job.barriers.agreed_signals:
        return
    job.barriers.wait_for_all("stopping for a signal")
    rank_zero_info(f"A rank was signalled, so all ranks stop after step {trainer.global_step}.")
    if job.barriers.agreed_signals & REQUEUE:
        path = job.topology.world.on_first(lambda: last.reserve_requeue(trainer))
        trainer.save_checkpoint(path, weights_only=False)
        job.checkpoints.saver.wait()
        job.topology.world.on_first(lambda: last.note_requeue(trainer, path))
        job.topology.world.on_first(_requeue)
    job.supervisor.failures.expect()
    stop(trainer, job)


def stop(trainer: Trainer, job: Job) -> NoReturn:
    """End the run as Lightning does after a SIGTERM."""
    pending_signals.bits = 0
    job.barriers.agreed_signals = 0
    internals.mark_sigterm(trainer)
    raise SIGTERMException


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
