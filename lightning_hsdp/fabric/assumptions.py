"""What the adapter assumes of Fabric, as checks on plain Fabrics. `lightning_check.py` runs them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from lightning.fabric import Fabric, seed_everything
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from torch import nn
from torch.optim import SGD
from torch.utils.data import DataLoader

from lightning_hsdp.fabric.names import SIGNATURES
from lightning_hsdp.lightning_check import expect, expect_calls, expect_signatures, replaced


class _Unconnected(DDPStrategy):
    """Like our strategy, it wraps each module in one of its own. It starts no process and makes no process group."""

    def _configure_launcher(self) -> None:
        pass

    def setup_environment(self) -> None:
        pass

    def setup_module(self, module: nn.Module) -> nn.Module:  # type: ignore[override]
        return nn.Sequential(module)


def _fabric() -> Fabric:
    return Fabric(accelerator="cpu", devices=1, strategy=_Unconnected(cluster_environment=LightningEnvironment()))


def _owners(fabric: Fabric) -> dict[str, object]:
    return {"strategy": fabric.strategy, "precision": fabric.strategy.precision, "wrapper": _FabricModule}


def _set_up(fabric: Fabric, module: nn.Module) -> tuple[_FabricModule, _FabricOptimizer]:
    fabric.launch()
    return fabric.setup(module, SGD(module.parameters(), 0.1))


def _signatures() -> None:
    expect_signatures(SIGNATURES)


def _set_up_order() -> None:
    fabric = _fabric()
    calls = "strategy.setup_environment precision.convert_module strategy.module_to_device strategy.setup_module strategy.setup_optimizer"
    with expect_calls(_owners(fabric), calls):
        _set_up(fabric, nn.Linear(1, 1))


def _no_teardown() -> None:
    fabric = _fabric()
    teardowns = []
    with replaced(fabric.strategy, "teardown", lambda: teardowns.append("teardown")):
        fabric.launch(lambda launched: _set_up(launched, nn.Linear(1, 1)))
    expect("Fabric's own calls", teardowns, [])


def _step_order() -> None:
    fabric = _fabric()
    model, optimizer = _set_up(fabric, nn.Linear(1, 1))
    calls = (
        "precision.convert_input inner.forward precision.convert_output wrapper._register_backward_hook"
        " strategy.backward strategy.clip_gradients_norm strategy.optimizer_step optimizer.step"
    )
    with expect_calls(_owners(fabric) | {"inner": model._forward_module, "optimizer": optimizer.optimizer}, calls):
        fabric.backward(model(torch.ones(1)).sum())
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()


def _wrappers() -> None:
    fabric = _fabric()
    module = nn.Linear(1, 1)
    model, optimizer = _set_up(fabric, module)
    expect("the wrapper's module and strategy", (model._original_module, model._strategy), (module, fabric.strategy))
    owners = {"model": _FabricModule, "optimizer": _FabricOptimizer}
    with (
        replaced(_FabricOptimizer, "zero_grad", lambda wrapper: None),
        expect_calls(owners, "model.zero_grad optimizer.zero_grad"),
    ):
        model.zero_grad()
        optimizer.zero_grad()
    # Fabric guards against a plain backward only if the strategy has one of its own.
    with (
        replaced(fabric.strategy, "backward", lambda *_: None),
        replaced(_FabricModule, "_register_backward_hook", lambda wrapper, tensor: tensor),
    ):
        model(torch.ones(1)).sum().backward()


def _written_attributes() -> None:
    written = object()
    for name in ("launcher", "precision", "process_group_backend"):
        strategy = DDPStrategy()
        vars(strategy)[f"_{name}"] = written
        expect(f"`{name}` after a write to `_{name}`", getattr(strategy, name), written)


def _accumulation() -> None:
    seen = []

    class Noting(_BackwardSyncControl):
        def no_backward_sync(self, module: nn.Module, enabled: bool) -> AbstractContextManager[None]:
            seen.append((type(module), enabled))
            return nullcontext()

    fabric = _fabric()
    fabric.strategy._backward_sync_control = Noting()
    model, _ = _set_up(fabric, nn.Linear(1, 1))
    with fabric.no_backward_sync(model):
        expect("what the control is given", seen, [(nn.Sequential, True)])


def _worker_seeding() -> None:
    seen = []

    def process_dataloader(loader: DataLoader) -> DataLoader:
        seen.append(getattr(loader.worker_init_fn, "func", None))
        return loader

    fabric = _fabric()
    fabric.launch()
    seed_everything(0, workers=True, verbose=False)
    data: Any = torch.ones(1, 1)
    with replaced(fabric.strategy, "process_dataloader", process_dataloader):
        fabric.setup_dataloaders(DataLoader(data))
    expect("the function that seeds workers", seen, [pl_worker_init_function])


ASSUMPTIONS = {
    "the functions that we override, wrap or replace have the parameters that we know": _signatures,
    "`setup` converts a module, moves it, wraps it and then sets up its optimizers": _set_up_order,
    "Fabric never calls the strategy's `teardown`, which ends our run": _no_teardown,
    "a forward, a backward, clipping and an optimizer step go through the strategy": _step_order,
    "Fabric's wrappers have the attributes that we read, and call the methods that we patch": _wrappers,
    "Fabric reads the attributes that we write on a strategy": _written_attributes,
    "`no_backward_sync` gives our own wrapper to `_backward_sync_control`": _accumulation,
    "a loader's workers are seeded before `process_dataloader` sees it": _worker_seeding,
}
