"""One model's split layers."""

import functools
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.config.options import TensorPlan
from lightning_hsdp.sharding.slots import Slot
from lightning_hsdp.sharding.tensor.axis import Axis
from lightning_hsdp.sharding.tensor.layers import Forward, Layer, Slice
from lightning_hsdp.sharding.tensor.plan import plan_layers
from lightning_hsdp.support.patches import Patches

# How the layers run: on their slices, on weights that they join for the call, or as their modules have them.
SPLIT, JOINED, PLAIN = "split", "joined", "plain"


class Split:
    """With no ``plan``, there are none. With no ``mesh``, they only count what they would send."""

    def __init__(self, root: nn.Module, plan: TensorPlan | None, axis: Axis, mesh: DeviceMesh | None) -> None:
        self.axis, self.mode = axis, SPLIT
        self.layers = [] if plan is None else plan_layers(root, plan, axis.size, mesh)
        self._slices = {(layer.module, key): each for layer in self.layers for key, each in layer.slices.items()}

    def slice_of(self, slot: Slot) -> Slice | None:
        return next((self._slices[holder] for holder in slot.holders if holder in self._slices), None)

    def install(self, patches: Patches) -> None:
        for layer in self.layers:
            patches.replace(layer.module, "Module.forward", self._forward_of(layer, layer.module.forward))

    def _forward_of(self, layer: Layer, original: Forward) -> Forward:
        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.mode == PLAIN:
                return original(*args, **kwargs)
            return (layer.run if self.mode == SPLIT else layer.run_whole)(original, self.axis, *args, **kwargs)

        return forward
