"""Groups of ranks by what they have in common. The engine and the adapters ask for a role, and not for an axis.

Take a mesh of 2 x 2 x 2 (replicate x shard x tensor). Rank 5 holds a replica with ranks 4, 6 and 7, shares its batch
with rank 4, averages gradients with ranks 1, 3 and 7, and holds the same shard as rank 1.
"""

import math
from dataclasses import dataclass
from enum import Enum

import torch.distributed as dist

from lightning_hsdp.config.settings import MeshRequest
from lightning_hsdp.mesh.axes import REPLICATE, SHARD, TENSOR
from lightning_hsdp.mesh.host import HostGroup


class Role(Enum):
    """Each value has the axes along which the ranks of such a group differ. A new axis is added to its roles here."""

    # The ranks that hold one copy of the model between them.
    REPLICA = SHARD, TENSOR
    # The ranks that get the same batch, and compute its loss together.
    SAME_BATCH = (TENSOR,)
    # One rank for each batch, so that a sum of gradients or of metrics counts every sample once.
    DATA_PARALLEL = REPLICATE, SHARD
    # One rank of each replica. They hold the same shard, and the slow link lies between them.
    SAME_SHARD = (REPLICATE,)


def ranks_per_batch(request: MeshRequest) -> int:
    """The size of `Role.SAME_BATCH`, which is known before the ranks connect."""
    given = {TENSOR: request.tensor_size}
    return math.prod(given[axis] for axis in Role.SAME_BATCH.value)


@dataclass(frozen=True)
class RankGroup:
    """This rank's group in one role."""

    # Their global ranks, and this one's index among them.
    members: list[int]
    rank: int
    # None if the mesh has none of the role's axes, so that the rank is alone.
    process_group: dist.ProcessGroup | None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "RankGroup":
        if group is None:
            return cls([dist.get_rank()], 0, None)
        return cls(dist.get_process_group_ranks(group), group.rank(), group)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def group(self) -> dist.ProcessGroup:
        """For collectives on the device. Torch would take None for all ranks."""
        assert self.process_group is not None
        return self.process_group

    def with_host(self, host: HostGroup) -> "MessagingGroup":
        return MessagingGroup(self.members, self.rank, self.process_group, host)


@dataclass(frozen=True)
class MessagingGroup(RankGroup):
    """A group whose ranks also exchange messages on the host."""

    host: HostGroup
