"""Things that training scripts do to their weights. Any of them can be combined, and each begins at a step of its own."""

import copy
import io
import random

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.support import WIDTH, rank

HABITS = {}


class Habit:
    """Its hooks are called from step `start` on. Whatever it puts in `model.seen` is compared too."""

    # Whether some parameters get no gradient on some ranks, and whether DDP refuses it even so.
    unused = beyond_ddp = False

    def __init_subclass__(cls):
        HABITS[cls.__name__] = cls

    def __init__(self, start=0):
        self.start = start

    def build(self, model):
        """At construction, whatever `start` is."""

    def call(self, model, block, x, inner):
        """`inner(x)` runs the block."""
        return inner(x)

    def inside(self, block, x, notes):
        """At the end of each block's own forward."""
        return x

    def in_step(self, model):
        """Before the forward."""

    def more_loss(self, model, x):
        return 0

    def batch_start(self, model):
        pass

    def before_update(self, model):
        pass

    def batch_end(self, model):
        pass


def trained(model):
    return [*model.embed.parameters(), *model.blocks.parameters(), *model.head.parameters()]


# Writes


class AssignData(Habit):
    def batch_end(self, model):
        for param in trained(model):
            param.data = 0.98 * param.data + 0.001


class SwapAndRestore(Habit):
    def batch_end(self, model):
        kept = [param.data for param in trained(model)]
        for param in trained(model):
            param.data = torch.full_like(param, 0.1)
        model.look()
        for param, old in zip(trained(model), kept, strict=True):
            param.data = old


class EditSlices(Habit):
    @torch.no_grad()
    def batch_end(self, model):
        weight = model.blocks[0].up.weight
        weight[:2].zero_()
        weight.data[-1, 1:4] = 0.25
        model.embed.weight[8:] = model.embed.weight[:8].mean(0)
        model.blocks[1].up.bias[torch.tensor([0, 13], device=model.device)] *= 0.5
        model.blocks[2].down.weight.view(-1)[::5].mul_(0.9)


class KeepAView(Habit):
    def batch_end(self, model):
        if "rows" not in vars(self):
            self.rows = model.blocks[1].down.weight.data[2:6]
        model.see(self.rows.sum())
        self.rows.mul_(0.9)


class EditInStep(Habit):
    @torch.no_grad()
    def in_step(self, model):
        for param in trained(model):
            param.clamp_(-0.3, 0.3)
        model.head.weight[0] = 0.1
        model.head.bias.data.mul_(0.9)


class EditInForward(Habit):
    def inside(self, block, x, notes):
        block.gate.data.clamp_(max=0.4)
        return x * (1 + block.gate)


class EditInForwardWithoutGrad(Habit):
    def inside(self, block, x, notes):
        with torch.no_grad():
            block.shift.clamp_(min=-0.1)
        return x + block.shift


class Teacher(Habit):
    def build(self, model):
        model.teacher = copy.deepcopy(nn.ModuleList([model.embed, model.blocks[0], model.blocks[1]]))
        model.teacher.requires_grad_(False)

    @torch.no_grad()
    def in_step(self, model):
        slow, fast = list(model.teacher.parameters()), trained(model)
        fast = fast[: len(slow)]
        if model.global_step % 3 == 0:
            torch._foreach_lerp_(slow, fast, 0.2)
        for one, other in zip(slow, fast, strict=True):
            if model.global_step % 3 == 1:
                one.data = 0.8 * one.data + 0.2 * other.data
            elif model.global_step % 3 == 2:
                one.mul_(0.8).add_(other, alpha=0.2)

    def more_loss(self, model, x):
        embed, first, second = model.teacher
        return 0.1 * (second(first(embed(x), {}), {}) - model.embed(x)).square().mean()


class RandomFill(Habit):
    def batch_end(self, model):
        with torch.random.fork_rng([]):
            torch.manual_seed(model.global_step)
            nn.init.normal_(model.blocks[0].up.bias, std=0.1)
            model.blocks[1].up.weight.data.add_(torch.randn_like(model.blocks[1].up.weight), alpha=0.01)


class LoadAgain(Habit):
    def batch_end(self, model):
        model.blocks[2].load_state_dict(model.blocks[1].state_dict())


class MoveToWhereItIs(Habit):
    def batch_end(self, model):
        model.blocks[0].to(model.device)
        model.blocks[1].up.to(model.device)


class ConvertAndBack(Habit):
    beyond_ddp = True  # Its hooks do not survive a change of dtype.

    def batch_end(self, model):
        for module in (model.blocks[0], model.blocks[1].up, model.head):
            dtype = next(module.parameters()).dtype
            module.to(torch.float32 if dtype == torch.float64 else torch.float64).to(dtype)


class Broadcast(Habit):
    def batch_start(self, model):
        dist.broadcast(model.blocks[0].up.weight.data, 0)


class EditBuffers(Habit):
    def batch_end(self, model):
        model.offset.data.add_(0.01 * (1 + rank()))
        model.blocks[0].scale = model.blocks[0].scale * (0.99 - 0.01 * rank())


class EditGradients(Habit):
    def before_update(self, model):
        model.embed.weight.grad[:4] = 0
        model.head.weight.grad.data[5:].mul_(2)
        model.head.bias.grad = torch.linspace(-0.1, 0.1, 11, dtype=model.head.bias.dtype, device=model.device)
        for param in model.blocks[1].parameters():
            if param.grad is not None:
                param.grad.data = param.grad.data / (1 + param.grad.norm())


class ClipByHand(Habit):
    def before_update(self, model):
        model.see(nn.utils.clip_grad_norm_(model.parameters(), 0.3, foreach=model.global_step % 2 == 0 or None))
        nn.utils.clip_grad_value_(model.parameters(), 0.05)


# Reads


def look_at(model, weight):
    model.see(weight.norm().item(), float(f"{weight.std():.8f}"), weight.detach().cpu().float().numpy().max())
    model.see(weight[3, 2], weight.abs().max(), weight.isnan().any(), sum(weight.tolist()[-1]))
    model.see((weight.detach() - torch.ones(weight.shape, device=weight.device)).square().mean())


class Read(Habit):
    def before_update(self, model):
        look_at(model, model.blocks[0].up.weight)
        look_at(model, model.head.weight.grad)
        model.see(grad_norm(model, 2)["grad_2.0_norm_total"])


class ReadOnFirstRank(Habit):
    def before_update(self, model):
        if rank() == 0:
            Read.before_update(self, model)

    def batch_end(self, model):
        on_host = model.blocks[1].up.weight.detach().cpu()
        if rank() == 0:
            model.see(np.asarray(on_host).sum())
            torch.save(model.blocks.state_dict(), file := io.BytesIO())
            model.see(torch.load(io.BytesIO(file.getvalue()))["2.up.weight"][-1].sum())
        dist.all_reduce(torch.zeros(1, device=model.device))


class ReadBetweenUnits(Habit):
    def call(self, model, block, x, inner):
        if rank() == 1 and block is model.blocks[1]:
            model.see(model.blocks[2].down.weight.detach().float().sum())
        return inner(x)


class SampleOnFirstRank(Habit):
    def batch_end(self, model):
        if rank() == 0:
            with torch.inference_mode():
                model.look()


# Gradient hooks


class EarlyHook(Habit):
    def build(self, model):
        for param in (model.blocks[0].up.weight, model.head.weight):
            param.register_hook(lambda grad: grad.clamp(-0.02, 0.02))


class LateHook(Habit):
    def batch_start(self, model):
        if "handles" not in vars(self):
            mask = torch.arange(WIDTH, device=model.device) % 2
            params = model.blocks[1].up.weight, model.embed.weight
            self.handles = [param.register_hook(lambda grad: grad * mask) for param in params]


class Tags(Habit):
    def build(self, model):
        for block in model.blocks:
            block.up.weight.pace = 0.9

    def batch_start(self, model):
        model.blocks[1].up.weight.pace = 0.5 + 0.1 * (model.global_step % 3)

    def inside(self, block, x, notes):
        return x * getattr(block.up.weight, "pace", 1)


# Copies


class CopyABlock(Habit):
    def batch_start(self, model):
        self.anchor = copy.deepcopy(model.blocks[0]).requires_grad_(False)

    def more_loss(self, model, x):
        return 0.1 * self.anchor(model.embed(x), {}).square().mean()


class Shadow(Habit):
    @torch.no_grad()
    def batch_end(self, model):
        if "shadows" not in vars(self):
            self.shadows = [torch.zeros(p.shape, dtype=p.dtype, device=model.device) for p in trained(model)]
        for shadow, param in zip(self.shadows, trained(model), strict=True):
            shadow.sub_(0.5 * (shadow - param))
        model.see(sum(shadow.sum() for shadow in self.shadows))


# The boundary of a unit


class SharedNotes(Habit):
    def inside(self, block, x, notes):
        x = x + 0.5 * notes.get("earlier", 0)
        notes["earlier"] = x.sin()
        return x

    stateful = True


class KeptLoss(Habit):
    def inside(self, block, x, notes):
        block.kept = [block.side(x).softmax(-1).square().mean()]
        return x

    def more_loss(self, model, x):
        return sum(block.kept.pop() for block in model.blocks if getattr(block, "kept", None))

    stateful = True


class LentWeights(Habit):
    def inside(self, block, x, notes):
        notes["kept views"] = block.down.bias, block.side.weight.t()
        return x

    def call(self, model, block, x, inner):
        x = inner(x)
        bias, transposed = model.notes.pop("kept views", (0, None))
        return x if transposed is None else x + bias + 0.1 * (x @ transposed)

    stateful = True


class Penalty(Habit):
    def more_loss(self, model, x):
        return 0.01 * sum(param.square().sum() for param in trained(model)) + 0.01 * model.blocks[1].up.weight.norm()


class Anchored(Habit):
    """Elastic weight consolidation."""

    def batch_start(self, model):
        self.anchors = [0.5 * param.detach() for param in model.blocks.parameters()]

    def more_loss(self, model, x):
        pairs = zip(model.blocks.parameters(), self.anchors, strict=True)
        return 0.1 * sum((anchor.abs() * (param - anchor) ** 2).sum() for param, anchor in pairs)


class ReachInside(Habit):
    def more_loss(self, model, x):
        hidden = model.blocks[2].side(model.embed(x))
        return 0.1 * model.blocks[0].forward(hidden, {}).square().mean()


class GradientPenalty(Habit):
    def more_loss(self, model, x):
        hidden = model.embed(x)
        (slope,) = torch.autograd.grad(model.blocks[1](hidden, {}).tanh().sum(), hidden, create_graph=True)
        return 0.1 * slope.square().mean()


class Adversarial(Habit):
    def more_loss(self, model, x):
        hidden = model.embed(x).detach().requires_grad_()
        weight = model.blocks[0].up.weight
        slope, of_weight = torch.autograd.grad(model.blocks[0](hidden, {}).square().mean(), [hidden, weight])
        model.see(of_weight.norm())
        return 0.1 * model.blocks[0](hidden.detach() + slope, {}).square().mean()


class RunTwice(Habit):
    def call(self, model, block, x, inner):
        return inner(inner(x) / 2) if block is model.blocks[1] else inner(x)


class Reentrant(Habit):
    beyond_ddp = True

    def call(self, model, block, x, inner):
        is_training = torch.is_grad_enabled() and not any(hasattr(each, "stateful") for each in model.habits)
        return checkpoint(inner, x, use_reentrant=True) if is_training else inner(x)


class Experts(Habit):
    unused = True

    def call(self, model, block, x, inner):
        x = inner(x)
        if block is model.blocks[0]:
            x = block(x / 2, {"expert": (rank() + model.global_step) % 2})
        return x

    def inside(self, block, x, notes):
        return x + block.side(x) if notes.get("expert") else x


class Towers(Habit):
    unused = True

    def build(self, model):
        model.towers = copy.deepcopy(model.blocks[:2])

    def more_loss(self, model, x):
        outputs = [tower(model.embed(x), {}) for tower in model.towers]
        return 0.1 * outputs[(rank() + model.global_step) % 2].square().mean()


class LayerDrop(Habit):
    unused = True

    def call(self, model, block, x, inner):
        chance = random.Random(f"{model.batches_done} {rank()} {list(model.blocks).index(block)}")
        return inner(x) if chance.random() < 0.6 else x


class OtherOrder(Habit):
    def more_loss(self, model, x):
        first, second = model.blocks[:2] if rank() % 2 else reversed(model.blocks[:2])
        return 0.1 * second(first(model.embed(x), {}), {}).square().mean()


class FeaturesByHook(Habit):
    """A perceptual loss, whose frozen network's output is dropped."""

    def build(self, model):
        model.judges = copy.deepcopy(model.blocks[:2]).requires_grad_(False)

    def more_loss(self, model, x):
        found = []
        with model.judges[0].up.register_forward_hook(lambda _, __, output: found.append(output)):
            model.judges[1](model.judges[0](model.embed(x), {}), {})
        return F.smooth_l1_loss(found[0], torch.zeros_like(found[0]))


class KeepAWeightFromAForward(Habit):
    def inside(self, block, x, notes):
        vars(self).setdefault("kept", (block.gate.detach()[1:], block.side.weight.detach().t()))
        return x

    def batch_end(self, model):
        if "kept" in vars(self):
            model.see(*(view.sum() for view in self.kept))


class AutocastOff(Habit):
    def inside(self, block, x, notes):
        with torch.autocast(x.device.type, enabled=False):
            return x + 0.1 * block.side(x.to(block.gate.dtype))


class DecayByClass(Habit):
    @torch.no_grad()
    def batch_end(self, model):
        for module in model.modules():
            if type(module) in (nn.Linear, type(model.blocks[0])):
                next(module.parameters()).mul_(0.99)


class PickleABlock(Habit):
    def batch_end(self, model):
        if rank() == 0:
            torch.save(model.blocks[1].side, file := io.BytesIO())
            file.seek(0)
            model.see(torch.load(file, weights_only=False).weight.sum())


class TraceALayer(Habit):
    def batch_end(self, model):
        layer = model.blocks[1].side
        example = torch.ones(2, WIDTH, dtype=layer.weight.dtype, device=model.device)
        if rank() == 0:
            model.see(torch.jit.trace(layer, example, check_trace=False)(example).sum())


class ScriptedLayer(Habit):
    unused = True

    def build(self, model):
        model.scripted = torch.jit.script(nn.Linear(WIDTH, WIDTH))

    def more_loss(self, model, x):
        with torch.autocast(x.device.type, enabled=False):
            return 0.1 * model.scripted(model.embed(x)).square().mean()


class IdsFromTheConstructor(Habit):
    def build(self, model):
        self.ids = {id(model.embed.weight), id(model.blocks[1].up.weight)}
        self.paces = {model.head.weight: 0.5, model.blocks[0].down.weight: 2.0}
        self.gate = model.blocks[2].gate

    def inside(self, block, x, notes):
        return 0.9 * x if block.gate is self.gate else x

    def more_loss(self, model, x):
        return sum(param.square().sum() for param in model.embed.parameters() if id(param) in self.ids) / 100

    def before_update(self, model):
        for param in (param for param in trained(model) if param.grad is not None):
            param.grad.mul_(0.1 if id(param) in self.ids else self.paces.get(param, 1.0))


class AViewFromTheConstructor(Habit):
    def build(self, model):
        self.rows = model.blocks[2].up.weight.data[3:]

    def batch_end(self, model):
        self.rows.clamp_(-0.2, 0.2)


class AScheduleInAParameter(Habit):
    """Half precision would round it to 1."""

    def build(self, model):
        for block in model.blocks:
            block.kept_share = nn.Parameter(torch.tensor([0.9999]), requires_grad=False)

    def inside(self, block, x, notes):
        return x + (1 - block.kept_share).sqrt() if hasattr(block, "kept_share") else x


class LateStatistics(Habit):
    def build(self, model):
        model.register_buffer("mean", torch.zeros(WIDTH))
        model.register_buffer("variance", torch.ones(WIDTH))

    def more_loss(self, model, x):
        hidden = model.embed(x) + model.mean.clone()
        return 0.1 * (F.batch_norm(hidden, model.mean, model.variance, training=True) * hidden).mean()


class RestoreEarlierWeights(Habit):
    def batch_end(self, model):
        if model.global_step % 2 and "best" in vars(self):
            model.blocks[1].load_state_dict(self.best)
        self.best = copy.deepcopy(model.blocks[1].state_dict())


if not hasattr(torch.jit, "script"):  # The newest torch has no TorchScript.
    del HABITS["TraceALayer"], HABITS["ScriptedLayer"]
