"""The layout is chosen by what an optimizer does, and never by its name."""

import itertools
import random
from functools import partial

import numpy as np
import pytest
import torch

from lightning_hsdp import HSDPStrategy
from lightning_hsdp.engine.optimizers.choosing import choose
from lightning_hsdp.engine.optimizers.trial import try_out
from tests.optimizers.support import STEPS, ByRows, Tuned, across_meshes, assert_matches, in_one_process, layouts_in
from tests.ranks import launch, run
from tests.support import assert_equal, fit, hsdp, logged, rank, weights


def total_norm(optimizer):
    return torch.stack([param.grad.norm() for _, param in optimizer.due()]).norm()


class Normalizing(ByRows):
    def scale(self, group, param):
        return 1 / total_norm(self)


class ClippingRarely(ByRows):
    def scale(self, group, param):
        return min(1.0, 500 / total_norm(self).item())


class CouplingLate(ByRows):
    def scale(self, group, param):
        return 1 / total_norm(self) if self.state[param]["step"] > 10_000 else 1.0


class CouplingForAWhile(ByRows):
    def scale(self, group, param):
        return 1 / total_norm(self) if 20 <= self.state[param]["step"] < 1000 else 1.0


class CouplingNowAndThen(ByRows):
    def __init__(self, params):
        super().__init__(params, every=128)

    def scale(self, group, param):
        return 1.0 if self.state[param]["step"] % group["every"] else 1 / total_norm(self)


class SkippingOverflows(ByRows):
    def due(self):
        found = super().due()
        return found if all(param.grad.isfinite().all() for _, param in found) else []


class Counting(ByRows):
    def scale(self, group, param):
        return 1 / len(group["params"])


class Tallying(ByRows):
    updates = 0

    def scale(self, group, param):
        self.updates += 1
        return 1 / self.updates


class ReadingTheLoss(ByRows):
    def scale(self, group, param):
        return self.loss


class CouplingFaintly(ByRows):
    def scale(self, group, param):
        return 1 + 1e-6 * total_norm(self).tanh()


class CouplingItsKind(ByRows):
    def scale(self, group, param):
        return 1 / torch.stack([p.grad for _, p in self.due() if p.shape == param.shape]).norm()


class RoundingByStack(ByRows):
    """As a kernel does that takes all matrices of one shape."""

    def scale(self, group, param):
        return 1 + 1e-3 * sum(other.shape == param.shape for _, other in self.due())


class Switched(ByRows):
    def scale(self, group, param):
        return 1 / total_norm(self) if group.get("normalize") else 1.0


def choice(cls):
    optimizer = cls(Tuned(None).parameters())
    return choose(optimizer, try_out(optimizer, torch.device("cpu")), None)


@pytest.mark.parametrize(
    "cls",
    [
        Normalizing,
        ClippingRarely,
        CouplingLate,
        CouplingForAWhile,
        CouplingNowAndThen,
        CouplingFaintly,
        CouplingItsKind,
        SkippingOverflows,
        Counting,
        Tallying,
        ReadingTheLoss,
    ],
)
def test_an_optimizer_that_couples_its_parameters_in_any_way_runs_whole(cls):
    assert choice(cls) == "whole"


@pytest.mark.parametrize("cls", [ByRows, RoundingByStack])
def test_an_optimizer_that_treats_each_by_itself_runs_on_owners(cls):
    assert choice(cls) == "owners"


def test_a_trial_leaves_no_trace():
    model, calls = Tuned(None), []
    optimizer = NoisyInPython(model.parameters())
    optimizer.register_step_post_hook(lambda *_: calls.append(None))
    before, states = weights(model), (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2])
    assert try_out(optimizer, torch.device("cpu")).draws
    assert states == (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2])
    assert not calls and not optimizer.state and {type(param) for param in model.parameters()} == {torch.nn.Parameter}
    assert_equal(weights(model), before)


class Ramp:
    count = 0

    def __call__(self):
        self.count += 1
        return min(1, self.count / 20)


class Helped(ByRows):
    """Keeps its count in every kind of helper."""

    def __init__(self, params):
        super().__init__(params)
        self.ramp, self.numbers, self.count, calls = Ramp(), itertools.count(1), 0, []
        self.read, self.tally = lambda: self.count, lambda: calls.append(None) or len(calls)
        inner = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], 1.0)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(inner, 0.9)

    def step(self, closure=None):
        self.count += 1
        self.schedule.optimizer.step()
        self.schedule.step()
        self.factor = (
            self.ramp() + (next(self.numbers) + self.read() + self.tally()) / 30 + self.schedule.get_last_lr()[0]
        )
        return super().step(closure)

    def scale(self, group, param):
        return self.factor


class KeepingItsOwnWay(ByRows):
    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            closure()
        for group, param in self.due():
            state = self.state[id(param)]
            param.total, state["sum"] = getattr(param, "total", 1) + param.grad.abs(), state.get("sum", 0) + param.grad
            param -= group["lr"] * state["sum"] / param.total


class CouplingBelowARate(ByRows):
    def scale(self, group, param):
        return 1 / total_norm(self) if group["lr"] < 0.03 else 1.0


class Pairing(ByRows):
    def scale(self, group, param):
        named = dict(zip(group["param_names"], group["params"], strict=True))
        is_down = param is named.get("blocks.1.down.weight") and "blocks.1.up.weight" in named
        return named["blocks.1.up.weight"].grad.norm() if is_down else 1.0


def with_own_step(module):
    optimizer = ByRows(module.parameters())
    original = optimizer.step

    def step(closure=None):
        loss = original(closure)
        optimizer.param_groups[0]["params"][0].data.clamp_(-0.3, 0.3)
        return loss

    optimizer.step = step
    return optimizer


def scheduled(module):
    optimizer = CouplingBelowARate(module.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


@pytest.mark.slow
def test_unusual_optimizers_get_a_layout_that_gives_one_processs_weights(device):
    cases = [
        (lambda module: Helped(module.parameters()), "auto", ["owners"]),
        (lambda module: Helped(module.parameters()), "whole", ["whole"]),
        (lambda module: KeepingItsOwnWay(module.parameters()), "auto", ["whole"]),
        (lambda module: Pairing(module.named_parameters()), "auto", ["whole"]),
        (with_own_step, "auto", ["whole"]),
        (scheduled, "auto", ["owners", "whole"]),
    ]

    def body():
        for make, layout, expected in cases:
            with logged() as lines:
                trainer = hsdp(device, 2, {"optimizer_layout": layout}, precision="64-true", max_epochs=2)
                yield fit(trainer, Tuned(make), STEPS)
            assert layouts_in(lines) == expected or rank()

    for actual, (make, *_) in zip(run(lambda: list(body()), 2)[0], cases, strict=True):
        assert_matches(actual, in_one_process(device, partial(Tuned, make)), partial(Tuned, make))


def test_a_step_after_the_model_is_made_whole_names_the_cure():
    def body():
        fit(trainer := hsdp("cpu", 2, {"unshard_after_run": True}), Tuned(lambda m: ByRows(m.parameters())), 1)
        with pytest.raises(RuntimeError, match="Make a new optimizer"):
            trainer.optimizers[0].step()

    run(body, 2)


def test_a_setting_that_begins_to_couple_them_during_a_run_changes_the_layout(device):
    class Late(Tuned):
        def on_train_batch_start(self, *_):
            self.optimizers().param_groups[0]["normalize"] = self.global_step >= 2

    build = partial(Late, lambda module: Switched(module.parameters(), normalize=False))
    actual, layouts = run(partial(across_meshes, device, build))[0]
    assert layouts[:2] == ["owners", "whole"]
    assert_matches(actual, in_one_process(device, build), build)


@pytest.mark.parametrize(
    ("cls", "layout", "message"),
    [
        (Normalizing, "owners", "but Normalizing couples them"),
        (torch.optim.LBFGS, "owners", "but LBFGS couples them"),
        (torch.optim.LBFGS, "shards", "LBFGS needs the whole gradient"),
        (torch.optim.Adafactor, "shards", "optimizer_layout='owners'"),
    ],
)
def test_a_layout_that_cannot_work_is_an_error_on_every_rank(cls, layout, message):
    def body():
        fit(hsdp("cpu", 2, {"optimizer_layout": layout}), Tuned(lambda module: cls(module.parameters())))

    job = launch(body, 2)
    assert all(job.codes) and all(message in log for log in job.logs), job


def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match="`optimizer_layout` must be 'auto', 'shards', 'owners' or 'whole'"):
        HSDPStrategy(optimizer_layout="owner")


def test_whole_warns_of_the_memory_and_names_the_cause():
    def body():
        with pytest.warns(UserWarning, match="each rank holds all of its state.*couples its parameters"):
            fit(hsdp("cpu"), Tuned(lambda module: Normalizing(module.parameters())), 1)

    assert launch(body, 2).codes[0] == 0


class Noisy(ByRows):
    def scale(self, group, param):
        return torch.rand(param.shape, device=param.device)


class NoisyInPython(Noisy):
    def scale(self, group, param):
        return super().scale(group, param) + random.random() + np.random.rand()


class NoisyElements(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        for param in self.param_groups[0]["params"]:
            param.data.add_(torch.randn_like(param), alpha=0.01 * random.random() * np.random.rand())


@pytest.mark.parametrize(("cls", "layout"), [(Noisy, "owners"), (NoisyInPython, "auto"), (NoisyElements, "auto")])
@pytest.mark.slow
def test_an_optimizer_that_draws_random_numbers_keeps_replicas_equal_and_resumes(device, cls, layout):
    class Reseeding(Tuned):
        def on_train_epoch_start(self):
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(rank() + 4 * self.current_epoch)

    def body():
        build, options = partial(Reseeding, lambda module: cls(module.parameters())), {"optimizer_layout": layout}
        resumed, _ = across_meshes(device, build, [(2, options)] * 2)
        return resumed, fit(hsdp(device, 2, options, max_epochs=2, precision="64-true"), build(), 3)

    (resumed, unbroken), *others = run(body)
    assert_equal(resumed, unbroken)
    for other, _ in others:
        assert_equal(other, resumed)
