"""The host's time for a step, beside a hand-written FSDP2 loop. A GPU waits on its host, so this carries over.

python -m benchmarks.host [--device cuda]

The model has Llama 3 8B's 32 blocks and 291 tensors at a tiny width, and is rank 0 of a 4x8 mesh on the fake backend.
"""

import argparse
import gc
import statistics
from functools import partial
from typing import NamedTuple

import lightning as L
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

from benchmarks import fake_mesh, measure
from benchmarks.turns import WARM_UP, Run
from lightning_hsdp import HSDPStrategy

# Micro-batches, and the most that our step may take of the hand-written one.
TARGETS = {1: 0.92, 4: 0.98}


class Shape(NamedTuple):
    blocks: int = 32
    width: int = 32
    heads: int = 4
    key_heads: int = 1
    hidden: int = 112
    vocabulary: int = 256
    tokens: int = 8


TINY = Shape()


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        width, hidden, self.head_width = shape.width, shape.hidden, shape.width // shape.heads
        linear, narrow = partial(nn.Linear, bias=False), self.head_width * shape.key_heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.o = (linear(width, size) for size in (width, narrow, narrow, width))
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for f in (self.q, self.k, self.v))
        x = x + self.o(
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
        )
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(L.LightningModule):
    def __init__(self, **sizes):
        super().__init__()
        torch.manual_seed(0)
        shape = Shape(**sizes)
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.blocks))
        self.norm, self.head = nn.RMSNorm(shape.width), nn.Linear(shape.width, shape.vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1])
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, index):
        return self(batch)

    def configure_optimizers(self):
        # Foreach is the default on a GPU.
        return torch.optim.AdamW(self.parameters(), 1e-4, foreach=True)


def batches(device, count, shape=TINY, size=1):
    generator = torch.Generator().manual_seed(0)
    return list(torch.randint(shape.vocabulary, (count, size, shape.tokens + 1), generator=generator).to(device))


def ours(device, build, data, micro_batches, precision, after_step, **options):
    L.Trainer(
        strategy=HSDPStrategy(auto_wrap_policy=Block, **options, **fake_mesh.placement(device)),
        num_nodes=fake_mesh.REPLICAS,
        max_epochs=1,
        precision=precision,
        accumulate_grad_batches=micro_batches,
        gradient_clip_val=1.0,
        callbacks=[measure.AfterStep(after_step)],
        **measure.QUIET,
    ).fit(build(), iter(data))


def by_hand(device, build, data, micro_batches, precision, after_step):
    model, mixed = build().to(device), precision == "bf16-mixed"
    mesh = init_device_mesh(device.type, (fake_mesh.REPLICAS, fake_mesh.SHARDS), mesh_dim_names=("replicate", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None, torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = model.configure_optimizers()
    for index, tokens in enumerate(data):
        last = (index + 1) % micro_batches == 0
        if micro_batches > 1:
            model.set_requires_all_reduce(last)
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
            loss = model(tokens)
        (loss / micro_batches).backward()
        if last:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def take_turns(runs, steps):
    """For each run but the first, which is the hand-written loop, the median of its time over that one's."""
    gc.collect()
    gc.freeze()  # A full collection takes longer than a step, and would fall on either side by chance.
    for turn in range(steps):
        for run in runs[:: -1 if turn % 2 else 1]:
            run.measure(1)
    gc.unfreeze()
    first, *others = (run.seconds for run in runs)
    return [statistics.median(mine / theirs for theirs, mine in zip(first, own, strict=True)) for own in others]


def compare(device, micro_batches, precision, steps):
    data = batches(device, (WARM_UP + steps) * micro_batches)
    runs = [
        Run(device.type, partial(train, device, Llama, data, micro_batches, precision)) for train in (by_hand, ours)
    ]
    (ratio,) = take_turns(runs, steps)
    for run in runs:
        run.advance()
    milliseconds = (f"{1000 * statistics.median(run.seconds):.0f}" for run in runs)
    target = TARGETS[micro_batches] if precision == "32-true" else None
    return [precision, micro_batches, *milliseconds, measure.verdict(ratio, target)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=fake_mesh.DEVICES)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--precision", nargs="+", default=["32-true"], choices=["32-true", "bf16-mixed"])
    arguments = parser.parse_args()
    device = fake_mesh.first_device(arguments.device)
    torch.set_num_threads(1)
    measure.hush()
    with fake_mesh.joined(device=device):
        # Without a GPU, a CUDA build of torch 2.11 crashes once the first thread that made a sharded tensor has ended.
        by_hand(device, Llama, [], 1, "32-true", None)
        rows = [compare(device, count, p, arguments.steps) for p in arguments.precision for count in TARGETS]
    measure.table(
        f"Host time of a step on {arguments.device}, medians of {arguments.steps} turns",
        ["Precision", "Micro-batches", "Hand-written, ms", "HSDPStrategy, ms", "Ratio"],
        rows,
    )


if __name__ == "__main__":
    main()
