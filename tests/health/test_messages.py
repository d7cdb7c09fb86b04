"""Replicas meet twice in an optimizer step, and what they do apart in between still gives the right result."""

import random
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn import functional as F

from lightning_hsdp.mesh.host import HostGroup
from tests.adapters.ways import fabric_for, loss_of, train
from tests.health.patience import impatient
from tests.health.test_apart import After, wait_for
from tests.ranks import run, run_fresh
from tests.support import (
    Block,
    Net,
    Traffic,
    alone,
    assert_close,
    assert_equal,
    batches,
    fit,
    hsdp,
    rank,
    weights,
)
from tests.test_parity import Normed


def in_a_steady_step(train_with, micro_batches):
    """The ranks' messages by the size of their group, and the collectives on model data."""
    marks = []
    with (
        mock.patch.object(HostGroup, "_spread", autospec=True, side_effect=HostGroup._spread) as spy,
        Traffic() as seen,
    ):
        train_with(6 * micro_batches, lambda: marks.append((spy.call_count, len(seen.log))))
    (first, first_collective), (last, last_collective) = marks[5 * micro_batches - 1], marks[-1]
    seen.log = seen.log[first_collective:last_collective]
    return Counter(call.args[0].size for call in spy.call_args_list[first:last]), seen.counts()


def with_trainer(device, build, **arguments):
    def train_with(count, on_batch):
        fit(hsdp(device, callbacks=[After(on_batch)], enable_checkpointing=False, **arguments), build(), count)

    return in_a_steady_step(train_with, arguments.get("accumulate_grad_batches", 1))


@pytest.mark.quick
def test_all_ranks_meet_twice_in_a_step_of_any_length(device):
    def with_fabric(micro_batches):
        def train_with(count, on_batch):
            arguments = {"accumulate_grad_batches": micro_batches, "gradient_clip_val": 1.0}
            train("fabric", device, 2, {"scalar": True}, {}, arguments, count=count, on_step=on_batch)

        return in_a_steady_step(train_with, micro_batches)

    def body():
        return [
            with_trainer(device, Net, gradient_clip_val=1.0),
            with_trainer(device, Net, accumulate_grad_batches=3),
            with_trainer(device, Normed, accumulate_grad_batches=2),
            with_fabric(1),
            with_fabric(3),
        ]

    for found in run(body):
        assert [messages[4] for messages, _ in found] == [2] * 5
        assert [messages[2] for messages, _ in found[:2]] == [4, 12]


def test_a_replica_runs_a_whole_window_while_the_other_stands_in_its_first_micro_batch():
    class Apart(Net):
        def training_step(self, batch, index):
            if index == 7 and rank() == 0:
                Path("ahead").touch()
            if index == 4 and rank() >= 2:
                wait_for("ahead")
            return self.loss(batch)

    found = run(lambda: fit(hsdp("cpu", accumulate_grad_batches=4), Apart(), 8))[0]
    assert_close(found, alone("cpu", Net(), 8, accumulate_grad_batches=4))


class Wandering(Net):
    """Each replica draws its own blocks for each micro-batch, and a block is frozen inside a window now and then."""

    def __init__(self, seed):
        super().__init__()
        self.draws, self.freezes = random.Random(seed + 100 * (rank() // 2)), random.Random(seed)

    def training_step(self, batch, index):
        self.blocks[0].requires_grad_(index % 3 < 2 or self.freezes.random() < 0.5)
        x = self.embed(batch[0])
        for block in self.draws.sample(list(self.blocks), self.draws.randint(0, 3)):
            x = block(x)
        return F.cross_entropy(self.head(x), batch[1])


def by_hand(model, data, micro_batches):
    optimizer = model.configure_optimizers()
    for index, batch in enumerate(data):
        (model.training_step(batch, index) / micro_batches).backward()
        if (index + 1) % micro_batches == 0:
            for param in model.parameters():
                dist.all_reduce(users := torch.tensor(float(param.grad is not None)))
                dist.all_reduce(total := torch.zeros_like(param) if param.grad is None else param.grad / 4)
                param.grad = total if users else None
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def test_replicas_that_use_different_units_inside_a_window_average_every_gradient():
    def body():
        for seed, mode in enumerate([None, None, None, "fp32", "fp32"]):
            options = {"find_unused_parameters": True, "replica_sync": mode}
            ours = fit(hsdp("cpu", 2, options, accumulate_grad_batches=3), Wandering(seed), 9)
            assert_close({seed: ours}, {seed: by_hand(Wandering(seed), batches(9), 3)})

    run(body)


def test_under_fabric_a_buffer_that_changes_after_backward_is_shared_by_the_step():
    def body():
        fabric, model = fabric_for("cpu"), Net()
        model.register_buffer("center", torch.zeros(()))
        wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
        for batch in batches(6):
            fabric.backward(loss_of(fabric, wrapped, batch))
            model.center += rank() + 1
            optimizer.step()
        return model.center.item()

    assert run(body, 2) == [6, 6]


def test_a_custom_function_that_drops_a_gradient_leaves_its_parameter_alone(device):
    class Blind(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            return x + weight

        @staticmethod
        def backward(context, grad):
            return grad, None

    class Dropping(Net):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.ones(7))

        def features(self, x):
            return Blind.apply(super().features(x), self.shift)

    assert_close(run(lambda: fit(hsdp(device), Dropping()))[0], alone(device, Dropping()))


def test_a_backward_in_a_hook_after_the_reduction_counts_or_is_refused():
    class Nested(Net):
        def training_step(self, batch, index):
            extra, x = self.head.weight.square().sum(), self.embed(batch[0])
            x.register_hook(lambda _: extra.backward())
            return F.cross_entropy(self.head(self.blocks[2](self.blocks[1](self.blocks[0](x)))), batch[1])

    def body():
        impatient()
        found = fit(hsdp("cpu", 2, {"find_unused_parameters": True}), Nested())
        with pytest.raises(RuntimeError, match=r"gradient of `head.weight` after .* `find_unused_parameters=True`"):
            fit(hsdp("cpu"), Nested())
        return found

    assert_close(run(body, 2)[0], alone("cpu", Nested()))


def test_the_head_is_reduced_before_the_last_blocks_backward():
    def body():
        model, seen = Net(), []
        model.blocks[2].down.register_full_backward_pre_hook(lambda *_: seen.append(traffic.counts()["reduce_scatter"]))
        with Traffic() as traffic:
            fit(hsdp("cpu"), model, 1)
        return seen

    assert run(body, 2) == [[1]] * 2


def test_the_first_node_of_a_process_may_lie_in_a_unit(device):
    """As it does under LoRA, whose embedding is frozen."""

    def build():
        (model := Net()).embed.requires_grad_(False)
        model.blocks[0].norm.requires_grad_(False)
        return model

    def body(sharding):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "These parameters got no gradient")
            return fit(hsdp(device, 2, {"sharding_strategy": sharding}), build())

    found = [run_fresh(lambda: body(sharding), 2)[0] for sharding in ("HYBRID_SHARD", "HYBRID_SHARD_ZERO2")]  # noqa: B023
    assert_close(found, [alone(device, build())] * 2)


class Reading(Block):
    def forward(self, x):
        return super().forward(x) + (self.up.weight.data.mean() * 2**16).frac() / 8  # It sees the stored bits.


def reading():
    model = Net()
    for block in model.blocks:
        block.__class__ = Reading
    return model


@pytest.mark.quick
def test_reading_data_in_a_forward_costs_nothing_more_under_mixed_precision(device):
    class Comparing(L.Callback):
        def on_train_batch_start(self, trainer, module, *_):
            self.stored = module.blocks[1].up.weight.detach().full_tensor()

        def on_train_start(self, trainer, module):
            module.blocks[1].up.register_forward_hook(lambda up, *_: assert_equal(up.weight.data, self.stored))

    def body():
        costs = [with_trainer(device, build, precision="bf16-mixed") for build in (Net, reading)]
        for options in ({}, {"activation_checkpointing_policy": "auto"}, {"auto_wrap_policy": None}):
            arguments = {"precision": "bf16-mixed", "callbacks": [Comparing()], "enable_checkpointing": False}
            fit(hsdp(device, 2, options, **arguments), reading(), 5)
        return costs

    for plain, with_reads in run(body):
        assert plain == with_reads


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.quick
def test_a_functional_collective_serves_a_rank_that_reads_alone(device, compiled):
    collectives = [
        lambda x: functional.all_reduce(x, "sum", dist.group.WORLD).sum() + 1,
        lambda x: functional.all_gather_tensor(x, 0, dist.group.WORLD).sum() + 1,
        lambda x: functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD).sum() + 3,
        lambda x: functional.all_to_all_single(x, None, None, dist.group.WORLD).sum() + 3,
        lambda x: functional.broadcast(x, 0, dist.group.WORLD).sum() + 3,
    ]

    class Printing(Net):
        def on_train_batch_end(self, outputs, batch, index):
            total = collectives[index]
            if rank() == 0:
                self.norm = self.blocks[1].up.weight.norm().item()
            reduce = torch.compile(total, backend="aot_eager", fullgraph=True) if compiled else total
            assert reduce(torch.ones(2, device=self.device)) == 5

    def body():
        found = fit(hsdp(device), model := Printing(), len(collectives))
        return rank() > 0 or model.norm == pytest.approx(found["blocks.1.up.weight"].norm().item())

    assert run(body, 2, deadline=90) == [True, True]
