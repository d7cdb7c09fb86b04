"""Rank 0 runs the job's store. When it freezes, the others still end soon after `timeout`, and say why."""

import _thread
import atexit
import gc
import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from lightning_hsdp.checkpoint.format import full_writer
from lightning_hsdp.mesh import connection, groups
from lightning_hsdp.support.background import module_running_in
from tests.health.patience import impatient
from tests.health.test_failures import Failing
from tests.ranks import launch, run_fresh
from tests.support import Net, batches, fit, hsdp, loader, rank

FROZEN = "rank 0 or its node is frozen"


def freeze(*_, **__):
    os.kill(os.getpid(), signal.SIGSTOP)


def with_frozen_rank(train, world=2, frozen=0, deadline=45):
    """The job, whose frozen rank is killed only once the others have ended by themselves."""

    def body():
        impatient()
        Path(f"{rank()}.new").write_text(str(os.getpid()))
        os.rename(f"{rank()}.new", f"{rank()}.pid")
        train()

    def clear_up():
        files = [Path(f"{number}.pid").absolute() for number in range(world)]
        while not over.wait(0.1):
            if all(file.exists() for file in files):
                others = [int(file.read_text()) for file in files]
                first = others.pop(frozen)
                if not any(map(psutil.pid_exists, others)):
                    with suppress(ProcessLookupError):
                        return os.kill(first, signal.SIGKILL)

    over = threading.Event()
    threading.Thread(target=clear_up).start()
    try:
        job = launch(body, world, deadline=deadline)
    finally:
        over.set()
    assert job.codes[frozen] == -signal.SIGKILL, job
    return job


def assert_the_others_name_it(job):
    assert all(code == 1 for code in job.codes[1:]) and all(FROZEN in log for log in job.logs[1:]), job


@pytest.mark.quick
def test_frozen_in_a_step():
    job = with_frozen_rank(lambda: fit(hsdp("cpu", 2, {"timeout": 4}), Failing([0], freeze)), 4)
    assert_the_others_name_it(job)
    assert all("that led to" in log for log in job.logs[1:]) and "will soon reach `timeout`" in job.logs[3], job


@pytest.mark.parametrize(
    ("owner", "name"),
    [(connection, "_name_attempt"), (groups, "connect_neighbors"), (full_writer, "save")],
    ids=["before the default group", "while linking", "in a save"],
)
@pytest.mark.slow
def test_frozen_beside_training(owner, name):
    def train():
        if rank() == 0:
            setattr(owner, name, freeze)
        fit(hsdp("cpu", 2, {"timeout": 3, "async_save": True}), Saving(), 3)

    class Saving(Net):
        def on_train_epoch_end(self):
            self.trainer.save_checkpoint("saved.ckpt")

    assert_the_others_name_it(with_frozen_rank(train))


@pytest.mark.slow
def test_frozen_while_another_waits_in_the_store():
    def train():
        fit(hsdp("cpu", 2, {"timeout": 3}), Failing([0, 1], lambda: dist.new_group() if rank() else freeze()))

    job = with_frozen_rank(train)
    assert_the_others_name_it(job)
    assert "in new_group" in job.logs[1], job


@pytest.mark.slow
def test_frozen_while_another_is_stuck_where_no_timeout_reaches():
    def train():
        fit(hsdp("cpu", 2, {"timeout": 3}), Failing([0, 1], lambda: time.sleep(600) if rank() else freeze()))

    job = with_frozen_rank(train)
    assert_the_others_name_it(job)
    assert "Rank 1 is stuck, and exits" in job.logs[1], job


def test_frozen_in_teardown_holds_nobody():
    def train():
        trainer = hsdp("cpu")
        trainer.accelerator.teardown = (lambda: time.sleep(1.5)) if rank() else freeze
        trainer.fit(Net(), loader(batches(1)))

    assert with_frozen_rank(train).codes[1] == 0


def test_a_set_up_that_is_only_slow_may_outlast_the_timeout():
    def groups_of_the_users():
        time.sleep(3)
        return dist.new_group()

    run_fresh(
        lambda: fit(hsdp("cpu", 2, {"timeout": 2, "process_group": groups_of_the_users}), Net(), 1), 2, deadline=45
    )


def test_no_process_is_ended_without_a_stuck_exit_delay():
    def body():
        impatient()
        atexit._clear()
        atexit.register(time.sleep, 4.5 * rank())
        trainer = hsdp("cpu", 2, {"stuck_exit_delay": None})
        trainer.accelerator.teardown = lambda: time.sleep(0 if rank() else 3)
        with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
            fit(trainer, Failing([1]))
        atexit._run_exitfuncs()

    run_fresh(body, 2, deadline=45)


def test_a_collection_cannot_freeze_the_watchdog_as_it_looks_at_a_thread():
    def start_a_thread(*_):
        """As a finalizer might."""
        _thread.start_new_thread(int, ())

    def body():
        ends = threading.Event()
        waiting = [threading.Thread(target=ends.wait) for _ in range(20)]
        for thread in waiting:
            thread.start()
        gc.callbacks.append(start_a_thread)
        gc.set_threshold(1)
        found = module_running_in(waiting[0].ident)
        gc.callbacks.remove(start_a_thread)
        ends.set()
        return found, gc.isenabled()

    assert run_fresh(body, 1, deadline=20) == [("threading", True)]
