"""A running job's groups, by their roles."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.mesh.axes import REPLICATE, SHARD, TENSOR
from lightning_hsdp.mesh.host import HostGroup


@dataclass(frozen=True)
class TensorAxis:
    """The groups that a tensor axis adds."""

    # This rank's tensor group, on the host.
    peers: HostGroup
    replica_group: dist.ProcessGroup
    # One rank of each tensor group, so that each batch is counted once.
    data_group: dist.ProcessGroup


@dataclass(frozen=True)
class Topology:
    """The mesh, with the host-side groups that go with it.

    The shard group is all ranks that hold one copy of the model between them. With a tensor axis, it spans two axes.
    """

    mesh: DeviceMesh
    device: torch.device
    world: HostGroup
    shard_peers: HostGroup
    timeout: timedelta | None
    tensor: TensorAxis | None = None

    @cached_property
    def replicas(self) -> int:
        return self.replicate_group.size()

    @cached_property
    def shards(self) -> int:
        return self.shard_group.size()

    @cached_property
    def tensor_size(self) -> int:
        return self.tensor.peers.size if self.tensor else 1

    @cached_property
    def data_rank(self) -> int:
        """Among the ranks that get different batches."""
        return self.world.rank // self.tensor_size

    @cached_property
    def replicate_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(REPLICATE)

    @cached_property
    def shard_group(self) -> dist.ProcessGroup:
        return self.tensor.replica_group if self.tensor else self.mesh.get_group(SHARD)

    @cached_property
    def replica_ranks(self) -> list[int]:
        """The global ranks of the shard group."""
        return dist.get_process_group_ranks(self.shard_group)

    @cached_property
    def groups(self) -> dict[str, dist.ProcessGroup]:
        """All that carry tensors on the device, by role."""
        added = {"replica": self.shard_group, "data": self.tensor.data_group} if self.tensor else {}
        axes = {axis: self.mesh.get_group(axis) for axis in self.mesh.mesh_dim_names or ()}
        return {"world": dist.group.WORLD, **axes, **added}  # type: ignore[dict-item]

    def submesh(self, with_replicas: bool, with_tensor: bool) -> DeviceMesh:
        """The tensor axis comes before the shard axis, so that a shard is a part of a tensor rank's slice."""
        if not self.tensor:
            return self.mesh if with_replicas else self.mesh[SHARD]
        if not with_tensor:
            return self.mesh[REPLICATE, SHARD] if with_replicas else self.mesh[SHARD]
        return self._parameter_meshes[with_replicas]

    @cached_property
    def _parameter_meshes(self) -> list[DeviceMesh]:
        grid, names = self.mesh.mesh.transpose(1, 2), (REPLICATE, TENSOR, SHARD)
        return [
            DeviceMesh.from_group([self.groups[a] for a in axes], self.device.type, ranks.tolist(), mesh_dim_names=axes)
            for ranks, axes in ((grid[self.replicate_group.rank()], names[1:]), (grid, names))
        ]

    @property
    def gathers_on_host(self) -> bool:
        """Whether the shard group takes host tensors. One that the user made may not."""
        return "cpu:" in dist.get_backend_config(self.shard_group)

    def touch_groups(self) -> None:
        """So that a network fault shows in set-up. NCCL still connects each further algorithm at its first use."""
        for group in self.groups.values():
            if (size := dist.get_world_size(group)) > 1:
                values = torch.zeros(size, device=self.device)
                dist.all_reduce(values, group=group)
                dist.all_gather(list(values.split(1)), values.new_zeros(1), group=group)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)
