"""Ordinary code gives DDP's result. Each case names the public report of its kind failing on FSDP2 or DTensors."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.habits.cases import Case, check
from tests.support import VOCAB, WIDTH, Block, rank

# Kinds of parameter


class QuantizedBlock(Block):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randint(256, (WIDTH, WIDTH), dtype=torch.uint8), requires_grad=False)
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + x[:, self.order] @ (self.codes / 512 - 0.25)


class IntegerParameters(Case):
    """https://github.com/pytorch/pytorch/issues/177844"""

    block = QuantizedBlock if torch.__version__ >= "2.12" else Block  # Before that, `fully_shard` refuses them.


class Scaled(nn.Parameter):
    def unpacked(self):
        return self * 0.5


class ScaledBlock(Block):
    def __init__(self):
        super().__init__()
        self.mix = Scaled(torch.randn(WIDTH, WIDTH) / 4)

    def forward(self, x):
        return super().forward(x) + x @ (self.mix.unpacked() if isinstance(self.mix, Scaled) else self.mix)


class ParameterSubclass(Case):
    """https://github.com/axolotl-ai-cloud/axolotl/pull/2992"""

    block = ScaledBlock


class GainBlock(Block):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1, 1))

    def forward(self, x):
        return super().forward(x) * self.gain.exp() + self.shift


class FewerRowsThanRanks(Case):
    """https://github.com/pytorch/pytorch/issues/144045"""

    block = GainBlock

    def on_before_optimizer_step(self, optimizer):
        gain = self.blocks[1].gain
        self.seen.append(torch.tensor([gain.item(), float(gain.grad), gain.grad.abs().max().item()]))


# Telling parameters and modules apart


class TiesFoundByAddress(Case):
    """https://github.com/NVIDIA/Model-Optimizer/pull/2092"""

    def __init__(self):
        super().__init__()
        self.head.weight = self.embed.weight

    def configure_optimizers(self):
        distinct = {param.data_ptr(): param for _, param in self.named_parameters(remove_duplicate=False)}
        return torch.optim.SGD(distinct.values(), 0.1)


class ModulesFoundByClassName(Case):
    """https://github.com/NVIDIA/physicsnemo/pull/1671"""

    def configure_optimizers(self):
        slow = [param for each in self.modules() if type(each).__name__ == "Block" for param in each.parameters()]
        fast = [param for param in self.parameters() if all(param is not other for other in slow)]
        return torch.optim.SGD([{"params": fast}, {"params": slow, "lr": 0.01}], 0.1)


class ForwardBeforeTheOptimizerExists(Case):
    """https://github.com/pytorch/pytorch/issues/149205"""

    def configure_optimizers(self):
        self.see(self(self.tokens()))
        return super().configure_optimizers()


# Initializing and editing weights


class OrthogonalInit(Case):
    """https://github.com/pytorch/pytorch/issues/131991"""

    def on_train_start(self):
        torch.manual_seed(3)
        nn.init.orthogonal_(self.blocks[0].up.weight)
        nn.init.orthogonal_(self.blocks[1].down.weight, gain=0.5)
        nn.init.orthogonal_(self.head.weight.data)


class RowsDrawnFromTheCovariance(Case):
    """https://github.com/huggingface/transformers/issues/40382"""

    @torch.no_grad()
    def on_train_start(self):
        torch.manual_seed(3)
        known = self.embed.weight[:9]
        centered = known - known.mean(0)
        covariance = centered.T @ centered / 9 + torch.eye(WIDTH, device=self.device)
        self.embed.weight.data[9:] = torch.distributions.MultivariateNormal(known.mean(0), covariance).sample((2,))


class InterpolatedOnLoad(Case):
    """https://github.com/meta-pytorch/torchtune/pull/1739"""

    def on_train_start(self):
        def stretch(module, state, prefix, *_):
            table = state[f"{prefix}weight"][None, None]
            state[f"{prefix}weight"] = F.interpolate(table, module.weight.shape, mode="bilinear")[0, 0]

        with self.embed.register_load_state_dict_pre_hook(stretch):
            self.embed.load_state_dict({"weight": self.blocks[0].up.state_dict()["weight"]})


class AdaptedBlock(Block):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(2, WIDTH) / 4), nn.Parameter(torch.randn(2 * WIDTH, 2) / 4)
        self.magnitude, self.is_merged = nn.Parameter(torch.ones(2 * WIDTH)), False
        self.up.requires_grad_(False)

    def forward(self, x):
        weight = self.up.weight if self.is_merged else self.up.weight + self.b @ self.a
        hidden = F.linear(self.norm(x), weight) * self.magnitude / weight.detach().norm(dim=1)
        return x + self.down(hidden.tanh())


class MagnitudesFromOtherWeights(Case):
    """https://github.com/pytorch/pytorch/issues/132721"""

    block = AdaptedBlock

    def configure_optimizers(self):
        for block in self.blocks:
            block.magnitude.data = torch.linalg.norm(block.up.weight + block.b @ block.a, dim=1).detach()
        return super().configure_optimizers()


class AdaptersMergedForSampling(Case):
    """https://github.com/verl-project/verl/pull/7014"""

    block = AdaptedBlock

    def merge(self, sign):
        for block in self.blocks:
            block.up.weight.data += sign * (block.b @ block.a)
            block.is_merged = sign > 0

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.merge(1)
        live = self.blocks[1].state_dict()["up.weight"]
        copied = live.clone()
        self.see(self(self.tokens()))
        self.merge(-1)
        self.see(live, copied)


class AverageLoadedAfterAForward(Case):
    """https://github.com/pytorch/pytorch/issues/144289"""

    def on_train_start(self):
        self.average = {name: tensor.to("cpu", copy=True) for name, tensor in self.state_dict().items()}

    def on_train_batch_end(self, *_):
        self.see(self(self.tokens()))  # It builds a graph, and no backward follows.
        trained = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        for name, tensor in trained.items():
            self.average[name].lerp_(tensor.cpu(), 0.5)
        self.load_state_dict(self.average)
        self.see(self(self.tokens()))
        self.load_state_dict(trained)


class TeacherMovedToTheHost(Case):
    """https://github.com/pytorch/pytorch/issues/157209"""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(Block(), Block()).requires_grad_(False)

    def training_step(self, batch, index):
        with torch.no_grad():
            target = self.teacher.to(self.device)(self.embed(batch[0]))
        self.teacher.to("cpu")
        return self.loss(batch) + F.mse_loss(self.features(batch[0]), target)

    def on_train_end(self):
        self.teacher.to(self.device)


# Statistics


class Histograms(Case):
    """https://github.com/wandb/wandb/issues/9774"""

    def on_before_optimizer_step(self, optimizer):
        for tensor in (self.blocks[1].down.weight, self.head.weight.grad) if rank() == 0 else ():
            flat = tensor.detach().reshape(-1)
            finite = flat[flat.isfinite()]
            self.see(finite.histc(4, finite.min().item(), finite.max().item()), tensor.detach().histc(3))


class ClippedByTheLargestEntry(Case):
    """https://github.com/bghira/SimpleTuner/pull/2900"""

    block = GainBlock

    def on_before_optimizer_step(self, optimizer):
        self.see(max(param.grad.abs().max() for param in self.parameters()))
        self.see(nn.utils.clip_grad_norm_(self.parameters(), 0.05, torch.inf, error_if_nonfinite=True))


# Autograd


class ForwardModeDerivative(Case):
    """https://github.com/pytorch/pytorch/issues/182641"""

    def training_step(self, batch, index):
        x = self.embed(batch[0])
        value, slope = torch.func.jvp(lambda x: self.blocks[1](self.blocks[0](x)), (x,), (x.detach().cos(),))
        return F.cross_entropy(self.head(self.blocks[2](value + 0.1 * slope.detach())), batch[1])


class FusedLoss(torch.autograd.Function):
    """Keeps no logits, and so reads the weight again in backward."""

    @staticmethod
    def forward(context, hidden, weight, labels):
        context.save_for_backward(hidden, weight, labels)
        return F.cross_entropy(hidden @ weight.t(), labels)

    @staticmethod
    def backward(context, grad):
        hidden, weight, labels = context.saved_tensors
        error = ((hidden @ weight.t()).softmax(-1) - F.one_hot(labels, VOCAB)) * grad / len(labels)
        return error @ weight, error.t() @ hidden, None


class HeadPassedToAFusedLoss(Case):
    """https://github.com/ByteDance-Seed/VeOmni/issues/804"""

    options = {"auto_wrap_policy": ["Block", "Linear"]}

    def training_step(self, batch, index):
        return FusedLoss.apply(self.features(batch[0]), self.head.weight, batch[1])


class Tiles(torch.autograd.Function):
    """Runs a function again in backward, a few rows at a time."""

    @staticmethod
    def forward(context, function, x, *params):
        context.function, context.params = function, params
        context.save_for_backward(x)
        return torch.cat([function(tile) for tile in x.chunk(2)])

    @staticmethod
    def backward(context, grad):
        found = []
        for tile, part in zip(context.saved_tensors[0].chunk(2), grad.chunk(2), strict=True):
            with torch.enable_grad():
                tile = tile.detach().requires_grad_()
                found.append(torch.autograd.grad(context.function(tile), [tile, *context.params], part))
        of_tiles, *of_params = zip(*found, strict=True)
        return None, torch.cat(of_tiles), *map(sum, of_params)


class TiledBlock(Block):
    def forward(self, x):
        return Tiles.apply(super().forward, x, *self.parameters())


class BackwardInTiles(Case):
    """https://github.com/linkedin/Liger-Kernel/pull/1128"""

    block = TiledBlock


class BackwardForEachChunkOfTheLoss(Case):
    """https://github.com/pytorch/torchtitan/pull/3229"""

    automatic_optimization = False

    def training_step(self, batch, index):
        (optimizer := self.optimizers()).zero_grad()
        hidden = self.features(batch[0])
        cut = hidden.detach().requires_grad_()
        for rows in (slice(3), slice(3, None)):
            self.manual_backward(F.cross_entropy(self.head(cut[rows]), batch[1][rows]) / 2)
        self.manual_backward((hidden * cut.grad).sum())
        optimizer.step()


class NestedUnitsRecomputedForTwoForwards(Case):
    """https://github.com/pytorch/pytorch/issues/153354"""

    options = {"auto_wrap_policy": ["Block", "Linear"]}

    def features(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    def training_step(self, batch, index):
        return -F.logsigmoid(self.loss(batch[::-1]) - self.loss(batch))


@pytest.mark.parametrize("first", range(5))
@pytest.mark.slow
def test_code_from_bug_reports_matches_ddp(device, first):
    check(__name__, slice(first, None, 5), device)
