"""One model's split layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp._torch.tensors import tree_leaves, tree_map_only
from lightning_hsdp.config.options import TensorPlan
from lightning_hsdp.parallel.tensor import regions
from lightning_hsdp.parallel.tensor.activations import SplitTensor, split_activations
from lightning_hsdp.parallel.tensor.axis import Axis, unsplit, uses_a_slice
from lightning_hsdp.parallel.tensor.layers import Embedding, Forward, Layer, Linear, Slice
from lightning_hsdp.parallel.tensor.plan import plan_layers
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.slots import Slot

_TORCHS_LAYERS = (nn.Linear.__module__, nn.Embedding.__module__)


class ParallelLayers:
    """With no ``plan``, there are none. With no ``mesh``, they only count what they would send."""

    def __init__(self, root: nn.Module, plan: TensorPlan | None, axis: Axis, mesh: DeviceMesh | None) -> None:
        self.axis = axis
        self.layers = [] if plan is None else plan_layers(root, plan, axis.size, mesh)
        self.regions = regions.find_regions(root, self.layers, axis.size) if plan == "auto" else []
        # While the modules have whole weights.
        self.is_suspended = False
        # The engine's hooks: for the next whole input of a split layer, and for `regions.install`.
        self.on_next_input: Callable[[Tensor], None] | None = None
        self.agree: Callable[[bool], bool] = lambda has_doubts: has_doubts
        self._slices = {(layer.module, key): each for layer in self.layers for key, each in layer.slices.items()}

    def slice_of(self, slot: Slot) -> Slice | None:
        return next((self._slices[holder] for holder in slot.holders if holder in self._slices), None)

    def leaks_into(self, loss: Tensor) -> bool:
        return uses_a_slice(loss, {id(each.gathered) for each in self._slices.values() if each.gathered is not None})

    def as_plain(self, output: Any) -> Any:
        """For a step's output, which one rank may keep beyond the run."""
        if self.axis.has_split_tensors and any(isinstance(leaf, SplitTensor) for leaf in tree_leaves(output)):
            return tree_map_only(SplitTensor, unsplit, output)
        return output

    def install(self, patches: Patches) -> None:
        if self.layers:
            split_activations.keep_for(patches)
        for layer in self.layers:
            patches.replace(layer.module, "Module.forward", self._forward_of(layer, layer.module.forward))
        regions.install(self.regions, lambda has_doubts: self.agree(has_doubts), patches)

    def _forward_of(self, layer: Layer, original: Forward) -> Forward:
        takes_whole = layer.takes_whole and isinstance(layer, Linear | Embedding)
        layer.has_torchs_forward = getattr(original, "__globals__", {}).get("__name__") in _TORCHS_LAYERS

        @functools.wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.is_suspended:
                return original(*args, **kwargs)
            if not torch.compiler.is_compiling() and takes_whole and args and (hook := self.on_next_input):
                self.on_next_input = None
                hook(args[0])
            return layer.run(original, self.axis, *args, **kwargs)

        return forward
