"""Catching the backwards that other code starts, such as ``autograd.grad`` or a LightningModule's own ``backward``.

The strategy's usual backward does not come here: `step.backward` calls `run_backward` itself.
"""

import itertools
import threading
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch

from lightning_hsdp import runtime
from lightning_hsdp._torch.autograd import BackwardCall, GradTuple, route_backwards
from lightning_hsdp.engine.backward.run import run_backward, run_nested_backward
from lightning_hsdp.support.patches import Patches

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


class BackwardRouter:
    """Knows all sharded models of the process, since a graph does not say which it runs through."""

    def __init__(self) -> None:
        # By the order of their set-up, which is the same on all ranks.
        self._models: WeakValueDictionary[int, ShardedModel] = WeakValueDictionary()
        self._keys = itertools.count()

    def add(self, model: "ShardedModel") -> None:
        self._models[next(self._keys)] = model

    @property
    def models(self) -> list["ShardedModel"]:
        return list(self._models.values())

    @torch.compiler.disable
    def on_backward(self, call: BackwardCall) -> GradTuple:
        models = self.models
        thread = threading.get_ident()
        trained = [model for model in models if call.fills_grads and model.awaits_backward_on == thread]
        return run_backward(call, trained, models)

    @torch.compiler.disable
    def on_nested_backward(self, call: BackwardCall) -> GradTuple:
        return run_nested_backward(call, self.models)


@runtime.shared
def backward_router(patches: Patches) -> BackwardRouter:
    router = BackwardRouter()
    route_backwards(router.on_backward, router.on_nested_backward, patches)
    return router
