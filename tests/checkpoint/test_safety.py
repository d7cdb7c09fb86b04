"""No failure loses a checkpoint, and no damaged or unsafe one is loaded."""

import errno
import itertools
import os
import pickle
import random
import shutil
import threading
import zlib
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.checkpoint.storage import commit, fetching, integrity
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.trainer.last import find_last
from tests.ranks import launch, run
from tests.support import Net, assert_equal, batches, fit, loader, rank, staying_sharded, weights


def state(step):
    section = {"format": 1, "optimizer_params": [], "own": {}}
    return {"global_step": step, "state_dict": {"w": torch.full((300,), float(step))}, "hsdp": section}


def save(step, path, kind):
    Saver().save(state(step), str(path), kind == "sharded", background=False)


def last_step(run):
    """The step that `ckpt_path="last"` resumes from in a folder or a Trainer, which its weights must belong to."""
    if isinstance(trainer := run, str):
        trainer = L.Trainer(accelerator="cpu", logger=False, callbacks=[ModelCheckpoint(run, save_last=True)])
    checkpoint = read_checkpoint(find_last(trainer))
    assert_equal(checkpoint["state_dict"]["w"], state(checkpoint["global_step"])["state_dict"]["w"])
    return checkpoint["global_step"]


@contextmanager
def interrupting(stage, interrupt):
    """Call ``interrupt`` at one of the moments around a file operation. Yields the list of moments passed."""
    passed = []
    turn = threading.RLock()  # Files are removed side by side, but a kill would stop every thread.

    def moment():
        passed.append(None)
        if len(passed) == stage:
            interrupt()

    def wrap(original):
        def wrapped(*args, **kwargs):
            with turn:
                moment()
                result = original(*args, **kwargs)
                moment()
            return result

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in [(os, n) for n in ("replace", "fsync", "unlink", "symlink", "mkdir")] + [
            (integrity.ChecksumWriter, "write_footer")
        ]:
            patch.setattr(owner, name, wrap(getattr(owner, name)))
        yield passed


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def top_one_with_link(step, folder, kind):
    """What ModelCheckpoint(save_last="link") asks for, in its order."""
    saver = Saver()
    saver.save(state(step), f"{folder}/{step}.ckpt", kind == "sharded", False)
    saver.remove(f"{folder}/{step - 1}.ckpt", False)
    saver.link(f"{folder}/{step}.ckpt", f"{folder}/last.ckpt", False)


SCENARIOS = {
    "overwrite": lambda step, folder, kind: save(step, f"{folder}/last.ckpt", kind),
    "other format": lambda step, folder, kind: save(
        step, f"{folder}/last.ckpt", kind if step == 1 else {"full": "sharded", "sharded": "full"}[kind]
    ),
    "next version": lambda step, folder, kind: save(step, f"{folder}/last-v{min(step, 2)}.ckpt", kind),
    "link": top_one_with_link,
}


@pytest.mark.quick
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.usefixtures("without_disk_waits")
@pytest.mark.slow
def test_dying_at_any_stage_leaves_the_old_or_the_new_checkpoint(kind, scenario):
    """A copy of the folder at each stage is what a kill would leave. The error raised there tests the clean-up."""
    write = SCENARIOS[scenario]
    outcomes = set()
    for stage in itertools.count(1):
        failed = f"failed-{stage}"
        killed = f"killed-{stage}"
        write(1, failed, kind)

        def die(failed=failed, killed=killed):
            shutil.copytree(failed, killed, symlinks=True)
            disk_full()

        with interrupting(stage, die) as passed:
            try:
                write(2, failed, kind)
            except OSError as error:
                assert error.errno == errno.ENOSPC
        if len(passed) < stage:
            break
        for folder in (failed, killed):
            outcomes.add(last_step(folder))
            write(3, folder, kind)
            assert last_step(folder) == 3
            assert not list(Path(folder).rglob(commit.STAGING))
            assert all(len(os.listdir(inner)) == 3 for inner in Path(folder).iterdir() if inner.is_dir())
    assert outcomes == {1, 2}


@pytest.mark.parametrize("async_save", [False, True])
def test_a_failed_write_on_one_rank_raises_on_all_and_harms_nothing(kind, async_save):
    class FullDisk:
        def __init__(self, file):
            self.file = file
            self.room = 5000

        def write(self, data):
            self.room -= len(data)
            return self.file.write(data) if self.room > 0 else disk_full()

    class Fill(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 1:
                trainer.strategy.job.checkpoints.saver.wait()
                if rank() == (kind == "sharded"):
                    start = integrity.ChecksumWriter.__init__
                    integrity.ChecksumWriter.__init__ = lambda self, file, *args: start(self, FullDisk(file), *args)

    def body():
        callbacks = [Fill(), ModelCheckpoint(".", "{step}", every_n_train_steps=1)]
        with pytest.raises(OSError, match="No space left") as caught:
            fit(
                staying_sharded("cpu", 2, {"state_dict_type": kind, "async_save": async_save}, callbacks=callbacks),
                Net(),
            )
        return caught.value.errno

    assert run(body, 2) == [errno.ENOSPC] * 2
    assert os.listdir() == ["step=1.ckpt"]
    assert read_checkpoint("step=1.ckpt")["global_step"] == 1


def test_nodes_that_do_not_share_the_folder_are_told():
    def body():
        trainer = staying_sharded("cpu", 1, {"state_dict_type": "sharded"})
        fit(trainer, Net(), 1)
        if rank() == 1:  # The same path shows this node a disk of its own.
            stat = os.stat
            os.stat = lambda path, **options: stat(f"/nonexistent{path}" if ".ckpt" in str(path) else path, **options)
            fetching._VISIBLE_WITHIN = 1
        trainer.save_checkpoint("saved.ckpt")

    job = launch(body, 2, nodes=2)
    assert all("needs a folder that all nodes share, but rank 1" in log for log in job.logs), job
    assert os.listdir() == []


def test_a_folder_of_other_files_is_never_replaced(kind):
    Path("notes").mkdir()
    Path("notes/todo.txt").write_text("keep")
    with pytest.raises(IsADirectoryError, match="other files"):
        save(1, "notes", kind)
    assert os.listdir("notes") == ["todo.txt"]


def files_of(path):
    return [path] if path.is_file() else sorted(path.iterdir())


def test_any_changed_byte_or_length_is_refused_by_name(kind):
    save(1, "saved.ckpt", kind)
    generator = random.Random(0)
    for file in files_of(Path("saved.ckpt")):
        good = file.read_bytes()
        places = [0, len(good) - 1, *generator.sample(range(len(good)), 60)]
        flipped = [good[:at] + bytes([good[at] ^ 1 << generator.randrange(8)]) + good[at + 1 :] for at in places]
        for bad in [*flipped, b"", good[:-1], good[: len(good) // 2], good + b"\0"]:
            file.write_bytes(bad)
            with pytest.raises(ValueError, match=f"{file.name} is damaged"):
                read_checkpoint("saved.ckpt")
        file.unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=file.name):
            read_checkpoint("saved.ckpt")
        file.write_bytes(good)


def test_damage_to_a_plain_torch_file_is_found_too():
    torch.save({"state_dict": {"w": torch.ones(5000)}}, "plain.ckpt")
    data = bytearray(Path("plain.ckpt").read_bytes())
    data[len(data) // 2] ^= 1
    Path("plain.ckpt").write_bytes(data)
    with pytest.raises(ValueError, match="plain.ckpt is damaged"):
        read_checkpoint("plain.ckpt")


def test_block_checksums_do_not_depend_on_how_writes_are_cut(monkeypatch):
    monkeypatch.setattr(integrity, "_BLOCK", 64)
    generator = random.Random(0)
    for _ in range(50):
        writes = [generator.randbytes(generator.choice([0, 1, 63, 64, 65, 200])) for _ in range(6)]
        with Location.of("file").create() as file:
            stream = integrity.ChecksumWriter(file)
            for data in writes:
                stream.write(data)
        data = b"".join(writes)
        assert stream.digest()["crc32"] == [zlib.crc32(data[at : at + 64]) for at in range(0, len(data), 64)]


def test_bad_checkpoints_fail_on_every_rank_before_any_weight_changes(kind):
    Path("folder").mkdir()
    Path("text.ckpt").write_text("hello")
    torch.save([1], "list.ckpt")

    def body():
        trainer = staying_sharded("cpu", 2, {"state_dict_type": kind})
        model = Net()
        trainer.fit(model, loader(batches(1)))
        trainer.save_checkpoint("bad.ckpt")
        file = files_of(Path("bad.ckpt"))[-2 if kind == "sharded" else 0]
        if rank() == 0:
            with file.open("r+b") as stream:
                stream.seek(file.stat().st_size // 2)
                stream.write(b"oops")
        before = weights(model := Net(1))
        for path, message in {
            "bad.ckpt": f"{file.name} is damaged",
            "missing.ckpt": "no checkpoint at .*missing.ckpt",
            "folder": "folder is not a checkpoint",
            "text.ckpt": "text.ckpt is damaged or is not a checkpoint",
            "list.ckpt": "list.ckpt is not a Lightning checkpoint",
        }.items():
            with pytest.raises((ValueError, FileNotFoundError), match=message):
                fit(staying_sharded("cpu"), model, ckpt_path=path)
        assert_equal(weights(model), before)

    run(body, 2)


def test_a_newer_format_says_to_upgrade(kind, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(integrity, "FORMAT", 99)
        save(1, "saved.ckpt", kind)
    with pytest.raises(ValueError, match="has format 99.*Upgrade"):
        read_checkpoint("saved.ckpt")


class Trap:
    """Leaves a folder behind if it is ever unpickled."""

    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("place", ["meta", "item", "rank"])
def test_no_part_of_a_checkpoint_runs_code(kind, place):
    checkpoint = state(1)
    {"meta": checkpoint, "item": checkpoint["state_dict"], "rank": checkpoint["hsdp"]["own"]}[place]["trap"] = Trap()
    if kind == "sharded":
        Saver().save(checkpoint, "saved.ckpt", is_sharded=True, background=False)
    else:
        torch.save(checkpoint, "saved.ckpt")
    with pytest.raises(pickle.UnpicklingError, match=r"mkdir.*add_safe_globals.*weights_only=False"):
        read_checkpoint("saved.ckpt")
    assert not Path("sprung").exists()
    read_checkpoint("saved.ckpt", weights_only=False)
    assert Path("sprung").exists()


def test_the_index_cannot_run_code():
    save(1, "saved.ckpt", "sharded")
    Path("saved.ckpt/.metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(pickle.UnpicklingError, match=r"\.metadata refers to `posix.mkdir`"):
        read_checkpoint("saved.ckpt")
    assert not Path("sprung").exists()


def test_each_shard_is_written_once_and_by_all_replicas_in_turn():
    def body():
        trainer = staying_sharded("cpu", 2, {"state_dict_type": "sharded"})
        model = Net(width=256)
        fit(trainer, model, 1)
        trainer.save_checkpoint("saved.ckpt")
        return sum(param.numel() for param in model.parameters())

    weights_and_momentum = 2 * 4 * run(body)[0]
    sizes = [file.stat().st_size for file in Path("saved.ckpt").glob("*.distcp")]
    assert weights_and_momentum < sum(sizes) < 1.05 * weights_and_momentum
    assert len(sizes) == 4 and min(sizes) > weights_and_momentum / 16
