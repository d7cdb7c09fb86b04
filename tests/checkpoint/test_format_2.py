"""Checkpoints that commit b8f6937 wrote in format 2 resume to the result of the uninterrupted run.

That commit ran AdamP in the "owners" layout, so one rank has saved all of each parameter's state.
"""

import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_hsdp import DiLoCo, read_checkpoint
from lightning_hsdp.optim.runner import OptimizerRunner
from tests.ranks import run
from tests.support import VOCAB, assert_close, fit, staying_sharded

FOLDER = Path(__file__).parent / "fixtures" / "format-2"
# At the checkpoint of step 4, the replicas differ, and DiLoCo's first round has been sent but not applied.
MODES = {"adamp": None, "adamp-diloco": DiLoCo(every=3, delay=2)}


class Tiny(L.LightningModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Embedding(VOCAB, 3), nn.Linear(3, VOCAB))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        from pytorch_optimizer import AdamP

        return AdamP(self.parameters(), lr=0.05, weight_decay=0.01)


def trainer_for(mode, kind, callbacks=()):
    """In float64, since the fixtures come from another CPU."""
    options = {"state_dict_type": kind, "replica_sync": MODES[mode]}
    arguments = {"callbacks": list(callbacks), "enable_checkpointing": bool(callbacks)}
    return staying_sharded("cpu", 2, options, max_epochs=2, precision="64-true", **arguments)


def write_fixture(mode, kind):
    """How the fixtures were made, on four ranks. The checkpoint of the first epoch was kept."""
    callback = ModelCheckpoint(".", f"{mode}-{kind}-{{epoch}}", save_top_k=-1)
    callback.state_dict = lambda: {}  # It would record an absolute path.
    fit(trainer_for(mode, kind, [callback]), Tiny(0))


@pytest.mark.parametrize("mode", MODES)
def test_format_2_resumes_to_the_uninterrupted_result(mode):
    pytest.importorskip("pytorch_optimizer")
    paths = {kind: FOLDER / f"{mode}-{kind}-epoch=0.ckpt" for kind in ("full", "sharded")}

    def body():
        trainer = trainer_for(mode, "full")
        uninterrupted = fit(trainer, Tiny(0))
        assert OptimizerRunner.of(trainer.optimizers[0]).layout.name != "owners"
        for kind, path in paths.items():
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*(reset|cannot be mapped)")
                resumed = fit(trainer_for(mode, kind), Tiny(1), ckpt_path=path)
            assert_close({kind: resumed}, {kind: uninterrupted}, atol=1e-6)

    run(body)
    for path in paths.values():
        checkpoint = read_checkpoint(path)
        section = checkpoint["hsdp"]
        assert (section["format"], section["mesh"], checkpoint["global_step"]) == (2, [2, 2], 4)
        assert {"owner": 1} in section["sharded"].values()
        if MODES[mode] is not None:
            assert section["ranks"][3]["replica_sync"]["sent"]
            assert section["ranks"][3]["replica"]["optimizer_states"]
