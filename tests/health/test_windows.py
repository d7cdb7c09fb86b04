"""Replicas that go different ways inside an accumulation window, where they do not meet."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch.distributed.device_mesh import init_device_mesh

from lightning_hsdp import read_checkpoint
from tests.adapters.ways import fabric_for, loss_of
from tests.health.patience import impatient
from tests.ranks import launch, run
from tests.support import (
    Net,
    alone,
    assert_close,
    batches,
    fit,
    hsdp,
    rank,
)


class Talking(Net):
    def __init__(self, talk):
        super().__init__()
        self.talk = talk

    def training_step(self, batch, index):
        return self.loss(batch) + 0 * self.talk(self, self.head.bias.sum())


def silently(module, value):
    return value


def on_default_group(module, value):
    dist.all_reduce(torch.ones(1))
    return value


def in_both_passes(module, value):
    return module.all_gather(value, sync_grads=True).sum()


def on_own_group(module, value):
    dist.all_reduce(torch.ones(1), group=module.device_mesh.get_group("replicate"))
    return value


@pytest.mark.parametrize("talk", [silently, on_default_group, in_both_passes])
def test_a_stream_that_ends_early_on_some_ranks_is_an_error_on_all(talk):
    def body():
        whole_world = {"device_mesh": lambda: init_device_mesh("cpu", (4, 1))}
        for short, mesh in [([2], ()), ([2, 3], ()), ([3], (1, whole_world))]:
            trainer = hsdp("cpu", *mesh, accumulate_grad_batches=4)
            with pytest.raises(RuntimeError, match=r"different points .*training batch 2, its last"):
                trainer.fit(Talking(talk), iter(batches(2 if rank() in short else 4)))

    run(body, deadline=60)


def test_loaders_of_different_lengths_are_an_error_before_the_window_that_would_end_early():
    def body():
        trainer = hsdp("cpu", accumulate_grad_batches=3, callbacks=[OnExceptionCheckpoint(".", "failed")])
        with pytest.raises(RuntimeError, match=r"different points .*: training batch 4 of 5"):
            fit(trainer, Talking(on_own_group), 5 if rank() > 1 else 6)

    run(body, deadline=60)
    assert_close(dict(read_checkpoint("failed.ckpt")["state_dict"]), alone("cpu", Net(), 3, accumulate_grad_batches=3))


def test_a_replica_that_is_stuck_beyond_anothers_meeting_ends_the_job_with_the_cause():
    def body():
        impatient()
        hsdp("cpu", 1, accumulate_grad_batches=4).fit(Talking(on_own_group), iter(batches(2 if rank() else 4)))

    job = launch(body, 2, deadline=60)
    cause = "rank 1: training batch 2, its last, about to average its gradients; rank 0 has gone past that"
    assert all(job.codes) and all(cause in log for log in job.logs), job


def test_under_fabric_windows_of_different_lengths_are_an_error_on_all():
    def body():
        fabric = fabric_for("cpu", 1)
        model, count = fabric.setup(Net()), 2 + rank()
        with pytest.raises(RuntimeError, match="different points .* 1 forwards and backwards .* 3 forwards and"):
            for index, batch in enumerate(batches(count), 1):
                with fabric.no_backward_sync(model, index < count):
                    fabric.backward(loss_of(fabric, model, batch))

    run(body, 2, deadline=60)


def test_a_save_on_one_rank_inside_a_window_is_an_error_on_all():
    class Saving(Net):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 1 and rank() == 0:
                self.trainer.save_checkpoint("alone.ckpt")

    def body():
        with pytest.raises(RuntimeError, match="call `save_checkpoint` on every rank"):
            fit(hsdp("cpu", accumulate_grad_batches=4), Saving())

    run(body, deadline=60)
    assert os.listdir() == []


@pytest.mark.slow
@pytest.mark.parametrize(("slow", "failing"), [([5, 6], 6), ([4], 4)], ids=["by batches", "in the same batch"])
def test_an_error_on_all_ranks_is_saved_though_a_replica_is_far_behind(slow, failing):
    class Lagging(Net):
        def training_step(self, batch, index):
            time.sleep(4 / len(slow) * (index in slow and rank() > 1))
            return self.loss(batch)

        def on_train_batch_end(self, outputs, batch, index):
            if index == failing:
                raise ValueError("on all ranks")

    def body():
        impatient()
        with pytest.raises(ValueError, match="on all ranks"):
            fit(hsdp("cpu", accumulate_grad_batches=4, callbacks=[OnExceptionCheckpoint(".", "failed")]), Lagging(), 8)
        return fit(hsdp("cpu"), Net())

    assert_close(run(body, deadline=90)[0], alone("cpu", Net()))
    assert read_checkpoint("failed.ckpt")["global_step"] == 1
