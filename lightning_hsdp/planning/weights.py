"""A model's tensors, as a plan counts them."""

import math
from dataclasses import dataclass, field

import torch

from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.sharding.units import Layout


@dataclass(frozen=True)
class Weight:
    """One tensor of the model."""

    tensor: torch.Tensor = field(compare=False)
    # Bytes of one element: in the shards, when gathered, and when its gradient is reduced (0 if it is frozen).
    stored: int
    gathered: int
    reduced: int
    sharded: bool

    def share(self, shards: int) -> int:
        """Elements on one rank, with padding."""
        shape = self.tensor.shape
        return math.ceil(shape[0] / shards) * math.prod(shape[1:]) if self.sharded else math.prod(shape)


def weights_by_unit(layout: Layout, options: ShardingOptions) -> list[list[Weight]]:
    """The root comes last."""

    def weight(tensor: torch.Tensor, sharded: bool) -> Weight:
        stored = options.dtypes.stored if options.dtypes.stored and tensor.is_floating_point() else tensor.dtype
        reduced = options.dtypes.reduce_for(stored)
        gathered = options.dtypes.param or stored
        return Weight(tensor, stored.itemsize, gathered.itemsize, reduced.itemsize * tensor.requires_grad, sharded)

    return [
        [weight(s.tensor, s.is_parameter and s not in layout.replicated) for s in slots]
        for slots in layout.units.values()
    ]
