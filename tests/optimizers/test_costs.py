"""What owners hold and send."""

import random
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.optim import owners
from lightning_hsdp.optim.costs import Cost, assign_owners
from tests.optimizers.support import Tuned, assert_matches, in_one_process, matrices
from tests.ranks import run
from tests.support import Block, fit, hsdp, traffic_of_steps, weights


def deep(blocks, cls):
    model = Tuned(lambda module: cls(matrices(module)))
    model.blocks = nn.ModuleList(Block() for _ in range(blocks)).double()
    return model


def watched(device, model, shard_size):
    trainer = hsdp(device, shard_size, precision="64-true")
    with traffic_of_steps(trainer) as traffic:
        fit(trainer, model, 3)
    return trainer, traffic.log


@pytest.mark.slow
def test_muon_adds_two_collectives_to_a_step_at_any_depth_and_none_between_replicas():
    def added(blocks):
        ours, plain = (watched("cpu", deep(blocks, cls), 2)[1] for cls in (torch.optim.Muon, torch.optim.SGD))
        return Counter(entry[:2] for entry in (Counter(ours) - Counter(plain)).elements())

    assert run(lambda: [added(2), added(8)])[0] == [{("alltoall", (0, 1)): 2 * 3}] * 2


def test_state_lies_on_owners_alone_and_buckets_bound_what_travels_at_once(device):
    def body():
        with mock.patch.object(owners, "BUCKET", 200):
            trainer, log = watched(device, model := deep(12, torch.optim.Muon), 4)
        held = [local(state["momentum_buffer"]).numel() for state in trainer.optimizers[0].state.values()]
        return held, max(size for kind, _, size, _ in log if kind == "alltoall"), weights(model)

    held, largest, (actual, *_) = zip(*run(body), strict=True)
    sizes = [param.numel() for param in matrices(deep(12, None))]
    assert sorted(size for own in held for size in own if size) == sorted(sizes)
    assert max(map(sum, held)) <= 1.25 * sum(sizes) / 4 + max(sizes)
    assert max(largest) <= 2 * 8 * 200
    build = lambda: deep(12, torch.optim.Muon)  # noqa: E731
    assert_matches(actual, in_one_process(device, build, 1), build)


@pytest.mark.parametrize("seed", range(20))
def test_no_rank_gets_much_more_than_its_share_of_the_state(seed):
    draw = random.Random(seed)
    costs = [Cost(int(10 ** draw.uniform(0, 4)), int(10 ** draw.uniform(0, 6))) for _ in range(draw.randrange(1, 300))]
    loads = [Cost(0, 0)] * draw.choice([2, 3, 8])
    dealt, states = assign_owners(costs, loads), [cost.state for cost in costs]
    held = [sum(state for state, owner in zip(states, dealt, strict=True) if owner == r) for r in range(len(loads))]
    assert held == [load.state for load in loads] and max(held) <= 1.25 * sum(states) / len(loads) + max(states)
