"""A rank that fails, dies or hangs ends all ranks promptly, and is named."""

import atexit
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_hsdp import read_checkpoint
from lightning_hsdp.engine.model import ShardedModel
from tests.health.patience import impatient
from tests.ranks import launch, run_fresh
from tests.support import Net, alone, assert_close, fit, hsdp, rank


def assert_all_end_with(job, *texts):
    assert all(job.codes) and all(text in log for log in job.logs for text in texts), job


class Failing(Net):
    def __init__(self, ranks, act=lambda: 1 / 0, index=2):
        super().__init__()
        self.ranks, self.act, self.index = ranks, act, index

    def training_step(self, batch, index):
        if index == self.index and rank() in self.ranks:
            self.act()
        return self.loss(batch)


@pytest.mark.quick
@pytest.mark.parametrize("culprit", [0, 3])
def test_an_exception_on_one_rank_ends_all_with_its_cause(device, culprit):
    def body():
        impatient()
        try:
            fit(hsdp(device, callbacks=[OnExceptionCheckpoint(".")]), Failing([culprit]))
        except ZeroDivisionError:
            time.sleep(3)  # The others must not depend on this process ending.
            raise

    job = launch(body, deadline=60)
    assert_all_end_with(job, "division by zero")
    assert all(f"Rank {culprit} failed first" in log for number, log in enumerate(job.logs) if number != culprit), job
    assert os.listdir() == []


def test_an_exception_on_all_ranks_leaves_a_checkpoint(kind):
    def body():
        with pytest.raises(ZeroDivisionError):
            fit(
                hsdp("cpu", 2, {"state_dict_type": kind, "async_save": True}, callbacks=[OnExceptionCheckpoint(".")]),
                Failing([0, 1]),
            )

    run_fresh(body, 2)
    assert_close(dict(read_checkpoint("on_exception.ckpt")["state_dict"]), alone("cpu", Net(), limit_train_batches=2))


def test_no_checkpoint_is_saved_from_half_an_optimizer_step():
    class Torn(torch.optim.SGD):
        def step(self, closure):
            closure()
            raise KeyError("halfway")

    class Model(Net):
        def configure_optimizers(self):
            return Torn(self.parameters())

    class FailsBeforeTheUpdate(Net):
        def on_before_optimizer_step(self, optimizer):
            raise KeyError("in time")

    def body():
        for model, name in ((Model(), "torn"), (FailsBeforeTheUpdate(), "whole")):
            with pytest.raises(KeyError):
                fit(hsdp("cpu", callbacks=[OnExceptionCheckpoint(".", name)]), model)

    job = launch(body, 2)
    assert job.codes == [0, 0] and "in the middle of an optimizer step" in job.logs[0], job
    assert os.listdir() == ["whole.ckpt"]


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_save_that_is_refused_leaves_the_last_checkpoint(save_last):
    def body():
        impatient()
        saving = ModelCheckpoint("run", save_last=save_last, every_n_train_steps=2, save_on_exception=True)
        fit(hsdp("cpu", callbacks=[saving]), Failing([0], index=3))

    assert_all_end_with(launch(body, 2, deadline=60), "division by zero")
    assert read_checkpoint("run/last.ckpt")["global_step"] == 2


def test_ranks_that_fail_in_different_layers_save_nothing():
    def body():
        model = Net()
        model.blocks[rank()].up.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit(hsdp("cpu", 1, callbacks=[OnExceptionCheckpoint(".")]), model)

    run_fresh(body, 2, deadline=60)
    assert os.listdir() == []


@pytest.mark.parametrize(("hook", "shard_size"), [("on_after_backward", 2), ("on_train_batch_end", 4), ("forward", 1)])
@pytest.mark.slow
def test_a_timeout_blames_the_rank_that_is_stuck(hook, shard_size):
    def body():
        impatient()
        model = Net()

        original = getattr(model, hook)

        def hang(*arguments):
            if model.global_step == 4 and rank() == 2:
                time.sleep(600)
            if model.global_step == 4 and rank() == 0 and hook == "forward":
                time.sleep(3)  # Late to the collective, so it has not timed out when the others have.
            return original(*arguments)

        setattr(model, hook, hang)
        fit(hsdp("cpu", shard_size, {"timeout": 8}), model, 6)

    job = launch(body, deadline=90)
    assert_all_end_with(job, "because rank 2 did not take part")
    assert "Rank 2 is stuck, and exits" in job.logs[2]
    assert "Furthest behind: rank 2." in "".join(job.logs), job


def test_a_timeout_of_the_users_own_is_not_blamed_on_others():
    def time_out():
        raise RuntimeError("DataLoader timed out after 5 seconds")

    def body():
        impatient()
        fit(hsdp("cpu"), Failing([1], time_out))

    job = launch(body, 2, deadline=60)
    assert "RuntimeError: Rank 1 failed first, with RuntimeError: DataLoader timed out" in job.logs[0], job


@pytest.mark.parametrize(("victim", "text"), [(3, "Contact with rank 3 was lost"), (0, "rank 0 or its node has died")])
def test_a_killed_rank_is_named(victim, text):
    def body():
        impatient()
        fit(hsdp("cpu"), Failing([victim], lambda: os.kill(os.getpid(), signal.SIGKILL)))

    job = launch(body, deadline=60)
    assert all(job.codes) and all(text in log for number, log in enumerate(job.logs) if number != victim), job


def test_the_first_traceback_is_printed_though_its_rank_is_then_ended():
    def deep_in_the_model():
        raise KeyError

    def body():
        impatient()
        trainer = hsdp("cpu")
        trainer.accelerator.teardown = lambda: time.sleep(600)
        fit(trainer, Failing([1], deep_in_the_model))

    job = launch(body, 2, deadline=60)
    assert "in deep_in_the_model" in job.logs[1] and "Rank 1 is stuck, and exits" in job.logs[1], job


def test_a_rank_that_hangs_in_teardown_or_at_exit_is_ended():
    """As one does whose GPU still waits in a collective."""

    def body():
        impatient()
        atexit._clear()
        atexit.register(time.sleep, 600)
        trainer = hsdp("cpu")
        if rank() == 0:
            trainer.accelerator.teardown = lambda: time.sleep(600)
        with pytest.raises(ZeroDivisionError):
            fit(trainer, Failing([1]))
        atexit._run_exitfuncs()

    job = launch(body, 2, deadline=60)
    assert job.codes == [1, 1] and "Rank 0 is stuck, and exits. Rank 1 failed first" in job.logs[0], job
    assert "Timeout (0:00:04)" in job.logs[1], job


@pytest.mark.parametrize("collective", ["all-gather", "reduce-scatter"])
def test_ranks_that_run_out_of_memory_in_one_unit_end_promptly_if_only_some_began_a_collective(device, collective):
    class Starved:
        """Rank 0 has no memory for the collective's buffer, and rank 1 none just after it."""

        def __init__(self, start):
            self.start = start

        def allocate(self, size, **arguments):
            if model.global_step == 4 and rank() == 0:
                raise torch.OutOfMemoryError("out of memory")
            return torch.empty(*size, **arguments)

        def __call__(self, output_tensor, input_tensor, group, async_op=False, **arguments):
            if model.global_step < 4:
                return self.start(output_tensor, input_tensor, group=group, **arguments)
            # As NCCL does, let the host go on while the collective waits.
            threading.Thread(
                target=self.start, args=(output_tensor, input_tensor), kwargs={"group": group}, daemon=True
            ).start()
            time.sleep(0.5)
            raise torch.OutOfMemoryError("out of memory")

    class Starving(Net):
        def on_train_start(self):
            if collective == "all-gather":
                ShardedModel.of(self).units[1].methods.set_custom_all_gather(Starved(dist.all_gather_into_tensor))
            else:
                ShardedModel.of(self).units[2].methods.set_custom_reduce_scatter(Starved(dist.reduce_scatter_tensor))

    def body():
        global model
        impatient()
        model = Starving()
        fit(hsdp(device, callbacks=[OnExceptionCheckpoint(".")]), model, 6)

    job = launch(body, 2, deadline=60)
    assert_all_end_with(job, "out of memory")
    assert "only some have stopped here" in job.logs[0] and os.listdir() == [], job


def test_uneven_sends_of_the_users_do_not_cost_the_checkpoint_on_a_joint_exception():
    class Sending(Failing):
        def on_train_start(self):
            dist.monitored_barrier()

    def body():
        with pytest.raises(ZeroDivisionError):
            fit(hsdp("cpu", callbacks=[OnExceptionCheckpoint(".")]), Sending(range(4)))

    run_fresh(body)
    assert read_checkpoint("on_exception.ckpt")["global_step"] == 2
