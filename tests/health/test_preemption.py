"""A signal to one rank stops all of them, and loses nothing."""

import multiprocessing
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

from lightning_hsdp import read_checkpoint
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.trainer import last
from tests.health.patience import impatient
from tests.ranks import command, launch, run_fresh
from tests.support import (
    Net,
    alone,
    assert_close,
    assert_equal,
    batches,
    fit,
    hsdp,
    loader,
    rank,
    stateful_loader,
    weights,
)


class Signalled(L.Callback):
    """Sends a signal to its own process, on one rank, from inside a hook."""

    def __init__(self, number, culprit, hook, call):
        self.calls = 0

        def send(*_, **__):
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

    run_fresh(body)


def test_sigterm_saves_a_checkpoint_though_a_rank_is_late():
    class Late(L.Callback):
        def on_exception(self, *_):
            time.sleep(3 * (rank() == 0))

    def body():
        impatient()
        callbacks = [Signalled(signal.SIGTERM, 1, "on_before_backward", 1), Late(), OnExceptionCheckpoint(".")]
        with pytest.raises(SIGTERMException):
            fit(hsdp("cpu", callbacks=callbacks), Net())

    run_fresh(body, 2)
    assert_close(dict(read_checkpoint("on_exception.ckpt")["state_dict"]), alone("cpu", Net(), 2))


def test_sigterm_that_also_reaches_loader_workers_stops_at_a_step():
    class Seeds(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return (*batches(8)[index], torch.initial_seed())

    class Model(Net):
        def on_after_backward(self):
            if self.global_step == 1:
                for pid in [os.getpid(), *(child.pid for child in multiprocessing.active_children())]:
                    os.kill(pid, signal.SIGTERM)
                time.sleep(0.5)

        def on_train_batch_start(self, batch, index):
            self.seed = batch[2]

    def body():
        L.seed_everything(0, workers=True)
        data = torch.utils.data.DataLoader(Seeds(), None, num_workers=1, persistent_workers=True)
        trainer, model = hsdp("cpu"), Model()
        with pytest.raises(SIGTERMException):
            trainer.fit(model, data)
        for child in multiprocessing.active_children():  # As Python does at exit.
            child.terminate()
            child.join()
        return trainer.global_step, model.seed

    steps, seeds = zip(*run_fresh(body, 2, deadline=60), strict=True)
    assert steps == (3, 3) and seeds[0] != seeds[1]  # Lightning's seeding of workers by rank still applies.


def test_sigterm_stops_an_evaluation_also_if_it_came_at_the_end_of_fit():
    class Counting(Net):
        seen = 0

        def on_test_batch_end(self, *_):
            self.seen += 1

    def body():
        impatient()
        late = Signalled(signal.SIGTERM, 1, "on_train_batch_end", 4)
        fit(trainer := hsdp("cpu", callbacks=[late], enable_checkpointing=False), model := Counting())
        with pytest.raises(SIGTERMException):
            trainer.test(model, loader(batches(6)))
        trainer.callbacks = [Signalled(signal.SIGTERM, 1, "on_test_batch_start", 3)]
        with pytest.raises(SIGTERMException if rank() else RuntimeError, match=None if rank() else "1 .* SIGTERM"):
            trainer.test(model, loader(batches(6)))
        return model.seen

    assert run_fresh(body, 2, deadline=60) == [2, 2]


def test_stopping_before_any_training_keeps_the_checkpoints():
    class Unready(Net):
        def on_fit_start(self):
            raise KeyError("the weights are back, but not the optimizer")

    def trainer(*callbacks):
        return hsdp("cpu", callbacks=[*callbacks, OnExceptionCheckpoint(".")])

    def body():
        with pytest.raises(SIGTERMException):
            fit(trainer(Signalled(signal.SIGTERM, 1, "on_before_backward", 1)), Net())
        with pytest.raises(KeyError):
            fit(trainer(), Unready(), ckpt_path="last")
        stop = [Signalled(signal.SIGTERM, rank(), "on_validation_start", 1)]
        with pytest.raises(SIGTERMException):
            (stopped := trainer(*stop)).validate(Net(), loader(batches(2)))
        stopped.save_checkpoint("asked for.ckpt")

    run_fresh(body, 2, deadline=60)
    assert read_checkpoint("on_exception.ckpt")["global_step"] == 2
    assert read_checkpoint("asked for.ckpt")["global_step"] == 0


@pytest.mark.slow
def test_loader_workers_let_the_process_exit_when_an_exception_hook_fails():
    Path("job.py").write_text(
        """
import lightning as L, torch
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_hsdp import HSDPStrategy

class Failing(L.Callback):
    def on_train_batch_end(self, *_):
        raise KeyError

    def on_exception(self, *_):
        raise OSError("the disk is full")

data = torch.utils.data.DataLoader(torch.ones(8, 32), num_workers=1, multiprocessing_context="fork")
L.Trainer(accelerator="cpu", strategy=HSDPStrategy(), callbacks=[Failing()], logger=False).fit(BoringModel(), data)
"""
    )
    assert "the disk is full" in command("job.py", deadline=90, check=False)


@pytest.fixture
def slurm(monkeypatch):
    """A function that trains as a SLURM task, with a stub `scontrol` that notes its calls."""
    Path("bin").mkdir()
    Path("bin/scontrol").write_text('#!/bin/sh\necho "$@" $(ls -d hpc_ckpt_*) >> calls\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")

    def job(callbacks=(), seed=0, folder=".", kind="full", entry="fit", **arguments):
        task = {"JOB_ID": 77, "JOB_NAME": "train", "NTASKS": 2, "NTASKS_PER_NODE": 2, "NODEID": 0}
        task.update(PROCID=rank(), LOCALID=rank())
        os.environ.update({f"SLURM_{name}": str(value) for name, value in task.items()})
        settings = {"plugins": [SLURMEnvironment()], "callbacks": list(callbacks), "default_root_dir": folder}
        saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
        trainer = hsdp("cpu", 2, {"state_dict_type": kind, "async_save": True}, enable_checkpointing=saves, **settings)
        model = Net(seed + rank(), dropout=0.3)
        getattr(trainer, entry)(model, stateful_loader(batches(6), batch_size=None), **arguments)
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        return weights(model), trainer.ckpt_path and Path(trainer.ckpt_path).name

    return job


@pytest.mark.parametrize(
    ("kind", "hook", "call", "step"), [("full", "setup", 1, 1), ("sharded", "on_after_backward", 2, 3)]
)
def test_a_requeue_saves_once_calls_scontrol_once_and_resumes(slurm, kind, hook, call, step):
    def first():
        with pytest.raises(SIGTERMException):
            slurm([Signalled(signal.SIGUSR1, 1, hook, call)], kind=kind)

    run_fresh(first, 2)
    assert Path("calls").read_text() == "requeue 77 hpc_ckpt_1.ckpt\n"
    assert read_checkpoint("hpc_ckpt_1.ckpt")["global_step"] == step
    assert_equal(*run_fresh(lambda: (slurm(seed=5)[0], slurm(folder="elsewhere")[0]), 2)[0])


@pytest.mark.parametrize("cause", ["exit status 3", "No such file"])
def test_a_failing_scontrol_warns_and_the_job_stops_with_its_checkpoint(slurm, cause):
    def body():
        if cause == "No such file":
            os.environ["PATH"] = "nowhere"
        with pytest.raises(SIGTERMException):
            slurm([Signalled(signal.SIGUSR1, 1, "on_after_backward", 2)])

    Path("bin/scontrol").write_text("#!/bin/sh\nexit 3\n")
    job = launch(body, 2, deadline=60)
    assert job.codes == [0, 0] and "SLURM job 77 was not requeued" in job.logs[0] and cause in job.logs[0], job
    assert read_checkpoint("hpc_ckpt_1.ckpt")["global_step"] == 3


def test_last_means_the_requeue_checkpoint_of_this_run_while_it_is_the_newest(slurm):
    def train(name, *callbacks):
        saving = ModelCheckpoint(name, save_last=True, every_n_train_steps=2)
        return slurm([*callbacks, saving], kind="sharded", ckpt_path="last")

    def body():
        with pytest.raises(SIGTERMException):
            train("run", Signalled(signal.SIGUSR1, 1, "on_after_backward", 2))
        return train("other run"), train("run"), train("run")

    (unbroken, fresh), (resumed, requeued), (_, later) = run_fresh(body, 2)[0]
    assert (fresh, requeued) == (None, "hpc_ckpt_1.ckpt") and later.startswith("last")
    assert_equal(resumed, unbroken)


def test_sigterm_stops_an_evaluation_that_a_requeue_signal_did_not(slurm):
    def body():
        signals = [(signal.SIGUSR1, "on_test_start"), (signal.SIGTERM, "on_test_batch_end")]
        with pytest.raises(SIGTERMException):
            slurm([Signalled(number, rank(), hook, 1) for number, hook in signals], entry="test")

    run_fresh(body, 2, deadline=60)


@pytest.mark.filterwarnings("ignore:.*there is no last checkpoint")
@pytest.mark.parametrize("root", ["shared", "memory://shared"])
def test_runs_that_share_a_folder_never_get_each_others_requeue(root):
    def requeued(trainer, path):
        (place := Location.of(path)).claim(b"a checkpoint")
        last.note_requeue(trainer, path)
        return str(place)

    one, two = (L.Trainer(default_root_dir=root, callbacks=[ModelCheckpoint(name)], logger=False) for name in "ab")
    at_once = [last.reserve_requeue(trainer) for trainer in (one, two)]
    paths = list(map(requeued, (one, two), at_once))
    assert [last.find_last(one), last.find_last(two)] == paths and paths[0] != paths[1]

    Location.of(root).remove()
    assert requeued(two, last.reserve_requeue(two)) == paths[0]
    assert [last.find_last(one), last.find_last(two)] == [None, paths[0]]
