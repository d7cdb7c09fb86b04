"""What a script for DDP gives to its strategy: a name, or the arguments of `DDPStrategy`."""

import inspect
import warnings
from contextlib import contextmanager

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lightning_hsdp
from lightning_hsdp import HSDPStrategy
from lightning_hsdp.config.ddp import DDPArguments
from tests.adapters.ways import fabric_for, loss_of
from tests.ranks import run
from tests.support import Net, assert_close, batches, fit, hsdp, loader, placement, rank, trainer_for, weights

STRATEGIES = [HSDPStrategy, lightning_hsdp.fabric.HSDPStrategy]


@contextmanager
def as_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.mark.parametrize("way_in", [L.Trainer, pl.Trainer, L.Fabric])
def test_the_name_with_unused_parameters_is_registered(way_in):
    strategy = way_in(strategy="hsdp_find_unused_parameters_true", accelerator="cpu", devices=2).strategy
    assert type(strategy).__name__ == "HSDPStrategy" and strategy.settings.sharding.find_unused_parameters
    strategy = way_in(strategy="hsdp_find_unused_parameters_false", accelerator="cpu", devices=2).strategy
    assert type(strategy).__name__ == "HSDPStrategy" and not strategy.settings.sharding.find_unused_parameters


@pytest.mark.quick
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_argument_of_ddp_takes_effect_or_says_that_it_does_not(strategy):
    theirs = inspect.signature(DDPStrategy).parameters | inspect.signature(DistributedDataParallel).parameters
    names = theirs.keys() - inspect.signature(HSDPStrategy).parameters.keys() - {"module", "kwargs"}
    assert names <= DDPArguments.__annotations__.keys()
    with as_errors():
        assert strategy(**{name: theirs[name].default for name in names}).settings == strategy().settings
    for name in names:
        value = False if name in ("init_sync", "broadcast_buffers", "forward_sync_buffers") else 1
        try:
            with as_errors():
                assert strategy(**{name: value}).settings != strategy().settings
        except (UserWarning, ValueError) as said:
            assert str(said).startswith((f"`{name}` is not needed", f"`{name}` must be left out"))
    with pytest.raises(TypeError, match="unexpected keyword argument 'shard_sise'"):
        strategy(shard_sise=2)
    with pytest.raises(ValueError, match="`broadcast_buffers` must be True or False"):
        strategy(broadcast_buffers="no")


class Centered(Net):
    """Its buffers start apart on the ranks, and follow their batches."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(7)
        self.register_buffer("center", torch.full((7,), 0.1 * rank()))

    def features(self, x):
        x = super().features(x)
        if self.training:
            self.center.lerp_(x.detach().mean(0), 0.5)
        return self.norm(x - self.center.clone()) + self.center.clone()


@pytest.mark.parametrize("argument", ["broadcast_buffers", "forward_sync_buffers"])
def test_ranks_keep_their_own_buffers_if_asked_to(device, argument):
    if argument not in inspect.signature(DistributedDataParallel).parameters:
        pytest.skip("This torch's DDP does not have it.")

    def story(trainer):
        trained = fit(trainer, model := Centered(), 3)
        return trained, trainer.test(model, loader(batches(1)), verbose=False), weights(model)

    def with_fabric():
        fabric, model = fabric_for(device, 2, {argument: False}), Centered()
        wrapped, optimizer = fabric.setup(model, model.configure_optimizers())
        for batch in batches(3):
            fabric.backward(loss_of(fabric, wrapped, batch))
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    def body():
        reference = DDPStrategy(**{argument: False}, **placement(device))
        if device == "sim":  # Given device ids, Lightning makes a CUDA stream.
            reference.determine_ddp_device_ids = lambda: None
        found, expected = story(hsdp(device, 2, {argument: False})), story(trainer_for(reference))
        assert_close((found, with_fabric()), (expected, expected[0]))
        return found[0]["center"]

    first, second = run(body, 2)
    assert not first.equal(second)


def test_tensors_that_ddp_was_asked_to_ignore_are_refused():
    def body():
        model = Net()
        model._ddp_params_and_buffers_to_ignore = ["head.bias"]
        with pytest.raises(ValueError, match="asks DDP to leave each rank its own head.bias"):
            fit(hsdp("cpu"), model, 1)

    run(body, 2)
