"""The layout "whole": every rank runs the optimizer on whole tensors, as under DDP, and keeps its own rows."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import opened
from lightning_hsdp._torch.tensors import own_data, own_grad, set_own_grad, storage_users
from lightning_hsdp.engine.proxy.records import CopyKind, record_of
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.mesh.placement import is_split, own_box, whole, with_part
from lightning_hsdp.optim.layout import OptimizerLayout
from lightning_hsdp.optim.seeds import OptimizerSeeds
from lightning_hsdp.optim.state import mapped, parameters
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import size_text
from lightning_hsdp.support.patches import temporarily


class WholeLayout(OptimizerLayout):
    """It is right for any optimizer. Frozen parameters stay sharded, and act as whole ones if they are used."""

    name = "whole"

    def __init__(
        self, optimizer: Optimizer, link: Link, tracker: ShardTracker, draws: OptimizerSeeds, keeps_memory: bool = False
    ) -> None:
        """With ``keeps_memory``, each weight's address stays the same from step to step, as under DDP."""
        super().__init__(optimizer, link, tracker)
        self._draws = draws
        self._keeps_memory = keeps_memory
        # By each parameter's identity: its whole copy, if the optimizer may still refer to it from an earlier step.
        self._kept: dict[int, Tensor] = {}

    def describe(self) -> str:
        trained = [record for record in map(record_of, parameters(self.optimizer)) if record is not None]
        size = 2 * sum(record.spec.shape.numel() * record.local_shard.itemsize for record in trained)
        return "on whole tensors" + f", with up to {size_text(size)} of weights and gradients" * (
            self.topology.replica.size > 1
        )

    def placed(self, param: Tensor, state: Any) -> Any:
        def place(_: Any, value: Any) -> Any:
            if not isinstance(value, DTensor) or value is param:
                return value
            record = record_of(value)
            return (
                record.take_full_tensor() if record and record.is_snapshot and record.has_full_copies else _plain(value)
            )

        return mapped(state, place)

    def stepping(self) -> AbstractContextManager[None]:
        return self._draws.stepping()

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        with self._draws.paused():
            return mean_loss(closure(), self)

    @contextmanager
    def updating(self) -> Iterator[None]:
        shards = trained_shards(self.optimizer)
        with self.coordinator.spmd_region():
            self.topology.world.count_collective()
            self.place_state()
            with self.opened(shards, {id(param): self._gathered(param) for param in shards}):
                yield

    @contextmanager
    def opened(self, shards: list[DTensor], values: dict[int, Tensor]) -> Iterator[None]:
        for param in shards:
            values[id(param)].requires_grad_(param.requires_grad)
        with ExitStack() as stack:
            for param in shards:
                if (record := record_of(param)) and record.live_alias():
                    stack.enter_context(temporarily(record, "opened", values[id(param)].detach()))
            with opened(shards, values):
                yield
        for param in shards:
            self._keep_rows(param, values[id(param)])

    @torch.no_grad()
    def _gathered(self, param: DTensor) -> Tensor:
        value, kept = _plain(param), self._kept.pop(id(param), None)
        record = record_of(param)
        if kept is not None:
            value = kept.copy_(value)
        elif record is not None and record.has_full_copies and is_split(param):  # The optimizer may edit through views.
            lent = own_data(record.writable_copy(value, CopyKind.VIEWS).value)
            value = lent if lent.device == value.device else value
        value.grad = None if (grad := own_grad(param)) is None else _plain(grad)
        return value

    @torch.no_grad()
    def _keep_rows(self, param: DTensor, value: Tensor) -> None:
        box, grad = own_box(param), own_grad(param)
        local(param).copy_(value[box])
        if value.grad is None or grad is None:
            set_own_grad(param, None if value.grad is None else with_part(param, value.grad[box].clone()))
        else:
            local(grad).copy_(value.grad[box])
        value.grad = None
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
    link.average_over_peers([mean])
    if link.is_warm_up_step:
        link.average_over_replicas([mean])
    return mean if isinstance(loss, Tensor) else mean.item()


def _plain(tensor: Tensor) -> Tensor:
    """Where its part lies, which with offload is the host. With one shard, that is the part's own memory."""
    part = local(tensor).detach()
    return whole(tensor).to(part.device, copy=True) if is_split(tensor) else part
