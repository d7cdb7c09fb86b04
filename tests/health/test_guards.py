"""Ranks that do different things finish, or end together with the cause."""

import os
import time

import pytest
import torch
from torchmetrics import SumMetric

from lightning_hsdp import read_checkpoint
from tests.health.patience import impatient
from tests.ranks import launch, run
from tests.support import Net, alone, assert_close, batches, fit, hsdp, loader, rank


def test_uneven_training_batches_name_the_rank(device):
    def body():
        for accumulate in (1, 2):
            with pytest.raises(
                RuntimeError, match="ranks 0-1, 3: training batch 3; rank 2: training batch 3, its last"
            ):
                fit(hsdp(device, accumulate_grad_batches=accumulate), Net(), 3 if rank() == 2 else 4)
        with pytest.raises(RuntimeError, match="rank 2: training batch 1, its last"):
            hsdp(device).fit(Net(), iter(batches(1 if rank() == 2 else 4)))

    run(body)


@pytest.mark.quick
def test_uneven_evaluation_counts_every_sample_once(device):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def validation_step(self, batch, index):
            self.total.update(self(batch[0]).sum())
            self.log("total", self.total)

        test_step = validation_step

    def body():
        found = []
        for options in ({}, {"sharding_strategy": "HYBRID_SHARD_ZERO2", "forward_prefetch": True}):
            trainer, model, data = (
                hsdp(device, 2, options, max_epochs=2),
                Counting(),
                loader(batches()[: [1, 4, 3, 2][rank()]]),
            )
            trainer.fit(model, loader(batches(2)), data)
            totals = [trainer.callback_metrics["total"].item(), trainer.test(model, data, verbose=False)[0]["total"]]
            found.append((totals, torch.cat(trainer.predict(model, data)).cpu()))
        predicted = hsdp(device, use_distributed_sampler=True).predict(
            model, torch.utils.data.DataLoader([(n,) for n in range(5)])
        )
        return found, sum(map(len, predicted or []))

    results = run(body)
    alone(device, model := Net(), 2, max_epochs=2)
    expected = [torch.cat([model(x) for x, _ in batches(4, r, 4)[:count]]) for r, count in enumerate([1, 4, 3, 2])]
    total = sum(logits.sum().item() for logits in expected)
    for (found, _), logits in zip(results, expected, strict=True):
        assert_close(found, [([total, total], logits)] * 2, atol=1e-4)
    assert [count for _, count in results] == [2, 1, 1, 1]


def test_batches_beyond_max_steps_may_be_uneven():
    trained = run(lambda: fit(hsdp("cpu", max_steps=3), Net(), 3 + rank()), 2)[0]
    assert_close(trained, alone("cpu", Net(), 3))


def test_uneven_evaluation_that_cannot_finish_is_explained():
    class Talking(Net):
        def validation_step(self, batch, index):
            self.log("loss", self.loss(batch), on_step=True, sync_dist=True)

    def body():
        with pytest.raises(RuntimeError, match="rank 0: the end of an evaluation loader; rank 1: a reduction"):
            hsdp("cpu").validate(Talking(), loader(batches(1 + rank())))

    run(body, 2, deadline=60)


@pytest.mark.parametrize(
    "hook",
    [
        "on_train_batch_end",
        "training_step",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "validation_step",
        "after fit",
    ],
)
@pytest.mark.slow
def test_saving_on_one_rank_is_explained(hook):
    class Lonely(Net):
        def save(self, here):
            if here == hook and self.trainer.is_global_zero:
                self.trainer.save_checkpoint("lonely.ckpt")

        def on_train_batch_end(self, *_):
            self.save("on_train_batch_end")

        def training_step(self, batch, index):
            self.save("training_step")
            return self.loss(batch)

        def on_before_backward(self, loss):
            self.save("on_before_backward")

        def on_after_backward(self):
            self.save("on_after_backward")

        def on_before_optimizer_step(self, optimizer):
            self.save("on_before_optimizer_step")

        def validation_step(self, batch, index):
            self.save("validation_step")
            self.loss(batch)

    def body():
        impatient()
        fit(hsdp("cpu"), model := Lonely(), val_dataloaders=loader(batches(1)))
        model.save("after fit")

    job = launch(body, 2, deadline=60)
    failed = 1 if hook == "after fit" else 2
    assert all(job.codes[:failed]) and all(
        "call `save_checkpoint` on every rank" in log for log in job.logs[:failed]
    ), job
    assert os.listdir() == []


def test_a_save_inside_a_step_waits_for_a_rank_that_is_only_late():
    class Late(Net):
        def on_before_optimizer_step(self, optimizer):
            time.sleep(3.5 * rank())
            self.trainer.save_checkpoint("spike.ckpt")

    def body():
        impatient()
        fit(hsdp("cpu"), Late(), 1)

    run(body, 2, deadline=60)
    assert read_checkpoint("spike.ckpt")["global_step"] == 0
