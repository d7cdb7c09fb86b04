"""Readers and tools change nothing, see one save, and ask the storage for little."""

import os
import random
import shutil
import threading
from pathlib import Path

import fsspec
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from lightning_hsdp.checkpoint import opening
from lightning_hsdp.checkpoint.format import sharded_reader
from lightning_hsdp.checkpoint.storage import commit, fetching, integrity, remote
from lightning_hsdp.checkpoint.storage.fetching import ByteRange
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.cli.main import main
from lightning_hsdp.mesh.host import HostGroup
from tests.checkpoint.storages import failing_disk, storage
from tests.checkpoint.test_safety import last_step, save
from tests.ranks import run
from tests.support import Net, assert_equal, fit, hsdp, rank, weights


def test_a_running_save_survives_a_reader_and_another_save_in_its_process(kind, monkeypatch):
    save(1, "run/1.ckpt", kind)
    writing = threading.Event()
    may_end = threading.Event()
    write_footer = integrity.ChecksumWriter.write_footer

    def slowly(*args, **kwargs):
        if threading.current_thread() is background:
            writing.set()
            assert may_end.wait(60)
        write_footer(*args, **kwargs)

    monkeypatch.setattr(integrity.ChecksumWriter, "write_footer", slowly)
    (background := threading.Thread(target=save, args=(2, "run/2.ckpt", kind))).start()
    assert writing.wait(60)
    assert main(["consolidate", "run/1.ckpt", "run/one.ckpt"]) == 0
    may_end.set()
    background.join(60)
    assert read_checkpoint("run/2.ckpt")["global_step"] == 2
    assert sorted(os.listdir("run")) == ["1.ckpt", "2.ckpt", "one.ckpt"]


def test_reading_writes_nothing_even_between_a_dead_jobs_two_renames(kind):
    save(1, "run/last.ckpt", kind)
    os.mkdir(f"run/{commit.STAGING}")
    os.rename("run/last.ckpt", f"run/{commit.STAGING}/last.ckpt.old")
    Path(f"run/{commit.STAGING}/last.ckpt.new").touch()
    with failing_disk(os.path.abspath("run")) as faults:
        assert last_step("run") == 1
        assert main(["verify", "run/last.ckpt"]) == main(["inspect", "run/last.ckpt"]) == 0
    assert not {"mkdir", "replace", "unlink", "rmdir", "lockf", "fsync"} & set(faults.calls)
    assert sorted(os.listdir(f"run/{commit.STAGING}")) == ["last.ckpt.new", "last.ckpt.old"]


def test_a_reader_keeps_its_step_while_training_saves_over_it(kind):
    save(1, "last.ckpt", kind)
    with opening.open_checkpoint("last.ckpt", None, HostGroup()) as stored:
        save(2, "last.ckpt", kind)
        opening.verify(stored, HostGroup())
        assert stored.outline()["global_step"] == 1
        save(3, "last.ckpt", kind)
        assert dict(stored.weights(["w"]))["w"].unique().tolist() == [1]


@pytest.mark.parametrize(
    "moment",
    [(sharded_reader.FolderHeader, "read"), (sharded_reader.ShardedReader, "keep_files_open")],
    ids=lambda m: m[1],
)
def test_opening_starts_over_if_a_save_comes_in_between(moment, monkeypatch):
    save(1, "last.ckpt", "sharded")
    original = getattr(*moment)

    def after_a_save(*args):
        monkeypatch.undo()
        os.chdir(here)
        save(2, "last.ckpt", "sharded")
        return original(*args)

    here = os.getcwd()
    monkeypatch.setattr(*moment, after_a_save)
    assert read_checkpoint("last.ckpt")["global_step"] == 2


def test_a_remote_reader_is_told_that_a_save_overtook_it():
    with storage("azure") as (root, _):
        save(1, f"{root}/last.ckpt", "sharded")
        with (
            pytest.raises(OSError, match="replaced or removed while it was being read"),
            opening.open_checkpoint(f"{root}/last.ckpt", None, HostGroup()) as stored,
        ):
            save(2, f"{root}/last.ckpt", "sharded")
            dict(stored.weights(["w"]))


def test_nodes_with_different_files_under_one_name_are_told():
    for step in (0, 1):
        save(step, f"{step}.ckpt", "full")
    shutil.copy("0.ckpt", "last.ckpt")

    def body():
        kept_open = Location.kept_open
        Location.kept_open = lambda _, until: kept_open(Location.of(f"{rank()}.ckpt"), until)
        with pytest.raises(OSError, match="they find different files at .*last.ckpt"):
            fit(hsdp("cpu"), Net(), ckpt_path="last.ckpt")

    run(body, 2)


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("new/", "is a folder"),
        ("new/.", "is a folder"),
        ("pipe", "a pipe or a device"),
        ("link", "is a link"),
        ("saved.ckpt/meta.pt", "a part of a sharded checkpoint"),
    ],
)
def test_consolidate_writes_only_regular_files(output, message, capsys):
    save(1, "saved.ckpt", "sharded")
    os.mkfifo("pipe")
    os.symlink("pipe", "link")
    assert main(["consolidate", "saved.ckpt", output]) == 1
    assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["link", "pipe", "saved.ckpt"] and Path("link").is_fifo()
    assert read_checkpoint("saved.ckpt")["global_step"] == 1


def test_a_save_replaces_neither_a_pipe_nor_files_beside_an_index(kind):
    os.mkfifo("pipe")
    with pytest.raises(FileExistsError, match="neither a file nor a folder"):
        save(1, "pipe", kind)
    save(1, "run", "sharded")
    save(2, "run/inner.ckpt", kind)
    save(3, "run", "sharded")
    with pytest.raises(IsADirectoryError, match="other files"):
        save(4, "run", "full")
    assert [read_checkpoint(path)["global_step"] for path in ("run/inner.ckpt", "run")] == [2, 3]


def test_any_stretches_are_fetched_exactly(monkeypatch):
    generator = random.Random(0)
    contents = {Location.of(name): generator.randbytes(500) for name in "abc"}
    for file, data in contents.items():
        Path(file.path).write_bytes(data)
    for _ in range(100):
        for name in ("_GAP", "_REQUEST", "_AHEAD"):
            monkeypatch.setattr(fetching, name, generator.choice([0, 20, 1000]))
        wanted = {
            ByteRange(generator.choice(list(contents)), generator.randrange(520), generator.randrange(90))
            for _ in range(generator.randrange(30))
        }
        assert dict(fetching.fetch(wanted)) == {each: contents[each.file][each.start : each.end] for each in wanted}


def test_a_rank_reads_only_its_own_state_and_files(kind):
    """Five ranks make the full save pass parts on through a rank in between."""

    def body():
        trainer = hsdp("cpu", 5, {"state_dict_type": kind}, callbacks=[ModelCheckpoint(".", "saved")])
        trainer.fit(model := Net(), iter([(torch.zeros(2, dtype=torch.long),) * 2]))
        with failing_disk(os.path.abspath("saved.ckpt")) as faults:
            checkpoint = trainer.strategy.load_checkpoint("saved.ckpt")
        return weights(model), list(checkpoint["hsdp"]["ranks"]), faults.calls.count("open")

    results = run(body, 5)
    saved = read_checkpoint("saved.ckpt")
    assert_equal(dict(saved["state_dict"]), results[0][0])
    assert [ranks for _, ranks, _ in results] == [[rank] for rank in saved["hsdp"]["ranks"]] == [[n] for n in range(5)]
    if kind == "sharded":  # It has five files of data.
        assert max(opened for _, _, opened in results[1:]) <= 4


def test_s3_takes_one_request_for_a_file_of_many_pieces():
    with storage("s3") as (root, faults):
        source = Path(__file__).parent / "fixtures" / "torch-2.13" / "sharded.ckpt"
        fsspec.filesystem("s3").pipe({f"{root}/saved/{file.name}": file.read_bytes() for file in source.iterdir()})
        with opening.open_checkpoint(f"{root}/saved", None, HostGroup()) as stored, faults.at(None):
            loaded = stored.load(None, None, optimizers=True)
        assert sorted(faults.calls) == sorted(f"GET /{root[5:]}/saved/{file.name}" for file in source.glob("*.distcp"))
    assert_equal(loaded["state_dict"], read_checkpoint(source)["state_dict"])


def test_a_save_drops_the_uploads_that_a_killed_job_began_for_its_path(kind):
    with storage("s3") as (root, _):
        files = fsspec.filesystem("s3")
        bucket = root[5:]
        for key in ("last.ckpt", "last.ckpt/__1_abc.distcp", "last.ckpt.bak", "other.ckpt"):
            files.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        save(1, f"{root}/last.ckpt", kind)
        assert sorted(upload["Key"] for upload in files.list_multipart_uploads(bucket)) == [
            "last.ckpt.bak",
            "other.ckpt",
        ]


def test_a_file_of_any_size_fits_s3s_number_of_parts(kind, monkeypatch):
    for size in (10**9 * n for n in (1, 400, 545, 1000, 5000)):
        assert size / (remote.part_size(size) or 50 * 2**20) < 9000
    asked = []
    monkeypatch.setattr(remote, "part_size", asked.append)
    with storage("azure") as (root, _):
        save(1, f"{root}/last.ckpt", kind)
    assert max(asked) >= 4 * 300
