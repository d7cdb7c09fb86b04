"""A backward that runs only a part of a graph leaves the rest to a later one."""

import warnings

import pytest
import torch
from torch.nn import functional as F

from lightning_hsdp.engine.model import ShardedModel
from tests.adapters.ways import fabric_for
from tests.ranks import run
from tests.support import Block, Net, alone, assert_close, batches, fit, hsdp

UNITS = {"auto_wrap_policy": Block}


class WithAPerturbedLatent(Net):
    def __init__(self, is_frozen):
        super().__init__()
        self.blocks[1].requires_grad_(not is_frozen)

    def loss(self, batch):
        def decode(latent):
            return F.cross_entropy(self.head(self.blocks[2](latent)), batch[1], reduction="none")

        latent = self.blocks[1](self.blocks[0](self.embed(batch[0])))
        noise = 0
        for _ in range(3):
            noise = noise + 0.1 * torch.autograd.grad(decode(latent + noise).sum(), latent)[0]
        return decode(latent + noise).mean()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_backward_follows_a_gradient_by_an_activation(device, is_frozen):
    def body():
        warnings.filterwarnings("error", ".*holds such units and their gradients whole")
        return fit(hsdp(device, 2, UNITS), WithAPerturbedLatent(is_frozen))

    assert_close(run(body)[0], alone(device, WithAPerturbedLatent(is_frozen)))


def test_two_outputs_of_one_call_may_each_have_a_backward(device):
    class TwoStreams(Block):
        def forward(self, x, y):
            return self.up(x).tanh(), self.down(y).tanh()

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.blocks[0] = TwoStreams()

        def training_step(self, batch, index):
            x, y = (self.embed(tokens) for tokens in batch)
            for output in self.blocks[0](x, y.repeat(1, 2)):
                self.manual_backward(output.square().mean())
            self.optimizers().step()
            self.optimizers().zero_grad()

    assert_close(run(lambda: fit(hsdp(device, 2, UNITS), Model()), 2)[0], alone(device, Model()))


def test_partial_backwards_keep_only_the_calls_of_living_graphs():
    def body():
        fabric = fabric_for("cpu", 2, UNITS)
        model = Net().eval()
        wrapped = fabric.setup_module(model)
        model.embed.register_forward_hook(lambda module, _, output: setattr(module, "latest", output))
        counts = []
        for x, _ in batches(4):
            torch.autograd.grad(wrapped(x).sum(), model.embed.latest)
            counts.append(sum(use.is_call for use in ShardedModel.of(model).schedule.uses))
        assert counts == [len(model.blocks)] * 4

    run(body, 2)
