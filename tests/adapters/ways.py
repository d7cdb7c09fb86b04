"""The same training run through each way in: either Trainer, and Fabric."""

import importlib

import lightning as L
import torch
from torch.nn import functional as F

from lightning_hsdp.fabric import HSDPPrecision
from lightning_hsdp.fabric import HSDPStrategy as FabricStrategy
from tests.support import QUIET, AnyNet, Net, batches, loader, placement, weights, world

WAYS = ("lightning.pytorch", "pytorch_lightning", "fabric")


def fabric_for(device, shard_size=None, options=None, precision=None, ddp=False):
    if ddp:
        strategy = L.fabric.strategies.DDPStrategy(find_unused_parameters=True, **placement(device))
        if device == "sim":  # Given device ids, Fabric makes a CUDA stream.
            strategy._determine_ddp_device_ids = lambda: None
            strategy._setup_distributed = strategy._set_world_ranks  # A run of ours has made the group.
    else:
        strategy = FabricStrategy(shard_size or min(2, world()), **placement(device), **(options or {}))
    # On CPU, Fabric would turn 16-mixed into bf16-mixed.
    given = {"plugins": HSDPPrecision(precision)} if precision == "16-mixed" else {"precision": precision}
    fabric = L.Fabric(strategy=strategy, devices="auto" if device == "cuda" else world(), **given)
    fabric.launch()
    return fabric


def loss_of(fabric, model, batch):
    x, y = fabric.to_device(batch)
    return F.cross_entropy(model(x), y)


def train(way, device, shard_size, model, options, arguments, epochs=1, count=5, save=None, resume=None, on_step=None):
    """The weights after some epochs. ``save`` gets a checkpoint after each, and ``arguments`` are the Trainer's."""
    run = _with_fabric if way == "fabric" else _with_trainer
    return run(way, device, shard_size, model, options, arguments, epochs, count, save, resume, on_step or (lambda: 0))


def trainer_parts(way):
    """The Lightning package, ours that goes with it, and the test model."""
    lightning = importlib.import_module(way)
    ours = importlib.import_module("lightning_hsdp" + ".pytorch_lightning" * (way == "pytorch_lightning"))
    return lightning, ours, type("Net", (AnyNet, lightning.LightningModule), {})


def _with_trainer(way, device, shard_size, model, options, arguments, epochs, count, save, resume, on_step):
    lightning, ours, net = trainer_parts(way)

    class Hooks(lightning.Callback):
        def on_train_batch_end(self, *_):
            on_step()

    place, callbacks = placement(device), [Hooks()]
    if "accelerator" in place:
        place["accelerator"] = type("Own", (type(place["accelerator"]), lightning.accelerators.Accelerator), {})()
    if save:
        callbacks.append(
            lightning.callbacks.ModelCheckpoint(".", save.removesuffix(".ckpt"), enable_version_counter=False)
        )
    trainer = lightning.Trainer(
        strategy=ours.HSDPStrategy(shard_size, **place, **options),
        max_epochs=epochs,
        callbacks=callbacks,
        enable_checkpointing=bool(save),
        use_distributed_sampler=False,
        **QUIET,
        **arguments,
    )
    trainer.fit(module := net(**model), loader(batches(count)), ckpt_path=resume)
    return weights(module)


def _with_fabric(way, device, shard_size, model, options, arguments, epochs, count, save, resume, on_step):
    fabric, module = fabric_for(device, shard_size, options, arguments.get("precision")), Net(**model)
    made = module.configure_optimizers()  # Before the set-up, as scripts for DDP do.
    schedulers = {"scheduler": made["lr_scheduler"]["scheduler"]} if isinstance(made, dict) else {}
    wrapped, optimizer = fabric.setup(module, made["optimizer"] if schedulers else made)
    state = {"model": wrapped, "optimizer": optimizer, "epoch": 0, "random": None, **schedulers}
    generator = torch.random if device == "cpu" else torch.get_device_module(device)
    if resume:
        fabric.load(resume, state)
        generator.set_rng_state(state["random"])
    window, clip = arguments.get("accumulate_grad_batches", 1), arguments.get("gradient_clip_val")
    while state["epoch"] < epochs:
        for index, batch in enumerate(batches(count), start=1):
            is_step = index % window == 0 or index == count
            with fabric.no_backward_sync(wrapped, not is_step):
                fabric.backward(loss_of(fabric, wrapped, batch) / window)
            if is_step:
                if clip:
                    kind = "clip_val" if arguments.get("gradient_clip_algorithm") == "value" else "max_norm"
                    fabric.clip_gradients(wrapped, optimizer, **{kind: clip}, error_if_nonfinite=False)
                optimizer.step()
                optimizer.zero_grad()
                for scheduler in schedulers.values():
                    scheduler.step()
            on_step()
        state.update(epoch=state["epoch"] + 1, random=generator.get_rng_state())
        if save:
            fabric.save(save, state)
    fabric.strategy.finish_round()
    fabric.strategy.wait_for_saves()
    return weights(module)
