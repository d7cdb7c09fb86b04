"""Under mixed precision, only the operators that autocast rounds for see a rounded weight."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn import functional as F

from tests.habits.cases import Case, check
from tests.habits.scripts import AveragingByHand
from tests.ranks import run
from tests.support import WIDTH, Block, Net, assert_close, fit, hsdp, traffic_of_steps

MIXED = {"precision": "bf16-mixed"}


class Frequencies(Block):
    def __init__(self):
        super().__init__()
        self.rates = nn.Parameter(1 / 10000 ** torch.linspace(0, 1, WIDTH), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + (2047 * self.rates).cos()


class FrequenciesInAParameter(Case):
    block, arguments = Frequencies, MIXED


class Averaging(Block):
    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.ones(WIDTH), requires_grad=False)

    def forward(self, x):
        with torch.no_grad():
            self.mean.mul_(0.999)
        return super().forward(x) * self.mean


class AnAverageKeptInAForward(Case):
    block, arguments = Averaging, MIXED


class APenaltyOnTheDistanceFromTheStart(Case):
    arguments = MIXED

    def on_train_start(self):
        self.start = [torch.tensor(param.tolist(), device=self.device) for param in self.parameters()]

    def training_step(self, batch, index):
        penalty = sum((now - then).square().sum() for now, then in zip(self.parameters(), self.start, strict=True))
        self.see(penalty)
        return self.loss(batch) + penalty


class WithoutAutocast(Block):
    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())


class LayersThatTurnAutocastOff(Case):
    block, arguments = WithoutAutocast, MIXED


class RecomputedLayersThatTurnAutocastOff(LayersThatTurnAutocastOff):
    options = {"activation_checkpointing_policy": "auto"}


class Packed(Block):
    def __init__(self):
        super().__init__()
        codes = torch.randint(0x3C, (WIDTH, 2), dtype=torch.uint8)
        self.codes = nn.Parameter(codes.view(torch.float16), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + self.codes.view(torch.uint8).sum(1) / 64


class BitsPackedInHalfPrecision(Case):
    block, arguments = Packed, MIXED


class ByName(Block):
    def forward(self, x):
        return super().forward(x.to(self.up.weight.dtype)) + self.down.weight.sum(1) * 64 % 1


class ALayersWeightUsedByItsName(Case):
    block, arguments = ByName, MIXED


class Indirectly(Block):
    def forward(self, x):
        layers = [self.up, self.down]
        assert {layer.weight.dtype for layer in layers} == {torch.float32}
        return super().forward(x) + layers[1].weight.sum(1) * 64 % 1 + F.linear(x, layers[0].weight)[:, :WIDTH]


class ALayersWeightUsedInAnotherWay(Case):
    block, arguments = Indirectly, MIXED


class Looping(Block):
    def forward(self, x):
        for _ in range(8):
            x = super().forward(x) / 2
        return x


class ALayerThatRunsManyTimes(Case):
    block, arguments = Looping, MIXED


class Convolving(Block):
    def __init__(self):
        super().__init__()
        self.there = nn.Conv1d(1, 2, 3, padding=1, padding_mode="circular")
        self.back = nn.ConvTranspose1d(2, 1, 3, padding=1)

    def forward(self, x):
        return super().forward(x) + self.back(self.there(x[:, None]))[:, 0]


class Convolutions(Case):
    block, arguments = Convolving, {**MIXED, "accumulate_grad_batches": 2}


class Binarizing(Convolving):
    def forward(self, x):
        exact = {layer: layer.weight.data.clone() for layer in (self.up, self.there)}
        for layer in exact:
            layer.weight.data = layer.weight.data.sign() / 4
        output = super().forward(x)
        for layer, weight in exact.items():
            layer.weight.data = weight
        return output


class WeightsThatAreRestoredBeforeBackward(Case):
    block, arguments = Binarizing, MIXED


class Mapping(Block):
    def forward(self, x):
        return x + self.down(torch.vmap(self.up)(x).tanh())


class ALayerUnderATransform(Case):
    block, arguments = Mapping, MIXED


class AnEditBetweenForwardAndBackward(Case):
    arguments = MIXED

    def training_step(self, batch, index):
        first = self.loss(batch)
        self.blocks[1].up.weight.data.mul_(0.9).add_(0.01)
        self.blocks[2].down.weight.data[:3] = 0.1
        return first + self.loss(batch)

    def on_before_zero_grad(self, optimizer):
        with getattr(self.trainer.strategy, "unsharded", nullcontext)():
            self.blocks[0].down.weight.data.clamp_(-0.2, 0.2)


class AStepBetweenForwardAndBackward(Case):
    arguments = MIXED

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        first, second = self.loss(batch), self.loss(batch)
        for loss in (first, second):
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

    def configure_optimizers(self):
        layers = [layer for block in self.blocks for layer in (block.up, block.down)]
        return torch.optim.SGD([layer.weight for layer in layers], 0.1)

    def outcome(self, trainer):
        if isinstance(trainer.strategy, DDPStrategy):  # Its reducer expects one backward for each forward.
            trainer.strategy.__class__ = AveragingByHand
        return super().outcome(trainer)


class ACallOutsideAStep(Case):
    arguments = MIXED

    def on_train_batch_end(self, outputs, batch, index):
        with torch.no_grad():
            logits = self(batch[0])
        assert logits.dtype == torch.float32
        self.see(logits)


def clone(module):
    """As libraries for meta-learning make one."""
    duplicate = module.__new__(type(module))
    duplicate.__dict__ = module.__dict__.copy()
    duplicate._parameters = {name: 0.5 * param for name, param in module._parameters.items()}
    duplicate._modules = {name: clone(child) for name, child in module._modules.items()}
    return duplicate


class AShallowCloneWithOtherWeights(Case):
    arguments = MIXED

    def features(self, x):
        x = super().features(x)
        return x + clone(self.blocks[0].down)(clone(self.blocks[0].up)(x))


@pytest.mark.quick
@pytest.mark.essential
def test_it_matches_ddp(device):
    check(__name__, slice(None), device)


@pytest.mark.slow
def test_a_recomputed_block_compiles_into_one_graph(device):
    def body():
        found = []
        for is_compiled in (False, True):
            model = Net()
            for block in model.blocks if is_compiled else ():
                block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
            found.append(fit(hsdp(device, 2, {"activation_checkpointing_policy": "auto"}, **MIXED), model))
        assert_close(*found)

    run(body, 2)


@pytest.mark.slow
def test_an_edit_before_the_backward_of_a_compiled_layer_is_refused():
    def body():
        model = AnEditBetweenForwardAndBackward()
        model.blocks[1].compile(backend="aot_eager")
        with pytest.raises(RuntimeError, match="a compiled layer's weight changes between a forward and its backward"):
            fit(hsdp("cpu", **MIXED), model, 1)

    run(body, 2)


def test_a_forward_that_the_user_assigns_during_a_run_stays():
    class Assigning(Net):
        def on_train_start(self):
            self.blocks[0].up.forward = nn.Linear(WIDTH, 2 * WIDTH).requires_grad_(False).forward
            self.assigned = self.blocks[0].up.forward.__self__.weight

    def body():
        fit(hsdp("cpu", 2, {"find_unused_parameters": True}, **MIXED), model := Assigning(), 1)
        assert model.blocks[0].up.forward.__self__.weight is model.assigned

    run(body, 2)


def test_a_layer_without_autocast_says_what_it_costs_and_holds_no_unit():
    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fit(hsdp("cpu", **MIXED), LayersThatTurnAutocastOff(), 2)
        return "\n".join(str(each.message) for each in caught)

    said = run(body, 2)[0]
    assert "without the Trainer's autocast" in said and "holds such units" not in said


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_blocks_of_a_transformers_model_travel_in_half(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 11}
    sizes |= {"intermediate_size": 352} if family == "llama" else {"n_positions": 12}

    class Language(Net):
        def __init__(self):
            super().__init__()
            del self.embed, self.blocks, self.head
            config = transformers.AutoConfig.for_model(family, **sizes, bos_token_id=0, eos_token_id=0)
            self.model = transformers.AutoModelForCausalLM.from_config(config)

        def loss(self, batch):
            return self.model(batch[0][None], labels=batch[0][None], use_cache=False).loss

    def gathered(options):
        trainer = hsdp("cpu", 2, options, **MIXED)
        with traffic_of_steps(trainer) as traffic:
            fit(trainer, Language(), 1)
        _, *blocks = [size for kind, _, size, _ in traffic.log if kind == "allgather"]
        assert len(blocks) == 4
        return sum(blocks)

    by_default, all_in_half = run(lambda: [gathered({}), gathered({"mixed_precision": {"param_dtype": "bf16"}})], 2)[0]
    assert 1 < by_default / all_in_half <= 1.02
