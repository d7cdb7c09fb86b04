"""Setting up a model that was built on the meta device, and the other work on the host that grows with a job.

python -m benchmarks.scale setup

All figures are measured, as CPU time of one process that is rank 0 on the fake backend. Nothing is extrapolated, and no
bytes travel. The tensors are tiny, so the time is all bookkeeping.
"""

from contextlib import nullcontext
from functools import partial

import lightning as L
import torch
from torch import nn

from benchmarks import fake_mesh, measure
from benchmarks.scale._growth import AT_MOST, cpu_seconds, growth
from lightning_hsdp import HSDPStrategy
from lightning_hsdp.support.messages import name_ranks, who_says_what

TENSORS, RANKS = (1_000, 10_000), (64, 1_024, 16_384)


class Stack(L.LightningModule):
    """Units of four tensors."""

    def __init__(self, tensors):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(tensors // 4))

    def training_step(self, batch, index):
        raise NotImplementedError("Set-up ends before the first step.")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Schemed(Stack):
    def init_weights(self):
        for depth, block in enumerate(self.blocks):
            nn.init.normal_(block[0].weight, std=0.02 / (depth + 1))


# Where the first values come from: the class, whether its constructor is recorded, and the strategy's options.
SOURCES = {
    "`reset_parameters`": (Stack, False, {}),
    "The root's `init_weights`": (Schemed, False, {}),
    "`param_init_fn`": (Stack, False, {"param_init_fn": lambda module: module.reset_parameters()}),
    "The recorded constructor": (Stack, True, {}),
}


def set_up(tensors, cls=Stack, recorded=False, options=None, ranks=RANKS[0]):
    """Seconds for a `fit` of no steps."""
    with fake_mesh.joined(ranks // fake_mesh.SHARDS):
        strategy = HSDPStrategy(auto_wrap_policy=nn.Sequential, **fake_mesh.placement("cpu"), **options or {})
        trainer = L.Trainer(
            accelerator="cpu", strategy=strategy, num_nodes=ranks // fake_mesh.SHARDS, max_steps=0, **measure.QUIET
        )
        with trainer.init_module(empty_init=True) if recorded else nullcontext(), torch.device("meta"):
            model = cls(tensors)
        seconds = cpu_seconds(lambda: trainer.fit(model, []))
        assert not any(param.is_meta for param in model.parameters())
        return seconds


def row(name, measure_at, sizes):
    return [name, *growth(*(partial(measure_at, size) for size in sizes))]


def main():
    torch.set_num_threads(1)
    measure.hush()
    set_up(8, Schemed)  # The first run imports more of torch.
    measure.table(
        f"Set-up of a meta model on rank 0 of {RANKS[0]}, CPU seconds",
        ["Values from", *(f"{count:,} tensors" for count in TENSORS), "Ratio"],
        [row(name, lambda count: set_up(count, *source), TENSORS) for name, source in SOURCES.items()],
    )
    seconds = [min(set_up(8, ranks=ranks) for _ in range(3)) for ranks in RANKS]
    most = round(AT_MOST / 10 * RANKS[2] / RANKS[1], 1)
    measure.table(
        "Set-up of a tiny model, CPU seconds",
        [
            *(f"{ranks:,} ranks" for ranks in RANKS),
            f"Ratio of the last two, for {RANKS[2] // RANKS[1]} times the ranks",
        ],
        [[*(f"{each:.3f}" for each in seconds), measure.verdict(seconds[2] / seconds[1], most)]],
    )
    messages = {
        "`name_ranks`, every other rank": lambda ranks: name_ranks(range(0, ranks, 2)),
        "`who_says_what`, all different": lambda ranks: who_says_what(list(map(str, range(ranks)))),
    }
    sizes = (RANKS[2] // 10, RANKS[2])
    measure.table(
        "Naming ranks in a message, CPU milliseconds",
        ["Call", *(f"{ranks:,} ranks" for ranks in sizes), "Ratio"],
        [
            row(name, lambda ranks: 50 * cpu_seconds(lambda: [call(ranks) for _ in range(20)]), sizes)
            for name, call in messages.items()
        ],
    )
