"""The slow link between the replicas, and what crosses it whatever the mode is."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hsdp.mesh.flat import as_bytes, for_each_dtype, mean_over
from lightning_hsdp.mesh.topology import Topology


class _Thread:
    """Gloo's collectives block their caller, so they run on a thread of their own, in order."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "hsdp-replica-sync")
        self._running: list[Future[object]] = []

    def run(self, work: Callable[[], object], ready: Any) -> None:
        self._running.append(self._pool.submit(work))

    def join(self) -> None:
        running, self._running = self._running, []
        for future in running:
            future.result()


class _Stream:
    """NCCL's collectives block only the current stream. Launching them from one thread keeps the ranks' order equal."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)

    def run(self, work: Callable[[], object], ready: Any) -> None:
        self._stream.wait_stream(self._module.current_stream())
        if ready is not None:
            self._stream.wait_event(ready)
        with self._module.stream(self._stream):
            work()

    def join(self) -> None:
        self._module.current_stream().wait_stream(self._stream)


class Link:
    """One job's way to the other replicas. ``mode`` is the parsed ``replica_sync`` argument."""

    def __init__(self, topology: Topology, mode: Any) -> None:
        self.topology = topology
        self.mode: Any = mode if topology.replicas > 1 else None
        # Whether weights differ between the replicas from one step to the next.
        self.replicas_train_alone: bool = getattr(self.mode, "trains_alone", False)
        # The ranks that average each step's gradients, on the host and on the device.
        self.peers = topology.shard_peers if self.replicas_train_alone else topology.world
        self.peer_group = topology.shard_group if self.replicas_train_alone else None

    @cached_property
    def lane(self) -> _Thread | _Stream:
        """Where exchanges run beside backward. Models share it, so that all ranks launch them in one order."""
        return _Thread() if self.topology.device.type == "cpu" else _Stream(self.topology.device)

    def meet(self, values: list[int]) -> list[int]:
        """Wait for all ranks, and return the maximum of each value."""
        return self.topology.world.maximum(values)

    def share_overflow(self, flag: Tensor) -> None:
        dist.all_reduce(flag, dist.ReduceOp.MAX)

    def average_over_peers(self, tensors: list[Tensor]) -> None:
        """For the gradients of parameters that are whole on every rank."""
        mean_over(self.peer_group, tensors, self.topology.device)

    def average_over_replicas(self, tensors: list[Tensor]) -> None:
        mean_over(self.topology.replicate_group, tensors, self.topology.device)

    def copy_from_first(self, buffers: list[Tensor], group: dist.ProcessGroup | None) -> None:
        for_each_dtype(buffers, self.topology.device, lambda t: dist.broadcast(as_bytes(t), group=group, group_src=0))
