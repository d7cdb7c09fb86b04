"""SIGKILL jobs at random moments while they save at every step, and check that none loses its checkpoint.

python -m benchmarks.soak [--kills 100]
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import socket
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from benchmarks import measure
from lightning_hsdp import HSDPStrategy, read_checkpoint
from lightning_hsdp.trainer.last import find_last

RANKS = 2


class Counter(L.LightningModule):
    """Each step adds one to every weight, so the weights of a checkpoint tell which step they are from."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(256, 256) for _ in range(8))

    def training_step(self, batch, index):
        return -sum(weight.sum() for weight in self.weights)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


def saving(folder, save_last):
    return ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_last=save_last)


def job(rank, port, folder, kind, async_save, save_last, steps):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(f"{folder}/rank-{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.set_num_threads(1)

    class Report(L.Callback):
        def on_train_batch_end(self, *_):
            steps.value += rank == 0

    strategy = HSDPStrategy(state_dict_type=kind, async_save=async_save)
    callbacks = [Report(), saving(f"{folder}/run", save_last)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        accelerator="cpu", devices=RANKS, strategy=strategy, max_steps=10**6, callbacks=callbacks, **quiet
    )
    trainer.fit(Counter(), itertools.repeat(0), ckpt_path="last")


def run_and_kill(context, generator, folder, *settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    steps = context.RawValue("i", 0)
    ranks = [context.Process(target=job, args=(rank, port, folder, *settings, steps)) for rank in range(RANKS)]
    try:
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + 120
        while steps.value < 3:  # By then this job has committed a checkpoint, also in the background.
            if time.monotonic() > deadline or not all(rank.is_alive() for rank in ranks):
                raise SystemExit(f"The job did not resume:\n{Path(folder, 'rank-0.log').read_text()}")
            time.sleep(0.005)
        time.sleep(generator.uniform(0, 0.3))
    finally:
        for rank in generator.sample(ranks, RANKS):
            rank.kill()
            time.sleep(generator.choice([0, 0.02]))  # Sometimes one rank outlives the other.
        for rank in ranks:
            rank.join()


def was_mid_save(folder):
    entries = list(Path(folder).iterdir())
    return any(
        entry.name.startswith(".") or (entry.is_dir() and len(os.listdir(entry)) != RANKS + 2) for entry in entries
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    kills, generator = parser.parse_args().kills, random.Random(0)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lightning_hsdp", "torch._dynamo"])
    modes, rows = list(itertools.product(("full", "sharded"), (False, True), (True, "link"))), []
    for index, settings in enumerate(modes):
        share, mid_save, lost, previous = len(range(index, kills, len(modes))), 0, 0, 0
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(share):
                run_and_kill(context, generator, folder, *settings)
                mid_save += was_mid_save(f"{folder}/run")
                last = find_last(L.Trainer(accelerator="cpu", logger=False, callbacks=[saving(f"{folder}/run", True)]))
                checkpoint = read_checkpoint(last) if last else {"global_step": 0, "state_dict": {}}
                step = checkpoint["global_step"]
                lost += step <= previous or not all(
                    (weight == step).all() for weight in checkpoint["state_dict"].values()
                )
                previous = step
        rows.append([*settings, share, mid_save, lost])
    measure.table("Soak", ["Format", "Async", "`save_last`", "Kills", "During a save", "Lost"], rows)
    raise SystemExit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
