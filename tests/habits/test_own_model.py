"""A sharded model keeps its classes, and the tensors that share memory with its weights go on sharing it."""

import copy
import gc
import warnings
from contextlib import suppress
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn import functional as F

from tests.habits.cases import Case, check
from tests.habits.scripts import AveragingByHand
from tests.ranks import run
from tests.support import (
    STAY_SHARDED,
    VOCAB,
    WIDTH,
    Block,
    Net,
    alone,
    assert_close,
    assert_equal,
    batches,
    ddp,
    fit,
    hsdp,
    loader,
    rank,
    weights,
)


class DecayByExactClass(Case):
    options = {"auto_wrap_policy": [nn.Linear, Block]}

    def configure_optimizers(self):
        assert type(self) is DecayByExactClass and type(self.blocks[0]) is Block
        decayed = {id(module.weight) for module in self.modules() if type(module) is nn.Linear}
        groups = [[param for param in self.parameters() if (id(param) in decayed) == flag] for flag in (True, False)]
        return torch.optim.SGD([{"params": groups[0], "weight_decay": 0.5}, {"params": groups[1]}], 0.1)


class AViewFromTheConstructor(Case):
    def __init__(self):
        super().__init__()
        self.kept = SimpleNamespace(rows=self.blocks[1].up.weight.data[2:])

    def on_train_batch_end(self, *_):
        self.kept.rows.clamp_(-0.1, 0.1)
        self.see(self.kept.rows)


class TwoParametersOverOneMemory(Case):
    def __init__(self):
        super().__init__()
        self.blocks[0].down.weight = nn.Parameter(self.blocks[0].up.weight.t())


class AHookKeepsAWeight(Case):
    def on_train_start(self):
        def keep(layer, *_):
            kept.setdefault("first", layer.weight.detach())
            kept["latest"] = layer.weight.detach().t()
            if self.global_step % 2:
                gc.collect()

        kept = {}
        self.kept = lambda: kept.values()
        self.blocks[0].up.register_forward_hook(keep)

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.see(*self.kept())
        return loss

    def on_train_batch_end(self, *_):
        self.see(*self.kept())
        next(iter(self.kept()))[:3].mul_(0.9)


class AHookKeepsARecomputedWeight(AHookKeepsAWeight):
    options = {"activation_checkpointing_policy": "auto"}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(12, WIDTH))

    def forward(self, x):
        return self.table[: len(x)]


class Positioned(Block):
    def __init__(self):
        super().__init__()
        self.positions = Positions()

    def forward(self, x):
        return super().forward(x + self.positions(x))


class ALossOnActivationsThatAreAView(Case):
    block = Positioned

    def training_step(self, batch, index):
        found = []
        with self.blocks[0].positions.register_forward_hook(lambda _, __, output: found.append(output)):
            loss = self.loss(batch)
        return loss + found[0].square().mean() * (index > 3)


class Swapping(Block):
    def forward(self, x):
        exact = self.up.weight.data
        self.up.weight.data = exact.sign() / 4
        output = super().forward(x)
        self.up.weight.data = exact
        return output


class DataSwappedForOneForward(Case):
    block = Swapping


class DataSwappedAroundTheForward(Case):
    def training_step(self, batch, index):
        params = [self.head.weight, self.blocks[1].up.weight]
        exact = [param.data for param in params]
        for param in params:
            param.data = param.data.sign() / 4
        loss = self.loss(batch)
        for param, values in zip(params, exact, strict=True):
            param.data = values
        return loss


class DataSwappedUnderZero2(DataSwappedAroundTheForward):
    options = {"sharding_strategy": "HYBRID_SHARD_ZERO2"}


class Adjoint(torch.autograd.Function):
    """Like a solver that keeps no graph, and calls the module again in backward."""

    @staticmethod
    def forward(context, module, x, *params):
        context.module, context.params = module, params
        context.save_for_backward(x)
        return module(x)

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            x = context.saved_tensors[0].detach().requires_grad_()
            return None, *torch.autograd.grad(context.module(x), (x, *context.params), grad, allow_unused=True)


class AnAdjointSolver(Case):
    def features(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = Adjoint.apply(block, x, *block.parameters())
        return x


class ByADetachedWeight(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return (x @ weight.t()).tanh()

    @staticmethod
    def backward(context, grad):
        with torch.enable_grad():
            x, weight = (each.detach().requires_grad_() for each in context.saved_tensors)
            return torch.autograd.grad((x @ weight.t()).tanh(), (x, weight), grad)


class ABackwardThatDifferentiatesADetachedWeight(Case):
    def features(self, x):
        x = super().features(x)
        return x + ByADetachedWeight.apply(x, self.blocks[0].up.weight)[..., :WIDTH]


class AnEquilibriumWithAHook(Case):
    def features(self, x):
        def step(state):
            return self.blocks[1](self.blocks[0](state)).tanh()

        x = step(self.embed(x))
        start = x.detach().requires_grad_()
        beside = step(start)
        x.register_hook(lambda grad: grad + torch.autograd.grad(beside, start, grad)[0])
        return self.blocks[2](x)


class AttributesThatAreSharedOrRestored(Case):
    def __init__(self):
        super().__init__()
        self.duplicate = [Block()]
        self.duplicate[0].__dict__ = self.blocks[0].__dict__

    def on_train_batch_end(self, *_):
        self.duplicate[0].step = self.global_step
        with mock.patch.dict(vars(self.blocks[1])):
            self.see(torch.tensor(self.blocks[0].step))
        self.see(copy.deepcopy(self.blocks[1]).up.weight)


class HooksOnAutogradsNodes(Case):
    def __init__(self):
        super().__init__()
        params = self.head.weight, self.blocks[0].up.weight
        self.handle = torch.autograd.graph.register_multi_grad_hook(params, lambda grads: self.see(*grads))

    def afterwards(self, trainer):
        assert self.seen or trainer.strategy.root_device.type != "cpu"  # A move ends such a hook, under DDP too.


class Normalizing(Block):
    is_on = False

    def __init__(self):
        super().__init__()
        self.register_buffer("own_mean", torch.zeros(WIDTH))
        self.register_buffer("own_variance", torch.ones(WIDTH))

    def forward(self, x):
        x = x + self.own_mean.clone()
        return super().forward(x) + F.batch_norm(x, self.own_mean, self.own_variance, training=self.is_on)


class HooksSeeEachRanksOwnBuffers(Case):
    def __init__(self):
        super().__init__()
        self.register_buffer("own_tokens", torch.zeros(()))

    def training_step(self, batch, index):
        self.own_tokens += batch[0].sum()
        self.see(self.own_tokens)
        return self.loss(batch)

    def on_train_batch_end(self, outputs, batch, index):
        self.see(self.own_tokens)
        if index == 2:
            self.own_tokens = self.trainer.strategy.reduce(self.own_tokens.clone(), reduce_op="sum")

    def on_validation_epoch_start(self):
        self.see(self.own_tokens)

    def validation_step(self, batch, index):
        self.see(self.own_tokens)

    def outcome(self, trainer):
        trainer.fit(self, loader(batches(4)), loader(batches(1)))
        return self.seen


class BuffersAroundAValidationInsideAWindow(HooksSeeEachRanksOwnBuffers):
    arguments = {"accumulate_grad_batches": 2, "val_check_interval": 1}

    def validation_step(self, batch, index):
        self.own_tokens += rank()
        self.see(self.own_tokens)


class BuffersUnderManualOptimization(HooksSeeEachRanksOwnBuffers):
    automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        self.optimizers().step()


class BuffersThatAHookFillsForATest(HooksSeeEachRanksOwnBuffers):
    test_step = HooksSeeEachRanksOwnBuffers.validation_step

    def on_test_start(self):
        self.see(self.own_tokens)
        self.own_tokens += rank()

    def outcome(self, trainer):
        super().outcome(trainer)
        trainer.test(self, loader(batches(1)), verbose=False)
        return self.seen


class AGradientBufferThatIsClearedAfterTheStep(Case):
    def on_before_optimizer_step(self, optimizer):
        self.head.bias.grad = self.buffer = torch.ones(VOCAB, device=self.device)

    def on_train_batch_end(self, *_):
        self.buffer.zero_()


class AForwardThatRaisesAndIsCaught(Case):
    class block(Block):
        def forward(self, x):
            if not torch.is_grad_enabled():
                raise torch.OutOfMemoryError
            return super().forward(x)

    def training_step(self, batch, index):
        with suppress(torch.OutOfMemoryError), torch.no_grad():
            self.loss(batch)
        return self.loss(batch)


class ABackwardThatRaisesAndIsCaught(Case):
    automatic_optimization = False

    def run_out_of_memory(self, _):
        raise torch.OutOfMemoryError

    def training_step(self, batch, index):
        if index == 2:
            (embedded := self.embed(batch[0])).register_hook(self.run_out_of_memory)
            with suppress(torch.OutOfMemoryError):
                self.manual_backward(self.head(self.blocks[0](embedded)).sum())
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()

    def outcome(self, trainer):
        if isinstance(trainer.strategy, DDPStrategy):  # Its reducer expects each backward to end.
            trainer.strategy.__class__ = AveragingByHand
        return super().outcome(trainer)


class AssignedDataThatIsKeptOrSwapped(Case):
    def on_train_batch_end(self, *_):
        first, second = self.blocks[0].up.weight, self.blocks[1].up.weight
        first.data, second.data = second.data, first.data
        self.vector = 0.9 * nn.utils.parameters_to_vector(self.head.parameters()).detach()
        nn.utils.vector_to_parameters(self.vector, self.head.parameters())


class StatisticsThatBeginLate(Case):
    block = Normalizing

    def on_train_batch_start(self, batch, index):
        for block in self.blocks:
            block.is_on = index >= 3


@pytest.mark.quick
@pytest.mark.essential
@pytest.mark.parametrize("first", range(2))
def test_it_matches_ddp(device, first):
    check(__name__, slice(first, None, 2), device)


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_ranks_that_keep_their_own_buffers_resume_with_them(kind):
    class Centering(Net):
        automatic_optimization = False

        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(WIDTH))

        def training_step(self, batch, index):
            features = self.features(batch[0])
            self.centre.lerp_(features.detach().mean(0), 0.5)
            self.optimizers().zero_grad()
            self.manual_backward(F.cross_entropy(self.head(features - self.centre.clone()), batch[1]))
            self.optimizers().step()

    def train(path):
        saves = [ModelCheckpoint("run", "{epoch}", save_top_k=-1)]
        trainer = hsdp("cpu", 2, {"state_dict_type": kind}, max_epochs=2, callbacks=saves, enable_checkpointing=True)
        trainer.fit(model := Centering(), loader(batches(2)), ckpt_path=path)
        return model.state_dict()

    def body():
        unbroken = train(None)
        assert_equal(train("run/epoch=0.ckpt"), unbroken)
        return unbroken["centre"]

    assert not torch.equal(*run(body, 2))


def test_what_a_copy_cannot_do_is_said():
    class Keeping(Net):
        def __init__(self):
            super().__init__()
            self.embed.max_norm = 1

        def on_train_start(self):
            self.head.bias.data = self.kept = torch.zeros(VOCAB)

    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hsdp("cpu").validate(Keeping(), loader(batches(1)), verbose=False)
            fit(hsdp("cpu"), Keeping(), 2)
        return "\n".join(str(each.message) for each in caught)

    said = run(body, 2)[0]
    assert "keeps only its own rows" in said
    assert "here it stays as it is" in said


def test_views_that_only_autograd_holds_are_freed_with_their_unit(device):
    class Transposing(Block):
        def forward(self, x):
            self.sizes = self.up.weight.untyped_storage().nbytes
            return x + self.down(x @ self.up.weight.t())

    class Watching(Net):
        def training_step(self, batch, index):
            loss = self.loss(batch)
            assert self.blocks[0].sizes() == 0
            return loss

    def body():
        model = Watching()
        model.blocks[0].__class__ = Transposing
        fit(hsdp(device, 2, {"auto_wrap_policy": [Block]}), model, 2)

    run(body, 2)


def test_a_weight_that_an_operator_edits_without_a_trace_is_an_error_in_any_step(device):
    class Late(Block):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return F.batch_norm(super().forward(x), self.mean, self.variance, training=self.calls == 6)

    def body():
        model = Net()
        model.blocks[1] = block = Late()
        block.mean, block.variance = (nn.Parameter(torch.ones(WIDTH), requires_grad=False) for _ in range(2))
        with pytest.raises(RuntimeError, match=r"does not count.*`blocks.1.mean`"):
            fit(hsdp(device, 2, {"auto_wrap_policy": [Block]}), model, 6)

    run(body, 2)


@pytest.mark.slow
@pytest.mark.parametrize("use", ["read", "edit", "assign"])
def test_data_in_a_compiled_block_gives_what_eager_ddp_gives(device, use):
    class Using(Block):
        def forward(self, x):
            if use == "edit":
                self.up.weight.data.clamp_(-0.2, 0.2)
            if use == "assign":
                self.up.weight.data = torch.renorm(self.up.weight.data, 2, 0, 0.3)
            return super().forward(x) * self.up.weight.data.abs().max()

    def build(is_compiled):
        model = Net()
        for block in model.blocks:
            block.__class__ = Using
            if is_compiled:
                block.compile(backend="aot_eager")
        return model

    run(lambda: assert_close(fit(hsdp(device), build(True)), fit(ddp(device), build(False))), 2)


class Restoring(Net):
    """Each rank goes back to the weights of another step."""

    def on_train_batch_end(self, *_):
        self.history = [*getattr(self, "history", []), self.snapshot()]

    def snapshot(self):
        return weights(self)

    def on_train_end(self):
        self.load_state_dict(self.history[rank()])


def test_ranks_that_load_different_weights_all_get_the_first_ones(device):
    def body():
        model = Restoring()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            assert_equal(fit(hsdp(device), model), model.history[0])

    run(body)


def test_ranks_that_load_shards_of_different_steps_are_refused():
    def body():
        model = Restoring()
        model.snapshot = lambda: copy.deepcopy(model.state_dict())
        with pytest.raises(RuntimeError, match="rank 0: loads the shards that it copied after step 1.*after step 2"):
            fit(hsdp("cpu"), model)

    run(body, 2)


def test_a_load_by_one_rank_between_runs_is_refused_until_all_have_made_it():
    def body():
        fit(hsdp("cpu", 2, STAY_SHARDED), model := Net(), 1)
        if rank() == 0:
            model.head.load_state_dict(Net(1).head.state_dict())
        with pytest.raises(RuntimeError, match="different edits to `head.weight`, `head.bias` since the last run"):
            fit(hsdp("cpu"), model, 1)
        model.load_state_dict(Net(1).state_dict())
        assert_equal(fit(hsdp("cpu"), model), fit(hsdp("cpu"), Net(1)))

    run(body, 2)


def test_an_alias_is_found_among_objects_that_the_script_has_frozen():
    def body():
        model = AViewFromTheConstructor()
        gc.freeze()
        with pytest.warns(UserWarning, match="stay whole on every rank: blocks.1.up.weight"):
            fit(hsdp("cpu"), model, 1)

    run(body, 1)


def test_a_hook_on_a_shards_node_is_refused():
    class Hooking(Net):
        def on_train_start(self):
            self.handle = torch.autograd.graph.register_multi_grad_hook([self.blocks[0].up.weight], print)

    def body():
        with pytest.raises(RuntimeError, match="would never run for `blocks.0.up.weight`"):
            fit(hsdp("cpu"), Hooking(), 1)

    run(body, 2)


def test_a_second_backward_sees_the_weights_of_a_step_that_autograd_has_not_counted():
    class Twice(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, index):
            loss = self.loss(batch)
            for is_first in (True, False):
                self.optimizers().zero_grad()
                self.manual_backward(loss, retain_graph=is_first)
                self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, fused=True)

    assert_close(run(lambda: fit(hsdp("cpu"), Twice()), 2)[0], alone("cpu", Twice()))
