"""The layout is chosen by what an optimizer does, and never by its name."""

import random
from functools import partial

import numpy as np
import pytest
import torch

from lightning_hsdp import HSDPStrategy
from lightning_hsdp.engine.optimizers.choosing import choose
from lightning_hsdp.engine.optimizers.trial import try_out
from tests.optimizers.support import ByRows, Tuned, across_meshes, assert_matches, in_one_process
from tests.ranks import launch, run
from tests.support import assert_equal, fit, hsdp, rank, weights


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
