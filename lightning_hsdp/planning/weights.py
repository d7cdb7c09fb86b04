"""A model's tensors, as a plan counts them."""

import math
from dataclasses import dataclass, field

import torch

from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.parallel import ParallelLayers
from lightning_hsdp.sharding.half import gathered_in_half
from lightning_hsdp.sharding.units import UnitPlan
from lightning_hsdp.weights.slots import Slot


@dataclass(frozen=True)
class Weight:
    """One tensor of the model."""

    tensor: torch.Tensor = field(compare=False)
    # Bytes of one element: in the shards and when gathered, and of its gradient in backward and when that is reduced.
    stored: int
    gathered: int
    # These two are 0 if it is frozen.
    gradient: int
    reduced: int
    sharded: bool
    # The size of the tensor axis, and the dimension that it splits, if any.
    tensor_size: int = 1
    split_dim: int | None = None

    def share(self, shards: int) -> int:
        """Elements on one rank, with padding."""
        shape = [math.ceil(n / self.tensor_size) if d == self.split_dim else n for d, n in enumerate(self.tensor.shape)]
        return math.ceil(shape[0] / shards) * math.prod(shape[1:]) if self.sharded else math.prod(shape)


def weights_by_unit(layout: UnitPlan, options: ShardingOptions, split: ParallelLayers) -> list[list[Weight]]:
    """The root comes last."""
    half = gathered_in_half(layout, options, split.layers)

    def weight(slot: Slot) -> Weight:
        tensor, sharded = slot.tensor, slot.is_parameter and slot not in layout.replicated
        stored = options.dtypes.stored if options.dtypes.stored and tensor.is_floating_point() else tensor.dtype
        reduced = options.dtypes.reduce_for(stored).itemsize * tensor.requires_grad
        gathered = (options.dtypes.autocast if slot in half else options.dtypes.param) or stored
        dim = getattr(split.slice_of(slot), "dim", None)
        gradient = (options.dtypes.param or stored).itemsize * tensor.requires_grad
        return Weight(tensor, stored.itemsize, gathered.itemsize, gradient, reduced, sharded, split.axis.size, dim)

    return [list(map(weight, slots)) for slots in layout.units.values()]
