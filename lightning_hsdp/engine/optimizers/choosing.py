"""Choosing the layout in which an optimizer gives the weights of one process at the least cost."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.engine.optimizers.draws import Draws
from lightning_hsdp.engine.optimizers.reading import names_and_constants
from lightning_hsdp.engine.optimizers.shards import Shards
from lightning_hsdp.engine.optimizers.trial import (
    Findings,
    quietly,
    samples,
    small_shape,
    small_state,
    take_step,
    trial_twin,
)
from lightning_hsdp.mesh.placement import box_along, sharded_along
from lightning_hsdp.replica_sync.link import Link

_DTENSOR_NAMES = {"DTensor", "to_local", "full_tensor", "_local_tensor", "device_mesh"}


def choose(optimizer: Optimizer, findings: Findings, link: Link | None) -> str:
    """On all ranks. With no link, as for a plan, an optimizer that ought to run on shards is taken to."""
    knows_dtensor = not _DTENSOR_NAMES.isdisjoint(names_and_constants(optimizer))
    if findings.failure:
        return "shards" if knows_dtensor else "whole"
    # Where owners can run it, they give one process's result, which its own code for DTensors need not.
    is_built_for_shards = knows_dtensor and (findings.has_own_tensors or findings.coupling)
    may_be_sharded = (is_built_for_shards or findings.is_elementwise) and not findings.reads_loss
    if may_be_sharded and (link is None or _runs_on_shards(optimizer, link)):
        return "shards"
    return "whole" if findings.coupling else "owners"


def _runs_on_shards(optimizer: Optimizer, link: Link) -> bool:
    """The small tensors are split evenly, so that all ranks fail alike or not at all."""
    params = [param for param in samples(optimizer) if isinstance(param, DTensor)]

    def small(param: Any, like: Tensor) -> Tensor:
        if not isinstance(like, DTensor) or not like.ndim:
            return torch.zeros(small_shape(like.shape), dtype=like.dtype, device=like.device)
        rows, *rest = small_shape(like.shape)
        shape, mesh = (rows + -rows % link.topology.shards, *rest), param.device_mesh
        value = torch.rand(shape, device="cpu")[box_along(mesh, 0, shape)]
        return sharded_along(mesh, 0, shape, value.to(local(param).device, like.dtype, copy=True))

    for has_state in (False, True) if optimizer.state else (False,):
        try:
            with quietly(optimizer, Draws(0, link.topology.device)):
                state = small_state(optimizer, params, small) if has_state else {}
                twin, tiny = trial_twin(optimizer, (), {}), {id(p): nn.Parameter(small(p, p)) for p in params}
                for group, real in zip(twin.param_groups, optimizer.param_groups, strict=True):
                    group["params"] = [tiny[id(param)] for param in real["params"] if id(param) in tiny]
                    group.pop("param_names", None)
                twin.state.update({tiny[id(param)]: each for param, each in state.items()})
                layout = Shards(twin, link)
                for _ in range(2):
                    for param in params:
                        tiny[id(param)].grad = small(param, param)
                    with layout.stepping(), layout.updating():
                        take_step(twin, lambda: torch.ones(()))
            return True
        except Exception:
            continue
    return False
