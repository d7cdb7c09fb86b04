import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.wrap import (
    CustomPolicy,
    ModuleWrapPolicy,
    size_based_auto_wrap_policy,
    transformer_auto_wrap_policy,
)

from lightning_hsdp.config import options
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.sharding.units import plan_units
from tests.support import Block, Net

BLOCKS = ["blocks.0", "blocks.1", "blocks.2"]


def units(model, policy):
    names = {module: name for name, module in model.named_modules()}
    layout = plan_units(model, ShardingOptions(wrap_policy=options.policy("auto_wrap_policy", policy)))
    return [names[module] for module in layout.units][:-1]


@pytest.mark.parametrize(
    "policy",
    [
        "auto",
        Block,
        "Block",
        "tests.support.Block",
        200,
        ModuleWrapPolicy({Block}),
        CustomPolicy(lambda module: isinstance(module, Block)),
        partial(transformer_auto_wrap_policy, transformer_layer_cls={Block}),
        partial(size_based_auto_wrap_policy, min_num_params=200),
    ],
    ids=lambda policy: type(policy).__name__,
)
def test_every_form_of_policy_finds_the_blocks(policy):
    assert units(Net(), policy) == BLOCKS


def test_routed_lists_and_uncalled_modules_are_never_units():
    model = Net()
    model.experts = nn.ModuleList(Block() for _ in range(2))
    model.choices = nn.ModuleDict({"a": Block(), "b": Block()})
    model.attention = nn.MultiheadAttention(4, 1)
    assert units(model, "auto") == BLOCKS
    assert "attention.out_proj" not in units(model, "torch.nn.Linear")
    assert units(model, None) == []


def test_no_split_modules_decide():
    model = Net()
    model._no_split_modules = ["Embedding", "NotInThisModel"]
    assert units(model, "auto") == ["embed"]


@pytest.mark.parametrize("seed", range(20))
def test_each_weight_belongs_to_the_lowest_unit_around_all_its_uses(seed):
    generator = random.Random(seed)

    def tree(depth):
        return nn.Sequential(*(tree(depth - 1) for _ in range(generator.randint(1, 3)))) if depth else nn.Linear(2, 2)

    root = nn.Sequential(tree(2), tree(2))
    leaves = [module for module in root.modules() if isinstance(module, nn.Linear)]
    for _ in range(3):
        generator.choice(leaves).weight = generator.choice(leaves).weight
    layout = plan_units(root, ShardingOptions(wrap_policy=[nn.Linear, nn.Sequential]))
    assert sorted(id(slot.tensor) for slots in layout.units.values() for slot in slots) == sorted(
        map(id, root.parameters())
    )
    for unit, slots in layout.units.items():
        for slot in slots:
            users = {leaf for leaf in leaves if any(param is slot.tensor for param in leaf.parameters())}
            assert users <= set(unit.modules())
            assert not any(users <= set(child.modules()) for child in unit.children())


def test_a_rarer_dtype_leaves_its_unit():
    model = Net()
    model.blocks[0].norm.double()
    model.extra = nn.Parameter(torch.ones(2, dtype=torch.float64))
    assert units(model, "auto") == ["blocks.0.norm", *BLOCKS]
    assert [slot.name for slot in plan_units(model, ShardingOptions()).replicated] == ["extra"]
