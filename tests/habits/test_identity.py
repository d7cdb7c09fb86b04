"""A parameter is the same object before a run, inside and between its steps, and after it."""

import warnings

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from tests.habits.cases import Case, check
from tests.habits.scripts import AveragingByHand
from tests.ranks import run
from tests.support import STAY_SHARDED, Block, Net, assert_close, ddp, fit, hsdp


class RatesByIdsFromTheConstructor(Case):
    def __init__(self):
        super().__init__()
        self.pretrained = {id(param) for param in self.blocks[:2].parameters()} | {id(self.embed.weight)}

    def configure_optimizers(self):
        slow = [param for param in self.parameters() if id(param) in self.pretrained]
        fast = [param for param in self.parameters() if id(param) not in self.pretrained]
        return torch.optim.SGD([{"params": slow, "lr": 1e-3}, {"params": fast}], 0.1)


class SetsDictsAndListsFromTheConstructor(Case):
    def __init__(self):
        super().__init__()
        self.damped = set(self.blocks[0].parameters()) | {self.head.weight}
        self.decay = {param: index / 100 for index, param in enumerate(self.parameters())}
        self.clamped = (self.embed.weight, self.blocks[1].up.weight)

    def training_step(self, batch, index):
        return self.loss(batch) + sum(self.decay[param] * param.square().sum() for param in self.parameters())

    def on_before_optimizer_step(self, optimizer):
        for param in filter(self.damped.__contains__, self.parameters()):
            param.grad.mul_(0.1)

    def on_train_batch_end(self, *_):
        for param in self.parameters():
            if any(param is each for each in self.clamped):
                param.data.clamp_(-0.2, 0.2)


class IdsInTheStep(Case):
    def __init__(self):
        super().__init__()
        self.decayed = {id(self.head.weight), id(self.embed.weight), id(self.blocks[1].up.weight)}
        self.bias = [self.head.bias]

    def training_step(self, batch, index):
        loss = self.loss(batch) + sum(p.square().sum() for p in self.parameters() if id(p) in self.decayed) / 10
        return loss + sum(param.sum() for param in self.parameters() if param is self.bias[0]) / 10

    def on_before_backward(self, loss):
        assert id(self.head.weight) in self.decayed


class KnowsItsWeights(nn.Module):
    """Its gate is no layer's, so that it is a gathered copy under any precision."""

    def __init__(self):
        super().__init__()
        self.inner, self.gate = Block(), nn.Parameter(torch.linspace(0.5, 1, Block().up.in_features))
        self.by_id, self.by_object, self.kept = {id(self.gate): 0.7}, {self.gate: 1.2}, [self.gate]

    def scaled(self, x):
        scale = self.by_id.get(id(self.gate), 0) * self.by_object.get(self.gate, 0) * (self.gate is self.kept[0])
        return (x * scale) * self.kept[0]

    def forward(self, x):
        return self.scaled(self.inner(x))


class IdentityInAUnitsForward(Case):
    block = KnowsItsWeights


class IdentityInARecomputation(IdentityInAUnitsForward):
    class block(KnowsItsWeights):
        def forward(self, x):
            return checkpoint(self.scaled, self.inner(x), use_reentrant=False)


class IdentityInAUnitThatIsNotFreed(IdentityInARecomputation):
    options = {"sharding_strategy": "_HYBRID_SHARD_ZERO2", "accumulate_unsharded": True}
    arguments = {"accumulate_grad_batches": 2}


class AnAutocastWithItsCache(Case):
    class block(KnowsItsWeights):
        def forward(self, x):
            with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=True):
                return super().forward(x).float()

    def training_step(self, batch, index):
        with torch.autocast(self.device.type, torch.bfloat16, cache_enabled=True):
            return self.loss(batch)


class TheOptimizerIsUsedAfterAnotherForward(Case):
    """It holds the same objects as the modules, which show the root's gathered copies by then."""

    automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01, eps=1e-3)

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        self.manual_backward(self.loss(batch))
        self.loss(batch)
        self.clip_gradients(optimizer, 0.05, "norm")
        self.loss(batch)
        (optimizer if index % 2 else optimizer.optimizer).step()
        self.loss(batch)
        optimizer.zero_grad()


class GradientsAreUsedInAForward(Case):
    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.blocks[0].up.register_forward_hook(self.look_and_clear)

    def look_and_clear(self, layer, *_):
        if layer.weight.grad is not None:
            self.see(layer.weight.grad.norm(), self.head.weight.grad.norm())
        self.trainer.optimizers[0].zero_grad()

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class AHookInBackwardClearsTheGradients(Case):
    automatic_optimization = False

    def training_step(self, batch, index):
        (loss := self.loss(batch)).register_hook(lambda _: self.optimizers().zero_grad())
        self.manual_backward(loss)
        self.optimizers().step()


class AForwardFreezesAndThaws(Case):
    class block(KnowsItsWeights):
        calls = 0

        def forward(self, x):
            self.calls += 1
            if self.calls in (2, 5):
                self.gate.requires_grad_(self.calls == 5)
            return super().forward(x)

    def outcome(self, trainer):
        if isinstance(trainer.strategy, DDPStrategy):  # Its reducer expects the same parameters in every step.
            trainer.strategy.__class__ = AveragingByHand
        return super().outcome(trainer)


class ThawingWhileUnitsStayGathered(AForwardFreezesAndThaws):
    block = Block
    options = {"sharding_strategy": "HYBRID_SHARD_ZERO2", "accumulate_unsharded": True}
    arguments = {"accumulate_grad_batches": 3}

    def __init__(self):
        super().__init__()
        self.frozen = list(self.blocks[1].requires_grad_(False).parameters())

    def on_train_batch_start(self, batch, index):
        for param in self.frozen:
            param.requires_grad_(index > 0)


class AForwardRegistersAHookThatOutlastsTheRun(Case):
    class block(KnowsItsWeights):
        hook = None

        def forward(self, x):
            self.hook = self.hook or self.gate.register_hook(torch.zeros_like)
            return super().forward(x)

    def afterwards(self, trainer):
        self.see(*torch.autograd.grad(self.blocks[0].gate.sum(), self.blocks[0].gate))


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor):
        return 2 * tensor

    @staticmethod
    def backward(context, grad):
        return 2 * grad


class AnOldReferenceGoesToACustomFunction(Case):
    def __init__(self):
        super().__init__()
        self.kept = [self.head.bias, self.blocks[0].up.bias]

    def training_step(self, batch, index):
        return self.loss(batch) + sum(Doubles.apply(param).square().sum() for param in self.kept)


class Undecayed(nn.Parameter):
    def pace(self):
        return 0.5


class ASubclassOfParameter(Case):
    def __init__(self):
        super().__init__()
        for layer in (self.head, self.blocks[0].up):
            layer.weight = Undecayed(layer.weight.detach().clone())

    def configure_optimizers(self):
        groups = [[param for param in self.parameters() if isinstance(param, Undecayed) == flag] for flag in (0, 1)]
        return torch.optim.SGD([{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1]}], 0.1)

    def training_step(self, batch, index):
        special = [param for param in self.parameters() if isinstance(param, Undecayed)]
        return self.loss(batch) + sum(param.pace() * param.square().sum() for param in special)

    def afterwards(self, trainer):
        assert type(self.head.weight) is Undecayed


class Halved(nn.Parameter):
    def add_(self, other, *, alpha=1):
        return super().add_(other, alpha=alpha / 2)


class WithSlots(nn.Parameter):
    __slots__ = ("note",)


class SubclassesThatOverrideMethods(Case):
    def __init__(self):
        super().__init__()
        for layer, cls in ((self.head, Halved), (self.blocks[0].up, WithSlots)):
            layer.weight = cls(layer.weight.detach().clone())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, foreach=False)


@pytest.mark.quick
@pytest.mark.essential
def test_it_matches_ddp(device):
    check(__name__, slice(None), device)


@pytest.mark.quick
@pytest.mark.slow
@pytest.mark.parametrize("uses", ["nothing", "grad", "a hook"])
def test_a_block_is_compiled_again_while_its_parameters_have_gradients(uses):
    class Compiled(Case):
        class block(Block):
            def forward(self, x):
                if uses == "a hook" and len(x) == 3:
                    self.up.bias.register_hook(torch.zeros_like)
                return super().forward(x) * (0.5 if uses == "grad" and self.up.weight.grad is not None else 1)

        def training_step(self, batch, index):
            return self.loss([each[: 3 if index == 2 else 4] for each in batch])

    def body():
        ours = Compiled()
        for block in ours.blocks:
            block.compile(backend="aot_eager")
        assert_close(fit(hsdp("cpu"), ours, 4), fit(ddp("cpu"), Compiled(), 4))

    run(body, 2)


@pytest.mark.parametrize("build_on", ["cpu", "meta"])
def test_the_objects_are_sharded_and_last_through_several_runs(device, build_on):
    class Checking(Net):
        def on_train_batch_end(self, *_):
            assert list(map(id, self.parameters())) == self.ids
            assert list(map(id, self.trainer.optimizers[0].param_groups[0]["params"])) == self.ids
            self.held = sum(param.to_local().numel() for param in self.parameters())

    def body():
        with torch.device(build_on):
            model = Checking()
        model.ids = list(map(id, model.parameters()))
        total = sum(param.numel() for param in model.parameters())
        for shard_size, options in ((2, STAY_SHARDED), (1, STAY_SHARDED), (2, {})):
            fit(hsdp(device, shard_size, options), model, 1)
            assert model.held == pytest.approx(total / shard_size, rel=0.1)
            assert all(isinstance(param, DTensor) == bool(options) for param in model.parameters())
        assert list(map(id, model.parameters())) == model.ids

    run(body, 2)


def test_an_optimizer_from_the_constructor_keeps_its_state(device):
    class Early(Net):
        def __init__(self):
            super().__init__()
            self.optimizer = torch.optim.Adagrad(self.parameters(), 0.1, initial_accumulator_value=0.3)

        def configure_optimizers(self):
            return self.optimizer

    def body():
        ours, theirs = Early(), Early()
        for shard_size in (2, 1):
            found = fit(hsdp(device, shard_size), ours, 2)
            expected = fit(ddp(device), theirs, 2)
        assert_close(found, expected)

    run(body, 2)


def test_parameters_that_the_profiler_holds_are_replaced_and_still_train():
    class Profiled(Net):
        def __init__(self):
            super().__init__()
            self.kept, self.results = [self.head.weight, self.embed.weight], []
            self.profile(lambda: self.head.weight.norm())

        def profile(self, work):
            with torch.profiler.profile(record_shapes=True) as result:
                work()
            self.results.append(result)

        def on_train_batch_end(self, *_):
            self.profile(lambda: [param.detach().mul_(0.9) for param in self.kept])

    def body():
        ours, theirs = Profiled(), Profiled()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = [fit(hsdp("cpu"), ours, 2) for _ in range(2)]
        assert_close(found, [fit(ddp("cpu"), theirs, 2) for _ in range(2)])
        return "\n".join(str(each.message) for each in caught)

    assert "profiler refers to some parameters" in run(body, 2)[0]


@pytest.mark.parametrize("option", ["profile_memory", "record_shapes", "with_stack"])
def test_a_profiler_may_start_inside_a_units_forward(option):
    keeps_references = option != "profile_memory"

    class Profiled(Case):
        class block(KnowsItsWeights):
            results = []

            def forward(self, x):
                with torch.profiler.profile(**{option: True}) as result:
                    x = self.inner(x)
                self.results.append(result)
                return x * self.gate if keeps_references else self.scaled(x)

    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = fit(hsdp("cpu"), Profiled(), 2)
        assert_close(found, fit(ddp("cpu"), Profiled(), 2))
        return "\n".join(str(each.message) for each in caught)

    assert ("profiler refers to some parameters" in run(body, 2)[0]) == keeps_references


@pytest.mark.parametrize("option", ["record_shapes", "with_stack"])
def test_a_profiler_around_the_run_leaves_the_objects_in_place(option):
    def body():
        ours, theirs = RatesByIdsFromTheConstructor(), RatesByIdsFromTheConstructor()
        with torch.profiler.profile(**{option: True}):
            found = fit(hsdp("cpu"), ours, 1)
        assert_close(found, fit(ddp("cpu"), theirs, 1))

    run(body, 2)
