"""Scripts that import `pytorch_lightning` get classes of its own."""

import json
import pickle

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
import yaml
from jsonargparse import ArgumentParser

import lightning_hsdp
import lightning_hsdp.callbacks
from lightning_hsdp import pytorch_lightning as ours
from lightning_hsdp.cli.main import main
from lightning_hsdp.cli.models import instantiate
from tests.ranks import command, run
from tests.support import QUIET, AnyNet, Net, assert_equal, batches, fit, hsdp, loader, weights


class OldNet(AnyNet, pl.LightningModule):
    pass


@pytest.mark.parametrize(
    "imports",
    [
        "import lightning_hsdp; assert 'pytorch_lightning' not in sys.modules; import pytorch_lightning as pl",
        "import pytorch_lightning as pl; import lightning_hsdp",
        "from lightning_hsdp.pytorch_lightning.callbacks import EMA; import pytorch_lightning as pl",
    ],
)
@pytest.mark.slow
def test_the_name_works_in_any_order_of_imports(imports):
    code = f"import sys; {imports}; print('made', type(pl.Trainer(strategy='hsdp', accelerator='cpu').strategy))"
    assert "made <class 'lightning_hsdp.pytorch_lightning.strategy.HSDPStrategy'>" in command("-c", code)


MIXED = [
    lambda: pl.Trainer(strategy=lightning_hsdp.HSDPStrategy()),
    lambda: L.Trainer(strategy=ours.HSDPStrategy()),
    lambda: L.Fabric(strategy=lightning_hsdp.HSDPStrategy()),
    lambda: L.Trainer(strategy=lightning_hsdp.fabric.HSDPStrategy()),
    lambda: pl.Trainer(strategy="hsdp", callbacks=lightning_hsdp.callbacks.EMA()),
    lambda: L.Trainer(strategy="hsdp", callbacks=[ours.Monitor()]),
    lambda: pl.Trainer(strategy="hsdp", plugins=[lightning_hsdp.HSDPPrecision()]),
    lambda: lightning_hsdp.load_from_checkpoint(OldNet, "any.ckpt"),
]


@pytest.mark.parametrize("mix", range(len(MIXED)))
def test_mixing_packages_names_the_right_import(mix):
    errors = (ValueError, TypeError, pl.utilities.exceptions.MisconfigurationException)
    with pytest.raises(errors, match="from `lightning_hsdp.pytorch_lightning` for `pytorch_lightning`"):
        MIXED[mix]()


def test_yaml_and_pickles_name_the_class_for_this_package():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=pl.strategies.Strategy)
    text = (
        "strategy: {class_path: lightning_hsdp.pytorch_lightning.HSDPStrategy, init_args: {replica_sync: {every: 5}}}"
    )
    saved = yaml.safe_load(parser.dump(parser.parse_string(text)))
    strategy = pickle.loads(pickle.dumps(instantiate(parser, parser.parse_object(saved)).strategy))
    assert type(strategy) is ours.HSDPStrategy and strategy.settings.sharding.replica_sync == ours.DiLoCo(5)


def test_plan_recommends_the_class_for_this_package(capsys):
    assert main(["plan", f"{__name__}.OldNet", "--devices=2", "--memory=1GB", "--json"]) == 0
    assert "lightning_hsdp.pytorch_lightning.HSDPStrategy" in json.loads(capsys.readouterr().out)["yaml"]


def test_callbacks_and_checkpoints_carry_over_from_the_other_package():
    def body():
        def new(epochs):
            saving = L.pytorch.callbacks.ModelCheckpoint("run", save_last=True, enable_version_counter=False)
            return fit(hsdp("cpu", max_epochs=epochs, callbacks=[lightning_hsdp.callbacks.EMA(0.5), saving]), Net())

        expected, _ = new(2), new(1)
        callbacks = [ours.EMA(0.5), ours.Monitor(1, 1), pl.callbacks.ModelCheckpoint("run", save_last=True)]
        arguments = {"max_epochs": 2, "use_distributed_sampler": False, "callbacks": callbacks, **QUIET}
        trainer, model = pl.Trainer(strategy="hsdp", accelerator="cpu", devices=2, **arguments), OldNet(seed=9)
        trainer.fit(model, loader(batches()), ckpt_path="last")
        assert_equal(weights(model), expected)
        assert type(model.head.weight) is torch.nn.Parameter and "hsdp/step_time" in trainer.callback_metrics
        assert type(ours.load_from_checkpoint(OldNet, "run/last.ckpt")) is OldNet

    run(body, 2)
