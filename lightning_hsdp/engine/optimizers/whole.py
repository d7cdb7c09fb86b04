"""The layout "whole": every rank runs the optimizer on whole tensors, as under DDP, and keeps its own rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import opened
from lightning_hsdp._torch.tensors import own_grad, set_own_grad, storage_users
from lightning_hsdp.engine.optimizers.contents import mapped, parameters
from lightning_hsdp.engine.optimizers.costs import Costs
from lightning_hsdp.engine.optimizers.draws import Draws
from lightning_hsdp.engine.optimizers.layout import Layout
from lightning_hsdp.mesh.placement import is_split, own_box, whole, with_part
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import size_text


class Whole(Layout):
    """It is right for any optimizer. Frozen parameters stay sharded, and act as whole ones if they are used."""

    name = "whole"

    def __init__(self, optimizer: Optimizer, link: Link, draws: Draws) -> None:
        super().__init__(optimizer, link)
        self._draws = draws
        # By each parameter's identity: its whole copy, if the optimizer has kept a view of it from an earlier step.
        self._kept: dict[int, Tensor] = {}

    def describe(self) -> str:
        params, costs = [param for param in parameters(self.optimizer) if param.requires_grad], Costs(self.optimizer)
        state = sum(costs.of(param).state for param in params)
        text = f"on whole tensors, with about {size_text(state)} of state on each rank"
        copies = 2 * sum(param.numel() * param.itemsize for param in params if is_split(param))
        return f"{text}, and {size_text(copies)} of weights and gradients during its step" if copies else text

    def placed(self, param: Tensor, state: Any) -> Any:
        return mapped(state, lambda _, each: _plain(each) if isinstance(each, DTensor) and each is not param else each)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with self._draws.seeded():
            yield
        self._draws.steps += 1

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """A line search must see one loss on all ranks, which is that of the global batch."""
        with self._draws.paused():
            loss = closure()
        if isinstance(loss, Tensor | float):
            self.group.settle()
            mean = torch.as_tensor(loss, dtype=getattr(loss, "dtype", torch.float64)).detach().clone()
            self.link.average_over_peers([mean])
            return mean if isinstance(loss, Tensor) else mean.item()
        return loss

    @contextmanager
    def updating(self) -> Iterator[None]:
        shards = [p for p in parameters(self.optimizer) if isinstance(p, DTensor)]
        shards = [param for param in shards if param.requires_grad or own_grad(param) is not None]
        with self.group.in_step():
            self.topology.world.count_collective()
            self.place_state()
            values = {id(param): self._gathered(param) for param in shards}
            with opened(shards, values):
                yield
            for param in shards:
                self._keep_rows(param, values[id(param)])

    @torch.no_grad()
    def _gathered(self, param: DTensor) -> Tensor:
        value, kept = _plain(param), self._kept.pop(id(param), None)
        value = value if kept is None else kept.copy_(value)
        value.grad = None if (grad := own_grad(param)) is None else _plain(grad)
        return value.requires_grad_(param.requires_grad)

    @torch.no_grad()
    def _keep_rows(self, param: DTensor, value: Tensor) -> None:
        box, grad = own_box(param), own_grad(param)
        local(param).copy_(value[box])
        if value.grad is None or grad is None:
            set_own_grad(param, None if value.grad is None else with_part(param, value.grad[box].clone()))
        else:
            local(grad).copy_(value.grad[box])
        value.grad = None
        if is_split(param) and storage_users(value) > storage_users(value.new_empty(1)):
            self._kept[id(param)] = value


def _plain(tensor: Tensor) -> Tensor:
    """Where its part lies, which with offload is the host. With one shard, that is the part's own memory."""
    part = local(tensor).detach()
    return whole(tensor).to(part.device, copy=True) if is_split(tensor) else part
