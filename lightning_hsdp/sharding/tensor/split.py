"""One model's split layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.config.options import TensorPlan
from lightning_hsdp.sharding.slots import Slot
from lightning_hsdp.sharding.tensor.axis import Axis, uses_a_slice
from lightning_hsdp.sharding.tensor.layers import Embedding, Forward, Layer, Linear, Slice
from lightning_hsdp.sharding.tensor.plan import plan_layers
from lightning_hsdp.support.patches import Patches

# How the layers run: on their slices, on weights that they join for the call, or as their modules have them.
SPLIT, JOINED, PLAIN = "split", "joined", "plain"


class Split:
    """With no ``plan``, there are none. With no ``mesh``, they only count what they would send."""

    def __init__(self, root: nn.Module, plan: TensorPlan | None, axis: Axis, mesh: DeviceMesh | None) -> None:
        self.axis, self.mode = axis, SPLIT
        self.layers = [] if plan is None else plan_layers(root, plan, axis.size, mesh)
        # The engine's hooks: for the next whole input of a split layer, and for the end of a region whose slices differ
        # in size, so that dropout has drawn more numbers on some ranks.
        self.on_next_input: Callable[[Tensor], None] | None = None
        self.after_uneven_region: Callable[[], None] = lambda: None
        self._slices = {(layer.module, key): each for layer in self.layers for key, each in layer.slices.items()}

    def slice_of(self, slot: Slot) -> Slice | None:
        return next((self._slices[holder] for holder in slot.holders if holder in self._slices), None)

    def leaks_into(self, loss: Tensor) -> bool:
        return uses_a_slice(loss, {id(each.gathered) for each in self._slices.values() if each.gathered is not None})

    def install(self, patches: Patches) -> None:
        for layer in self.layers:
            patches.replace(layer.module, "Module.forward", self._forward_of(layer, layer.module.forward))

    def _forward_of(self, layer: Layer, original: Forward) -> Forward:
        takes_whole, weight = layer.takes_whole and isinstance(layer, Linear | Embedding), layer.slices.get("weight")
        is_uneven = not takes_whole and weight is not None and weight.dim == 1 and weight.length % self.axis.size > 0
        layer.function = getattr(original, "__func__", None)

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.mode == PLAIN:
                return original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                layer.has_run = True
                if takes_whole and args and (hook := self.on_next_input):
                    self.on_next_input = None
                    hook(args[0])
            if is_uneven:
                self.after_uneven_region()
            return (layer.run if self.mode == SPLIT else layer.run_whole)(original, self.axis, *args, **kwargs)

        return forward
