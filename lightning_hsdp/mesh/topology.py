"""A running job's groups, by their roles."""

from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.mesh.axes import REPLICATE, SHARD
from lightning_hsdp.mesh.host import HostGroup


@dataclass(frozen=True)
class Topology:
    """The mesh, with the host-side groups that go with it."""

    mesh: DeviceMesh
    device: torch.device
    world: HostGroup
    shard_peers: HostGroup
    timeout: timedelta | None

    @cached_property
    def replicas(self) -> int:
        return self.replicate_group.size()

    @cached_property
    def shards(self) -> int:
        return self.shard_group.size()

    @cached_property
    def replicate_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(REPLICATE)

    @cached_property
    def shard_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(SHARD)

    @property
    def gathers_on_host(self) -> bool:
        """Whether the shard group takes host tensors. One that the user made may not."""
        return "cpu:" in dist.get_backend_config(self.shard_group)

    def touch_groups(self) -> None:
        """NCCL connects and takes its buffers at a group's first collective, which would be in the middle of a step."""
        for group in (dist.group.WORLD, self.replicate_group, self.shard_group):
            if (size := dist.get_world_size(group)) > 1:
                values = torch.zeros(size, device=self.device)
                dist.all_reduce(values, group=group)
                dist.all_gather(list(values.split(1)), values.new_zeros(1), group=group)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)
