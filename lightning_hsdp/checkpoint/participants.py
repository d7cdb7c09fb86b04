"""The ranks that take part in a save, and which of them writes each shard."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed.tensor import DTensor

from lightning_hsdp.mesh.host import ALONE, HostGroup
from lightning_hsdp.mesh.placement import is_chosen_copy, is_split, own_peer, owner_of, peers_boxes
from lightning_hsdp.mesh.topology import Topology


@dataclass(frozen=True)
class Participants:
    """All ranks, one replica or one process. A save sends no message to any other rank.

    The first participant has the part that rank 0 has in a save of all ranks: its values of all that is not sharded go
    into the checkpoint, and it commits.
    """

    # The participants, for the thread that asks for the save.
    ranks: HostGroup = ALONE
    # The same ranks, for the thread that writes. A background save needs another gloo group here.
    writers: HostGroup = ALONE
    # Their global ranks, in the order of those groups.
    members: Sequence[int] = (0,)
    # Whether they are one replica of several.
    is_one_replica: bool = False

    @classmethod
    def all_ranks(cls, topology: Topology, writers: HostGroup) -> "Participants":
        return cls(topology.world, writers, range(topology.world.size))

    @classmethod
    def own_replica(cls, topology: Topology) -> "Participants":
        """This rank's replica, which has every shard. Its saves block, since it has no second group."""
        replica = topology.replica
        return cls(replica.host, replica.host, replica.members, is_one_replica=topology.replicas > 1)

    @property
    def global_rank(self) -> int:
        return self.members[self.ranks.rank]

    @property
    def is_first(self) -> bool:
        return self.ranks.rank == 0

    def writes_shard(self, tensor: DTensor, key: str, take_turns: bool) -> bool:
        """Whether this rank writes its shard. That is true on one of the participants that have the same one.

        With ``take_turns``, the tensor's key chooses the replica, so that all nodes share the work.
        """
        if not self.is_one_replica:
            return is_chosen_copy(tensor, zlib.crc32(key.encode()) if take_turns else 0)
        if not is_split(tensor):
            return self.is_first
        if self.members[0] not in tensor.device_mesh.mesh:  # Each such submesh has a copy.
            return False
        peer = own_peer(tensor.device_mesh)
        if (owner := owner_of(tensor)) is not None:
            return peer == owner
        boxes = peers_boxes(tensor)
        return peer == boxes.index(boxes[peer])


ONE_PROCESS = Participants()
