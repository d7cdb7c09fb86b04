"""What the adapter needs of Fabric's private classes."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.fabric.strategies import ParallelStrategy
from lightning.fabric.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.support.patches import Patches


def call_before_threads_end(function: Callable[[], None], patches: Patches) -> None:
    """At exit. Unlike an ``atexit`` function, this one may still start threads, as a save does."""
    threading._register_atexit(function)  # type: ignore[attr-defined]
    registered = threading._threading_atexits  # type: ignore[attr-defined]
    patches.undo_with("threading._register_atexit", registered.remove, registered[-1])


class AccumulationControl(_BackwardSyncControl):
    """Carries out ``fabric.no_backward_sync``. The module is a `ShardedModuleWrapper`, which may be compiled."""

    @override
    def no_backward_sync(self, module: Any, enabled: bool) -> AbstractContextManager[None]:
        return module.model.accumulating(enabled)


class FabricLauncher(_MultiProcessingLauncher):
    """Fabric's would report no exception to the other ranks, not wait for saves, and lose tensors in the result."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/result.pt"
            super().launch(partial(_run_rank, self._strategy, path, function), *args, **kwargs)
            return torch.load(path, map_location="cpu", weights_only=False)


def _run_rank(
    strategy: ParallelStrategy, path: str, function: Callable[..., object], *args: Any, **kwargs: Any
) -> None:
    """A child process runs no exit hooks, so this does their work."""
    assert isinstance(strategy, BaseStrategy)
    try:
        result = function(*args, **kwargs)
        strategy.job.coordinator.serve_until_all_have_ended()
        strategy.job.finish_background_work()
    except BaseException as error:
        strategy.on_exception(error)
        raise
    if any(isinstance(leaf, DTensor) or getattr(leaf, "_original_module", None) for leaf in tree_leaves(result)):
        raise TypeError(
            "The function given to `fabric.launch` returned shards, which have no use in another process."
            " Return `fabric.strategy.full_state_dict(model)`, called on every rank."
        )
    if strategy.local_rank == 0:
        torch.save(result, path)


def set_device_mesh(module: nn.Module, mesh: DeviceMesh) -> None:
    if hasattr(module, "_device_mesh"):  # A LightningModule, of either package.
        vars(module)["_device_mesh"] = mesh


def patch_wrappers(patches: Patches) -> None:
    """Fabric's wrappers stay as they are for a module that is not sharded."""
    patches.wrap(_FabricModule, "_FabricModule._register_backward_hook", _guard_backward)
    patches.wrap(_FabricModule, "_FabricModule.zero_grad", _zero_module_grad)
    patches.replace(_FabricOptimizer, "_FabricOptimizer.zero_grad", _zero_optimizer_grad)


def _guard_backward(original: Callable[..., Tensor], wrapper: _FabricModule, tensor: Tensor) -> Tensor:
    """Only a loss scaler still needs every backward to be Fabric's."""
    is_sharded = ShardedModel.of(wrapper._original_module) is not None
    if is_sharded and getattr(wrapper._strategy.precision, "scaler", None) is None:
        return tensor
    return original(wrapper, tensor)


def _zero_module_grad(original: Callable[..., None], wrapper: _FabricModule, set_to_none: bool = True) -> None:
    model = ShardedModel.of(wrapper._original_module)
    if model is None:
        original(wrapper, set_to_none)
    else:
        model.zero_grad(wrapper, set_to_none)


def _zero_optimizer_grad(wrapper: _FabricOptimizer, *args: Any, **kwargs: Any) -> None:
    wrapper.optimizer.zero_grad(*args, **kwargs)
