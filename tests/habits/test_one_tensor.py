"""A parameter is one tensor, whichever object stands for it and however code has come by that."""

import copy
import io
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from tests.habits.cases import Case, check
from tests.ranks import run
from tests.support import WIDTH, Block, Net, alone, assert_close, batches, fit, hsdp, loader, rank, world


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


# References from before and during the run


class ListFromTheConstructor(Case):
    options = {"find_unused_parameters": True}

    def __init__(self):
        super().__init__()
        self.mine = list(self.parameters())

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.mine, 0.1, initial_accumulator_value=1)

    def training_step(self, batch, index):
        whole = self.blocks[0].norm.weight.sum()
        self.see(whole * self.mine[-1], self.head.bias * self.mine[-1], (self.head.bias == self.mine[-1]).all())
        return self.loss(batch) + 0.05 * sum(param.square().sum() for param in self.mine)

    def on_before_optimizer_step(self, optimizer):
        self.see(clip_grad_norm_(self.mine, 2))

    def on_train_batch_end(self, output, batch, index):
        self.see(self.head.bias[:] == self.mine[-1], self.head.bias[:] < self.head.bias + 1)
        self.mine[0].data[:2].clamp_(-0.5, 0.5)
        self.mine[-1].requires_grad = index != 3
        if index == 3:
            self.mine[-2].register_hook(torch.neg)


class KeptUntilTheModelIsWholeAgain(Case):
    options = {"unshard_after_run": True}

    def setup(self, stage):
        self.early = list(self.parameters())

    def on_train_batch_end(self, output, batch, index):
        if index == 2:
            self.late, self.live = list(self.parameters()), self.state_dict()
            self.best = copy.deepcopy(self.live)

    def afterwards(self, trainer):
        self.see(self.live["embed.weight"])
        self.late[0].data.mul_(0.5)
        if rank() == 0:
            self.see(self.early[0], reloaded(self.best)["head.weight"])
            self.load_state_dict(self.best)


class ParametersAsKeys(Case):
    def on_train_start(self):
        self.anchors = {param: param.detach().clone() for param in self.parameters()}

    def training_step(self, batch, index):
        self.see(torch.tensor(len(self.trainer.optimizers[0].state.get(self.head.weight, ()))))
        return self.loss(batch) + sum((param - self.anchors[param]).square().sum() for param in self.parameters())


# Other weights in a module's place


class GradientOfEachSample(Case):
    def on_train_batch_start(self, batch, index):
        def loss(params, x, y):
            return F.cross_entropy(functional_call(self, params, (x[None],)), y[None])

        params = {name: param.detach() for name, param in self.named_parameters()}
        if torch.__version__ < "2.12":
            params = {
                name: param.full_tensor() if isinstance(param, DTensor) else param for name, param in params.items()
            }
        found = vmap(grad(loss), (None, 0, 0))(params, *batch)
        self.see(found["head.bias"], found["blocks.1.up.bias"])


class InnerStepOfMetaLearning(Case):
    options = {"sharding_strategy": "HYBRID_SHARD_ZERO2"}

    def training_step(self, batch, index):
        if index < 4:
            return self.loss(batch)
        grads = torch.autograd.grad(self.loss(batch), list(self.parameters()), create_graph=True)
        fast = {name: param - 0.1 * step for (name, param), step in zip(self.named_parameters(), grads, strict=True)}
        return F.cross_entropy(functional_call(self, fast, (batch[1],)), batch[0])


# Values that differ between the ranks until a collective mends them


class GradientsAveragedByHand(Case):
    automatic_optimization = False

    def training_step(self, batch, index):
        params = list(self.parameters())
        for param, mine in zip(params, torch.autograd.grad(self.loss(batch), params), strict=True):
            param.grad = mine
            dist.all_reduce(param.grad)
            param.grad /= world()
        self.optimizers().step()


class EditsThatAreThenShared(Case):
    def on_train_batch_end(self, *_):
        torch.manual_seed(rank())
        first, second, third = (block.up.weight.data for block in self.blocks)
        first.normal_(std=0.1)
        second.mul_(torch.arange(len(second), device=self.device).roll(rank())[:, None] > 0)
        third[-2:] = 0.1 * (1 + rank()) + 0.01 * self.global_step
        self.see(first.sum(), second.norm())
        for weight in (first, second, third):
            dist.broadcast(weight, 0)


# The optimizer


class HookAfterTheOptimizersStep(Case):
    def configure_optimizers(self):
        def pin(*_):
            self.embed.weight.data[-1].zero_()

        (optimizer := super().configure_optimizers()).register_step_post_hook(pin)
        return optimizer


class OptimizerState(Case):
    def on_train_batch_end(self, *_):
        (optimizer,) = self.trainer.optimizers
        optimizer.state[self.head.weight]["momentum_buffer"][4:8].zero_()
        if rank() == 0:
            self.see(reloaded(optimizer.state_dict())["state"][0]["momentum_buffer"])


class AssignsDataInItsStep(torch.optim.SGD):
    def step(self, closure):
        closure()
        for param in self.param_groups[0]["params"]:
            param.data = param.data - 0.1 * param.grad


class OldStyleOptimizer(Case):
    def configure_optimizers(self):
        return AssignsDataInItsStep(self.parameters())


# Mixed precision


class RoundTripsInAStep(Case):
    arguments, atol = {"precision": "bf16-mixed"}, 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)

    def training_step(self, batch, index):
        vector_to_parameters(parameters_to_vector([self.head.weight]), [self.head.weight])
        with torch.no_grad():
            for param, kept in [(param, param.clone()) for param in self.parameters()]:
                param.add_(1).copy_(kept)
            self.see(self.embed.weight)
        return self.loss(batch)


class RoundTripsWithOffload(RoundTripsInAStep):
    options = {"cpu_offload": True}


# Views that outlive a forward


class KeepsViews(Block):
    def forward(self, x, notes):
        notes.weight, self.stats = self.down.weight.t(), {"bias": self.down.bias.detach()}
        return super().forward(x)


class ViewsOfAUnit(Case):
    block = KeepsViews

    def features(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x, notes := SimpleNamespace()) + 0.1 * notes.weight.sum(0) + 0.1 * block.stats["bias"]
        return x


class ViewsOfTheRoot(Case):
    def training_step(self, batch, index):
        self.rows = self.embed.weight[:3].detach()
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.see(self.rows)

    def predict_step(self, batch, index):
        return self.embed.weight[index]

    def afterwards(self, trainer):
        self.see(*trainer.predict(self, loader(batches(2))))


# Reads on one rank, and buffers


class ReadsInAGradientHookAndAfterTheRun(Case):
    def on_train_batch_start(self, batch, index):
        if index == 4 and rank() == 0:
            weight = self.blocks[1].up.weight
            weight.register_hook(lambda grad: self.see(grad.norm() / weight.norm()))

    def on_fit_end(self):
        if rank() == 0:
            self.see(self.head.weight.norm())

    def afterwards(self, trainer):
        trainer.test(self, loader(batches(1)), verbose=False)


class FunctionalBatchNorm(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("own_mean", torch.zeros(WIDTH))
        self.register_buffer("own_variance", torch.ones(WIDTH))

    def features(self, x):
        self.see(self.own_mean)
        return F.batch_norm(super().features(x), self.own_mean, self.own_variance, training=True)


@pytest.mark.parametrize("first", range(3))
@pytest.mark.slow
def test_it_matches_ddp(device, first):
    check(__name__, slice(first, None, 3), device)


def test_a_unit_that_is_resharded_over_fewer_ranks_after_its_forward_gets_its_weights_back():
    class ByHand(Net):
        def configure_model(self):
            for block in self.blocks:
                fully_shard(block, mesh=self.trainer.strategy.device_mesh["shard"], reshard_after_forward=2)

    assert_close(run(lambda: fit(hsdp("cpu", 4), ByHand()))[0], alone("cpu", Net()))


def test_what_is_done_otherwise_than_under_ddp_gets_a_warning():
    class Drifting(Net):
        def on_train_batch_end(self, *_):
            self.head.bias.data.copy_(torch.full_like(self.head.bias.full_tensor(), rank()))

    def body():
        model = Drifting()
        model.blocks[0].down.weight = nn.Parameter(model.blocks[0].up.weight.t())
        with pytest.warns() as caught:
            fit(hsdp("cpu"), model, 2)
        return "\n".join(str(each.message) for each in caught)

    said = run(body, 2)[0]
    assert "wrote different values to `head.bias`" in said
    assert "stay whole on every rank: blocks.0.down.weight, blocks.0.up.weight." in said
