"""A rank that is killed or stopped ends the others, also while their hosts wait for the device."""

import os
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_hsdp.mesh.groups import own_group
from tests.adapters.ways import fabric_for, loss_of
from tests.health.patience import impatient
from tests.health.test_apart import wait_for
from tests.health.test_failures import Failing
from tests.health.test_frozen import freeze, with_frozen_rank
from tests.ranks import launch
from tests.support import Net, batches, fit, hsdp, rank


def die():
    time.sleep(0.5)  # By now the others wait.
    Path("died").touch()
    os.kill(os.getpid(), signal.SIGKILL)


def assert_the_others_end_soon(job, victim):
    assert time.time() - os.path.getmtime("died") < 15, job
    survivors = [log for number, log in enumerate(job.logs) if number != victim]
    assert all(job.codes) and all(f"Contact with rank {victim} was lost" in log for log in survivors), job


@pytest.mark.essential
@pytest.mark.parametrize("victim", [0, 3])
def test_a_killed_rank_ends_hosts_that_wait_for_the_device(accelerator, victim):
    class Waiting(Net):
        def on_after_backward(self):
            if self.global_step == 4:
                die() if rank() == victim else None
                torch.distributed.all_reduce(total := torch.ones(1, device=self.device), group=self.own_group)
                total.item()

        def on_train_start(self):
            self.own_group = own_group("test", [[0, 1, 2, 3]], None)  # The hosts do not meet before its collectives.
            torch.distributed.all_reduce(torch.ones(1, device=self.device), group=self.own_group)

    def body():
        impatient()
        if accelerator == "sim":
            from tests.simulator import block_when_broken

            block_when_broken()
        fit(hsdp(accelerator), Waiting(), 6)

    job = launch(body, deadline=120)
    assert_the_others_end_soon(job, victim)
    assert accelerator != "sim" or sum("is stuck, and exits" in log for log in job.logs) == 3, job


@pytest.mark.parametrize(("world", "victim"), [(6, 1), (2, 0)])
def test_the_news_of_a_death_reaches_every_rank_though_a_child_outlives_it(world, victim):
    def act():
        if rank() != victim:
            time.sleep(600)
        elif os.fork() == 0:  # As a data loader's worker does.
            time.sleep(20)
            os._exit(0)
        die()

    def body():
        impatient()
        fit(hsdp("cpu", 1), Failing(range(world), act, index=0), 1)

    assert_the_others_end_soon(launch(body, world, deadline=90), victim)


@pytest.mark.parametrize("leaver", [0, 1])
def test_a_fabric_rank_may_work_on_long_after_another_has_finished(leaver):
    def body():
        fabric, module = fabric_for("cpu", 2, {"stuck_exit_delay": 0.2}), Net()
        fabric.backward(loss_of(fabric, fabric.setup(module), batches(1)[0]))
        time.sleep(0 if rank() == leaver else 2)
        os._exit(0)

    job = launch(body, 2, deadline=60)
    assert job.codes == [0, 0] and "must stop" not in "".join(job.logs), job


def test_a_run_ends_though_its_on_exception_hook_raises():
    class Unlucky(L.Callback):
        def on_train_batch_end(self, *_):
            raise ValueError("on all ranks")

        def on_exception(self, *_):
            raise OSError("the disk is full")

    def body():
        with pytest.raises(OSError, match="the disk is full"):
            fit(hsdp("cpu", 2, {"stuck_exit_delay": 0.2}, callbacks=[Unlucky()]), Net())
        time.sleep(rank())
        os._exit(0)

    job = launch(body, 2, deadline=60)
    assert job.codes == [0, 0] and "must stop" not in "".join(job.logs), job


def test_ranks_do_not_wait_to_save_with_one_whose_on_exception_hook_has_raised():
    class Unlucky(L.Callback):
        def on_train_batch_end(self, *_):
            raise ValueError("on all ranks")

        def on_exception(self, trainer, *_):
            if rank() == 0:
                raise OSError("the disk is full")
            trainer.save_checkpoint("failed.ckpt")

    def body():
        with pytest.raises(ValueError if rank() else OSError):
            fit(hsdp("cpu", callbacks=[Unlucky()]), Net())
        Path("raised").touch() if rank() else wait_for("raised")

    job = launch(body, 2, deadline=60)
    assert job.codes == [0, 0] and "failed first, with ValueError: on all ranks" in job.logs[1], job


@pytest.mark.essential
def test_a_stopped_rank_is_named_and_the_others_end(accelerator):
    options = {"timeout": 20 if accelerator == "cuda" else 8}  # NCCL's set-up must fit into it.
    job = with_frozen_rank(lambda: fit(hsdp(accelerator, 2, options), Failing([3], freeze)), 4, frozen=3, deadline=120)
    assert all(job.codes) and all("rank 3" in log for log in job.logs[:3]), job
