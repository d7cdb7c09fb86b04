"""What the adapters change in Lightning and in the process has an owner and an end."""

import copy
import gc
import os
import pickle
import sys
import threading
from unittest import mock

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from lightning.pytorch.core import saving
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.callback_connector import _CallbackConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lightning_hsdp import DiLoCo, HSDPStrategy, read_checkpoint
from lightning_hsdp.callbacks import EMA, Monitor
from lightning_hsdp.engine.protocol.barriers import Barriers
from tests.adapters.test_fabric import Plain, sgd, steps
from tests.adapters.ways import fabric_for, loss_of
from tests.ranks import run, run_fresh
from tests.support import QUIET, Net, alone, assert_close, assert_equal, batches, fit, hsdp, rank, weights


def patched_in_lightning():
    attributes = [
        saving._load_state,
        _AcceleratorConnector._check_and_init_precision,
        _CallbackConnector.on_trainer_init,
        _CheckpointConnector._parse_ckpt_path,
        _CheckpointConnector._hpc_resume_path.fget,
    ]
    return sum(
        "lightning_hsdp" in getattr(getattr(each, "__code__", None), "co_filename", "lightning_hsdp")
        for each in attributes
    )


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, None], ids=["copy", "deepcopy", "pickle"])
def test_lightning_is_patched_only_while_a_strategy_or_a_copy_of_it_exists(duplicate):
    def body():
        assert patched_in_lightning() == 0
        strategy = HSDPStrategy()
        assert patched_in_lightning() == 4
        other = (duplicate or pickle.dumps)(strategy)
        del strategy
        if duplicate is None:
            assert patched_in_lightning() == 0
            other = pickle.loads(other)
        trainer = L.Trainer(strategy=other, accelerator="cpu", precision="64-true", **QUIET)
        assert trainer.precision == "64-true"  # `FSDPPrecision` would refuse it.
        del trainer, other
        gc.collect()
        assert patched_in_lightning() == 0

    run_fresh(body, 1)


def test_a_callback_for_the_other_package_is_refused_under_any_strategy():
    def body():
        for make in (EMA, lambda: pickle.loads(pickle.dumps(Monitor()))):
            gc.collect()
            assert patched_in_lightning() == 0
            with pytest.raises(TypeError, match="is for another Lightning package"):
                pl.Trainer(accelerator="cpu", callbacks=[make()])

    run_fresh(body, 1)


def test_a_checkpoint_that_is_loaded_under_fabrics_empty_init_keeps_its_weights():
    def body():
        saved = BoringModel().state_dict()
        torch.save({"state_dict": saved, "pytorch-lightning_version": L.__version__}, "boring.ckpt")
        with fabric_for("cpu").init_module(empty_init=True):
            loaded = BoringModel.load_from_checkpoint("boring.ckpt", map_location="cpu")
        assert_equal(loaded.state_dict(), saved)

    run(body, 1)


def process_hooks():
    return [
        sys.excepthook,
        os._exit,
        len(threading._threading_atexits),
        list(_global_optimizer_pre_hooks),
        _FabricModule.zero_grad,
        _FabricModule._register_backward_hook,
        vars(_FabricOptimizer).get("zero_grad"),
    ]


def test_fabrics_teardown_ends_the_run_and_the_script_can_go_on():
    def body():
        fabric_for("cpu").strategy.teardown()  # Its imports may register exit functions of their own.
        before = process_hooks()
        fabric = fabric_for("cpu", options={"async_save": True})
        assert all(now != then for now, then in zip(process_hooks(), before, strict=True))
        module = Net()
        model, optimizer = fabric.setup(module, sgd(module))
        trained = steps(fabric, model, optimizer, 2)
        fabric.strategy.teardown()
        fabric.strategy.teardown()
        assert process_hooks() == before

        batch = batches(1)[0]
        with torch.no_grad():
            assert loss_of(fabric, model, batch).isfinite()
        assert fabric.all_reduce(torch.ones(()), reduce_op="sum") == 2
        assert_equal(fabric.strategy.full_state_dict(model), trained)
        fabric.save("after.ckpt", {"model": model})
        fabric.barrier()
        assert read_checkpoint("after.ckpt")
        for train in (lambda: loss_of(fabric, model, batch), optimizer.step, lambda: fabric.setup(Net())):
            with pytest.raises(RuntimeError, match="has ended this run"):
                train()

        fabric.launch()
        model, optimizer = fabric.setup(module, sgd(module))
        return steps(fabric, model, optimizer, 2)

    def twice():
        module = Plain()
        alone("cpu", module, 2)
        return alone("cpu", module, 2)

    assert_close(run_fresh(body, 2)[0], twice())


def test_a_teardown_leaves_another_fabric_running_and_one_in_an_exception_keeps_the_hooks():
    def body():
        first = fabric_for("cpu")
        second = fabric_for("cpu")
        module = Net()
        model, optimizer = second.setup(module, sgd(module))
        first.strategy.teardown()
        try:
            raise ZeroDivisionError
        except ZeroDivisionError:
            second.strategy.teardown()
        steps(second, model, optimizer, 2)
        if second.global_rank == 0:  # The other rank serves this all-gather only while the run lasts.
            module.head.weight.tolist()
        second.barrier()
        with pytest.raises(RuntimeError, match="must go through Fabric"):
            optimizer.optimizer.step()
        return weights(model)

    assert_close(run(body, 2)[0], alone("cpu", Plain(), 2))


def test_a_fabric_run_goes_on_after_a_trainer_has_run_on_the_same_ranks():
    def body():
        fabric = fabric_for("cpu", 2)
        module = Plain()
        model, optimizer = fabric.setup(module, sgd(module))
        fit(hsdp("cpu", 2), Net(), 1)
        steps(fabric, model, optimizer, 1)
        with pytest.raises(RuntimeError, match="Every rank must make the same changes"), torch.no_grad():
            module.head.weight.mul_(rank() + 2)

    run_fresh(body, 2)


def test_a_model_without_an_optimizer_does_not_prolong_the_warm_up_of_delayed_rounds():
    def body():
        fabric = fabric_for("cpu", 1, {"replica_sync": DiLoCo(100, delay=2, warmup=1)})
        module = Plain()
        teacher = fabric.setup(Plain().requires_grad_(False))
        model, optimizer = fabric.setup(module, sgd(module))
        steps(fabric, model, optimizer, 2)
        with mock.patch.object(Barriers, "wait_for_all", side_effect=AssertionError("The replicas wait.")):
            for batch in batches(2):
                fabric.backward(loss_of(fabric, model, batch))
                optimizer.step()
        del teacher

    run(body, 2)


def test_one_rank_may_read_a_weight_in_the_hooks_of_a_resume(tmp_path):
    class Reading(Net):
        def on_fit_start(self):
            if self.is_reading:
                self.norms.append(self.head.weight.detach().full_tensor().norm())

        def on_load_checkpoint(self, checkpoint):
            self.on_fit_start()

    def body():
        model = Reading(optimizer="adamw")
        model.is_reading = False
        model.norms = []
        options = {"unshard_after_run": False, "timeout": 30}
        expected = fit(trainer := hsdp("cpu", 2, options), model, 1)["head.weight"].norm()
        trainer.save_checkpoint(tmp_path / "saved.ckpt")
        model.is_reading = rank() == 0
        fit(hsdp("cpu", 2, options, max_epochs=2), model, 1, ckpt_path=tmp_path / "saved.ckpt")
        assert_close(model.norms, [expected] * 2 * model.is_reading)

    run(body, 2)
