"""An untested version of Lightning must pass a self-check of what the adapters assume."""

import importlib
import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from lightning_hsdp import lightning_check
from lightning_hsdp.fabric import names as fabric_names
from lightning_hsdp.trainer import names
from tests.adapters.ways import WAYS, fabric_for, train
from tests.ranks import run, run_fresh
from tests.support import Net, fit, hsdp

ADAPTERS = {
    "lightning.pytorch": "lightning_hsdp.trainer",
    "pytorch_lightning": "lightning_hsdp.pytorch_lightning.trainer",
    "fabric": "lightning_hsdp.fabric",
}


def changed(target, change):
    """Make a method of Lightning into ``change(original, ...)``, with its old signature."""
    owner, _, name = target.rpartition(".")
    module, _, cls = owner.rpartition(".")
    original = getattr(getattr(importlib.import_module(module), cls), name)
    return mock.patch(target, autospec=True, side_effect=lambda *args, **kwargs: change(original, *args, **kwargs))


def bypassing(method):
    """The original then calls the class's method, and so misses a patch on the instance."""

    def change(original, self, *args, **kwargs):
        with lightning_check.replaced(self, method, getattr(type(self), method).__get__(self)):
            return original(self, *args, **kwargs)

    return change


def then_teardown(original, fabric, *args):
    original(fabric, *args)
    fabric.strategy.teardown()


def breaks_of_a_trainer(pl):
    """Changes that keep every name, by words of the assumption that each breaks."""
    return {
        "have the parameters": mock.patch(f"{pl}.strategies.FSDPStrategy.barrier", lambda self, name, group: None),
        "stores its outputs": changed(f"{pl}.loops._EvaluationLoop.run", bypassing("_store_dataloader_outputs")),
        "before each batch is fetched": changed(
            f"{pl}.loops._TrainingEpochLoop.advance",
            lambda original, loop, fetcher: mock.patch("torch.distributed.is_available", lambda: False)(original)(
                loop, fetcher
            ),
        ),
        "in the order that our barriers need": changed(f"{pl}.loops._FitLoop.run", bypassing("on_advance_end")),
        "connects, loads, sets up": mock.patch(f"{pl}.strategies.Strategy.restore_checkpoint_after_setup", True),
        "skips the step": mock.patch(
            f"{pl}.callbacks.ModelCheckpoint._should_skip_saving_checkpoint", lambda *_: False
        ),
        "attributes that we write": mock.patch(f"{pl}.LightningModule.device_mesh", None),
    }


def breaks_of_fabric():
    return {
        "have the parameters": mock.patch("lightning.fabric.wrappers._FabricModule.zero_grad", lambda self: None),
        "never calls the strategy's `teardown`": changed("lightning.fabric.Fabric.launch", then_teardown),
        "go through the strategy": mock.patch(
            "lightning.fabric.wrappers._FabricOptimizer.step", lambda self: self.optimizer.step()
        ),
        "attributes that we write": mock.patch("lightning.fabric.strategies.DDPStrategy.process_group_backend", "gloo"),
    }


@pytest.mark.parametrize("way", WAYS)
def test_each_assumption_holds_until_it_is_broken(way):
    def body():
        assumptions = f"{ADAPTERS[way]}.assumptions"
        assert lightning_check.failures_of(assumptions) == []
        breaks = breaks_of_fabric() if way == "fabric" else breaks_of_a_trainer(way)
        for words, change in breaks.items():
            with change:
                failures = lightning_check.failures_of(assumptions)
            assert any(words in failure for failure in failures), (words, failures)

    run_fresh(body, 1)


def test_a_tested_version_runs_no_check():
    def body():
        with mock.patch.object(lightning_check, "_failures_in_subprocess") as check:
            fit(hsdp("cpu"), Net(), 1)
            fabric_for("cpu")
        check.assert_not_called()

    run(body, 2)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_an_untested_version_that_passes_is_checked_once_and_gets_one_warning(way):
    def body():
        adapter = importlib.import_module(f"{ADAPTERS[way]}.names")
        adapter.__version__ = "9.1.0"
        with (
            mock.patch("subprocess.run", wraps=subprocess.run) as started,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            before = torch.get_rng_state().tolist(), signal.getsignal(signal.SIGTERM), dict(os.environ), os.listdir()
            adapter.check_version()
            assert before == (
                torch.get_rng_state().tolist(),
                signal.getsignal(signal.SIGTERM),
                dict(os.environ),
                os.listdir(),
            )
            train(way, "cpu", 1, {}, {}, {}, count=1)
        assert sum("write_report" in str(call) for call in started.call_args_list) == 1
        assert sum("Lightning 9.1.0 is untested" in str(each.message) for each in warned) == 1

    run_fresh(body, 1)


BROKEN_INSTALLATION = """
import lightning
lightning.LightningModule.device_mesh = None
lightning.fabric.strategies.DDPStrategy.process_group_backend = "gloo"
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", ["lightning.pytorch", "fabric"])
def test_an_untested_version_that_fails_is_refused_on_every_rank(way, tmp_path):
    Path(tmp_path, "sitecustomize.py").write_text(BROKEN_INSTALLATION)

    def body():
        sys.path.insert(0, str(tmp_path))
        names.__version__ = "9.1.0"
        fabric_names.__version__ = "9.1.0"
        message = r"(?s)Lightning 9.1.0 has failed the self-check.*attributes that we write.*tested with Lightning 2.6"
        for _ in range(2):
            with pytest.raises(RuntimeError, match=message):
                train(way, "cpu", 2, {}, {}, {}, count=1)
        assert not torch.distributed.is_initialized()

    run_fresh(body, 2)
