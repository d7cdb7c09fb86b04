"""A running job's groups, by their roles."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.mesh.axes import REPLICATE, SHARD, TENSOR, Grid, groups_along
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.roles import MessagingGroup, RankGroup, Role


@dataclass(frozen=True)
class Topology:
    """The mesh, and this rank's group in each `Role`."""

    mesh: DeviceMesh
    device: torch.device
    timeout: timedelta | None
    # All ranks, on the host.
    world: HostGroup
    replica: MessagingGroup
    same_batch: MessagingGroup
    data_parallel: RankGroup
    same_shard: RankGroup

    @property
    def replicas(self) -> int:
        return self.same_shard.size

    @property
    def shares_batches(self) -> bool:
        return self.same_batch.size > 1

    @property
    def splits_layers(self) -> bool:
        return TENSOR in (self.mesh.mesh_dim_names or ())

    def rows(self, role: Role) -> Grid:
        """Every group in that role, as its global ranks."""
        return groups_along(role.value, self.mesh.mesh.tolist())

    @cached_property
    def groups(self) -> dict[str, dist.ProcessGroup]:
        """All that carry tensors on the device, each once and by a name that its members share."""
        assert dist.group.WORLD is not None
        found = {"world": dist.group.WORLD}
        found |= {axis: self.mesh.get_group(axis) for axis in self.mesh.mesh_dim_names or ()}
        for name, ranks in (("replica", self.replica), ("batch", self.same_batch), ("data", self.data_parallel)):
            if ranks.process_group is not None and all(ranks.group is not each for each in found.values()):
                found[name] = ranks.group
        return found

    def submesh(self, with_replicas: bool, with_tensor: bool) -> DeviceMesh:
        """The tensor axis comes before the shard axis, so that a shard is a part of a tensor rank's slice."""
        if not self.splits_layers:
            return self.mesh if with_replicas else self.mesh[SHARD]
        if not with_tensor:
            return self.mesh[REPLICATE, SHARD] if with_replicas else self.mesh[SHARD]
        return self._parameter_meshes[with_replicas]

    @cached_property
    def _parameter_meshes(self) -> list[DeviceMesh]:
        grid = self.mesh.mesh.transpose(1, 2)
        names = (REPLICATE, TENSOR, SHARD)
        return [
            DeviceMesh.from_group([self.groups[a] for a in axes], self.device.type, ranks.tolist(), mesh_dim_names=axes)
            for ranks, axes in ((grid[self.same_shard.rank], names[1:]), (grid, names))
        ]

    @property
    def gathers_on_host(self) -> bool:
        """Whether the replica's group takes host tensors. One that the user made may not."""
        return "cpu:" in dist.get_backend_config(self.replica.group)

    def touch_groups(self) -> None:
        """So that a network fault shows in set-up. NCCL still connects each further algorithm at its first use."""
        for group in self.groups.values():
            if (size := dist.get_world_size(group)) > 1:
                values = torch.zeros(size, device=self.device)
                dist.all_reduce(values, group=group)
                dist.all_gather(list(values.split(1)), values.new_zeros(1), group=group)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)
