"""What sharding and the engine ask of a model's split layers, without having to know along which axis they are split."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.parameter import parameters_of
from lightning_hsdp._torch.tensors import tree_leaves, tree_map_only
from lightning_hsdp.config.options import TensorPlan
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.mesh.axes import TENSOR
from lightning_hsdp.mesh.placement import sharded_along
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.parallel.tensor import by_hand, regions
from lightning_hsdp.parallel.tensor.activations import SplitTensor, split_activations
from lightning_hsdp.parallel.tensor.axis import Axis, unsplit, uses_a_slice
from lightning_hsdp.parallel.tensor.layers import Embedding, Forward, Layer, Linear, Slice
from lightning_hsdp.parallel.tensor.plan import plan_layers
from lightning_hsdp.support.messages import listed
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.slots import Slot

T = TypeVar("T")

_TORCHS_LAYERS = (nn.Linear.__module__, nn.Embedding.__module__)


def parameter_mesh(topology: Topology, options: ShardingOptions) -> DeviceMesh:
    """The mesh of a sharded parameter. It has every axis that divides one."""
    return topology.submesh(_fsdp_averages_replicas(topology, options), True)


def fsdp_mesh(topology: Topology, options: ShardingOptions) -> DeviceMesh:
    """The mesh for ``fully_shard``, which takes this rank's slice of a split parameter for all of it."""
    return topology.submesh(_fsdp_averages_replicas(topology, options), False)


def _fsdp_averages_replicas(topology: Topology, options: ShardingOptions) -> bool:
    """With one replica, torch would average over a group of one. With ``replica_sync``, that mode does the averaging."""
    return topology.replicas > 1 and options.replica_sync is None


def undo_splits_by_hand(root: nn.Module, topology: Topology) -> None:
    """On all ranks, before a model is sharded: make the modules plain that the user has split. `ParallelLayers` redoes it."""
    if topology.splits_layers:
        topology.world.together(lambda: _refuse_fully_shard(root))
        topology.world.together(lambda: by_hand.take_out(root, topology.mesh[TENSOR]))


def _refuse_fully_shard(root: nn.Module) -> None:
    if any(isinstance(module, FSDPModule) for module in root.modules()):
        raise ValueError(
            "With `tensor_parallel_size`, the strategy must shard the model itself, but you have called `fully_shard`."
            " Name those modules in `auto_wrap_policy` instead."
        )


class ParallelLayers:
    """One model's split layers. With no ``plan``, there are none. With no ``mesh``, they only count what they would send."""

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

    @classmethod
    def of(cls, root: nn.Module, topology: Topology, options: ShardingOptions) -> "ParallelLayers":
        """On all ranks."""
        if not topology.splits_layers:
            return cls(root, None, Axis(None, 1, 0), None)
        return cls(root, options.tensor_plan, Axis.of(topology.mesh), topology.mesh[TENSOR])

    def slice_of(self, slot: Slot) -> Slice | None:
        return next((self._slices[holder] for holder in slot.holders if holder in self._slices), None)

    def divided_dims(self, slot: Slot) -> list[int | None]:
        """The dimension of a parameter that each inner axis of `parameter_mesh` divides."""
        found = self.slice_of(slot)
        return [found.dim if found else None, 0]

    def refuse_replicated(self, replicated: Collection[Slot]) -> None:
        if both := sorted(slot.name for slot in replicated if self.slice_of(slot)):
            raise ValueError(
                f"These parameters are to stay whole on every rank, and so cannot be split: {listed(both, 3)}."
                " Leave them out of `ignored_modules`, or give them the style 'replicate' in a `tensor_parallel_plan`."
            )

    @contextmanager
    def sliced(self, unit: nn.Module, slots: list[Slot], mesh: DeviceMesh) -> Iterator[None]:
        """Around ``fully_shard``, which shards this rank's slices. Then each shard learns what it is a part of."""
        if self.axis.group is None:
            yield
            return
        shapes = {slot: slot.tensor.shape for slot in slots}
        for slot in slots:
            if found := self.slice_of(slot):
                slot.put(self.axis.take(slot.tensor.detach(), found.dim))
        yield
        by_shard = {id(slot.tensor): slot for slot in slots}
        for param in parameters_of(unit):
            slot = by_shard[id(param.shard)]
            param.describe_as(sharded_along(mesh, self.divided_dims(slot), shapes[slot], local(param.shard).detach()))

    def note_shard(self, slot: Slot) -> None:
        """Once the slot holds the shard that it will keep."""
        if found := self.slice_of(slot):
            found.shard = slot.tensor

    def leaks_into(self, loss: Tensor) -> bool:
        """Whether the loss depends on a slice that no sum or join has completed."""
        return uses_a_slice(loss, {id(each.gathered) for each in self._slices.values() if each.gathered is not None})

    def as_plain(self, output: T) -> T:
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

    def note_own_changes(self) -> None:
        """Once the engine has added its hooks, which must not be taken for the user's."""
        for region in self.regions:
            region.note_own_changes()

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
