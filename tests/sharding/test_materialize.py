"""Models built on the meta device."""

import copy
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.fsdp import fully_shard
from torchmetrics import MeanMetric

from lightning_hsdp.weights.init.recording import Recording
from tests.ranks import run
from tests.support import Block, Net, alone, assert_close, assert_equal, batches, fit, hsdp, loader, rank, weights


class Schemed(Net):
    """Everything is set in the constructor, with no method that could be called again."""

    def __init__(self):
        super().__init__(seed=None, width=64, scalar=True)
        self.embed = nn.Embedding(11, 64, padding_idx=3)
        self.head.weight = self.embed.weight
        for block in self.blocks:
            nn.init.trunc_normal_(block.up.weight, std=0.01, a=-0.02, b=0.02)
            block.down.bias.data.fill_(0.5)
        self.teacher = copy.deepcopy(self.blocks[0]).requires_grad_(False)
        self.register_buffer("mask", torch.ones(3, 3).tril().bool(), persistent=False)
        self.table, self.metric = torch.arange(4) * 2, MeanMetric()


def set_up(trainer, model):
    trainer.validate(model, loader(batches(1)), verbose=False)
    return weights(model)


@pytest.mark.quick
def test_the_constructors_own_scheme_is_kept(device):
    def body():
        torch.manual_seed(rank())
        trainer = hsdp(device)
        with trainer.init_module(empty_init=True):
            model = Schemed()
        assert all(param.is_meta for param in model.parameters())
        found = set_up(trainer, model)
        assert model.head.weight is model.embed.weight
        assert_equal([model.mask.cpu(), model.table.cpu()], [torch.ones(3, 3).tril().bool(), torch.arange(4) * 2])
        model.metric.reset()
        assert model.metric(torch.tensor(2.0, device=model.device)) == 2
        return found

    results = run(body)
    assert_equal(results, [results[0]] * 4)
    found = results[0]
    up = found["blocks.0.up.weight"]
    assert up.abs().max() <= 0.02 and 0.008 < up.std() < 0.01
    assert not up[:64].equal(up[64:]) and not up.equal(found["blocks.1.up.weight"])
    assert up.equal(found["teacher.up.weight"])
    assert (found["blocks.2.down.bias"] == 0.5).all() and found["temperature"] == torch.tensor(0.8)
    assert not found["embed.weight"][3].any() and found["embed.weight"][4].all()


class Conventional(Net):
    def init_weights(self):
        for depth, block in enumerate(self.blocks):
            nn.init.constant_(block.down.weight, depth)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)


def test_without_a_recording_the_modules_methods_are_used(device):
    def body():
        def build():
            with torch.device("meta"):
                return Conventional(seed=None)

        def sevens(module):
            module.to_empty(device=device, recurse=False)
            for param in module.parameters(recurse=False):
                nn.init.constant_(param, 7)

        return set_up(hsdp(device), build()), set_up(hsdp(device, 2, {"param_init_fn": sevens}), build())

    found, given = run(body, 2)[0]
    assert [found[f"blocks.{depth}.down.weight"].unique().tolist() for depth in range(3)] == [[0], [1], [2]]
    assert (
        not found["head.bias"].any() and found["head.weight"].std() > 0.1 and (found["blocks.1.norm.weight"] == 1).all()
    )
    assert all((tensor == 7).all() for tensor in given.values())


def test_a_tensor_that_nothing_initializes_is_named_unless_a_checkpoint_has_it():
    class Forgetful(Net):
        def __init__(self, meta):
            super().__init__()
            self.meta = meta

        def configure_model(self):
            with torch.device("meta") if self.meta else nullcontext():
                self.blocks[1].gain = nn.Parameter(torch.empty(3) if self.meta else torch.ones(3))
                self.blocks[1].register_buffer("steps", torch.empty(2, dtype=torch.long))

    def body():
        with pytest.raises(ValueError, match="Nothing initializes these tensors.*: blocks.1.gain, blocks.1.steps"):
            fit(hsdp("cpu"), Forgetful(True))
        trained = fit(hsdp("cpu", callbacks=[ModelCheckpoint(".", "saved")]), Forgetful(False))
        assert_equal(fit(hsdp("cpu"), Forgetful(True), ckpt_path="saved.ckpt"), trained)

    run(body, 2)


def test_rank_zero_alone_may_hold_the_weights(device):
    def body():
        with torch.device("meta") if rank() else nullcontext():
            model = Net(tied=True, scalar=True)
        return fit(hsdp(device), model)

    assert_close(run(body), [alone(device, Net(tied=True, scalar=True))] * 4)


def test_meta_modules_that_were_sharded_by_hand_are_initialized(device):
    class ByHand(Net):
        def configure_model(self):
            with torch.device("meta"):
                self.head = nn.Linear(7, 11)
                nn.init.constant_(self.head.bias, 2)
                self.head.reset_parameters = lambda: [nn.init.constant_(p, 2) for p in self.head.parameters()]
            fully_shard(self.head, mesh=self.trainer.strategy.device_mesh)

    assert (run(lambda: set_up(hsdp(device), ByHand()), 2)[0]["head.bias"] == 2).all()


def test_replay_gives_what_a_real_device_would():
    def build():
        x = torch.zeros(4, 4)
        x[1:3].add_(torch.arange(4.0)).t().mul_(2)
        y = torch.cat([x, torch.eye(4)]).half()
        x.data = x.data * torch.tensor([1.0, 2.0, 3.0, 4.0])
        return x, y, *y.max(0)

    recording = Recording()
    with recording.running(), torch.device("meta"):
        tensors = build()
    assert_equal([recording.replay(tensor, torch.device("cpu"), 0) for tensor in tensors], list(build()))
    assert recording.replay(torch.ones(2, device="meta"), torch.device("cpu"), 0) is None


class ForTheHost(Net):
    """Initializes as code does that has only ever run before the move to a device."""

    def __init__(self):
        super().__init__(seed=None)
        self.init_weights()

    def init_weights(self):
        nn.init.normal_(self.head.weight, generator=torch.Generator().manual_seed(1))
        nn.init.trunc_normal_(self.embed.weight, generator=torch.Generator().manual_seed(2))
        with torch.no_grad():
            bias = self.blocks[0].up.bias
            bias.zero_().add_(torch.arange(14.0, device="meta" if bias.is_meta else None))


@pytest.mark.parametrize("recorded", [True, False])
def test_an_init_that_was_written_for_the_host_gives_the_hosts_values(device, recorded):
    def body():
        trainer = hsdp(device)
        with trainer.init_module(empty_init=True) if recorded else torch.device("meta"):
            model = ForTheHost()
        return set_up(trainer, model)

    found, expected = run(body, 2)[0], weights(ForTheHost())
    for name in ("head.weight", "embed.weight", "blocks.0.up.bias"):
        assert_equal(found[name], expected[name])


def scale_in_place(model):
    for depth, block in enumerate(model.blocks):
        block.norm.weight.data.mul_(depth + 2)
        block.norm.bias[1:3].add_(block.norm.weight[:2])


def replace(model):
    for depth, block in enumerate(model.blocks):
        block.norm.weight = nn.Parameter(torch.full_like(block.norm.weight, depth))
        block.norm.bias.data = block.norm.weight + 1


def replace_from_the_host(model):
    for depth, block in enumerate(model.blocks):
        block.norm.weight = nn.Parameter(torch.arange(7.0) + depth)


def copy_from_the_host(model):
    for depth, block in enumerate(model.blocks):
        block.norm.weight.data.copy_(torch.arange(7.0) * depth)


def skip_the_meta_device(model):
    for depth, block in enumerate(model.blocks):
        if not block.norm.weight.is_meta:
            nn.init.constant_(block.norm.weight, depth)
        if block.norm.bias.device.type != "meta":
            nn.init.constant_(block.norm.bias, -depth)


def deep(scheme, depth=6):
    class Deep(Net):
        calls = 0

        def __init__(self):
            super().__init__(seed=None)
            self.blocks = nn.ModuleList(Block() for _ in range(depth))

        def init_weights(self):
            self.calls += 1
            with torch.no_grad():
                scheme(self)

    return Deep


def test_a_scheme_of_the_roots_gives_each_unit_what_it_would_on_a_real_device(device):
    schemes = [scale_in_place, replace, replace_from_the_host, copy_from_the_host, skip_the_meta_device]

    def norms(found):
        return {name: tensor for name, tensor in found.items() if "norm" in name}

    def body():
        with torch.device("meta"):
            models = [deep(scheme)() for scheme in schemes]
        return [(norms(set_up(hsdp(device), model)), model.calls) for model in models]

    found, calls = zip(*run(body, 2)[0], strict=True)
    for scheme, values in zip(schemes, found, strict=True):
        (plain := deep(scheme)()).init_weights()
        assert_equal(values, norms(weights(plain)))
    assert calls[:2] == (2, 2)  # And not one for each unit, which would take quadratic time.


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_scheme_of_the_roots_draws_other_numbers_for_each_unit(device, own_generator):
    def scheme(model):
        generator = torch.Generator().manual_seed(0) if own_generator else None
        for param in (model.head.weight, *(block.up.weight for block in model.blocks)):
            nn.init.trunc_normal_(param, std=0.01, a=-0.02, b=0.02, generator=generator)

    def body():
        with torch.device("meta"):
            model = deep(scheme)()
        return set_up(hsdp(device), model), model.calls

    found, calls = run(body, 2)[0]
    if own_generator:
        (plain := deep(scheme)()).init_weights()
        assert_equal(found["blocks.4.up.weight"], plain.blocks[4].up.weight.detach())
    drawn = [tensor for name, tensor in found.items() if name.endswith(("up.weight", "head.weight"))]
    assert len({tensor[0, 0].item() for tensor in drawn}) == 7 and calls <= 2
    assert all(tensor.abs().max() <= 0.02 for tensor in drawn)


def test_code_that_reaches_beyond_its_module_leaves_loaded_and_finished_tensors_alone(device):
    class Reaching(Net):
        def _init_weights(self, module):
            self.embed.weight.data.zero_()
            if module is self.blocks[2].up:
                nn.init.zeros_(self.blocks[0].up.weight)
                nn.init.ones_(module.weight)

    def body():
        with torch.device("meta"):
            model = Reaching(seed=None)
        model.embed = nn.Embedding.from_pretrained(torch.ones(11, 7))
        return set_up(hsdp(device), model)

    found = run(body, 2)[0]
    assert (
        found["embed.weight"].all() and found["blocks.0.up.weight"].all() and (found["blocks.2.up.weight"] == 1).all()
    )
