"""One replica saves a complete checkpoint while the other takes no part, and any mesh resumes from it."""

import time
from contextlib import nullcontext
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_hsdp import DiLoCo, read_checkpoint
from lightning_hsdp.checkpoint.participants import Participants
from lightning_hsdp.checkpoint.plugin import NO_PLUGIN
from lightning_hsdp.cli.main import main
from lightning_hsdp.engine.model import ShardedModel
from tests.ranks import run
from tests.support import Net, assert_close, assert_equal, batches, fit, loader, rank, staying_sharded, weights

PATH = "alone.ckpt"


class SaveOnSecondReplica(L.Callback):
    """After the first epoch. The first replica only watches the disk, so any message to it would never be answered."""

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch != 0:
            return
        self.weights = weights(module)
        job = trainer.strategy.job
        if job.topology.same_shard.rank == 1:
            # The class's method lacks the patch in which all ranks ask whether DiLoCo's last round is due.
            connector = trainer._checkpoint_connector
            checkpoint = type(connector).dump_checkpoint(connector)
            participants = Participants.own_replica(job.topology)
            job.saving.write(checkpoint, PATH, ShardedModel.of(module), participants, NO_PLUGIN)
            Path(f"{rank()}.done").touch()
        else:
            deadline = time.monotonic() + 30
            while len(list(Path().glob("*.done"))) < job.topology.replica.size:
                assert time.monotonic() < deadline, "The second replica waits for the first."
                time.sleep(0.05)


class NoteFirstWeights(L.Callback):
    def on_train_start(self, trainer, module):
        self.weights = weights(module)


def trainer_for(device, shard_size, options, *callbacks):
    arguments = {"max_epochs": 2, "callbacks": list(callbacks), "enable_checkpointing": False}
    return staying_sharded(device, shard_size, options, **arguments)


class WithMuon(Net):
    """Its optimizer's state lies on owners."""

    def configure_optimizers(self):
        return torch.optim.Muon([param for param in self.parameters() if param.ndim == 2], 0.01)


def test_the_resumed_run_equals_the_uninterrupted_one(device, kind):
    def make(seed):
        return Net(seed, tied=True, scalar=True, optimizer="adamw")

    def body():
        options = {"state_dict_type": kind, "async_save": True}
        save = SaveOnSecondReplica()
        uninterrupted = fit(trainer_for(device, 2, options, save), make(0))
        assert_equal(dict(read_checkpoint(PATH)["state_dict"]), save.weights)
        assert_equal(fit(trainer_for(device, 2, options), make(1), ckpt_path=PATH), uninterrupted)
        assert_close(fit(trainer_for(device, 4, options), make(1), ckpt_path=PATH), uninterrupted)

    run(body)
    assert main(["verify", PATH]) == 0
    assert main(["consolidate", PATH, "copy.ckpt"]) == 0
    for path in (PATH, "copy.ckpt"):
        section = read_checkpoint(path)["hsdp"]
        assert section["saved_by"] == [2, 3]
        assert sorted(section["ranks"]) == [2, 3]


@pytest.mark.parametrize("delay", [0, 2])
def test_under_diloco_the_checkpoint_has_that_replicas_weights(kind, delay):
    """With the delay, a round has been sent but not applied."""

    def body():
        options = {"state_dict_type": kind, "replica_sync": DiLoCo(every=3, delay=delay)}
        save = SaveOnSecondReplica()
        fit(trainer_for("cpu", 2, options, save), Net(0, scalar=True))
        start = NoteFirstWeights()
        with pytest.warns(UserWarning) if rank() == 0 else nullcontext([]) as warned:
            resumed = fit(trainer_for("cpu", 2, options, start), Net(1, scalar=True), ckpt_path=PATH)
        return save.weights, start.weights, resumed, " ".join(str(each.message) for each in warned)

    saved, started, resumed, warned = zip(*run(body), strict=True)
    assert not saved[0]["head.weight"].equal(saved[2]["head.weight"])
    assert_equal(dict(read_checkpoint(PATH)["state_dict"]), saved[2])
    assert_equal(list(started), [saved[2]] * 4)
    assert_equal(resumed[0], resumed[2])
    assert "saved by one replica" in warned[0]
    assert "each of one replica's 2 ranks, which cannot be mapped onto 4 ranks" in warned[0]


@pytest.mark.parametrize("layout", ["owners", "tensor parallel"])
def test_state_on_owners_and_copies_on_the_tensor_axis_are_written_once(kind, layout):
    def train(seed, *callbacks, path=None):
        if layout == "owners":
            trainer = trainer_for("cpu", 2, {"state_dict_type": kind, "optimizer_layout": "owners"}, *callbacks)
            return fit(trainer, WithMuon(seed), ckpt_path=path)
        plan = {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}
        options = {"state_dict_type": kind, "tensor_parallel_size": 2, "tensor_parallel_plan": plan}
        model = Net(seed, width=8)
        trainer_for("cpu", 1, options, *callbacks).fit(model, loader(batches(4, rank() // 2, 2)), ckpt_path=path)
        return weights(model)

    def body():
        uninterrupted = train(0, SaveOnSecondReplica())
        assert_equal(train(1, path=PATH), uninterrupted)

    run(body)
