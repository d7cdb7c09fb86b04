"""A split activation acts as the whole tensor, and usual code never has to gather it."""

import random
import warnings
from contextlib import contextmanager
from functools import partial

import lightning as L
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from lightning_hsdp import read_checkpoint
from lightning_hsdp.parallel.tensor import rules
from lightning_hsdp.parallel.tensor.activations import as_split, own_slice
from lightning_hsdp.parallel.tensor.axis import Axis, Cut, unsplit
from lightning_hsdp.parallel.tensor.parts import Part
from tests.ranks import launch, run
from tests.support import assert_close, loader, rank, single
from tests.tensor.support import PLAN, Block, Transformer, alone, fit, split
from tests.tensor.test_lockstep import PAIR, Pair, data, trained


@contextmanager
def gathers():
    """The operators that have had to."""
    names = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield names
    names += [str(each.message).split("`")[1] for each in caught if "needs all of an activation" in str(each.message)]


def random_step(draw, x):
    """One operator, in place, through a view or neither. Each rank draws the same."""
    dim, other = draw.randrange(x.ndim), draw.randrange(x.ndim)
    length = x.shape[dim]
    factor = draw.choice([n for n in range(1, length + 1) if length % n == 0])
    ramp = torch.arange(x.numel(), dtype=x.dtype, device=x.device).view(x.shape).cos()

    def edit_view():
        y = x * 1
        view = y.narrow(dim, length // 2, length - length // 2).transpose(dim, other)
        view.mul_(2)
        y.add_(1)
        return y + view.sum()

    def draw_into_view():
        noise = torch.zeros_like(x)
        noise.narrow(dim, length // 2, length - length // 2).normal_()
        return x + noise

    def assign():
        y = x.clone()
        y[(slice(None),) * dim + (0,)] = x.select(dim, -1)
        return y

    steps = [
        lambda: x.tanh() * ramp,
        lambda: ramp.select(0, 0) - x,
        lambda: x.transpose(dim, other),
        lambda: x.unflatten(dim, (factor, -1)) if x.ndim < 5 else x.flatten(-2),
        lambda: x.flatten(min(dim, other), max(dim, other)),
        lambda: x.reshape(draw.sample(x.shape, x.ndim)) + 0,
        lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]).sum(draw.randrange(x.ndim + 1)),
        lambda: x.sum(dim, keepdim=True).squeeze(dim).unsqueeze(0) if x.ndim > 1 else x,
        lambda: x - x.mean(dim, keepdim=True) * x.amax(other, keepdim=True),
        lambda: x.softmax(dim),
        lambda: torch.cat(x.chunk(2, dim)[::-1], dim),
        lambda: torch.stack([x, x.sin()], dim).select(dim, 1),
        lambda: x.flip(dim).cumsum(other),
        lambda: F.layer_norm(x + ramp, x.shape[dim:], ramp[(0,) * dim].requires_grad_(), eps=0.1),
        lambda: x @ x.mT / 10 if x.ndim > 1 else x,
        lambda: F.linear(x, ramp.new_ones(4, x.shape[-1]).tril(), ramp.new_ones(4)),
        lambda: F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True) if x.ndim > 2 else x,
        lambda: F.dropout(x.contiguous(), 0.3),
        lambda: x.clone().unsqueeze_(dim).mul_(2).squeeze_(dim).relu_(),
        edit_view,
        assign,
        draw_into_view,
    ]
    return draw.choice(steps)()


def chain(seed, axis, device):
    """The result and the gradient of some random steps, on a split tensor or with no ``axis`` on a plain one."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    shape = [draw.choice([1, 2, 3, 4, 6]) for _ in range(draw.randint(2, 4))]
    dim = draw.randrange(len(shape))
    shape[dim] = draw.choice([2, 3, 4, 8])
    x = leaf = torch.randn(shape, dtype=torch.float64).to(device).requires_grad_()
    x = as_split(axis.take(x, dim), dim, shape[dim], axis) if axis else x * 1
    for _ in range(4):
        x = random_step(draw, x)
    x = unsplit(x)
    x.sin().sum().backward()
    return x.detach().cpu(), leaf.grad.cpu()


@pytest.mark.quick
def test_random_chains_of_operators_give_the_whole_tensors_result():
    def body():
        dist.is_initialized() or dist.init_process_group("gloo")
        axis = Axis(dist.group.WORLD, 2, rank())
        with gathers():
            for seed in range(400):
                expected = chain(seed, None, "cpu")
                torch.testing.assert_close(
                    chain(seed, axis, "cpu"), expected, msg=lambda text, seed=seed: f"{seed} {text}"
                )
        whole = torch.arange(6.0).view(2, 3)
        assert own_slice(as_split(axis.take(whole, 1), 1, 3, axis), 0, axis).equal(whole[rank(), None])

    run(body, 2)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_kernel_runs_on_slices_only_without_dropout(kernel):
    operator = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention").default
    heads = Part.of(torch.empty(1, 2, 8, 8, dtype=torch.half, device="meta"), Cut(1), Axis(None, 2, 0), 4)
    args = (heads, heads, heads) if kernel == "flash" else (heads, heads, heads, None, True)
    assert rules.run(operator, args, {})[0].geometry.shape == [1, 4, 8, 8]
    assert rules.run(operator, (*args, 0.1), {}) is NotImplemented


def test_a_gather_leaves_out_each_ranks_padding():
    """5 positions over four ranks are 2, 2, 1 and 0."""

    def body():
        dist.is_initialized() or dist.init_process_group("gloo")
        axis = Axis(dist.group.WORLD, 4, rank())
        for length in range(1, 10):
            whole = torch.arange(2.0 * length).view(2, length)
            assert axis.join(axis.take(whole, 1), 1, length).equal(whole)

    run(body, 4)


class Attending(Block):
    """With rotary positions, grouped keys, a mask for each head, a gate and dropout."""

    def __init__(self, dropout):
        super().__init__(dropout, 12)
        self.key, self.value, self.gate = nn.Linear(8, 4), nn.Linear(8, 4), nn.Linear(8, 12)
        self.head_norm = nn.LayerNorm(2, eps=0.1)

    def forward(self, x):
        query, key, value = (self.heads(layer(self.norm(x))) for layer in (self.query, self.key, self.value))
        first, second = self.head_norm(query).chunk(2, -1)
        angles = torch.arange(x.shape[1], device=x.device)[:, None]
        query = query * angles.cos() + torch.cat([-second, first], -1) * angles.sin()
        slopes = -torch.arange(4, device=x.device)[:, None, None] * (angles - angles.T).abs() / 4
        mixed = F.scaled_dot_product_attention(query, key, value, slopes, enable_gqa=True)
        key, value = (each.repeat_interleave(2, 1) for each in (key, value))
        mixed = mixed + torch.einsum("bhqk,bhkd->bhqd", self.drop((query @ key.mT).softmax(-1)), value)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(self.drop(F.silu(self.gate(x)) * F.gelu(self.up(x))))


@pytest.mark.essential
def test_usual_code_gathers_nothing_also_in_inference_mode(device):
    def build():
        return Transformer(block=Attending, dropout=0.2 * (device == "cpu"))

    def body():
        plan = {key: style for key, style in PLAN.items() if "head_norm" not in key} | {"gate": "colwise"}
        with gathers() as names:
            found = fit(trainer := split(device, 1, plan=plan), model := build())
            trainer.validate(model, loader([torch.ones(2, 3, 5, dtype=torch.long)]), verbose=False)
        return found, names

    found, names = run(body, 2)[0]
    assert not names
    assert_close(found, alone(device, build()))


class Centered(torch.autograd.Function):
    """It mixes the features in backward alone."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return grad - grad.mean(-1, keepdim=True)


def top(hidden):
    return hidden * (hidden >= hidden.topk(2, -1).values[..., -1:])


def into_buffers(self, hidden):
    self.peak.copy_(hidden.detach().abs().max())
    self.means = 0.9 * self.means + 0.1 * hidden.detach().mean(0)
    return hidden - self.means


def with_hook(hidden):
    hidden.register_hook(lambda grad: grad / (grad.norm() + 0.1))
    return hidden.tanh()


def first_is_one(hidden):
    hidden[:, 0] = 1
    return hidden


def with_signs(hidden):
    hidden = hidden.tanh() * 1
    hidden.data = hidden.data.sign()
    return hidden


def scaled_at_first(self, hidden):
    if self.global_step == 0:
        self.gain.data = hidden.detach().abs().sum(0) / 4
    return hidden * self.gain


def as_complex(hidden):
    pairs = torch.view_as_complex(hidden.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * pairs.tanh().conj()).flatten(-2)


def with_one_head_each(hidden):
    heads = hidden.view(2, -1, 2, 8).transpose(1, 2)
    return F.dropout(heads.tanh(), 0.3 * hidden.is_cpu).transpose(1, 2).view(hidden.shape)


BETWEEN = {
    "other data": lambda self, h: with_signs(h),
    "other memory": lambda self, h: h * torch.empty_like(h).set_(h.detach().sign()),
    "into a weight": scaled_at_first,
    "complex": lambda self, h: as_complex(h),
    "one head each": lambda self, h: with_one_head_each(h),
    "no tokens": lambda self, h: h + h[:0].unflatten(-1, (-1, 4)).sum(),
    "top-k in training": lambda self, h: top(h) if self.training else h,
    "after a warm-up": lambda self, h: h.softmax(-1) if self.global_step > 1 else h,
    "in backward": lambda self, h: Centered.apply(h),
    "a gradient's hook": lambda self, h: with_hook(h),
    "buffers": into_buffers,
    "fake quantization": lambda self, h: self.quantize(h),
    "fused and dropped": lambda self, h: F.dropout(F.glu(h), 0.3 * h.is_cpu).repeat(1, 2),
    "a norm of all": lambda self, h: F.rms_norm(h, (16,), self.gain),
    "a gain for each": lambda self, h: h * self.gain,
    "the weight's own norm": lambda self, h: h / self.up.weight.norm(dim=1),
    "an edit": lambda self, h: first_is_one(h),
    "numpy": lambda self, h: h * float(h.detach().cpu().numpy().std()),
    "recomputed": lambda self, h: checkpoint(top, h, use_reentrant=True),
}


class Unusual(Pair):
    def __init__(self, name):
        super().__init__()
        self.name, self.gain = name, nn.Parameter(torch.linspace(1, 2, 16))
        self.quantize = FakeQuantize(quant_min=0, quant_max=15) if "quant" in name else None
        self.register_buffer("peak", torch.zeros(()))
        self.register_buffer("means", torch.zeros(16))

    def between(self, hidden):
        return BETWEEN[self.name](self, hidden)

    def training_step(self, batch, index):
        return super().training_step(batch, index) + 0.01 * self.hidden.square().mean()


@pytest.mark.parametrize("styles", ["ours", "torch's"])
def test_code_that_mixes_the_features_gives_one_processs_result(device, styles):
    if styles == "torch's" and device != "cpu":
        pytest.skip("Torch's styles use functional collectives.")

    def body():
        plan = PAIR if styles == "ours" else {"up": ColwiseParallel(), "down": RowwiseParallel()}
        with gathers() as names:
            return {name: trained(split(device, 1, plan=plan), Unusual(name)) for name in cases}, names

    cases = [name for name in BETWEEN if device == "cpu" or "quant" not in name]
    found, names = run(body, 2)[0]
    assert_close(found, {name: trained(single(device), Unusual(name)) for name in cases})
    assert "topk" in names


def test_a_prediction_that_is_split_comes_back_plain(device):
    class Embedding(Pair):
        def predict_step(self, batch, index):
            return {"features": self.up(batch[0])}

    found = run(lambda: split(device, 1, plan=PAIR).predict(Embedding(), loader(data())), 2)[0]
    assert_close(found, single(device).predict(Embedding(), loader(data())))


def test_what_goes_to_the_host_or_into_a_checkpoint_is_plain(device, kind):
    class Keeping(Pair):
        def on_train_batch_end(self, *_):
            self.kept = self.hidden.detach().cpu()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["means"] = self.hidden.detach().mean(0)

    def body():
        trainer = split(device, 1, {"state_dict_type": kind}, PAIR)
        trained(trainer, model := Keeping())
        trainer.save_checkpoint("kept.ckpt")
        return model.kept.square() if rank() == 0 else None

    found = run(body, 2)[0]
    trained(single(device), model := Keeping())
    assert_close([found, read_checkpoint("kept.ckpt")["means"]], [model.kept.square(), model.kept.mean(0)])


class Hooked(Pair):
    def __init__(self, hook, layer="up", kind="forward"):
        super().__init__()
        self.hook, self.seen = hook, []
        self.layer, self.kind = layer, kind

    def on_train_start(self):
        if rank() == 0:
            getattr(getattr(self, self.layer), f"register_{self.kind}_hook")(partial(self.hook, self.seen))


@pytest.mark.parametrize("place", [("up", "forward"), ("up", "full_backward_pre"), ("down", "full_backward")], ids=str)
def test_a_hook_on_one_rank_reads_its_layers_weight(device, place):
    def build():
        return Hooked(lambda seen, module, *_: seen.append(module.weight.norm().item()), *place)

    def body():
        trained(split(device, plan=PAIR), model := build())
        return model.seen

    trained(single(device), model := build())
    assert_close(run(body)[0], model.seen)


@pytest.mark.parametrize(
    "hook",
    [
        lambda seen, module, args, output: seen.append(output.norm()),
        lambda seen, module, args, output: output.register_hook(lambda grad: seen.append(grad.norm())) and None,
    ],
    ids=["forward", "backward"],
)
def test_one_rank_that_gathers_an_activation_alone_is_an_error_by_name(device, hook):
    class Deep(Hooked):
        def forward(self, x):
            return super().forward(x.requires_grad_())

    job = launch(lambda: trained(split(device, 1, plan=PAIR), Deep(hook)), 2)
    message = "gathers a split activation for `linalg_vector_norm`"
    assert all(job.codes) and all(message in log for log in job.logs), str(job)


def test_another_trainer_in_a_callback_is_left_alone():
    class Probing(L.Callback):
        def on_train_batch_end(self, *_):
            if rank() == 0:
                single("cpu").fit(Pair(), loader(data(1)))

    found = run(
        lambda: trained(split("cpu", 1, plan=PAIR, callbacks=[Probing()], enable_checkpointing=False), Pair()), 2
    )
    assert_close(found[0], trained(single("cpu"), Pair()))


@pytest.mark.slow
def test_compiled_code_gathers_too_and_takes_any_batch_size():
    class Compiled(Pair):
        def between(self, hidden):
            return top(F.glu(hidden).repeat(1, 2))

        def forward(self, x):
            return self.down(self.between(self.up(x)))

    def batches():
        return [[x[: 4 - index % 3], y[: 4 - index % 3]] for index, (x, y) in enumerate(data())]

    def body():
        model = Compiled()
        model.forward = torch.compile(model.forward, backend="aot_eager")
        return trained(split("cpu", 1, plan=PAIR), model, batches())

    assert_close(run(body, 2)[0], trained(single("cpu"), Compiled(), batches()))


class Attention(L.LightningModule):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.up, self.down = attend, nn.Linear(5, 16), nn.Linear(16, 5)

    def forward(self, x):
        heads = self.up(x).view(*x.shape[:2], 4, 4).transpose(1, 2)
        return self.down(self.attend(heads, heads.sin(), heads).transpose(1, 2).reshape(*x.shape[:2], -1))

    def training_step(self, batch, index):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def sequences():
    return [torch.arange(rows * length * 5.0).view(rows, length, 5).cos() for rows, length in ((4, 6), (3, 6), (3, 7))]


@pytest.mark.slow
def test_compiled_attention_takes_any_batch_size_and_length():
    def body():
        model = Attention(F.scaled_dot_product_attention)
        model.forward = torch.compile(model.forward, backend="aot_eager")
        return trained(split("cpu", 1, plan=PAIR), model, sequences())

    assert_close(run(body, 2)[0], trained(single("cpu"), Attention(F.scaled_dot_product_attention), sequences()))


@pytest.mark.slow
def test_flex_attention_sees_each_heads_own_number():
    def attend(*tensors):
        return flex_attention(*tensors, lambda score, batch, head, query, key: score - head * (query - key).abs())

    def predicted(trainer):
        return trainer.predict(Attention(attend), loader(sequences()[:1]))

    assert_close(run(lambda: predicted(split("cpu", 1, plan=PAIR)), 2)[0], predicted(single("cpu")))
