"""A script that catches the exception of one run, and starts the next."""

import time

import pytest
import torch.distributed as dist

from lightning_hsdp.health import failures
from tests.ranks import launch, run_fresh
from tests.support import Net, alone, assert_close, batches, fit, hsdp, loader, rank


class Pruned(Exception):
    pass


def failing_in(hook, act):
    original = getattr(model := Net(), hook)

    def fail(*arguments):
        if model.global_step == 2:
            act()
        return original(*arguments)

    setattr(model, hook, fail)
    return model


def sweep(hook, late_rank, seconds):
    def prune():
        time.sleep(seconds * (rank() == late_rank))
        raise Pruned

    with pytest.raises(Pruned):
        hsdp("cpu").fit(failing_in(hook, prune), loader(batches(2 + (hook == "training_step"))), loader(batches(1)))
    dist.barrier()
    return fit(hsdp("cpu"), Net())


def test_a_sweep_goes_on_when_one_rank_raises_late():
    def body():
        failures._TOGETHER_WITHIN = 0.2
        return sweep("on_validation_end", 0, 2)

    assert_close(run_fresh(body, deadline=60), [alone("cpu", Net())] * 4)


@pytest.mark.slow
def test_a_sweep_goes_on_when_the_ranks_raise_seven_seconds_apart():
    found = run_fresh(lambda: sweep("training_step", 1, 7), 2, deadline=60)
    assert_close(found, [alone("cpu", Net())] * 2)


@pytest.mark.parametrize("hook", ["validation_step", "on_validation_end"])
def test_ranks_that_wait_for_the_failed_one_are_released_at_once_and_the_next_run_says_why(hook):
    def prune():
        if rank() == 0:
            raise Pruned("hopeless")

    def body():
        failures._TOGETHER_WITHIN, failures._LATE_WITHIN = 0.2, 600
        with pytest.raises((Pruned, RuntimeError), match="hopeless"):
            hsdp("cpu").fit(failing_in(hook, prune), loader(batches(2)), loader(batches(1)))
        with pytest.raises(RuntimeError, match="cannot run again.*Rank 0 failed first, with Pruned: hopeless"):
            fit(hsdp("cpu"), Net())

    job = launch(body, 2, deadline=60)
    assert job.codes == [0, 0], job
