"""A forward that edits its weights gives one process's result inside an accumulation window, or an error on all ranks."""

import operator
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.adapters.ways import fabric_for, loss_of
from tests.ranks import run
from tests.support import (
    Block,
    Net,
    alone,
    assert_close,
    batches,
    fit,
    hsdp,
    rank,
)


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


def test_a_units_edit_on_one_rank_outlasts_the_gather_that_its_peer_needs(device):
    class Editing(Block):
        def forward(self, x):
            if rank() == 1:
                with torch.no_grad():
                    self.marks.fill_(7)
            return super().forward(x)

    def body():
        block = (model := Net()).blocks[1]
        block.__class__, block.marks = Editing, nn.Parameter(torch.zeros(4), requires_grad=False)
        return fit(hsdp(device), model, 1)["blocks.1.marks"].tolist()

    assert run(body) == [[7] * 4] * 4
