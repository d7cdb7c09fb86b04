"""Pretraining with Fabric, from an empty model. `pretrain.setup` has the strategy's line, so this takes its place."""

import os
import sys
from pathlib import Path

import lightning as L
import torch
from litgpt import GPT, Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from litgpt.scripts.convert_pretrained_checkpoint import convert_pretrained_checkpoint
from torch.utils.data import DataLoader

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.fabric.HSDPStrategy"
# No biases: that of the keys has hardly any gradient but rounding errors, which Adam magnifies.
CONFIG = Config(block_size=8, n_layer=2, n_embd=16, n_head=2, padded_vocab_size=64, bias=False)
TOKENS = torch.randint(64, (32, 9), generator=torch.Generator().manual_seed(0))


class Tokens(DataModule):
    def connect(self, tokenizer, batch_size, max_seq_length):
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(TOKENS, self.batch_size)

    def val_dataloader(self):
        return DataLoader(TOKENS[:8], self.batch_size)


def run(strategy, initial_checkpoint_dir=None):
    # litgpt compiles the model. This traces it as usual, and saves the minutes that generating kernels takes.
    torch.compiler.set_stance(force_backend="aot_eager")
    # It parses the command line again for each checkpoint.
    sys.argv = ["litgpt", "pretrain", "pythia-14m"]
    # Its checkpoints hold the data loader, which its own converter would refuse to load.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    train = TrainArgs(global_batch_size=8, micro_batch_size=2, max_tokens=256, max_norm=1.0, lr_warmup_steps=1)
    fabric = L.Fabric(**TWO_CPUS, strategy=strategy(), precision="32-true")
    fabric.launch()
    pretrain.main(
        fabric,
        devices=fabric.world_size,
        seed=0,
        initial_checkpoint_dir=initial_checkpoint_dir,
        resume=False,
        config=CONFIG,
        data=Tokens(),
        out_dir=Path("out"),
        tokenizer_dir=None,
        tokenizer=None,
        train=train,
        eval=EvalArgs(max_iters=2),
        optimizer="AdamW",
    )
    fabric.barrier()

    # `main` keeps its model to itself, so the trained weights are those of its last checkpoint.
    weights = torch.load("out/final/lit_model.pth")["model"]
    folder = Path(f"converted{rank()}").resolve()
    convert_pretrained_checkpoint(Path("out/final").resolve(), folder)
    loaded = GPT(Config.from_checkpoint(folder))
    loaded.load_state_dict(torch.load(folder / "lit_model.pth"))
    return Result(weights, loaded.state_dict(), loaded(TOKENS[:2, :8]))


def run_as_advised(strategy):
    """From given weights, so that the random numbers of initialization do not matter."""
    folder = Path(f"initial{rank()}")
    folder.mkdir()
    torch.save(GPT(CONFIG).state_dict(), folder / "lit_model.pth")
    return run(strategy, initial_checkpoint_dir=folder)
