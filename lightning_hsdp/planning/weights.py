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
        if self.sharded:
            shape[0] = math.ceil(shape[0] / shards)
        return math.prod(shape)


def weights_by_unit(unit_plan: UnitPlan, options: ShardingOptions, split: ParallelLayers) -> list[list[Weight]]:
    """The weights of each unit. The root comes last."""
    half = gathered_in_half(unit_plan, options, split.layers)

    def weight(slot: Slot) -> Weight:
        tensor = slot.tensor
        sharded = slot.is_parameter and slot not in unit_plan.replicated
        stored = options.dtypes.stored if options.dtypes.stored and tensor.is_floating_point() else tensor.dtype
        reduced = options.dtypes.reduce_for(stored).itemsize if tensor.requires_grad else 0
        gathered = (options.dtypes.autocast if slot in half else options.dtypes.param) or stored
        dim = getattr(split.slice_of(slot), "dim", None)
        gradient = (options.dtypes.param or stored).itemsize if tensor.requires_grad else 0
        return Weight(tensor, stored.itemsize, gathered.itemsize, gradient, reduced, sharded, split.axis.size, dim)

    return [list(map(weight, slots)) for slots in unit_plan.units.values()]
