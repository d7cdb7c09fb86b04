"""Only an exact class of the table, with options that have been tested, gets a fast layout."""

import importlib
import inspect
import re
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_hsdp import DiLoCo, HSDPStrategy
from lightning_hsdp.optim import known, owners
from lightning_hsdp.optim.costs import Costs
from tests.optimizers.support import STEPS, ByRows, Tuned, across_meshes, assert_matches, in_one_process, layouts_in
from tests.ranks import ROOT, launch, run
from tests.support import fit, hsdp, logged, rank

MODULES = {
    "torchao": "torchao.optim",
    "bitsandbytes": "bitsandbytes.optim",
    "transformers": "transformers.optimization",
    "timm": "timm.optim",
    "pytorch_optimizer": "pytorch_optimizer",
}
# For the options that cannot simply be switched or halved.
OTHER_VALUES = {
    "adjust_lr_fn": "original",
    "algo": "adamuon",
    "args": None,
    "beta1": 0.5,
    "conv_mode": "batched",
    "lr": 0.02,
    "max_precondition_dim": 20,
    "ns_coefficients": "original",
    "ns_coeffs": "quintic",
    "shampoo_beta": 0.5,
    "weight_decay": 0.1,
}
NEEDED_WITH = {("transformers", "lr"): {"relative_step": False}, ("transformers", "relative_step"): {"lr": 0.01}}


def other_value(name, default):
    if name in OTHER_VALUES:
        return OTHER_VALUES[name]
    if isinstance(default, tuple):
        return tuple(each / 2 for each in default)
    return not default if isinstance(default, bool) else default + 1 if isinstance(default, int) else default / 2 + 0.01


def trained(cls, options, together):
    """Three steps on gradients of very different sizes, with one optimizer for all tensors or one for each."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(64, 64), (64, 64), (6, 4, 3, 2), (128, 32)]
    params = [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]
    groups = [params] if together else [[param] for param in params]
    optimizers = [cls([{"params": group, "use_muon": True}], **options) for group in groups]
    for _ in range(3):
        for param, scale in zip(params, (1e3, 1, 1e-2, 10), strict=True):
            param.grad = scale * torch.randn(param.shape, generator=generator)
        given = [param.grad.clone() for param in params]
        for optimizer in optimizers:
            optimizer.step()
    row = known.TABLE[known.name_of(cls)]
    assert row.edits_gradients or all(param.grad.equal(grad) for param, grad in zip(params, given, strict=True))
    return params, optimizers[0]


@pytest.mark.parametrize(("package", "name"), [key for key in known.TABLE if key[0] in MODULES and key[0] != "torchao"])
@pytest.mark.slow
def test_each_option_of_the_table_leaves_the_parameters_apart(package, name):
    cls, row = getattr(pytest.importorskip(MODULES[package]), name), known.TABLE[package, name]
    defaults = {key: each.default for key, each in inspect.signature(cls).parameters.items()}
    for option in [None, *(key for key in f"{known.USUAL_OPTIONS} {row.options}".split() if key in defaults)]:
        options = {option: other_value(option, defaults[option])} if option else {}
        options |= NEEDED_WITH.get((package, option), {})
        (together, optimizer), (apart, _) = (trained(cls, options, flag) for flag in (True, False))
        assert known.look_up(optimizer) is row, option
        # A kernel in bfloat16 rounds a stack of matrices otherwise than one.
        torch.testing.assert_close(together, apart, rtol=0, atol=1e-3 if name == "Muon" else 0, msg=str(option))


@pytest.mark.quick
def test_the_manual_lists_the_tested_options_of_the_table():
    manual = (ROOT / "docs" / "optimizers.md").read_text()
    usual = re.search(r"options that have been tested:(.*?)and those below", manual, re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", usual)) == set(known.USUAL_OPTIONS.split())

    table = re.search(r"\| Other tested options \|\n.*\n((?:\|.*\n)+)", manual)[1]
    documented = {}
    for row in table.splitlines():
        label, options = row.strip("|").split("|")
        # A row names a library's classes, a class, or both, as in "timm's Muon".
        library, name = re.fullmatch(r"(?:([\w-]+)'s?)? ?(\w*)", label.strip()).groups("")
        package = library.replace("-", "_")
        keys = [key for key in known.TABLE if package in ("", key[0]) and name in ("", key[1])]
        assert keys, label
        documented |= {key: set(re.findall(r"`(\w+)`", options)) for key in keys}
    assert documented == {key: set(row.options.split()) for key, row in known.TABLE.items() if row.options}
    # The manual says that torch's optimizers, and no others, may have any options.
    assert all((row.options is None) == (package == "torch") for (package, _), row in known.TABLE.items())


def test_any_other_class_option_or_step_runs_on_demand():
    lamb, params = importlib.import_module("pytorch_optimizer").Lamb, [nn.Parameter(torch.ones(2, 2))]
    scheduled, replaced = torch.optim.AdamW(params), torch.optim.AdamW(params)
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    replaced.step = lambda closure=None: torch.optim.AdamW.step(replaced, closure)
    helped = torch.optim.Adafactor(params)
    helped._init_group = lambda *args: torch.optim.Adafactor._init_group(helped, *args)
    from_apex = type("FusedAdam", (ByRows,), {"__module__": "apex.optimizers"})
    cases = [
        (scheduled, "shards"),
        (replaced, "on demand"),
        (helped, "on demand"),
        (type("AdamW", (torch.optim.AdamW,), {"__module__": __name__})(params), "on demand"),
        (lamb(params, lr=0.1, weight_decay=0.1), "owners"),
        (lamb(params, pre_norm=True), "on demand"),
        (torch.optim.LBFGS(params), "whole"),
        (type("Mine", (from_apex,), {})(params), "whole"),
    ]
    assert [known.layout_for(optimizer) for optimizer, _ in cases] == [layout for _, layout in cases]


@pytest.mark.parametrize(
    "options",
    [{"accumulate_unsharded": True}, {"cpu_offload": True}, {"replica_sync": "int8"}, {"replica_sync": DiLoCo(2)}],
    ids=str,
)
def test_no_option_of_the_strategy_takes_the_fast_layout_away(options):
    def layouts(cls):
        return across_meshes("cpu", partial(Tuned, lambda module: cls(module.parameters())), [(2, options)] * 2)[1]

    found = run(lambda: [layouts(torch.optim.AdamW), layouts(torch.optim.Adafactor)])[0]
    assert found == [["shards"] * 2, ["owners"] * 2]


def test_an_option_that_is_switched_during_a_run_changes_the_layout(device):
    class Late(Tuned):
        def on_train_batch_start(self, *_):
            self.trainer.optimizers[0].pre_norm = self.global_step >= 2

    lamb = importlib.import_module("pytorch_optimizer").Lamb
    build = partial(Late, lambda module: lamb(module.parameters(), 0.01, max_grad_norm=1.0))
    actual, layouts = run(partial(across_meshes, device, build))[0]
    assert layouts[:2] == ["owners", "demand"]
    assert_matches(actual, in_one_process(device, build), build)


def test_counters_in_the_groups_advance_once_however_many_buckets_there_are(device):
    def body():
        with mock.patch.object(owners, "BUCKET", 1):
            return across_meshes(device, build)[0]

    build = partial(Tuned, lambda module: importlib.import_module("pytorch_optimizer").CAME(module.parameters(), 0.01))
    assert_matches(run(body)[0], in_one_process(device, build), build)


def test_a_step_that_one_rank_has_wrapped_gives_all_the_same_layout():
    def make(module):
        optimizer = torch.optim.AdamW(module.parameters())
        if rank() == 1:
            original = optimizer.step
            optimizer.step = lambda closure: original(closure)
        return optimizer

    def body():
        with logged() as lines:
            return fit(hsdp("cpu", 2, precision="64-true", max_epochs=2), Tuned(make), STEPS), layouts_in(lines)

    actual, layouts = run(body, 2)[0]
    assert layouts == ["demand"]
    assert_matches(actual, in_one_process("cpu", build := partial(Tuned, make)), build)


def test_many_groups_are_measured_once_for_each_shape():
    groups = [
        {"params": [nn.Parameter(torch.ones(4, 4 + n % 2))], "lr": 1 / (n + 1), "name": str(n)} for n in range(3000)
    ]
    costs = Costs(optimizer := torch.optim.Adafactor(groups))
    with mock.patch.object(costs, "_measure", wraps=costs._measure) as measure:
        states = {costs.of(group["params"][0]).state for group in optimizer.param_groups}
    assert states == {32, 36} and measure.call_count == 2


def zero(params):
    return ZeroRedundancyOptimizer(params, torch.optim.Adam, lr=0.01)


@pytest.mark.parametrize(
    ("cls", "layout", "message"),
    [
        (torch.optim.LBFGS, "owners", "LBFGS needs the whole gradient"),
        (torch.optim.LBFGS, "shards", "LBFGS needs the whole gradient"),
        (torch.optim.Adafactor, "shards", "optimizer_layout='owners'"),
        (zero, "auto", "inside ZeroRedundancyOptimizer does not. The strategy shards the optimizer's state itself"),
        (zero, "whole", "give all parameters to a plain Adam"),
    ],
)
def test_what_cannot_work_is_an_error_on_every_rank(cls, layout, message):
    def body():
        fit(hsdp("cpu", 2, {"optimizer_layout": layout}), Tuned(lambda module: cls(module.parameters())))

    job = launch(body, 2)
    assert all(job.codes) and all(message in log for log in job.logs), job


def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match="`optimizer_layout` must be 'auto', 'shards', 'owners' or 'whole'"):
        HSDPStrategy(optimizer_layout="owner")


def test_whole_warns_of_the_memory():
    def body():
        with pytest.warns(UserWarning, match="each rank holds all of its state"):
            fit(hsdp("cpu"), Tuned(lambda module: torch.optim.LBFGS(module.parameters(), max_iter=1)), 1)

    assert launch(body, 2).codes[0] == 0
