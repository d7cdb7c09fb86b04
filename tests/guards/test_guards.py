"""Ranks that disagree, fail or are signalled end promptly, together, and with the cause."""

import os
import signal
import time
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import SumMetric

from lightning_hsdp import read_checkpoint
from lightning_hsdp.guards import failures, guards
from tests.guards.restartable import restartable
from tests.ranks import ROOT, command, free_port, launch, run
from tests.support import Net, alone, assert_close, assert_equal, batches, fit, hsdp, loader, rank, weights


def impatient():
    failures._TOGETHER_WITHIN, failures._GRACE, guards._SAVE_IN_STEP_WITHIN = 2.0, 2.0, 1.0


def assert_all_end_with(job, *texts):
    assert all(job.codes) and all(text in log for log in job.logs for text in texts), job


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


@pytest.mark.parametrize("hook", ["on_train_batch_end", "training_step", "after fit"])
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

    def body():
        impatient()
        fit(hsdp("cpu"), model := Lonely())
        model.save("after fit")

    job = launch(body, 2, deadline=60)
    failed = 1 if hook == "after fit" else 2
    assert all(job.codes[:failed]) and all(
        "call `save_checkpoint` on every rank" in log for log in job.logs[:failed]
    ), job
    assert os.listdir() == []


class Failing(Net):
    def __init__(self, ranks, act=lambda: 1 / 0):
        super().__init__()
        self.ranks, self.act = ranks, act

    def training_step(self, batch, index):
        if index == 2 and rank() in self.ranks:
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

    run(body, 2)
    assert_close(dict(read_checkpoint("on_exception.ckpt")["state_dict"]), alone("cpu", Net(), limit_train_batches=2))


def test_a_timeout_blames_the_rank_that_is_stuck():
    def body():
        impatient()
        fit(hsdp("cpu", 2, {"timeout": 5}), Failing([2], lambda: time.sleep(600)))

    job = launch(body, deadline=60)
    assert_all_end_with(job, "because rank 2 did not take part")
    assert "Rank 2 is stuck, and exits" in job.logs[2]


class Signalled(L.Callback):
    """Sends a signal to its own process, on one rank, from inside a hook."""

    def __init__(self, number, culprit, hook, call):
        self.calls = 0

        def send(*_):
            self.calls += 1
            if self.calls == call and rank() == culprit:
                os.kill(os.getpid(), number)

        setattr(self, hook, send)


def test_sigterm_to_any_rank_at_any_moment_stops_all_at_one_step(device):
    cases = [
        (0, "on_before_backward", 1, 1),
        (3, "on_train_batch_end", 2, 2),
        (1, "on_validation_batch_start", 1, 3),
        (2, "on_train_epoch_start", 2, 4),
    ]

    def body():
        for culprit, hook, call, step in cases:
            trainer = hsdp(
                device,
                max_epochs=3,
                accumulate_grad_batches=2,
                callbacks=[Signalled(signal.SIGTERM, culprit, hook, call)],
                enable_checkpointing=False,
            )
            with pytest.raises(SIGTERMException):
                trainer.fit(Net(), loader(batches(6)), loader(batches(1)))
            assert (trainer.global_step, trainer.fit_loop.epoch_loop.total_batch_idx + 1) == (step, 2 * step), hook

    run(body)


def test_a_requeue_saves_once_calls_scontrol_once_and_resumes(kind, monkeypatch):
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" $(ls -d hpc_ckpt_*) >> calls\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")

    def job(callbacks, seed=0, folder="."):
        slurm = {
            "JOB_ID": 77,
            "JOB_NAME": "train",
            "NTASKS": 2,
            "NTASKS_PER_NODE": 2,
            "NODEID": 0,
            "PROCID": rank(),
            "LOCALID": rank(),
        }
        os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
        options = {"state_dict_type": kind, "async_save": True}
        trainer = hsdp(
            "cpu",
            2,
            options,
            plugins=[SLURMEnvironment()],
            callbacks=callbacks,
            enable_checkpointing=False,
            default_root_dir=folder,
        )
        trainer.fit(model := Net(seed + rank(), dropout=0.3), StatefulDataLoader(batches(6), batch_size=None))
        return weights(model)

    def first():
        with pytest.raises(SIGTERMException):
            job([Signalled(signal.SIGUSR1, 1, "on_after_backward", 2)])

    run(first, 2)
    assert Path("calls").read_text() == "requeue 77 hpc_ckpt_1.ckpt\n"
    assert read_checkpoint("hpc_ckpt_1.ckpt")["global_step"] == 3
    assert_equal(*run(lambda: (job([], 5), job([], 0, "elsewhere")), 2)[0])


def test_torchrun_restarts_a_killed_job_from_its_last_checkpoint():
    def torchrun(ranks, folder, *arguments):
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--max-restarts=1",
            "--monitor-interval=0.1",
        ]
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        return command(*launcher, *meeting, ROOT / "tests/guards/restartable.py", folder, *arguments)

    assert "Restored all states" in torchrun(2, "broken", "die")
    unbroken = run(lambda: restartable("unbroken"), 2)[0]
    assert_equal(dict(read_checkpoint("broken/last.ckpt")["state_dict"]), unbroken)


def test_a_restart_on_fewer_nodes_goes_on_from_the_last_checkpoint():
    def train(epochs):
        callbacks = [ModelCheckpoint("run", save_last=True)]
        return fit(
            hsdp("cpu", 2, {"state_dict_type": "sharded"}, max_epochs=epochs, callbacks=callbacks),
            Net(),
            ckpt_path="last",
        )

    run(lambda: train(1), 4, nodes=2)
    assert_close(run(lambda: train(2), 2)[0], alone("cpu", Net(), max_epochs=2))
