"""A resumed run is the unbroken run."""

import random
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_hsdp import read_checkpoint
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
    moments,
    rank,
    single,
    stateful_loader,
    staying_sharded,
    weights,
    world,
)

PAIRS = [(x, y) for x, y in torch.randint(VOCAB, (24, 2), generator=torch.Generator().manual_seed(0))]


class Noisy(Net):
    """Draws from every generator, each of which is seeded differently on each rank."""

    def __init__(self, seed):
        super().__init__(seed + rank(), scalar=True, unused=True, dropout=0.3, optimizer="adamw")
        random.seed(seed + rank())
        np.random.seed(seed + rank())

    def training_step(self, batch, index):
        return self.loss(batch) * (1 + random.random() + np.random.rand())


class Stream(IterableDataset):
    def __iter__(self):
        return iter(PAIRS[rank() :: world()])


def train(device, options, make_loader, saves, path=None, **arguments):
    callbacks = [ModelCheckpoint("run", "{step}", save_top_k=-1, **saves)] if path is None else []
    arguments = {"max_epochs": 2, "use_distributed_sampler": True, "enable_checkpointing": path is None, **arguments}
    trainer = staying_sharded(device, None, options, callbacks=callbacks, **arguments)
    model = Noisy(0 if path is None else 100)
    trainer.fit(model, make_loader(), DataLoader(PAIRS, 6), ckpt_path=path)
    scaler = trainer.precision_plugin.state_dict()
    return weights(model), moments(trainer), trainer.optimizers[0].param_groups[0]["lr"], trainer.global_step, scaler


def shuffled():
    return stateful_loader(PAIRS, 8 // world(), shuffle=True)


@pytest.mark.quick
@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.essential
def test_resuming_mid_epoch_is_bit_equal(device, kind, async_save):
    def body():
        options = {"state_dict_type": kind, "async_save": async_save}
        saves = {"every_n_train_steps": 1}
        unbroken = train(device, options, shuffled, saves, precision="16-mixed")
        assert_equal(train(device, options, shuffled, saves, "run/step=4.ckpt", precision="16-mixed"), unbroken)

    run(body)


# The loader, ModelCheckpoint's arguments, the Trainer's, and the steps to resume from.
MOMENTS = {
    "epoch end": (lambda: DataLoader(PAIRS, 4, shuffle=True), {}, {}, [3]),
    "epoch end, workers": (lambda: DataLoader(PAIRS, 4, shuffle=True, num_workers=1), {}, {}, [3]),
    "validation end": (shuffled, {"save_on_train_epoch_end": False}, {}, [3]),
    "every batch": (shuffled, {"every_n_train_steps": 1}, {}, [1, 3, 5]),
    "no validation": (shuffled, {"every_n_train_steps": 1}, {"limit_val_batches": 0}, [2, 3]),
    "before a mid-epoch validation": (shuffled, {"every_n_train_steps": 1}, {"val_check_interval": 2}, [2, 3]),
    "after a mid-epoch validation": (shuffled, {}, {"val_check_interval": 2}, [2, 5]),
    "accumulating": (shuffled, {"every_n_train_steps": 1}, {"accumulate_grad_batches": 2}, [1, 2]),
    "counting steps": (shuffled, {"every_n_train_steps": 1}, {"max_epochs": None, "max_steps": 7}, [3, 4]),
    "counting steps, epoch end": (shuffled, {}, {"max_epochs": None, "max_steps": 7}, [3]),
    "stream": (lambda: stateful_loader(Stream(), 4), {"every_n_train_steps": 1}, {}, [1, 2, 3]),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_resuming_from_any_moment_is_bit_equal(moment):
    make_loader, saves, arguments, steps = MOMENTS[moment]

    def body():
        unbroken = train("cpu", {}, make_loader, saves, **arguments)
        for step in steps:
            resumed = train("cpu", {}, make_loader, saves, f"run/step={step}.ckpt", **arguments)
            assert_equal({step: resumed}, {step: unbroken})

    run(body, 2)


def test_a_resumed_run_does_not_save_again_between_two_steps():
    def body():
        for steps in (1, 2):
            callbacks = [ModelCheckpoint("run", "{step}", every_n_train_steps=1, save_top_k=-1, save_last=True)]
            fit(
                staying_sharded("cpu", max_steps=steps, accumulate_grad_batches=2, callbacks=callbacks),
                Net(),
                ckpt_path="last",
            )

    run(body, 2)
    assert sorted(path.name for path in Path("run").iterdir()) == ["last.ckpt", "step=1.ckpt", "step=2.ckpt"]


def test_saving_does_not_change_the_run(device, kind):
    def body():
        options = {"state_dict_type": kind, "async_save": True}
        saving = train(device, options, shuffled, {"every_n_train_steps": 1})
        assert_equal(saving, train(device, options, shuffled, {"every_n_epochs": 0}))

    run(body, 2)


@pytest.mark.quick
def test_any_mesh_loads_exact_weights_and_moments(device, kind):
    def make():
        return Net(seed=rank() + 1, tied=True, scalar=True, unused=True, optimizer="adamw")

    def save():
        trainer = staying_sharded(device, 2, {"state_dict_type": kind})
        model = make()
        fit(trainer, model)
        trainer.save_checkpoint("saved.ckpt")
        return weights(model), moments(trainer)

    def load(shard_size):
        trainer = staying_sharded(device, shard_size)
        model = make()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(trainer, model, ckpt_path="saved.ckpt")
        told = any("each of 4 ranks, which cannot be mapped" in str(warning.message) for warning in caught)
        assert told == (world() != 4 and rank() == 0)
        assert model.head.weight is model.embed.weight
        assert trainer.optimizers[0].param_groups[0]["initial_lr"] == 0.01
        return weights(model), moments(trainer)

    saved, *loaded = run(lambda: [save(), load(4), load(1)])[0]
    loaded += [run(lambda: load(world()), ranks)[0] for ranks in (3, 1)]
    assert_equal(loaded, [saved] * 4)
    assert_equal(dict(read_checkpoint("saved.ckpt")["state_dict"]), saved[0])


def test_optimizer_state_follows_names_when_the_order_differs(kind):
    class Shuffled(Net):
        def configure_optimizers(self):
            params = list(self.parameters())
            random.Random(self.order).shuffle(params)
            return torch.optim.Adam(params)

    def body():
        states = []
        for order, path in ((rank(), None), (7, "saved.ckpt")):
            trainer = staying_sharded("cpu", 2, {"state_dict_type": kind})
            model = Shuffled()
            model.order = order
            fit(trainer, model, ckpt_path=path)
            trainer.save_checkpoint("saved.ckpt")
            states.append([trainer.optimizers[0].state[p]["exp_avg"].to_local() for p in model.parameters()])
        assert_equal(*states)

    run(body, 2)


def test_an_optimizer_without_state_resumes(kind):
    def body():
        options = {"state_dict_type": kind}
        unbroken = fit(
            staying_sharded(
                "cpu", 2, options, max_epochs=2, callbacks=[ModelCheckpoint("run", "{epoch}", save_top_k=-1)]
            ),
            Net(momentum=0),
        )
        assert_equal(
            fit(staying_sharded("cpu", max_epochs=2), Net(5, momentum=0), ckpt_path="run/epoch=0.ckpt"), unbroken
        )

    run(body, 2)


def test_each_rank_gets_its_own_datamodule_state_back(kind):
    class Data(L.LightningDataModule):
        position = None

        def train_dataloader(self):
            return DataLoader(PAIRS, 12)

        def state_dict(self):
            return {"position": {3: rank(), "empty": {}, "seen": torch.tensor([rank()])}}

        def load_state_dict(self, state):
            self.position = state["position"]

    def body():
        staying_sharded("cpu", 2, {"state_dict_type": kind}, callbacks=[ModelCheckpoint("run", "one")]).fit(
            Net(), Data()
        )
        staying_sharded("cpu").fit(Net(), data := Data(), ckpt_path=Path("run/one.ckpt"))
        return data.position

    assert_equal(run(body, 2), [{3: n, "empty": {}, "seen": torch.tensor([n])} for n in range(2)])


def test_fused_adam_takes_the_moments_of_a_channels_last_checkpoint(device):
    class Convolving(Net):
        def __init__(self):
            super().__init__(optimizer="adamw", fused=True, eps=1e-3)
            self.conv, self.whole = (nn.Conv2d(7, 7, 2, padding=1).to(memory_format=torch.channels_last) for _ in "ab")

        def features(self, x):
            return self.whole(self.conv(super().features(x)[..., None, None])).mean((2, 3))

    single(device, callbacks=[ModelCheckpoint(".", "saved")], enable_checkpointing=True).fit(
        Convolving(), loader(batches(4, 0, 1))
    )
    options = {"ignored_modules": "whole"}
    found = run(
        lambda: fit(staying_sharded(device, 2, options, max_epochs=2), Convolving(), ckpt_path="saved.ckpt"), 2
    )[0]
    assert_close(found, alone(device, Convolving(), max_epochs=2))
