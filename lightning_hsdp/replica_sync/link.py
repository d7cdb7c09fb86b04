"""The slow link between the replicas, and what is sent over it whatever the mode is."""

from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hsdp.mesh.flat import as_bytes, bounds_over, for_each_dtype, mean_over
from lightning_hsdp.mesh.groups import host_group
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.roles import Role
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.executors import RoundExecutor, StreamExecutor, ThreadExecutor
from lightning_hsdp.runtime import for_this_world


class Link:
    """One job's way to the other replicas. ``mode`` is the parsed ``replica_sync`` argument."""

    def __init__(self, topology: Topology, mode: str | DiLoCo | None) -> None:
        self.topology = topology
        # None is the default all-reduce, and a string names the wire format of the gradients.
        self.mode = mode if topology.replicas > 1 else None
        # Whether weights differ between the replicas from one step to the next.
        self.local_sgd = isinstance(self.mode, DiLoCo)
        # Whether, besides, they exchange nothing at all in a step, so that one may be steps ahead of another.
        self.async_rounds = isinstance(self.mode, DiLoCo) and self.mode.delay > 0
        # The ranks that average each step's gradients, on the host and on the device.
        self.averaging_ranks = topology.replica.host if self.local_sgd else topology.world
        self.averaging_group = topology.replica.group if self.local_sgd else None
        # Whether this step averages the gradients of replicas that otherwise train independently.
        self.is_warm_up_step = False
        # Whether an optimizer runs its closure again in one step. A line search does so as often as its replica needs.
        self.repeats_closure = False
        if self.async_rounds:
            # A group outlives a run, and so may an exchange that an exception has left on it.
            self.round_executor = for_this_world(RoundExecutor, self.on_host("rounds"))

    def on_host(self, purpose: str) -> HostGroup:
        """A host group of the ranks that hold the same shard. All ranks must call this together."""
        return host_group(purpose, self.topology.timeout, self.topology.rows(Role.SAME_SHARD))

    @cached_property
    def executor(self) -> ThreadExecutor | StreamExecutor:
        """Where exchanges run beside backward."""
        return ThreadExecutor() if self.topology.device.type == "cpu" else StreamExecutor(self.topology.device)

    def share_overflow(self, flag: Tensor) -> None:
        """Sets the loss scaler's flag on all ranks that step together if any of them has set it."""
        dist.all_reduce(flag, dist.ReduceOp.MAX, self.averaging_group if self.async_rounds else None)

    def average_over_ranks(self, tensors: list[Tensor]) -> None:
        """Averages the gradients of parameters that every rank has in full."""
        mean_over(self.averaging_group, tensors, self.topology.device)

    def average_over_replicas(self, tensors: list[Tensor]) -> None:
        mean_over(self.topology.same_shard.group, tensors, self.topology.device)

    def copy_from_first(self, buffers: list[Tensor], group: dist.ProcessGroup | None) -> None:
        for_each_dtype(buffers, self.topology.device, lambda t: dist.broadcast(as_bytes(t), group=group, group_src=0))

    def copy_from_first_replica(self, parts: list[Tensor]) -> None:
        """Broadcasts them one at a time, since together they may be a whole shard of the model."""
        for part in parts:
            self.copy_from_first([part], self.topology.same_shard.group)

    def broadcast_in_place(self, tensor: Tensor, is_shard: bool) -> None:
        """Take a shard from the first replica, or a full tensor from rank 0. One that is on the device needs no copy."""
        moved = tensor.to(self.topology.device).contiguous()
        if moved.numel():
            dist.broadcast(as_bytes(moved), group=self.topology.same_shard.group if is_shard else None, group_src=0)
            if moved is not tensor:
                tensor.copy_(moved)

    def differ_across_replicas(self, checksums: Tensor) -> list[bool]:
        """For each checksum, whether the ranks that hold the same shard have different ones."""
        lowest, highest = bounds_over(self.topology.same_shard.group, checksums)
        return lowest.ne(highest).tolist()

    def merge_edits(self, edited: Tensor, stored: Tensor) -> Tensor:
        """Each element as the lowest of the `averaging_ranks` that has changed it has it, and otherwise as it is ``stored``."""
        rank = self.averaging_ranks.rank
        no_editor = self.averaging_ranks.size
        editor = torch.where(edited != stored.to(edited.dtype), rank, no_editor).int()
        dist.all_reduce(editor, dist.ReduceOp.MIN, self.averaging_group)
        edits = torch.where(editor == rank, edited.to(stored.dtype), 0)
        dist.all_reduce(edits, group=self.averaging_group)
        return torch.where(editor < no_editor, edits, stored)
