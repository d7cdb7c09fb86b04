"""State that is easily missed comes back too: an optimizer's plain tensors, each replica's own, and a stream's."""

import itertools
import warnings
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset

from lightning_hsdp import DiLoCo, read_checkpoint
from lightning_hsdp.callbacks import EMA
from lightning_hsdp.mesh.placement import whole
from tests.ranks import run
from tests.support import (
    VOCAB,
    Net,
    alone,
    assert_close,
    assert_equal,
    batches,
    fit,
    loader,
    rank,
    stateful_loader,
    staying_sharded,
    weights,
)


def part(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class Momentum(torch.optim.Optimizer):
    """Keeps its state in plain tensors, in one of several forms."""

    def __init__(self, params, form):
        super().__init__(params, {"lr": 0.1})
        self.form = form

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for param in self.param_groups[0]["params"]:
            state = self.state[param]
            grad = part(param.grad)
            assert not any(isinstance(value, DTensor) for value in state.values())
            if self.form == "shard":
                state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + grad
                update = state["exp_avg"]
            elif self.form == "whole":
                state["past"] = 0.9 * state.get("past", 0) + whole(param.grad)
                update = grad / (1 + state["past"].norm())
            else:  # Flat, with a number for each shard, as quantized state is.
                state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + grad.reshape(1, 1, -1)
                state["seen"] = [*state.get("seen", []), grad.square().sum().item()]
                most = max(self.param_groups[0].get("most", 0), *state["seen"])
                self.param_groups[0]["most"] = most
                update = state["exp_avg"].view_as(grad) / (1 + sum(state["seen"]) + most * param.ndim)
            part(param).sub_(update, alpha=0.1)


class WithMomentum(Net):
    def __init__(self, seed, form):
        super().__init__(seed, scalar=True)
        self.form = form

    def configure_optimizers(self):
        return Momentum(self.parameters(), self.form)


def every_epoch(folder="run"):
    return ModelCheckpoint(folder, "{epoch}", save_top_k=-1)


@pytest.mark.slow
def test_optimizer_state_in_plain_tensors_resumes(device, kind):
    def body():
        def train(form, shard_size, path=None, **options):
            callbacks = [] if path else [every_epoch(f"{form}{len(options)}")]
            options = {"state_dict_type": kind, "async_save": True, "optimizer_layout": "shards", **options}
            trainer = staying_sharded(
                device, shard_size, options, max_epochs=2, callbacks=callbacks, enable_checkpointing=not path
            )
            return fit(trainer, WithMomentum(bool(path), form), 2, ckpt_path=path)

        for form in ("shard", "whole", "flat"):
            unbroken = train(form, 2)
            assert_equal({form: train(form, 2, f"{form}0/epoch=0.ckpt")}, {form: unbroken})
            if form != "flat":
                assert_close({form: train(form, 4, f"{form}0/epoch=0.ckpt")}, {form: unbroken})
        with pytest.raises(
            ValueError, match=r"state \(exp_avg, param_groups, seen\) differs from shard to shard.*`shard_size=2`"
        ):
            train("flat", 4, "flat0/epoch=0.ckpt")
        apart = train("flat", 2, replica_sync=DiLoCo(3))
        assert_equal(train("flat", 2, "flat1/epoch=0.ckpt", replica_sync=DiLoCo(3)), apart)
        return unbroken

    unbroken = run(body)[0]
    path = "flat0/epoch=0.ckpt"
    trainer = partial(staying_sharded, device, 2, {"optimizer_layout": "shards"}, max_epochs=2)
    fewer = run(lambda: fit(trainer(), WithMomentum(1, "flat"), 2, ckpt_path=path), 2)[0]
    assert_close(fewer, unbroken)
    assert read_checkpoint("shard0/epoch=0.ckpt")["optimizer_states"][0]["state"][1]["exp_avg"].shape == (VOCAB, 7)


def test_a_released_checkpoint_with_one_shard_of_the_state_says_so():
    def body():
        fit(staying_sharded("cpu", callbacks=[every_epoch()]), Net(width=8), 1)
        if rank() == 0:
            checkpoint = read_checkpoint("run/epoch=0.ckpt")
            checkpoint["hsdp"]["format"] = 1
            checkpoint["optimizer_states"][0]["state"][1]["past"] = torch.ones(4)
            torch.save(checkpoint, "old.ckpt")
        with warnings.catch_warnings(record=True) as caught:
            fit(staying_sharded("cpu"), Net(width=8), 1, ckpt_path="old.ckpt")
        return [str(warning.message) for warning in caught]

    assert any("only rank 0's shard of the optimizer's past" in message for message in run(body, 2)[0])


def test_each_replicas_average_resumes_under_diloco(device, kind):
    def body():
        def train(path, mode):
            callbacks = [EMA(0.8), *([] if path else [every_epoch()])]
            options = {"state_dict_type": kind, "replica_sync": mode}
            trainer = staying_sharded(
                device, 2, options, max_epochs=2, callbacks=callbacks, enable_checkpointing=not path
            )
            return fit(trainer, Net(bool(path), scalar=True), ckpt_path=path)

        unbroken = train(None, DiLoCo(3))
        assert_equal(train("run/epoch=0.ckpt", DiLoCo(3)), unbroken)
        return train("run/epoch=0.ckpt", None)

    without_diloco = run(body)
    assert_equal(without_diloco[2], without_diloco[0])


class Queue(IterableDataset):
    """Each epoch takes the next three items, which are then gone."""

    def __init__(self, start, eager):
        self.items = itertools.count(start)
        self.eager = eager

    def __iter__(self):
        taken = itertools.islice(self.items, 3)
        return iter(list(taken)) if self.eager else taken


class Counting(IterableDataset):
    """Goes on where the last epoch ended, and knows where that is."""

    position = 0

    def __iter__(self):
        for _ in range(3):
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class OwnLoader(Counting):
    def __len__(self):
        return 3


class Resuming(OwnLoader):
    """After a load, its next iterator gives only what was left of that epoch."""

    left = 3

    def __iter__(self):
        left = self.left
        self.left = 3
        yield from itertools.islice(super().__iter__(), left)

    def load_state_dict(self, state):
        self.position = state["position"]
        self.left = -state["position"] % 3


class Recording(Net):
    def __init__(self):
        super().__init__(dropout=0.3)
        self.seen = []

    def training_step(self, item, index):
        self.seen.append(int(item))
        return self.loss(torch.full((2, 4), int(item) % VOCAB))

    def train_dataloader(self):
        return self.make_loader()


# Each takes the first item that a stream without state still has.
LOADERS = {
    "read once": lambda start: DataLoader(Queue(start, eager=False), None),
    "read once and at once": lambda start: DataLoader(Queue(start, eager=True), None),
    "torchdata": lambda _: stateful_loader(Counting(), None),
    "torchdata with a length": lambda _: stateful_loader(OwnLoader(), None),
    "own": lambda _: Counting(),
    "own with a length": lambda _: OwnLoader(),
    "own that resumes": lambda _: Resuming(),
}


def stream_run(make_loader, path=None, saves=None, **arguments):
    callbacks = [] if path else [ModelCheckpoint("run", "{step}", save_top_k=-1, enable_version_counter=False, **saves)]
    model = Recording()
    model.make_loader = make_loader
    trainer = staying_sharded(
        "cpu", max_epochs=3, callbacks=callbacks, enable_checkpointing=not path, limit_val_batches=0, **arguments
    )
    trainer.fit(model, ckpt_path=path)
    return model.seen, weights(model)


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_at_an_epochs_end_starts_each_loader_once(name):
    make = LOADERS[name]

    def body():
        limits = [{}, {"limit_train_batches": 2}] if name in ("torchdata", "own", "own with a length") else [{}]
        never_reached = {"limit_train_batches": 5}, {}
        for arguments, saves in (*itertools.product(limits, ({}, {"every_n_train_steps": 1})), never_reached):
            step = min(arguments.get("limit_train_batches", 3), 3)
            seen, unbroken = stream_run(lambda: make(0), saves=saves, **arguments)
            assert arguments or seen == list(range(9))
            resumed = stream_run(lambda: make(3), f"run/step={step}.ckpt", **arguments)
            assert_equal({str((arguments, saves)): resumed}, {str((arguments, saves)): (seen[step:], unbroken)})

    run(body, 1)


def test_lasting_workers_that_may_skip_items_are_warned_of():
    def make():
        return stateful_loader(Counting(), None, num_workers=1, persistent_workers=True)

    def body():
        stream_run(make, saves={})
        with pytest.warns(UserWarning, match="drops the items that its workers have read ahead"):
            stream_run(make, "run/step=3.ckpt")

    run(body, 1)


@pytest.mark.parametrize("every", [1, 2])
def test_loaders_are_reloaded_in_the_epochs_of_the_unbroken_run(every):
    def body():
        arguments = {"reload_dataloaders_every_n_epochs": every}
        _, unbroken = stream_run(lambda: DataLoader(range(3), None, shuffle=True), saves={}, **arguments)
        for step in (3, 6):
            resumed = stream_run(lambda: DataLoader(range(3), None, shuffle=True), f"run/step={step}.ckpt", **arguments)
            assert_equal({step: resumed[1]}, {step: unbroken})

    run(body, 1)


@pytest.mark.parametrize("cure", ["skip", "clip"])
def test_a_spike_does_not_leak_into_later_steps_through_int8(device, cure):
    class Spiking(Net):
        def training_step(self, batch, index):
            return self.loss(batch) * (1e8 if index == 1 else 1)

        def on_before_optimizer_step(self, optimizer):
            if cure == "skip" and self.global_step == 1:
                optimizer.zero_grad()

    arguments = {"gradient_clip_val": 1.0} if cure == "clip" else {}
    found = run(lambda: fit(staying_sharded(device, 1, {"replica_sync": "int8"}, **arguments), Spiking()), 3)[0]
    assert_close(found, alone(device, Spiking(), **arguments), atol=5e-3)


def test_a_checkpoint_without_optimizers_starts_them_afresh(kind):
    def body():
        trainer = staying_sharded("cpu", 2, {"state_dict_type": kind})
        trainer.predict(Net(), DataLoader(torch.zeros(1, 2, dtype=torch.long)))
        trainer.save_checkpoint("untrained.ckpt")
        return fit(staying_sharded("cpu"), Net(1), ckpt_path="untrained.ckpt")

    assert_close(run(body, 2)[0], alone("cpu", Net()))
    assert read_checkpoint("untrained.ckpt")["optimizer_states"] == []


@pytest.mark.parametrize("options", [{"state_dict_type": "sharded"}, {"async_save": True}, {}], ids=str)
def test_a_logger_that_would_miss_checkpoints_says_so(options):
    class Uploading(L.pytorch.loggers.CSVLogger):
        _log_model = "all"  # Where the loggers of W&B and MLflow keep their `log_model`.

    def body():
        with warnings.catch_warnings(record=True) as caught:
            fit(staying_sharded("cpu", 1, options, logger=Uploading("."), callbacks=[every_epoch()]), Net(), 1)
        return any("`Uploading(log_model=...)` skips" in str(warning.message) for warning in caught)

    assert run(body, 1) == [bool(options)]


def saved_after_connect(device, kind):
    model = Net(1)
    options = {"state_dict_type": kind}
    for name in ("plain.ckpt", "sharded.ckpt"):
        trainer = staying_sharded(device, options=options)
        trainer.strategy.connect(model)
        trainer.save_checkpoint(name)
        expected = weights(model)
        staying_sharded(device).validate(model, loader(batches(1)), verbose=False)
        assert_equal(read_checkpoint(name)["state_dict"], expected)
        resumed = fit(staying_sharded(device), Net(2), ckpt_path=name)
        assert_equal(fit(staying_sharded(device), model), resumed)


def test_a_connected_model_is_saved_without_a_run(device, kind):
    run(lambda: saved_after_connect(device, kind), 2)


def test_one_rank_may_read_a_weight_right_before_a_save_without_a_run():
    def body():
        expected = fit(staying_sharded("cpu", options={"timeout": 30}), model := Net(), 1)
        trainer = staying_sharded("cpu")
        trainer.strategy.connect(model)
        if rank() == 0:
            assert_equal(model.head.weight.detach().full_tensor(), expected["head.weight"])
        trainer.save_checkpoint("saved.ckpt")
        assert_equal(dict(read_checkpoint("saved.ckpt")["state_dict"]), expected)

    run(body, 2)


def failed_before_set_up(device):
    fit(trainer := staying_sharded(device), Net(1))
    trainer.save_checkpoint("run/on_exception.ckpt")
    model = Net(2)
    model.training_step = None
    with pytest.raises(Exception, match="No `training_step"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        fit(staying_sharded(device, callbacks=[OnExceptionCheckpoint("run")]), model)
    assert read_checkpoint("run/on_exception.ckpt")["global_step"] == 4


def test_a_run_that_fails_to_start_keeps_the_earlier_checkpoint(device):
    run(lambda: failed_before_set_up(device), 2)
