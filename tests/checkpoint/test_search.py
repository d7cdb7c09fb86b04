"""A run that has checkpoints never starts afresh in silence, and never takes one that is not whole."""

import os
import shutil
import warnings
from contextlib import ExitStack
from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint

from lightning_hsdp.trainer.last import find_last
from tests.checkpoint.storages import failing_disk
from tests.checkpoint.test_safety import save
from tests.ranks import run
from tests.support import Net, fit, hsdp, rank


def last_of(**arguments):
    callback = ModelCheckpoint("run", save_last=True, **arguments)
    return find_last(L.Trainer(accelerator="cpu", logger=False, callbacks=[callback]))


def without_index():
    save(9, "run/last.ckpt", "sharded")
    os.unlink("run/last.ckpt/.metadata")


def dangling():
    os.makedirs("run", exist_ok=True)
    os.symlink("gone.ckpt", "run/last.ckpt")


def begun():
    os.makedirs("run/last.ckpt")
    Path("run/last.ckpt/meta.0123.pt").touch()


CAUSES = {without_index: "has no .metadata", dangling: "links to no whole", begun: "has no .metadata", int: "no last"}


@pytest.mark.parametrize("damage", CAUSES, ids=lambda damage: damage.__name__)
def test_last_says_which_checkpoint_it_takes_instead(damage, kind):
    for step, name in enumerate(["epoch=0-step=2", "epoch=1-step=4-v1", "another run", "epoch=1-other=4"]):
        save(step, f"run/{name}.ckpt", kind)
    damage()
    with pytest.warns(UserWarning, match=rf"{CAUSES[damage]}.* takes .*epoch=1-step=4-v1.ckpt"):
        assert last_of().endswith("epoch=1-step=4-v1.ckpt")


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"filename": "[a] {epoch:03d}-{loss:.2e}"}, "[a] epoch=007-loss=-1.50e-03"),
        ({"filename": "s{step}_{val/loss:.2f}", "auto_insert_metric_name": False}, "s20_nan"),
        ({"filename": "{epoch}-{val/loss:.2f}"}, "epoch=3-val/loss=2.55"),
        ({"filename": "best"}, "best-v2"),
    ],
)
def test_last_knows_the_names_that_the_run_gives(arguments, name):
    save(1, f"run/{name}.ckpt", "full")
    save(2, "run/epoch=9.ckpt", "full")
    with pytest.warns(UserWarning, match="takes"):
        assert last_of(**arguments).endswith(f"run/{name}.ckpt")


@pytest.mark.parametrize("damage", [without_index, dangling])
def test_a_damaged_last_with_no_other_checkpoint_stops_the_run(damage):
    damage()
    with pytest.raises(FileNotFoundError, match=f"{CAUSES[damage]}.*remove it to start afresh"):
        last_of()


def test_a_first_save_that_never_finished_is_named_and_passed_over():
    begun()
    with pytest.warns(UserWarning, match="last.ckpt has no .metadata.*none is loaded"):
        assert last_of() is None


def resumed_from(path, *callbacks):
    steps = []
    watch = LambdaCallback(on_train_start=lambda trainer, _: steps.append(trainer.global_step))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = hsdp("cpu", max_epochs=5, callbacks=[watch, *callbacks], enable_checkpointing=bool(callbacks))
        fit(trainer, Net(), 1, ckpt_path=path)
    return steps[0], " ".join(str(warning.message) for warning in caught)


def test_lightnings_other_ways_to_a_checkpoint_take_only_whole_ones():
    def body():
        saver = ModelCheckpoint("run", "hpc_ckpt_{step}", auto_insert_metric_name=False, save_top_k=-1)
        trainer = hsdp("cpu", 2, {"state_dict_type": "sharded"}, max_epochs=2, callbacks=[saver])
        fit(trainer, Net(), 1)
        os.chdir("run")
        if rank() == 0:
            shutil.copytree("hpc_ckpt_1.ckpt", "kept/last.ckpt")
            os.unlink("hpc_ckpt_2.ckpt/.metadata")
            shutil.copytree("hpc_ckpt_2.ckpt", "on_exception.ckpt")
            Path("hpc_ckpt_notes.txt").touch()
        found = [resumed_from("hpc")]
        found.append(resumed_from(None, OnExceptionCheckpoint("."), ModelCheckpoint("kept", save_top_k=0)))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(L.pytorch.plugins.environments.SLURMEnvironment, "detect", lambda: True)
            patch.setattr(
                L.pytorch.trainer.connectors.accelerator_connector,
                "SLURMEnvironment",
                L.pytorch.plugins.environments.LightningEnvironment,
            )
            found.append(resumed_from(None))
        return found

    first, second = run(body, 2)
    assert [step for step, _ in first + second] == [1] * 6
    for (_, told), name in zip(first, ("hpc_ckpt_2", "on_exception", "hpc_ckpt_2"), strict=True):
        assert f"{name}.ckpt has no .metadata" in told


def test_on_exception_checkpoint_alone_does_not_resume_a_finished_run():
    def body():
        fit(hsdp("cpu", callbacks=[ModelCheckpoint("run")]), Net(), 1)
        return resumed_from(None, OnExceptionCheckpoint("run"), ModelCheckpoint("run"))[0]

    assert run(body, 1) == [0]


def test_every_rank_hears_of_an_error_in_the_search():
    save(1, "run/last.ckpt", "full")

    def body():
        trainer = hsdp("cpu", callbacks=[ModelCheckpoint("run", save_last=True)])
        with (
            failing_disk(os.path.abspath("run/last")) as faults,
            pytest.raises(OSError, match="the storage has failed"),
        ):
            trainer.callbacks.append(LambdaCallback(setup=lambda *_, **__: cleanup.enter_context(faults.at(1))))
            with ExitStack() as cleanup:
                fit(trainer, Net(), ckpt_path="last")

    run(body, 2)
