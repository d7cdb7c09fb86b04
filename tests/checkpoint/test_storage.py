"""Whichever call to the storage fails, a whole checkpoint remains and the error is never taken for an absence."""

import errno
import gc
import itertools
import os
import warnings

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.checkpoint.storage import commit, fetching, integrity
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.trainer.last import find_last
from tests.checkpoint.storages import storage
from tests.checkpoint.test_safety import SCENARIOS, last_step, save

STORAGES = ["disk", "gcsfuse", "hdfs", "azure", "s3"]
pytestmark = pytest.mark.filterwarnings("ignore:.*(is not whole|could not be cleared)")


def top_one(step, folder, kind):
    save(step, f"{folder}/last-v{step}.ckpt", kind)
    Saver().remove(f"{folder}/last-v{step - 1}.ckpt", False)


WRITES = {**SCENARIOS, "next version": top_one}


def is_the_real_error(error):
    return isinstance(error, PermissionError) or error.errno == errno.EIO


def each_failure(faults, attempt):
    """Call ``attempt(label, outcome)`` for each call that can fail. It passes its work to ``outcome``."""
    for lasts in (False, True):
        for call in itertools.count(1):
            struck = []

            def outcome(work, call=call, lasts=lasts, struck=struck):
                """What the work returns, or None if it raised the storage's error."""
                try:
                    with faults.at(call, lasts):
                        return work()
                except OSError as error:
                    assert is_the_real_error(error), (call, faults.calls[call - 1 :])
                finally:
                    struck.append(len(faults.calls) >= call)

            attempt(f"{call}-{lasts}", outcome)
            if not any(struck):
                assert call > 3
                break


WAYS = [
    *itertools.product(STORAGES[:2], WRITES),
    *itertools.product(STORAGES[2:4], ["overwrite", "other format", "next version"]),
    ("s3", "overwrite"),
]
# The two kinds of disk share their code apart from renaming a folder, so each has every scenario in one format.
REPEATS = {
    *((("disk", scenario), kind) for scenario, kind in zip(WRITES, ["full", "sharded"] * 2, strict=True)),
    *((("gcsfuse", scenario), kind) for scenario, kind in zip(WRITES, ["sharded", "full"] * 2, strict=True)),
}
CASES = [
    pytest.param(*way, kind, marks=[pytest.mark.sweep] * ((way, kind) in REPEATS))
    for way, kind in itertools.product(WAYS, ["full", "sharded"])
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "scenario", "kind"), CASES)
@pytest.mark.usefixtures("without_disk_waits")
def test_a_save_survives_any_failing_call(name, scenario, kind):
    write = WRITES[scenario]
    found = set()
    with storage(name) as (root, faults):
        trainer = L.Trainer(accelerator="cpu", logger=False, callbacks=[ModelCheckpoint(root, save_last=True)])

        def attempt(label, outcome):
            folder = f"{root}/{label}"
            trainer.checkpoint_callback.dirpath = folder
            write(1, folder, kind)
            succeeded = outcome(lambda: write(2, folder, kind) or True)
            found.add(step := last_step(trainer))
            assert step == 2 or not succeeded
            if name != "s3":
                write(3, folder, kind)
                assert last_step(trainer) == 3

        each_failure(faults, attempt)
    assert found == {1, 2}


@pytest.mark.parametrize("name", ["disk", "hdfs", "azure", "s3"])
@pytest.mark.slow
def test_a_search_and_a_load_give_the_newest_checkpoint_or_the_real_error(name, kind):
    with storage(name) as (root, faults):
        save(1, f"{root}/last.ckpt", kind)
        save(2, f"{root}/last-v1.ckpt", kind)
        trainer = L.Trainer(accelerator="cpu", logger=False, callbacks=[ModelCheckpoint(root, save_last=True)])
        assert find_last(trainer) == f"{root}/last-v1.ckpt"

        def attempt(_, outcome):
            assert outcome(lambda: last_step(trainer)) in (2, None)

        each_failure(faults, attempt)


@pytest.mark.parametrize("name", STORAGES)
def test_an_interrupted_write_never_shows(name, kind, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with storage(name) as (root, _):
        save(1, f"{root}/last.ckpt", kind)
        monkeypatch.setattr(integrity.ChecksumWriter, "write_footer", interrupt)
        with pytest.raises(KeyboardInterrupt):
            save(2, f"{root}/last.ckpt", kind)
        gc.collect()
        assert read_checkpoint(f"{root}/last.ckpt")["global_step"] == 1


@pytest.mark.parametrize("name", STORAGES)
def test_removing_leaves_nothing(name, kind):
    with storage(name) as (root, _), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for step in (1, 2):
            save(step, f"{root}/run/[best].ckpt", kind)
        Saver().remove(f"{root}/run/[best].ckpt", False)
        folder = Location.of(f"{root}/run")
        assert not commit.names_in(folder) and not (folder / commit.STAGING).names()


def test_a_node_waits_for_what_nfs_has_cached_as_missing(monkeypatch):
    save(1, "saved.ckpt", "full")
    now = [0.0]
    stat = os.stat
    monkeypatch.setattr(fetching.time, "monotonic", lambda: now[0])
    monkeypatch.setattr(fetching.time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    monkeypatch.setattr(os, "stat", lambda path, **more: stat(path if now[0] > 60 else f"{path}?", **more))
    with pytest.warns(UserWarning, match="Rank 3 does not see .*saved.ckpt"):
        assert fetching.becomes_visible(Location.of("saved.ckpt"), 3)
    with pytest.warns(UserWarning, match="does not see"):
        assert not fetching.becomes_visible(Location.of("other.ckpt"), 3)
