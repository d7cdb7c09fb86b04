"""Checkpoints move between us, Lightning's other strategies, torch's own tools and our earlier releases."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from lightning.fabric.utilities.load import _load_distributed_checkpoint
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities.consolidate_checkpoint import _format_checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.fsdp import fully_shard

from benchmarks.stock import StockFSDP
from lightning_hsdp import read_checkpoint
from tests.ranks import run
from tests.support import (
    Block,
    Net,
    Traffic,
    alone,
    assert_close,
    assert_equal,
    ddp,
    fit,
    hsdp,
    moments,
    placement,
    trainer_for,
    weights,
)

FIXTURES = Path(__file__).parent / "fixtures"


class Grouped(Net):
    """Same-shaped parameters in another order than the model's, which is where numberings get mixed up."""

    def __init__(self, seed=0, groups=2):
        super().__init__(seed)
        self.groups = groups

    def configure_optimizers(self):
        late = [*self.head.parameters(), *self.blocks[2].parameters()]
        early = [*self.blocks[1].parameters(), *self.blocks[0].parameters(), *self.embed.parameters()]
        if self.groups == 1:
            return torch.optim.Adam(late + early, 0.01)
        return torch.optim.Adam([{"params": late, "lr": 0.02}, {"params": early}], 0.01)

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            for module in (self.embed, *self.blocks, self.head):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])


def stock_fsdp(kind, **arguments):
    strategy = StockFSDP(auto_wrap_policy={Block}, state_dict_type=kind, **placement("cpu"))
    return trainer_for(strategy, **arguments)


def model_parallel(kind, **arguments):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=kind == "sharded")
    return trainer_for(strategy, accelerator="cpu", devices=2, **arguments)


WRITERS = {
    "ddp": lambda **arguments: ddp("cpu", **arguments),
    "model parallel, full": lambda **arguments: model_parallel("full", **arguments),
    "model parallel, sharded": lambda **arguments: model_parallel("sharded", **arguments),
    "fsdp, full": lambda **arguments: stock_fsdp("full", **arguments),
    "fsdp, sharded": lambda **arguments: stock_fsdp("sharded", **arguments),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_training_resumes_from_other_strategies(writer):
    def body():
        results = []
        for groups in (2, 1):
            fit(WRITERS[writer](callbacks=[ModelCheckpoint(".", str(groups))]), Grouped(0, groups))
            results.append(fit(hsdp("cpu", max_epochs=2), Grouped(1, groups), ckpt_path=f"{groups}.ckpt"))
        return results

    assert_close(run(body, 2)[0], [alone("cpu", Grouped(0, groups), max_epochs=2) for groups in (2, 1)])


def test_a_single_device_file_resumes_here_and_our_file_under_ddp():
    alone("cpu", Grouped(), callbacks=[ModelCheckpoint(".", "single")], enable_checkpointing=True)

    def body():
        fit(hsdp("cpu", max_epochs=2, callbacks=[ModelCheckpoint(".", "ours")]), Grouped(1), ckpt_path="single.ckpt")
        return fit(ddp("cpu", max_epochs=3), Grouped(2), ckpt_path="ours.ckpt")

    assert_close(run(body, 2)[0], alone("cpu", Grouped(), max_epochs=3))


@pytest.mark.quick
def test_torch_and_lightning_read_our_folders():
    options = {"state_dict_type": "sharded"}
    trained = run(lambda: fit(hsdp("cpu", 2, options, callbacks=[ModelCheckpoint(".", "ours")]), Net(tied=True)), 2)[0]
    state = {"model": Net(1).state_dict()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(state, checkpoint_id="ours.ckpt")
        consolidated = _format_checkpoint(_load_distributed_checkpoint(Path("ours.ckpt")))
    assert_equal(dict(state["model"]), trained)
    assert_equal(consolidated["state_dict"], trained)
    assert consolidated["global_step"] == 4


@pytest.mark.quick
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
def test_torchs_own_saves_write_the_state_that_they_were_given_during_a_run(device, optimizer):
    def new_group():
        """The newest torch wants a backend for the rank's device, and gloo has none for the simulator."""
        return dist.new_group(backend="cpu:gloo,sim:simccl" if device == "sim" else "gloo")

    def writers(name):
        return {"storage_writer": dcp.FileSystemWriter(name)} if name == "by_writer" else {"checkpoint_id": name}

    class Saving(Net):
        def configure_optimizers(self):
            return optimizer(self.parameters())

        def full_state(self):
            return weights(self), moments(self.trainer)

        def state(self):
            return {"model": self.state_dict(), "optimizer": self.trainer.optimizers[0].state_dict()["state"]}

        def on_train_batch_end(self, outputs, batch, index):
            if index == 0:
                self.head.weight.data[0].zero_()
                self.expected = self.full_state()
                groups = {name: new_group() for name in names}
                with Traffic() as self.traffic:
                    self.saves = [
                        dcp.async_save(self.state(), **writers(n), process_group=groups[n]) for n in names[1:]
                    ]
                dcp.save(self.state(), **writers(names[0]), process_group=groups[names[0]])

        def on_train_end(self):
            for save in self.saves:
                save.result()
            dcp.load(self.state(), checkpoint_id="by_default", process_group=new_group())
            assert_equal(self.full_state(), self.expected)

    def body():
        fit(hsdp(device, 2), model := Saving(), 3)
        assert "allgather" not in model.traffic.counts()
        return model.expected

    names = "blocking", "by_default", "by_writer"
    expected = run(body)[0]
    for name in names:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dcp_to_torch_save(name, "joined.pt")
        saved = torch.load("joined.pt")
        state = {f"{i}.{key}": value for i, each in saved["optimizer"].items() for key, value in each.items()}
        assert_equal((saved["model"], state), expected)


def write_fixture(kind):
    """How the fixtures were made, on four ranks."""
    callbacks = [ModelCheckpoint(".", kind)]
    callbacks[0].state_dict = lambda: {}  # It would record an absolute path.
    fit(hsdp("cpu", 2, {"state_dict_type": kind}, callbacks=callbacks), Net(tied=True, scalar=True, optimizer="adamw"))


@pytest.mark.quick
@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("torch-*/*.ckpt")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_checkpoints_of_format_1_resume_whichever_torch_wrote_them(path):
    def make(seed=0):
        return Net(seed, tied=True, scalar=True, optimizer="adamw")

    checkpoint = read_checkpoint(path)
    assert (checkpoint["hsdp"]["format"], checkpoint["hsdp"]["mesh"], checkpoint["global_step"]) == (1, [2, 2], 4)
    assert_close(dict(checkpoint["state_dict"]), alone("cpu", make()))
    resumed = run(lambda: fit(hsdp("cpu", max_epochs=2), make(1), ckpt_path=path), 2)[0]
    assert_close(resumed, alone("cpu", make(), max_epochs=2))
