"""The layout "whole", in which every rank updates full tensors, as under DDP, and keeps its own rows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import redirected
from lightning_hsdp._torch.tensors import own_data, own_grad, set_own_grad, storage_users
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.proxy.writable_copy import CopyKind
from lightning_hsdp.mesh.placement import is_split, own_box, whole, with_part
from lightning_hsdp.optim.layout import Closure, OptimizerLayout
from lightning_hsdp.optim.seeds import OptimizerSeeds
from lightning_hsdp.optim.state import mapped, parameters
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import size_text
from lightning_hsdp.support.patches import temporarily


class WholeLayout(OptimizerLayout):
    """This layout is correct for any optimizer. Frozen parameters stay sharded, and act as full tensors if they are used."""

    name = "whole"

    def __init__(
        self, optimizer: Optimizer, link: Link, tracker: ShardTracker, seeds: OptimizerSeeds, keeps_memory: bool = False
    ) -> None:
        """With ``keeps_memory``, each weight's address stays the same from step to step, as under DDP."""
        super().__init__(optimizer, link, tracker)
        self._seeds = seeds
        self._keeps_memory = keeps_memory
        # By each parameter's identity: its full tensor, if the optimizer may still refer to it from an earlier step.
        self._kept: dict[int, Tensor] = {}

    def describe(self) -> str:
        trained = [record for record in map(record_of, parameters(self.optimizer)) if record is not None]
        size = 2 * sum(record.spec.shape.numel() * record.local_shard.itemsize for record in trained)
        if self.topology.replica.size == 1:
            return "on whole tensors"
        return f"on whole tensors, with up to {size_text(size)} of weights and gradients"

    def placed(self, param: Tensor, state: Any) -> Any:
        def place(_: object, value: object) -> object:
            if not isinstance(value, DTensor) or value is param:
                return value
            record = record_of(value)
            if record and record.is_snapshot and record.has_full_copies:
                return record.take_full_tensor()
            return _full_tensor(value)

        return mapped(state, place)

    def stepping(self) -> AbstractContextManager[None]:
        return self._seeds.stepping()

    def evaluate(self, closure: Closure) -> Any:
        with self._seeds.paused():
            return mean_loss(closure(), self)

    @contextmanager
    def updating(self) -> Iterator[None]:
        shards = trained_shards(self.optimizer)
        with self.coordinator.spmd_region():
            self.topology.world.mark_progress()
            self.place_state()
            with self.redirected(shards, {id(param): self._gathered(param) for param in shards}):
                yield

    @contextmanager
    def redirected(self, shards: list[DTensor], values: dict[int, Tensor]) -> Iterator[None]:
        """Let each parameter and its aliases act as its full tensor in ``values``, and keep this rank's rows afterwards."""
        for param in shards:
            values[id(param)].requires_grad_(param.requires_grad)
        with ExitStack() as stack:
            for param in shards:
                if (record := record_of(param)) and record.live_alias():
                    stack.enter_context(temporarily(record, "redirected_to", values[id(param)].detach()))
            with redirected(shards, values):
                yield
        for param in shards:
            self._keep_rows(param, values[id(param)])

    @torch.no_grad()
    def _gathered(self, param: DTensor) -> Tensor:
        """The full tensor with its full gradient, in the memory that the optimizer may already refer to."""
        value = _full_tensor(param)
        kept = self._kept.pop(id(param), None)
        record = record_of(param)
        if kept is not None:
            value = kept.copy_(value)
        elif record is not None and record.has_full_copies and is_split(param):  # The optimizer may edit through views.
            behind_views = own_data(record.writable_copy(value, CopyKind.VIEWS).value)
            if behind_views.device == value.device:
                value = behind_views
        grad = own_grad(param)
        value.grad = None if grad is None else _full_tensor(grad)
        return value

    @torch.no_grad()
    def _keep_rows(self, param: DTensor, value: Tensor) -> None:
        box = own_box(param)
        grad = own_grad(param)
        local(param).copy_(value[box])
        if value.grad is None:
            set_own_grad(param, None)
        elif grad is None:
            set_own_grad(param, with_part(param, value.grad[box].clone()))
        else:
            local(grad).copy_(value.grad[box])
        value.grad = None
        # A use count above that of a new tensor means that the optimizer has kept a view.
        if self._keeps_memory or (is_split(param) and storage_users(value) > storage_users(value.new_empty(1))):
            self._kept[id(param)] = value


def trained_shards(optimizer: Optimizer) -> list[DTensor]:
    shards = [param for param in parameters(optimizer) if isinstance(param, DTensor)]
    return [param for param in shards if param.requires_grad or own_grad(param) is not None]


def mean_loss(loss: Any, layout: OptimizerLayout) -> Any:
    """A line search must see one loss on all ranks, which is that of the global batch."""
    if not isinstance(loss, Tensor | float):
        return loss
    link = layout.link
    layout.coordinator.serve_until_all_arrive()
    mean = torch.as_tensor(loss, dtype=getattr(loss, "dtype", torch.float64)).detach().clone()
    link.average_over_ranks([mean])
    if link.is_warm_up_step:
        link.average_over_replicas([mean])
    return mean if isinstance(loss, Tensor) else mean.item()


def _full_tensor(tensor: Tensor) -> Tensor:
    """The result lies where the shard does, which with offload is the host. With one shard, it is the shard's memory."""
    local_shard = local(tensor).detach()
    return whole(tensor).to(local_shard.device, copy=True) if is_split(tensor) else local_shard
