"""Threads, workers and groups of the user's own never leave a rank waiting for a gather."""

import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_hsdp._torch.autograd import next_number
from tests.adapters.ways import fabric_for
from tests.health.patience import impatient
from tests.ranks import launch, run, run_fresh
from tests.support import (
    VOCAB,
    WIDTH,
    Block,
    Net,
    Traffic,
    alone,
    assert_close,
    batches,
    beside,
    count_up_to,
    fit,
    hsdp,
    rank,
    weights,
)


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


PINNED = "share a graph with another thread's work"


class WithATermFromAThread(Net):
    def loss(self, batch):
        logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        return loss + (beside if rank() == 0 else lambda term: term())(lambda: logits.square().mean())


class WithAThreadBetweenUnits(Net):
    def features(self, x):
        x = self.blocks[0](self.embed(x))
        x = self.blocks[1](beside(torch.tanh, x))
        return self.blocks[2](beside(torch.tanh, x, first_number=next_number() + 100))


class WithAPenaltyThroughAThread(WithAThreadBetweenUnits):
    def loss(self, batch):
        x = self.embed(batch[0])
        (slope,) = torch.autograd.grad(beside(torch.tanh, self.blocks[0](x)).sum(), x, create_graph=True)
        return super().loss(batch) + slope.square().mean()


class OnAThread(Block):
    def forward(self, x):
        return beside(super().forward, x)


class WithAWeightFromAThread(Block):
    def forward(self, x):
        return x + F.linear(self.up(self.norm(x)), beside(F.normalize, self.down.weight), self.down.bias)


class WithThreadsInsideUnits(Net):
    def __init__(self):
        super().__init__()
        self.blocks[0] = OnAThread()
        self.blocks[2] = WithAWeightFromAThread()


def test_other_threads_may_add_to_the_graph(device):
    models = WithATermFromAThread, WithAThreadBetweenUnits, WithAPenaltyThroughAThread, WithThreadsInsideUnits

    def body():
        trained = []
        for model in models:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trainer = hsdp(device, 2, {"auto_wrap_policy": Block}, accumulate_grad_batches=2)
                trained.append(fit(trainer, model()))
            assert rank() or any(PINNED in str(each.message) for each in caught)
        return trained

    for model, trained in zip(models, run(body)[0], strict=True):
        assert_close({model.__name__: trained}, {model.__name__: alone(device, model(), accumulate_grad_batches=2)})


@pytest.mark.parametrize("shards_critic", [False, True])
def test_a_threads_nodes_are_not_taken_for_a_forward_that_still_waits(device, shards_critic):
    def train(ddp):
        fabric = fabric_for(device, 2, {"auto_wrap_policy": Block}, ddp=ddp)
        generator, critic = Net(), nn.Sequential(nn.Linear(VOCAB, WIDTH), Block()).to(fabric.device)
        first, second = (torch.optim.SGD(model.parameters(), 0.1) for model in (generator, critic))
        generate, first = fabric.setup(generator, first)
        judge, second = fabric.setup(critic, second) if shards_critic else (critic, second)
        for x, _ in fabric.to_device(batches(2)):
            start = next_number()
            fake = generate(x)
            middle = (start + next_number()) // 2
            score = judge(fake.detach())
            loss = (beside(torch.mean, score, first_number=middle) if rank() == 1 else score.mean()).square()
            second.zero_grad()
            fabric.backward(loss) if shards_critic else loss.backward()
            second.step()
            first.zero_grad()
            fabric.backward(judge(fake).square().mean())
            first.step()
        return weights(generator), weights(critic)

    run(lambda: assert_close(train(ddp=False), train(ddp=True)), 2, deadline=60)


def test_what_one_thread_makes_out_of_order_pins_nothing(device):
    """The node of a view whose base was edited is made after its user's. ``torch.func`` makes nodes in a backward."""

    class Unusual(Net):
        def features(self, x):
            x = self.embed(x)
            for block in self.blocks:
                x = block(x)
                view = x[:, :]
                x[:, 0] += 1
                x = torch.func.grad(lambda x: x.sin().sum())(view * 2)
            return x

    def body():
        warnings.filterwarnings("error", f".*{PINNED}")
        return fit(hsdp(device, 2, {"auto_wrap_policy": Block}), Unusual())

    assert_close(run(body, 2)[0], alone(device, Unusual()))


def test_a_plain_models_penalty_leaves_a_sharded_model_alone(accelerator):
    """A device's thread numbers its nodes by itself, so they could be taken for those of a forward that still waits."""

    def body():
        fabric = fabric_for(accelerator, 2, {"auto_wrap_policy": Block})
        model, plain = fabric.setup_module(Net()), nn.Linear(3, 3, device=fabric.device)
        x = torch.ones(3, device=fabric.device, requires_grad=True)
        start = next_number()
        waiting = model(fabric.to_device(batches(1)[0][0]))
        with x.register_hook(lambda _: count_up_to(start)):
            x.sum().backward()
        with Traffic() as traffic:
            (slope,) = torch.autograd.grad(plain(x).tanh().square().sum(), x, create_graph=True)
            slope.square().sum().backward()
        assert traffic.log == []
        assert all(param.grad is None for param in model.parameters())
        fabric.backward(waiting.sum())

    run_fresh(body, 2)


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
