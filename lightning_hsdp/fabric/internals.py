"""What the adapter needs of Fabric's private classes."""

import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from lightning.fabric.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.fabric.strategies.strategy import _BackwardSyncControl
from lightning.fabric.wrappers import _FabricModule, _FabricOptimizer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.support.patches import PERMANENT

# Unlike an `atexit` function, one of these may still start threads, as a save does.
before_threads_end = threading._register_atexit  # type: ignore[attr-defined]


class AccumulationControl(_BackwardSyncControl):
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


def _run_rank(strategy: Any, path: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    try:
        result = function(*args, **kwargs)
        strategy.job.coordinator.serve_until_all_have_ended()
        strategy.job.leave()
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


def patch_wrappers() -> None:
    def zero_grad(original: Callable[..., None], wrapper: Any, set_to_none: bool = True) -> None:
        model = ShardedModel.of(wrapper._original_module)
        model.zero_grad(wrapper, set_to_none) if model else original(wrapper, set_to_none)

    def optimizer_zero_grad(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        wrapper.optimizer.zero_grad(*args, **kwargs)

    def guard_backward(original: Callable[..., Any], wrapper: Any, tensor: Any) -> Any:
        """Only a loss scaler still needs every backward to be Fabric's."""
        is_served = ShardedModel.of(wrapper._original_module) and wrapper._strategy.precision.scaler is None
        return tensor if is_served else original(wrapper, tensor)

    PERMANENT.wrap(_FabricModule, "_FabricModule._register_backward_hook", guard_backward)
    PERMANENT.wrap(_FabricModule, "_FabricModule.zero_grad", zero_grad)
    PERMANENT.replace(_FabricOptimizer, "_FabricOptimizer.zero_grad", optimizer_zero_grad)
