"""What scripts do with `init_module(empty_init=True)`, in and after the block, gives what a real device gives."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from tests.adapters.ways import WAYS, fabric_for, trainer_parts
from tests.ranks import run, run_fresh
from tests.support import QUIET, Net, assert_close, assert_equal, batches, fit, hsdp, loader, placement, weights


def generator(seed):
    return torch.Generator().manual_seed(seed)


def build(init_module):
    """No value comes from the global generator, so that each can be compared."""
    with init_module:
        model = Net(seed=None)
        shared = generator(0)
        for param in model.parameters():
            nn.init.uniform_(param, -0.5, 0.5, generator=shared)
    return model


def replace_resets(model):
    def reset(layer, seed):
        nn.init.normal_(layer.weight, std=0.02, generator=generator(seed))
        with torch.no_grad():
            layer.weight[0] *= 2

    for seed, layer in enumerate(model.modules()):
        if isinstance(layer, nn.Linear | nn.Embedding):
            layer.reset_parameters = partial(reset, layer, seed)
    model.blocks.reset_parameters = lambda: [block.norm.weight.data.mul_(3) for block in model.blocks]


def call_replaced_resets(model):
    for module in model.modules():
        vars(module).get("reset_parameters", list)()


def left_to_fsdp(init_module, is_real):
    replace_resets(model := build(init_module))
    model.head.weight = model.embed.weight
    if is_real:
        call_replaced_resets(model)
    return model


def called_by_the_script(init_module, is_real):
    replace_resets(model := build(init_module))
    call_replaced_resets(model)
    model.head.weight.data.div_(4)
    return model


def edited_after_the_block(init_module, is_real):
    model = build(init_module)
    nn.init.trunc_normal_(model.head.weight, generator=generator(1))
    nn.init.orthogonal_(model.blocks[0].up.weight, generator=generator(2))
    model.head.bias.data.zero_()[2:].add_(1)
    model.blocks[1].up.bias.data = model.blocks[0].up.bias * 2
    model.blocks[1].down.weight = nn.Parameter(model.blocks[0].up.weight.detach().T.clone())
    model.blocks[2] = copy.deepcopy(model.blocks[1])
    nn.init.constant_(model.blocks[2].norm.bias, 5)
    return model.half().float()


def with_one_generator(init_module, is_real):
    model, shared = build(nullcontext()), generator(3)
    with init_module:
        for index in (1, 0):
            model.blocks[index].up = layer = nn.Linear(7, 14, bias=False)
            nn.init.normal_(layer.weight, generator=shared.manual_seed(index))
            nn.init.trunc_normal_(layer.weight[:3], generator=shared)
        model.blocks[2].up = copy.deepcopy(layer)
        model.mask = nn.Parameter(torch.bernoulli(torch.rand(20, generator=shared), generator=shared))
    nn.init.normal_(model.head.weight, generator=shared)
    return model


SCRIPTS = [left_to_fsdp, called_by_the_script, edited_after_the_block, with_one_generator]


@pytest.mark.quick
def test_an_empty_model_gets_the_values_of_a_real_one(device):
    def with_trainer(script):
        trainer = hsdp(device)
        model = script(trainer.init_module(empty_init=True), False)
        trainer.validate(model, loader(batches(1)), verbose=False)
        assert {type(param) for param in model.parameters()} == {nn.Parameter}
        return weights(model)

    def body():
        with_trainers = list(map(with_trainer, SCRIPTS))
        fabric = fabric_for(device)
        models = [script(fabric.init_module(empty_init=True), False) for script in SCRIPTS]
        late = build(fabric.init_module(empty_init=True))
        with_fabric = [weights(fabric.setup(model)) for model in models]
        nn.init.ones_(late.head.bias)
        assert weights(fabric.setup(late))["head.bias"].tolist() == [1] * 11
        return with_trainers, with_fabric

    expected = [weights(script(nullcontext(), True)) for script in SCRIPTS]
    for found in run(body, 2)[1]:
        assert_close(found, expected, atol=1e-6)


def test_an_empty_model_can_be_pickled_and_shown_before_its_set_up():
    model = build(hsdp("cpu").init_module(empty_init=True))
    assert b"lightning_hsdp" not in pickle.dumps(model.head)
    assert repr(model.head.bias) == repr(nn.Parameter(torch.empty(11, device="meta")))
    assert type(model.head.bias)(torch.ones(2)).sum() == 2


def test_set_up_leaves_torchs_init_functions_as_they_were():
    def body():
        trainer, before = hsdp("cpu"), nn.init.orthogonal_
        fit(trainer, build(trainer.init_module(empty_init=True)), 1)
        assert nn.init.orthogonal_ is before

    run_fresh(body, 1)


@pytest.mark.parametrize("way", WAYS[:2])
def test_load_from_checkpoint_inside_the_block_gives_a_model_with_its_weights(way):
    def body():
        lightning, ours, net = trainer_parts(way)

        class Model(net):
            def __init__(self):
                super().__init__(tied=True)
                self.register_buffer("scale", torch.arange(7.0), persistent=False)

            def features(self, x):
                return super().features(x) * self.scale

        def trainer():
            strategy = ours.HSDPStrategy(**placement("cpu"))
            return lightning.Trainer(strategy=strategy, max_epochs=1, enable_checkpointing=False, **QUIET)

        trained = fit(first := trainer(), model := Model(), 2)
        first.save_checkpoint("saved.ckpt")
        expected = first.test(model, loader(batches(1)), verbose=False)
        for load in (Model.load_from_checkpoint, partial(ours.load_from_checkpoint, Model)):
            with (second := trainer()).init_module(empty_init=True):
                loaded = load("saved.ckpt")
                assert nn.Linear(1, 1).weight.is_meta
            assert_equal(weights(loaded), trained)
            assert loaded.head.weight is loaded.embed.weight
            assert second.test(loaded, loader(batches(1)), verbose=False) == expected
        with fabric_for("cpu").init_module(empty_init=True):
            loaded = Model.load_from_checkpoint("saved.ckpt")
        assert_equal(weights(loaded), trained)

    run(body, 2)


def test_an_empty_model_keeps_the_weights_that_were_loaded_into_it(device):
    def build_with_statistics():
        model = Net()
        model.norm = nn.BatchNorm1d(3)
        return model

    def body():
        source, trainer = build_with_statistics(), hsdp(device)
        for tensor in source.state_dict().values():
            tensor.add_(3)
        expected = weights(source)
        with trainer.init_module(empty_init=True):
            model = build_with_statistics()
        model.load_state_dict(source.state_dict())
        nn.init.zeros_(source.head.weight)
        trainer.validate(model, loader(batches(1)), verbose=False)
        assert_equal(weights(model), expected)

    run(body, 2)
