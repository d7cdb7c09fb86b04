"""Ranks as child processes, whose weights come back to the parent."""

import sys
from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_hsdp import HSDPStrategy, read_checkpoint
from tests.ranks import command
from tests.support import Net, alone, assert_close

START = """
import os, signal, sys
import lightning as L, torch
from lightning_hsdp import HSDPStrategy, fabric
from tests.support import QUIET, Net, batches, loader

class Split(Net):
    def train_dataloader(self):
        return loader(batches(4, self.global_rank, 2))

    test_dataloader = train_dataloader

class Late(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = None

    def configure_model(self):
        if self.net is None:
            with torch.device("meta"):
                self.net = Net(tied=True)
                self.net.register_buffer("table", torch.arange(3.0), persistent=False)

    def training_step(self, batch, index):
        if self.global_step == 2 and self.global_rank == 1 and "SIGNAL" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
        return self.net.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

def trainer(method, **arguments):
    strategy = HSDPStrategy(start_method=method)
    return L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, use_distributed_sampler=False, **QUIET, **arguments)
"""


def script(main):
    Path("script.py").write_text(f"{START}\nif __name__ == '__main__':\n    {main}\n")
    return "script.py"


@pytest.mark.slow
def test_a_notebook_trains_and_gets_its_weights_back():
    pytest.importorskip("nbclient")
    import nbformat

    cells = [
        START,
        "try:\n    trainer('popen')\nexcept RuntimeError as error:\n    open('refusal', 'w').write(str(error))",
        "model, fitting = Split(), trainer('fork')\nfitting.fit(model)",
        "fitting.save_checkpoint('parent.ckpt')\ntorch.save([model.state_dict(), fitting.test(model)], 'result.pt')",
        "assert fitting.predict(model, loader(batches(1))) is None",
        """
def loop(running):
    model = Net()
    model, optimizer = running.setup(model, model.configure_optimizers())
    for x, y in batches(4, running.global_rank, 2):
        optimizer.zero_grad()
        running.backward(torch.nn.functional.cross_entropy(model(x), y))
        optimizer.step()
    return running.strategy.full_state_dict(model)

running = L.Fabric(accelerator="cpu", devices=2, strategy=fabric.HSDPStrategy(start_method="fork"))
torch.save(running.launch(loop), "fabric.pt")
""",
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), "train.ipynb")
    execute = "import nbclient, nbformat; nbclient.execute(nbformat.read('train.ipynb', 4), timeout=200)"
    command("-c", execute, PATH=f"{Path(sys.executable).parent}:/usr/bin:/bin", IPYTHONDIR="ipython")
    expected, (trained, tested) = alone("cpu", Net()), torch.load("result.pt")
    for found in (trained, read_checkpoint("parent.ckpt")["state_dict"], torch.load("fabric.pt")):
        assert_close(dict(found), expected)
    assert tested[0]["loss"] > 0 and "start_method='fork'" in Path("refusal").read_text()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_a_meta_model_is_filled_in_the_parent(method):
    saving = "callbacks=[L.pytorch.callbacks.ModelCheckpoint('.', 'saved')]"
    keep = "torch.save([m.state_dict(), m.net.table, m.net.head.weight is m.net.embed.weight], 'result.pt')"
    command(script(f"trainer({method!r}, {saving}).fit(m := Late(), loader(batches())); {keep}"))
    trained, table, is_tied = torch.load("result.pt")
    assert_close(dict(trained), dict(read_checkpoint("saved.ckpt")["state_dict"]), atol=0)
    assert table.tolist() == [0, 1, 2] and is_tied


@pytest.mark.slow
def test_a_signal_to_a_child_saves_and_ends_the_parent():
    saving = "callbacks=[L.pytorch.callbacks.OnExceptionCheckpoint('.')]"
    output = command(script(f"trainer('fork', {saving}).fit(Late(), loader(batches(9)))"), check=False, SIGNAL="1")
    assert "The run was stopped by SIGTERMException" in output, output
    assert read_checkpoint("on_exception.ckpt")["global_step"] in (3, 4)


def test_an_unknown_start_method_is_refused():
    with pytest.raises(ValueError, match="`start_method` must be 'popen', 'fork', 'spawn' or 'forkserver'"):
        L.Trainer(strategy=HSDPStrategy(start_method="thread"))
