"""Time and memory of saving and loading, beside torch's dcp.save and dcp.async_save, on a 2x2 mesh.

python -m benchmarks.checkpoints [--megabytes 400 4000] [--folder DIR]
"""

import argparse
import ctypes
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import replace

import lightning as L
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from benchmarks import measure
from lightning_hsdp import HSDPStrategy
from lightning_hsdp.cli.main import main as lightning_hsdp_command

EXPORT_FILES = 4


class Stack(L.LightningModule):
    """With AdamW's two moments, its state has about the given size."""

    def __init__(self, megabytes):
        super().__init__()
        with torch.device("meta"):
            self.layers = nn.Sequential(
                *(nn.Linear(1024, 1024) for _ in range(round(megabytes * 1e6 / (12 * 1024**2))))
            )

    def training_step(self, batch, index):
        return self.layers(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), fused=True)


def seconds(work):
    dist.barrier()
    start = time.perf_counter()
    work()
    return max(measure.from_all_ranks(time.perf_counter() - start))


def resident(work):
    ctypes.CDLL(None).malloc_trim(0)
    return measure.from_all_ranks(measure.peak_resident_bytes(work))


class Measure(L.Callback):
    """Runs inside `fit`, since only there does a save go to the background."""

    def __init__(self, folder, rounds):
        self.folder = folder
        self.rounds = rounds

    def on_train_end(self, trainer, module):
        module.zero_grad()
        strategy = trainer.strategy
        folder = self.folder
        stock_group = dist.new_group(backend="gloo")
        checkpoints = strategy.job.checkpoints

        def ours(name, sharded=True, background=False):
            kind = "sharded" if sharded else "full"
            checkpoints._settings = replace(strategy.settings, state_dict_type=kind, async_save=background)
            trainer.save_checkpoint(f"{folder}/{name}")

        def stock_state():
            return dict(zip(("model", "optimizer"), get_state_dict(module, trainer.optimizers), strict=True))

        def clear():
            checkpoints.saver.wait()
            while pending:
                pending.pop().result()
            dist.barrier()
            if trainer.is_global_zero:
                shutil.rmtree(f"{folder}/timed", ignore_errors=True)

        pending = []
        saves = {
            "stock": lambda: dcp.save(stock_state(), checkpoint_id=f"{folder}/timed"),
            "blocking": lambda: ours("timed"),
            "stock pause": lambda: pending.append(
                dcp.async_save(stock_state(), checkpoint_id=f"{folder}/timed", process_group=stock_group)
            ),
            "pause": lambda: ours("timed", background=True),
        }
        self.memory = {
            "sharded save": resident(lambda: ours("sharded")),
            "async save": resident(lambda: (saves["pause"](), clear())),
        }
        times = {name: [] for name in saves}
        for turn in range(self.rounds):
            for name in list(saves)[:: -1 if turn % 2 else 1]:
                times[name].append(seconds(saves[name]))
                clear()
        self.times = {name: statistics.median(found) for name, found in times.items()}
        checkpoints.saver._buffers = type(checkpoints.saver._buffers)(strategy.root_device)

        def load(name):
            checkpoint = strategy.load_checkpoint(f"{folder}/{name}")
            strategy.load_model_state_dict(checkpoint)
            trainer.optimizers[0].state.clear()
            strategy.load_optimizer_state_dict(checkpoint)

        self.memory["sharded load"] = resident(lambda: load("sharded"))
        self.memory["full save"] = resident(lambda: ours("full", sharded=False))
        self.memory["full load"] = resident(lambda: load("full"))

        def export():
            size = sum(param.numel() for param in module.parameters()) * 4 // EXPORT_FILES
            with redirect_stdout(None):
                assert not trainer.is_global_zero or not lightning_hsdp_command(
                    ["export", f"{folder}/sharded", f"{folder}/export", f"--max-shard-size={size}B"]
                )

        self.memory["export"] = resident(export)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[400, 4000])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    measure.run_ranks("benchmarks.checkpoints", 4, sys.argv[1:])
    measure.start("cpu")
    times = []
    memory = []
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as own:
            callback = Measure(measure.from_all_ranks(own)[0], arguments.rounds)
            model = Stack(megabytes)
            measure.quiet_trainer("cpu", HSDPStrategy(2), max_steps=1, callbacks=[callback]).fit(
                model, torch.utils.data.DataLoader(torch.ones(4, 1024))
            )
        state = 12 * sum(param.numel() for param in model.parameters())
        t = callback.times
        ratios = (
            measure.verdict(t["blocking"] / t["stock"], 1.25),
            measure.verdict(t["pause"] / t["blocking"], 0.2, digits=3),
        )
        times.append([f"{state / 1e6:.0f} MB", *(f"{value:.3f} s" for value in t.values()), *ratios])
        memory.append(
            [
                f"{state / 1e6:.0f} MB",
                *(f"{r[0] / (state / 2):.2f} / {max(r[1:]) / (state / 2):.2f}" for r in callback.memory.values()),
            ]
        )
        del model
    measure.table(
        "Sharded saves",
        ["State", "`dcp.save`", "Ours", "`dcp.async_save` pause", "Our pause", "Ours / `dcp.save`", "Pause / blocking"],
        times,
    )
    measure.table(
        f"Rise of resident memory, in a rank's shares: rank 0 / the fullest other. An export file is {2 / 3 / EXPORT_FILES:.2f}.",
        ["State", *callback.memory],
        memory,
    )


if __name__ == "__main__":
    main()
