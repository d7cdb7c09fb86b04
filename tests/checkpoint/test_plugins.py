"""A `CheckpointIO` of the user's writes, reads and removes full checkpoints, and a save stays atomic."""

import os
import threading
import zlib
from io import BytesIO
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_hsdp import read_checkpoint
from lightning_hsdp.checkpoint.storage.integrity import DamagedCheckpointError
from tests.adapters.ways import WAYS, train
from tests.checkpoint.storages import storage
from tests.ranks import run
from tests.support import Net, assert_close, assert_equal, ddp, fit, hsdp, rank


class Compressing(CheckpointIO):
    """Its files are nothing that torch reads, and each has a note beside it."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        torch.save(checkpoint, buffer := BytesIO())
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(zlib.compress(buffer.getvalue()))
        Path(f"{path}.note").write_text(f"{Path(path).name} {storage_options} {threading.current_thread().name}")

    def load_checkpoint(self, path, map_location=None, weights_only=None):
        assert Path(f"{path}.note").exists()
        return torch.load(BytesIO(zlib.decompress(Path(path).read_bytes())), weights_only=weights_only)

    def remove_checkpoint(self, path):
        os.remove(path)
        os.remove(f"{path}.note")


@pytest.mark.parametrize("way", WAYS)
def test_a_run_resumes_exactly_from_a_plugins_file(way):
    def body():
        def go(seed, epochs, **arguments):
            model = {"seed": seed, "dropout": 0.3, "optimizer": "adamw"}
            return train(way, "cpu", 2, model, {"checkpoint_io": Compressing()}, {}, epochs, 2, **arguments)

        go(rank(), 1, save="saved.ckpt")
        assert_equal(go(9, 2, resume="saved.ckpt"), go(rank(), 2))

    run(body, 2)
    assert sorted(os.listdir()) == ["saved.ckpt", "saved.ckpt.note"]
    assert Path("saved.ckpt.note").read_text() == "saved.ckpt None MainThread"


def test_a_plugin_leaves_the_files_that_it_leaves_under_ddp_also_in_the_background():
    def story(make_trainer, plugin, folder):
        saving = ModelCheckpoint(folder, save_last="link")
        fit(trainer := make_trainer("cpu", plugins=[plugin], callbacks=[saving], max_epochs=3), Net(), 2)
        trainer.save_checkpoint(f"{folder}/after.ckpt", storage_options="cold")

    def body():
        story(hsdp, AsyncCheckpointIO(Compressing()), "ours")
        story(ddp, Compressing(), "theirs")

    run(body, 2)
    assert sorted(os.listdir("ours")) == sorted(os.listdir("theirs"))
    assert os.readlink("ours/last.ckpt") == "epoch=2-step=6.ckpt"
    assert "hsdp-checkpoint" in Path("ours/epoch=2-step=6.ckpt.note").read_text()
    assert Path("ours/after.ckpt.note").read_text() == Path("theirs/after.ckpt.note").read_text()
    for name in ("after.ckpt", "epoch=2-step=6.ckpt"):
        assert_close(
            *(Compressing().load_checkpoint(f"{folder}/{name}")["state_dict"] for folder in ("ours", "theirs"))
        )


def test_a_plugin_that_fails_or_writes_elsewhere_raises_on_all_ranks_and_loses_nothing():
    class Torn(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            Path(path).write_bytes(b"half")
            raise OSError("The disk is full.")

    class Renaming(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, f"{path}.pt")

    def body():
        trained = fit(trainer := hsdp("cpu"), Net(), 1)
        trainer.save_checkpoint("saved.ckpt")
        for plugin, message in ((Torn(), "disk is full"), (Renaming(), "`Renaming.save_checkpoint` must write a file")):
            trainer.strategy.checkpoint_io = plugin
            with pytest.raises(OSError, match=message):
                trainer.save_checkpoint("saved.ckpt")
        return trained

    assert_equal(run(body, 2)[0], dict(read_checkpoint("saved.ckpt")["state_dict"]))
    assert os.listdir() == ["saved.ckpt"]


class Setting:
    pass


def test_a_plugin_that_only_loads_keeps_our_checksums():
    class Allowing(TorchCheckpointIO):
        def load_checkpoint(self, path, map_location=None, weights_only=None):
            with torch.serialization.safe_globals([Setting]):
                return super().load_checkpoint(path, weights_only=True)

    class Configured(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["setting"] = Setting()

    def train_with_plugin(model, epochs, **arguments):
        saving = ModelCheckpoint(".", "saved", enable_version_counter=False)
        return fit(hsdp("cpu", plugins=[Allowing()], callbacks=[saving], max_epochs=epochs), model, 1, **arguments)

    def body():
        unbroken = train_with_plugin(Configured(), 2)
        train_with_plugin(Configured(), 1)
        assert_equal(train_with_plugin(Configured(9), 2, ckpt_path="saved.ckpt"), unbroken)
        if rank() == 0:
            content = bytearray(Path("saved.ckpt").read_bytes())
            content[len(content) // 2] ^= 1
            Path("saved.ckpt").write_bytes(content)
        with pytest.raises(DamagedCheckpointError, match="do not match their checksum"):
            train_with_plugin(Configured(), 2, ckpt_path="saved.ckpt")

    run(body, 2)


def test_what_a_plugin_cannot_do_is_refused_before_training():
    class Later(AsyncCheckpointIO):
        pass

    with pytest.raises(ValueError, match="`state_dict_type` must be 'full' with a `Compressing`"):
        fit(hsdp("cpu", 1, {"state_dict_type": "sharded"}, plugins=[Compressing()]), Net())
    with pytest.raises(ValueError, match="`Later` derives from `AsyncCheckpointIO`.*async_save=True"):
        fit(hsdp("cpu", plugins=[Later()]), Net())


@pytest.mark.parametrize("name", ["hdfs", "azure"])
def test_a_plugin_gets_urls_that_it_can_open(name):
    class Stamping(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            with fsspec.open(path, "wb") as file:
                torch.save({**checkpoint, "stamp": storage_options}, file)

    with storage(name) as (root, _):
        trainer = hsdp("cpu", plugins=[Stamping()])
        trainer.strategy.connect(Net())
        for stamp in (1, 2):
            trainer.save_checkpoint(f"{root}/run/saved.ckpt", storage_options=stamp)
        assert read_checkpoint(f"{root}/run/saved.ckpt")["stamp"] == 2
