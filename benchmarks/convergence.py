"""Validation loss of each replica_sync mode for equal tokens, and a plot of loss against time on a slow link.

python -m benchmarks.convergence TEXT_FILE [--modes ...] [--plot docs/slow-link.png]

Two replicas of one rank each train in two namespaces. To keep the run short, the link is slowed only while each mode's
step is timed, and the plot's time is the step count times that.
"""

import argparse
import os
import statistics
import sys
import time

import lightning as L
import torch

from benchmarks import measure, network
from examples.gpt import GPT, Text
from lightning_hsdp import DiLoCo, HSDPStrategy

CONTROL = "no exchange"
BOUNDS = {"bf16": 0.5, "int8": 0.5, "DiLoCo": 3}
TIMED_STEPS = 50


def mode_of(name):
    """Besides the wires and "exact": "DiLoCo", or "DiLoCo:LR:MOMENTUM" to try other settings."""
    if name.startswith("DiLoCo"):
        return DiLoCo(50, *map(float, name.split(":")[1:]))
    return {"exact": None, CONTROL: DiLoCo(10**9)}.get(name, name)


class Decaying(GPT):
    def configure_optimizers(self):
        optimizer, steps = super().configure_optimizers(), self.trainer.max_steps
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / 50, 1 - 0.9 * step / steps)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_validation_end(self):
        self.curve.append((self.global_step, self.trainer.callback_metrics["val_loss"].item()))


class Timer(L.Callback):
    def __init__(self, rate):
        self.rate = rate

    def on_train_start(self, *_):
        network.set_rate(self.rate)
        self.start = time.perf_counter()

    def on_train_end(self, trainer, _):
        self.seconds = (time.perf_counter() - self.start) / trainer.global_step
        network.set_rate(None)


def train(arguments, name, seed, steps, **more):
    """The control is validated before `fit` ends by averaging its replicas, which would ruin it."""
    L.seed_everything(seed, verbose=False)
    model = Decaying(arguments.layers, arguments.width)
    model.curve = []
    strategy = HSDPStrategy(1, replica_sync=mode_of(name), auto_wrap_policy=None)
    every = {"val_check_interval": 100, "check_val_every_n_epoch": None, "limit_val_batches": 8}
    trainer = measure.quiet_trainer("cpu", strategy, max_steps=steps, gradient_clip_val=1.0, **every, **more)
    trainer.fit(model, Text(arguments.text, batch_size=arguments.batch))
    return model


def plot(path, curves, seconds):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for name, runs in curves.items():
        losses = [statistics.mean(loss for _, loss in points) for points in zip(*runs, strict=True)]
        axes.plot([step * seconds[name] for step, _ in runs[0]], losses, ":" if name == CONTROL else "-", label=name)
    axes.set(xlabel="seconds, when a float32 gradient takes three steps' compute on the link", ylabel="validation loss")
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text")
    parser.add_argument("--modes", nargs="+", default=["bf16", "int8", "DiLoCo", CONTROL])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--plot")
    for name, default in {"steps": 600, "layers": 2, "width": 64, "batch": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        return network.run_on_two_hosts("benchmarks.convergence", sys.argv[1:], per_host=1)
    measure.start("cpu")
    names = ["exact", *arguments.modes]
    curves = {name: [train(arguments, name, seed, arguments.steps).curve for seed in arguments.seeds] for name in names}
    finals = {name: [curve[-1][1] for curve in runs] for name, runs in curves.items()}
    rows = []
    for name, losses in finals.items():
        excess = max(100 * (loss / exact - 1) for loss, exact in zip(losses, finals["exact"], strict=True))
        rows.append([name, *(f"{loss:.4f}" for loss in losses), measure.verdict(excess, BOUNDS.get(name))])
    measure.table(
        "Final validation loss", ["", *(f"Seed {seed}" for seed in arguments.seeds), "Most above exact, %"], rows
    )
    if arguments.plot:
        model = train(arguments, CONTROL, 0, TIMED_STEPS, callbacks=[compute := Timer(None)])
        rate = 4 * sum(param.numel() for param in model.parameters()) / (3 * compute.seconds)
        timers = {name: Timer(rate) for name in names}
        for name, timer in timers.items():
            train(arguments, name, 0, TIMED_STEPS, callbacks=[timer])
        if os.environ["RANK"] == "0":
            plot(arguments.plot, curves, {name: timer.seconds for name, timer in timers.items()})


if __name__ == "__main__":
    main()
