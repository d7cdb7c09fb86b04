"""Habits for which DDP is no reference, and those that must end in an error."""

import copy
import warnings
from abc import ABC
from typing import Generic, TypeVar

import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelPruning
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_hsdp.mesh.host import HostGroup
from tests.ranks import run
from tests.support import Block, Net, alone, assert_close, assert_equal, batches, ddp, fit, hsdp, loader, rank, weights


def patched(base=Net, **methods):
    return type("Patched", (base,), methods)()


def like_ddp(device, build, count=5, options=None, atol=1e-5, **arguments):
    ours, theirs = (
        fit(hsdp(device, 2, options, **arguments), build(), count),
        fit(ddp(device, **arguments), build(), count),
    )
    assert_close(ours, theirs, atol)


def test_max_norm_rescales_the_rows_that_any_rank_has_looked_up(device):
    def build():
        (model := Net()).embed.max_norm = 1.5
        return model

    def body():
        return [fit(hsdp(device, 2, {"auto_wrap_policy": policy}), build(), 6) for policy in ("auto", ["Embedding"])]

    for found in run(body):
        assert_close(found, [alone(device, build(), 6)] * 2)


def test_random_fills_differ_between_shards_and_agree_between_replicas_whatever_the_seeds(device):
    class Noise(torch.optim.SGD):
        @torch.no_grad()
        def step(self, closure):
            with torch.enable_grad():
                closure()
            (param,) = self.param_groups[0]["params"]
            param.copy_(torch.randn_like(param))

    def fill(self, *_):
        self.blocks[0].up.weight.data.normal_()

    def body():
        found = []
        for seed in (0, rank()):
            model = patched(
                on_train_batch_end=fill, configure_optimizers=lambda self: Noise([self.blocks[1].up.weight])
            )
            torch.manual_seed(seed)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                trained = fit(hsdp(device), model, 2)
            assert any("take the first replica's" in str(w.message) for w in caught) == (rank() == 0 and bool(found))
            found += [trained["blocks.0.up.weight"], trained["blocks.1.up.weight"]]
        return found

    first, *others = run(body)
    assert_equal(others, [first] * 3)
    assert not any(torch.equal(*weight.chunk(2)) for weight in first)


@pytest.mark.parametrize("policy", ["auto", None])
def test_an_edit_under_mixed_precision_does_not_round_the_weights(device, policy):
    """Each of these steps is too small for bfloat16."""

    class Taught(Net):
        def __init__(self):
            super().__init__()
            self.teacher = Net(1).requires_grad_(False)
            self.blocks[0].register_forward_pre_hook(lambda block, _: block.up.bias.data.mul_(0.9999).sum() and None)
            self.blocks[1].register_forward_pre_hook(self.clamp)

        @torch.no_grad()
        def clamp(self, block, _):
            block.up.weight.clamp_(-0.25, 0.25)

        def training_step(self, batch, index):
            with torch.no_grad():
                for slow, fast in zip(self.teacher.parameters(), self.parameters(), strict=False):
                    if index % 2:
                        slow.data = 0.999 * slow.data + 0.001 * fast.data
                    else:
                        slow.lerp_(fast, 0.001)
            return self.loss(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def body():
        ours, theirs = (
            fit(trainer, Taught(), 6)
            for trainer in (
                hsdp(device, 2, {"auto_wrap_policy": policy, "mixed_precision": {"param_dtype": "bf16"}}),
                ddp(device),
            )
        )
        # Weights within a rounding of the bound look unchanged in bfloat16.
        assert_close(ours.pop(name := "blocks.1.up.weight"), bound := theirs.pop(name), atol=2**-10)
        assert_close(ours.pop(f"teacher.{name}"), theirs.pop(f"teacher.{name}"), atol=2**-16)
        assert_close(ours, theirs, atol=1e-6)
        assert not bound.equal(bound.bfloat16().float())

    run(body, 2)


def test_a_param_dtype_keeps_marked_modules_and_bytes_and_double_keeps_complex_buffers(device):
    class Exact(Block):
        _keep_in_fp32_modules = ["clock"]

        def __init__(self):
            super().__init__()
            self.clock, self.clockwork = nn.Linear(7, 7), nn.Linear(7, 7)
            self.packed = nn.Parameter(torch.ones(7, 7).to(torch.float8_e4m3fn), requires_grad=False)
            self.register_buffer("turns", torch.polar(torch.ones(7), torch.arange(7.0)))

        def forward(self, x):
            self.dtypes = [t.dtype for t in (self.clock.weight, self.clockwork.weight, self.packed, self.turns)]
            return super().forward(x) + self.clock(x) + self.clockwork(x) * self.turns.imag

    def build():
        model = Net()
        model.blocks[1] = Exact()
        return model

    def train(precision):
        options = {"mixed_precision": {"param_dtype": "bf16"}} if "mixed" in precision else {}
        return fit(hsdp(device, 2, options, precision=precision), model := build())[name], model.blocks[1].dtypes

    name, tolerances = "blocks.1.clock.weight", {"bf16-mixed": 2**-7, "64-true": 1e-12}
    trained, (mixed, double) = zip(*run(lambda: list(map(train, tolerances)), 2)[0], strict=True)
    for weight, (precision, atol) in zip(trained, tolerances.items(), strict=True):
        assert_close(weight, alone(device, build(), precision=precision)[name], atol)
    assert mixed == [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    assert double == [torch.float64] * 3 + [torch.complex64]


def test_weight_averaging_works_and_says_once_what_it_costs(device):
    def body():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainers = [make(device, callbacks=[EMAWeightAveraging(decay=0.5)]) for make in (hsdp, ddp)]
            models = [Net(), Net()]
            for trainer, model in zip(trainers, models, strict=True):
                trainer.fit(model, loader(batches()), loader(batches(1)))
        assert_close(*map(weights, models))
        assert_close(*(trainer.callback_metrics["loss"] for trainer in trainers))
        return sum("callbacks.EMA" in str(warning.message) for warning in caught)

    assert run(body, 2) == [1, 0]


@pytest.mark.slow
def test_a_copy_of_the_model_is_plain_and_whole_and_leaves_the_model_as_it_was(device):
    def keep(self, *_):
        if rank() == 0:
            copies[:] = copy.deepcopy(self), copy.deepcopy(self.blocks[0].up), copy.deepcopy(self.state_dict())

    def body():
        options = {"activation_checkpointing_policy": "auto"}
        trained = fit(hsdp(device, 2, options), patched(on_train_batch_end=keep))
        for module in copies[0].modules() if copies else ():
            assert not isinstance(module, FSDPModule) and "forward" not in vars(module)
            assert not (module._forward_hooks or module._forward_pre_hooks or module._state_dict_pre_hooks)
        if copies:
            assert_equal(weights(copies[0]), trained)
            assert_equal(copies[1].weight.detach().cpu(), trained["blocks.0.up.weight"])
            assert_equal({key: value.cpu() for key, value in copies[2].items()}, trained)
            copies[0](torch.arange(3, device=copies[1].weight.device)).sum().backward()
        return trained

    copies = []
    assert_close(run(body, 2)[0], alone(device, Net()))


def test_code_that_was_written_for_dtensors_keeps_working(device):
    def look(self, optimizer):
        weight = self.blocks[0].up.weight
        grads = [param.grad for param in self.parameters()]
        assert all(
            isinstance(each, DTensor) for each in (weight, weight.grad, weight.data * 2, torch.zeros_like(weight))
        )
        assert (weight.grad * 2).to_local().shape == weight.to_local().shape == (7, 7)
        total = torch.stack([grad.norm() for grad in grads]).norm().full_tensor()
        assert type(total) is torch.Tensor
        assert_close(total, self.trainer.strategy.grad_norm)
        assert_close(nn.utils.get_total_norm(grads).full_tensor(), total)
        assert_close(weight.sum().full_tensor(), weight.full_tensor().sum())
        weight.grad.to_local().zero_()

    def body():
        model = patched(
            on_before_optimizer_step=look, configure_optimizers=lambda self: torch.optim.SGD(self.parameters(), 0.1)
        )
        assert_equal(fit(hsdp(device), model)["blocks.0.up.weight"], weights(Net())["blocks.0.up.weight"])

    run(body, 2)


def test_a_hook_may_read_a_gradient_in_the_middle_of_backward_on_one_rank(device):
    def watch(self):
        if rank() == 0:
            self.blocks[1].up.weight.register_post_accumulate_grad_hook(
                lambda p: early.append(p.grad.abs().max().item())
            )

    def check(self, optimizer):
        late.append(self.blocks[1].up.weight.grad.abs().max().item())

    def body():
        fit(hsdp(device), patched(on_train_start=watch, on_before_optimizer_step=check), 5)
        return early, late

    early, late = [], []
    early, late = run(body, 2)[0]
    assert early == late and len(late) == 5


def test_a_manual_step_may_start_its_own_backward_and_clip_after_another_forward(device):
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, batch, index):
            (optimizer := self.optimizers()).zero_grad()
            if index % 2 and self.trainer.world_size > 1:
                self.loss(batch).backward()
            else:
                self.manual_backward(self.loss(batch), inputs=list(self.parameters()))
            with torch.no_grad():
                self(batch[0])
            nn.utils.clip_grad_norm_(self.parameters(), 0.2)
            optimizer.step()

    assert_close(run(lambda: fit(hsdp(device), Manual(), 6), 2)[0], alone(device, Manual(), 6))


def test_generic_modules_inference_mode_and_functional_gradients(device):
    class Typed(Generic[TypeVar("T")], Block):
        pass

    class TypedLast(Block, Generic[TypeVar("T")]):
        pass

    class Abstract(ABC, Block):
        pass

    def typed():
        model = Net()
        model.blocks = nn.ModuleList(cls() for cls in (Typed, TypedLast, Abstract) * 2)
        return model

    def functional(self, batch, index):
        slope = torch.func.grad(lambda x: self.blocks[0](x).sin().sum())(self.embed(batch[0]))
        return self.loss(batch) + 0.1 * slope.square().mean()

    def body():
        like_ddp(device, typed)
        like_ddp(device, lambda: patched(training_step=functional))
        with torch.inference_mode():
            hsdp(device).test(model := outside, loader(batches(1)), verbose=False)
        return fit(hsdp(device), model)

    outside = Net()
    assert_close(run(body, 2)[0], alone(device, Net()))


def test_a_loss_may_pass_through_a_model_that_an_earlier_run_has_sharded(device):
    def story(make, train):
        train(make(), judge := Net(1))
        judge.requires_grad_(False)

        def step(self, batch, index):
            return judge.to(self.device).blocks[0](self.features(batch[0])).square().mean()

        return train(make(), patched(training_step=step))

    found = run(lambda: story(lambda: hsdp(device), fit), 2)[0]
    assert_close(found, story(lambda: device, alone))


def test_a_steady_step_sends_as_many_host_messages_whatever_the_number_of_units():
    def body():
        counts, original = [], HostGroup.maximum

        def counted(*args):
            counts[-1:] = [count + 1 for count in counts[-1:]]
            return original(*args)

        HostGroup.maximum, found = counted, []
        for blocks in (3, 12):
            model = patched(on_train_batch_start=lambda *_: counts.append(0))
            model.blocks = nn.ModuleList(Block() for _ in range(blocks))
            fit(hsdp("cpu"), model, 8)
            found.append(counts[-2])
        return found

    few, many = run(body, 2)[0]
    assert few == many <= 8


def skips_a_unit(self, batch, index):
    return self.blocks[rank() if index > 5 else 0](self.embed(batch[0])).sum()


def edits_on_one_rank(self, *_):
    if rank() == 0:
        self.head.bias.data.zero_()


def edits_a_slice_on_one_rank(self, *_):
    if rank() == 1:
        self.head.bias.data[0] = 5


def keeps_its_part(self):
    self.part = self.head.bias.detach().to_local()


def edits_its_part(self, batch, index):
    self.part.fill_(1)
    return self.loss(batch)


def assigns_data(self):
    self.kept = torch.zeros(11)
    self.head.bias.data = self.kept


def edits_what_it_has_assigned(self, *_):
    self.kept.add_(1)


def ties_data(self):
    self.blocks[0].up.weight.data = self.blocks[1].up.weight.data


def optimizes_one_flat_tensor(self):
    flat = nn.Parameter(torch.zeros(sum(param.numel() for param in self.parameters())))
    for param, piece in zip(self.parameters(), flat.data.split([p.numel() for p in self.parameters()]), strict=True):
        param.data = piece.view(param.shape)
    return torch.optim.SGD([flat], 0.1)


def edits_the_gradient_that_it_has_assigned(self, optimizer):
    self.head.bias.grad = gradient = torch.ones(11)
    gradient.neg_()


def steps_between_forward_and_backward(part):
    def training_step(self, batch, index):
        for loss in [self.loss(batch), self.loss(batch)]:
            self.manual_backward(loss)
            self.optimizers().step()

    return patched(
        automatic_optimization=False,
        training_step=training_step,
        configure_optimizers=lambda self: torch.optim.SGD(self.get_submodule(part).parameters(), 0.1),
    )


def sparse():
    (model := Net()).embed.sparse = True
    return model


class EditsRows(torch.optim.SGD):
    def step(self, closure):
        closure()
        self.param_groups[0]["params"][0].data[:2].zero_()


def test_an_optimizer_that_edits_rows_gets_whole_tensors():
    def build():
        return patched(configure_optimizers=lambda self: EditsRows(self.parameters()))

    assert_close(run(lambda: fit(hsdp("cpu"), build()), 2)[0], alone("cpu", build()))


REFUSED = {
    "rows in an optimizer": (
        lambda: patched(configure_optimizers=lambda self: EditsRows(self.parameters())),
        "this edit would be lost",
    ),
    "skipped unit": (lambda: patched(training_step=skips_a_unit), "rank 1 skipped `blocks.0`.*find_unused_parameters"),
    "one rank's edit": (lambda: patched(on_train_batch_end=edits_on_one_rank), "rank 0: runs `zero_.*head.bias"),
    "one rank's slice": (
        lambda: patched(on_train_batch_end=edits_a_slice_on_one_rank),
        "rank 1: changes a slice of `head",
    ),
    "another shape": (
        lambda: patched(on_train_start=lambda self: setattr(self.head.bias, "data", torch.zeros(12))),
        r"`head.bias` must keep its shape and dtype, \(11,\)",
    ),
    "new parameter": (
        lambda: patched(on_train_start=lambda self: setattr(self.head, "bias", nn.Parameter(torch.zeros(11)))),
        "`head.bias` is sharded, so it cannot be replaced",
    ),
    "pruning": (
        lambda: patched(
            configure_callbacks=lambda self: ModelPruning(
                "l1_unstructured", use_global_unstructured=False, use_lottery_ticket_hypothesis=False
            )
        ),
        "weight` is sharded.*ModelPruning",
    ),
    "untraced edit": (
        lambda: patched(on_train_start=keeps_its_part, training_step=edits_its_part),
        "changed during a forward.*`head.bias`",
    ),
    "an edit of assigned data": (
        lambda: patched(on_train_start=assigns_data, on_train_batch_end=edits_what_it_has_assigned),
        "assigned to `head.bias` is changed afterwards",
    ),
    "tied data": (lambda: patched(on_train_start=ties_data), "assigned to `blocks.0.up.weight` is changed afterwards"),
    "flat parameters": (lambda: patched(configure_optimizers=optimizes_one_flat_tensor), "is changed afterwards"),
    "an edit of an assigned gradient": (
        lambda: patched(on_before_optimizer_step=edits_the_gradient_that_it_has_assigned),
        "assigned to the gradient of `head.bias` is changed afterwards",
    ),
    "a unit's step before a backward": (lambda: steps_between_forward_and_backward("blocks"), "inplace operation"),
    "the root's step before a backward": (lambda: steps_between_forward_and_backward("head"), "inplace operation"),
    "graph of gradients": (
        lambda: patched(backward=lambda self, loss: loss.backward(create_graph=True)),
        "create_graph=True.*unit `blocks.2`",
    ),
    "sparse": (sparse, "Sparse gradients .* embed would make them"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_work_is_a_prompt_error_on_every_rank(case):
    def body():
        build, message = REFUSED[case]
        with pytest.raises((RuntimeError, ValueError), match=message):
            fit(hsdp("cpu", 2, {"optimizer_layout": "shards"}), build(), 8)

    run(body, 2)


def test_a_default_device_does_not_keep_units_unsharded():
    def body():
        expected = fit(hsdp("cpu"), Net(), 2)
        with warnings.catch_warnings(), torch.device("cpu"):
            warnings.filterwarnings("error", "These units are used outside")
            assert_close(fit(hsdp("cpu"), Net(), 2), expected)

    run(body, 2)
