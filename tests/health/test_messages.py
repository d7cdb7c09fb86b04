"""Replicas meet twice in an optimizer step, and what they do apart in between still gives the right result."""

import operator
import os
import random
import time
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F

from lightning_hsdp import read_checkpoint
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


def test_edits_of_early_micro_batches_reach_the_other_replica(device):
    class Bounded(Net):
        def __init__(self):
            super().__init__()
            self.embed.max_norm = 1.5

        def on_train_batch_end(self, outputs, batch, index):
            if index == 3:  # All ranks meet in the middle of this window.
                self.trainer.strategy.barrier()

    def body():
        policies = ({"auto_wrap_policy": policy} for policy in ("auto", ["Embedding"]))
        return [fit(hsdp(device, 2, policy, accumulate_grad_batches=3), Bounded(), 6) for policy in policies]

    assert_close(run(body), [[alone(device, Bounded(), 6, accumulate_grad_batches=3)] * 2] * 4)


class Memory(nn.Module):
    """Each rank edits other rows, and so does each micro-batch."""

    def __init__(self):
        super().__init__()
        self.bank = nn.Parameter(torch.zeros(8, 7), requires_grad=False)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        with torch.no_grad():
            for row in [rank()] if dist.is_initialized() else range(4):
                self.bank[(row + 2 * self.calls) % 8] = 0.5 * self.bank[(row + 2 * self.calls) % 8] + row + 1
        return x


class Remembering(Net):
    def __init__(self, is_due=lambda index: True):
        super().__init__()
        self.memory, self.is_due, self.seen = Memory(), is_due, 0

    def features(self, x):
        self.seen += 1
        return self.memory(super().features(x)) if self.is_due(self.seen - 1) else super().features(x)


def test_a_micro_batch_edits_what_the_other_replica_has_edited_in_the_one_before():
    class Decaying(Net):
        def __init__(self):
            super().__init__()
            self.embed.max_norm = 1.5

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            self.embed.weight.mul_(0.99)

    builds = [Decaying, *(partial(Remembering, partial(operator.le, first)) for first in (0, 1, 3))]
    found = run(lambda: [fit(hsdp("cpu", accumulate_grad_batches=3), build(), 6) for build in builds])
    assert_close(found, [[alone("cpu", build(), 6, accumulate_grad_batches=3) for build in builds]] * 4)


@pytest.mark.parametrize("talks", [False, True], ids=["silent", "with a collective of the user's"])
def test_edits_that_begin_inside_a_window_on_one_replica_are_an_error_on_all(talks):
    class Dormant(Memory):
        def forward(self, x):
            self.calls += 1
            if (self.calls == 4 and rank() == 2) or (self.calls == 1 and self.announces):
                with torch.no_grad():
                    self.bank.mul_(1) if self.calls == 1 else self.bank[0].fill_(5)
            return x

    class Model(Remembering):
        def __init__(self, announces):
            super().__init__()
            self.memory = Dormant()
            self.memory.announces = announces

        def on_train_batch_end(self, *_):
            if talks:
                dist.all_reduce(torch.ones(1))

    def body():
        with pytest.raises(RuntimeError, match=r"training batch 4, whose forward is the first to edit .*weight.mul_"):
            fit(hsdp("cpu", accumulate_grad_batches=3), Model(announces=False), 6)
        return fit(hsdp("cpu", accumulate_grad_batches=3), Model(announces=True), 6)["memory.bank"][:, 0].tolist()

    assert run(body, deadline=60) == [[5, 0, 0, 0, 0, 0, 0, 0]] * 4


def test_under_fabric_edits_that_begin_in_different_micro_batches_are_an_error_on_all():
    def body():
        fabric, model = fabric_for("cpu", 1), Remembering(lambda index: index > rank())
        wrapped = fabric.setup(model)
        with pytest.raises(RuntimeError, match="must begin such edits in the same micro-batch"):
            for batch in batches(3):
                with fabric.no_backward_sync(wrapped):
                    fabric.backward(loss_of(fabric, wrapped, batch))

    run(body, 2, deadline=60)


@pytest.mark.slow
def test_an_error_on_all_ranks_is_saved_though_a_replica_is_far_behind_in_its_window():
    class Lagging(Net):
        def training_step(self, batch, index):
            if index == 7:
                raise ValueError("on all ranks")
            time.sleep(2 * (index > 3 and rank() > 1))
            return self.loss(batch)

    def body():
        impatient()
        with pytest.raises(ValueError, match="on all ranks"):
            fit(hsdp("cpu", accumulate_grad_batches=4, callbacks=[OnExceptionCheckpoint(".", "failed")]), Lagging(), 8)
        return fit(hsdp("cpu"), Net())

    assert_close(run(body, deadline=90)[0], alone("cpu", Net()))
    assert read_checkpoint("failed.ckpt")["global_step"] == 1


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


@pytest.mark.parametrize("talks", [False, True], ids=["silent", "with a collective of the user's"])
def test_a_window_that_ends_early_on_some_ranks_is_an_error_on_all(talks):
    class Talking(Net):
        def training_step(self, batch, index):
            if talks:
                dist.all_reduce(torch.ones(1))
            return self.loss(batch)

    def body():
        for short in ([2], [2, 3]):
            with pytest.raises(RuntimeError, match=r"different points .*: training batch 2, its last"):
                fit(hsdp("cpu", accumulate_grad_batches=4), Talking(), 2 if rank() in short else 4)

    run(body, deadline=60)


def test_a_replica_with_fewer_batches_is_named_before_a_collective_that_no_meeting_precedes():
    def talk(group=None):
        dist.all_reduce(torch.ones(1), group=group)

    class InForward(Net):
        def training_step(self, batch, index):
            talk(self.device_mesh.get_group("replicate"))
            return self.loss(batch)

    class InHook(Net):
        def on_train_batch_end(self, *_):
            if rank() % 2:
                talk(self.device_mesh.get_group("replicate"))

    class InBackward(Net):
        def training_step(self, batch, index):
            (loss := self.loss(batch)).register_hook(lambda _: talk())
            return loss

    class OnDefaultGroup(Net):
        def on_train_batch_end(self, *_):
            talk()

    def body():
        whole_world = {"device_mesh": lambda: init_device_mesh("cpu", (4, 1))}
        for build, short in [(InForward, 2), (InHook, 5), (InBackward, 5), (OnDefaultGroup, 2)]:
            mesh = (1, whole_world) if build is OnDefaultGroup else ()
            with pytest.raises(RuntimeError, match=rf"different points .*: training batch {short}, its last"):
                fit(hsdp("cpu", *mesh, accumulate_grad_batches=3), build(), short + (rank() < 2))

    run(body, deadline=60)


def test_a_save_on_one_rank_inside_a_window_is_an_error_on_all():
    class Saving(Net):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 1 and rank() == 0:
                self.trainer.save_checkpoint("alone.ckpt")

    def body():
        with pytest.raises(RuntimeError, match="call `save_checkpoint` on every rank"):
            fit(hsdp("cpu", accumulate_grad_batches=4), Saving())

    run(body, deadline=60)
    assert os.listdir() == []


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
