"""ModelCheckpoint and the user's own hooks act as under DDP."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch.distributed.tensor import distribute_tensor

from lightning_hsdp import load_from_checkpoint, read_checkpoint
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.placement import whole
from tests.ranks import run
from tests.support import STAY_SHARDED, Net, assert_close, assert_equal, batches, ddp, fit, hsdp, loader, rank, weights


class Scored(Net):
    def validation_step(self, batch, index):
        self.log("score", [3.0, 1.0, 2.0, 4.0][self.current_epoch % 4], batch_size=1)


SETTINGS = {
    "top": {"monitor": "score", "save_top_k": 2, "save_last": True},
    "link": {"save_last": "link"},
    "versions": {"filename": "same", "save_top_k": -1, "save_weights_only": True},
}


@pytest.mark.parametrize(("kind", "async_save"), [("full", True), ("sharded", False), ("sharded", True)])
def test_model_checkpoint_keeps_the_files_that_it_keeps_under_ddp(kind, async_save):
    def body():
        def train(make, folder):
            callbacks = [ModelCheckpoint(f"{folder}/{name}", **settings) for name, settings in SETTINGS.items()]
            callbacks[2]._every_n_epochs = 0
            callbacks[2]._every_n_train_steps = 1
            callbacks[1].__class__ = type("Link", (ModelCheckpoint,), {})
            trainer = make(callbacks=callbacks, max_epochs=4)
            model = Scored()
            trainer.fit(model, loader(batches(1)), loader(batches(1)))
            test = trainer.test(model, loader(batches(1)), ckpt_path="best", verbose=False)
            last = trainer.predict(model, loader(batches(1)), ckpt_path="last")
            return test[0]["loss"], last

        options = {"state_dict_type": kind, "async_save": async_save}
        assert_close(train(lambda **a: hsdp("cpu", 2, options, **a), "ours"), train(lambda **a: ddp("cpu", **a), "ddp"))

    run(body, 2)
    for name in SETTINGS:
        assert sorted(os.listdir(f"ours/{name}")) == sorted(os.listdir(f"ddp/{name}"))
        for file in os.listdir(f"ddp/{name}"):
            ours = read_checkpoint(f"ours/{name}/{file}")
            theirs = torch.load(f"ddp/{name}/{file}")
            assert set(ours) - {"hsdp"} == set(theirs)
            assert ours["global_step"] == theirs["global_step"]
            assert_close(dict(ours["state_dict"]), dict(theirs["state_dict"]))
    assert os.readlink("ours/link/last.ckpt") == os.readlink("ddp/link/last.ckpt")


@dataclass
class Box:
    shard: torch.Tensor


class Editing(Net):
    def state_dict(self, *args, **kwargs):
        return {key: value for key, value in super().state_dict(*args, **kwargs).items() if "norm" not in key}

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["head.bias"]
        checkpoint["state_dict"]["renamed"] = checkpoint["state_dict"].pop("head.weight")
        checkpoint["mine"] = {1: [self.embed.weight.detach() * 2], "empty": {}, "box": Box(self.embed.weight.detach())}
        if rank() == 0:
            del checkpoint["state_dict"]["blocks.0.up.bias"]

    def on_load_checkpoint(self, checkpoint):
        state = checkpoint["state_dict"]
        state["head.weight"] = state.pop("renamed") * 3
        state["head.bias"] = torch.arange(11.0)
        self.mine = checkpoint["mine"]


def test_hooks_edit_what_is_saved_and_loaded(device, kind):
    def body():
        trainer = hsdp(device, 2, {"state_dict_type": kind, **STAY_SHARDED})
        trained = fit(trainer, Editing())
        trainer.save_checkpoint("saved.ckpt")
        with pytest.raises(RuntimeError, match="Missing key"):
            hsdp(device, 2, {"weights_only": False}).validate(
                Editing(1), loader(batches()), "saved.ckpt", verbose=False
            )
        model = Editing(1)
        model.strict_loading = False
        hsdp(device, 4, STAY_SHARDED).validate(
            model, loader(batches()), "saved.ckpt", verbose=False, weights_only=False
        )
        edits = {"head.weight": trained["head.weight"] * 3, "head.bias": torch.arange(11.0)}
        assert_equal(weights(model), {**trained, **edits, "blocks.0.up.bias": Net(1).blocks[0].up.bias})
        assert model.mine["empty"] == {}
        assert model.mine[1][0].placements == model.embed.weight.placements
        assert_equal(whole(model.mine[1][0]).cpu(), trained["embed.weight"] * 2)
        assert_equal(whole(model.mine["box"].shard).cpu(), trained["embed.weight"])

    run(body)


def test_a_shard_that_would_be_saved_in_part_is_refused(kind):
    def body():
        trainer = hsdp("cpu", 2, {"state_dict_type": kind, **STAY_SHARDED})
        model = Net()
        fit(trainer, model, 1)
        own = distribute_tensor(torch.ones(4), model.head.weight.device_mesh, model.head.weight.placements)
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(x=SimpleNamespace(w=own))
        with pytest.raises(TypeError, match="inside another object"):
            trainer.save_checkpoint("saved.ckpt")
        model.on_save_checkpoint = lambda checkpoint: checkpoint.update(
            {} if rank() else {"x": model.head.weight.detach()}
        )
        with pytest.raises(RuntimeError, match="only some have `hsdp_tensors.x`"):
            trainer.save_checkpoint("saved.ckpt")

    run(body, 2)
    assert os.listdir() == []


class Configured(Net):
    def __init__(self, width=7):
        super().__init__(seed=None, width=width, tied=True)
        self.save_hyperparameters()


def test_checkpoints_load_into_the_plain_module(kind):
    def body():
        return fit(hsdp("cpu", 2, {"state_dict_type": kind}, callbacks=[ModelCheckpoint(".", "saved")]), Configured(5))

    trained = run(body, 2)[0]
    assert_equal(weights(load_from_checkpoint(Configured, "saved.ckpt")), trained)
    if kind == "full":
        assert_equal(weights(Configured.load_from_checkpoint("saved.ckpt")), trained)


def test_a_background_save_holds_its_own_step_and_does_not_stop_training(device, kind):
    class Counting(L.Callback):
        def __init__(self):
            self.steps = []
            self.seen = {}
            self.release = threading.Event()

        def state_dict(self):
            return {"steps": self.steps}

        def on_train_batch_end(self, trainer, module, *_):
            self.steps.append(trainer.global_step)
            if trainer.global_step == 1:
                self.seen = weights(module)
                trainer.save_checkpoint("first.ckpt")
                trainer.save_checkpoint("again.ckpt")
                trainer.strategy.remove_checkpoint("again.ckpt")
            if trainer.global_step == 4:
                assert not Path("first.ckpt").exists()
                trainer.strategy.barrier()
                self.release.set()

    def body():
        counting = Counting()
        create = Location.create
        Location.create = lambda *args: counting.release.wait(60) and create(*args)
        options = {"state_dict_type": kind, "async_save": True}
        fit(hsdp(device, 2, options, callbacks=[counting], enable_checkpointing=False), Net(width=96))
        assert os.listdir() == ["first.ckpt"]
        return counting.seen

    seen = run(body, 2)[0]
    saved = read_checkpoint("first.ckpt")
    assert_equal(dict(saved["state_dict"]), seen)
    assert list(saved["callbacks"].values()) == [{"steps": [1]}]


def test_two_background_saves_of_one_step_each_hold_their_own_weights(device):
    class Editor(L.Callback):
        def on_train_end(self, trainer, module):
            trainer.save_checkpoint("before.ckpt")
            module.blocks[0].up.weight.data.zero_()
            trainer.save_checkpoint("after.ckpt")

    run(lambda: fit(hsdp(device, 2, {"async_save": True}, callbacks=[Editor()]), Net(width=96), 1), 2)
    before, after = (
        read_checkpoint(f"{name}.ckpt")["state_dict"]["blocks.0.up.weight"] for name in ("before", "after")
    )
    assert before.any() and not after.any()


def test_lr_find_restores_the_model_and_suggests_what_ddp_does(kind):
    def body():
        found = []
        for trainer in (hsdp("cpu", 2, {"state_dict_type": kind}), ddp("cpu")):
            model = Net()
            model.lr = 0.1
            finder = Tuner(trainer).lr_find(model, loader(batches(14)), num_training=14, early_stop_threshold=None)
            assert_equal(weights(model), weights(Net()))
            found.append((finder.results["loss"], fit(trainer, model)))
        assert_close(*found, atol=1e-4)

    run(body, 2)
    assert os.listdir() == []
