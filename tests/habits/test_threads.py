"""Threads, workers and groups of the user's own never leave a rank waiting for a gather."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.health.patience import impatient
from tests.ranks import launch, run, run_fresh
from tests.support import WIDTH, Net, alone, assert_close, batches, fit, hsdp, rank


def test_another_thread_is_refused_and_the_run_goes_on(device):
    class Beside(Net):
        def try_beside(self):
            uses = (
                self.head.weight.norm,
                self.blocks[0].up.weight.data.zero_,
                lambda: self.blocks[1](torch.ones(2, WIDTH, device=self.device)),
            )
            with ThreadPoolExecutor() as pool:
                for use in uses if rank() == 0 else ():
                    with pytest.raises(RuntimeError, match="Another thread .* only the thread that runs the model"):
                        pool.submit(use).result()

        def training_step(self, batch, index):
            self.try_beside()
            return self.loss(batch)

        def on_train_batch_end(self, *_):
            self.try_beside()

    assert_close(run(lambda: fit(hsdp(device), Beside()), 2)[0], alone(device, Net()))


def test_a_loaders_worker_is_refused_unless_the_module_is_ignored():
    def train(options):
        model = Net()
        model.embed.requires_grad_(False)

        def collate(batch):
            assert model.embed(batch[0]).isfinite().all()
            return batch

        hsdp("cpu", 2, options).fit(model, DataLoader(batches(2), None, num_workers=1, collate_fn=collate))

    def body():
        train({"ignored_modules": "embed"})
        with pytest.raises(
            RuntimeError, match="A data loader's worker.* calls a module of the class Embedding.*`ignored_modules`"
        ):
            train({})

    run(body, 2)


@pytest.mark.parametrize("shard_size", [2, 4])
def test_a_rank_reads_alone_while_the_others_wait_in_a_group_of_the_users(shard_size):
    class Reading(Net):
        def setup(self, stage):
            self.group = [dist.new_group(backend="gloo", timeout=timedelta(seconds=20))]

        def on_train_batch_end(self, *_):
            if rank() == 0:
                self.last = self.head.weight.tolist()
            dist.barrier(self.group[0])

    def body():
        trained = fit(hsdp("cpu", shard_size, {"timeout": 20}), model := Reading())
        assert rank() or model.last == trained["head.weight"].tolist()

    run_fresh(body)


def test_a_conversion_waits_for_a_rank_that_is_running_the_model_alone():
    class Converting(Net):
        def on_train_batch_end(self, _, batch, index):
            if rank() == 0:
                with torch.no_grad():
                    self.loss(batch)
            self.blocks[0].double().float()

    assert_close(run(lambda: fit(hsdp("cpu"), Converting()), 2)[0], alone("cpu", Net()))


def test_a_read_that_the_others_cannot_serve_says_so_long_before_the_timeout():
    class Reading(Net):
        def on_train_batch_end(self, *_):
            if rank() == 0:
                self.head.weight.tolist()
            else:
                time.sleep(3)

    def body():
        impatient()
        fit(hsdp("cpu"), Reading(), 1)

    assert "Rank 0 reads `head.weight`, and has waited 1 seconds" in str(launch(body, 2))
