"""Checking that an optimizer can train shards, and running it on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import handle_random_operators, local, run_fused_optimizers_on_parts
from lightning_hsdp._torch.tensors import tree_map_only
from lightning_hsdp.config.options import HALF, Dtypes
from lightning_hsdp.engine.whole.operators import draw_whole
from lightning_hsdp.engine.whole.sharded import as_dtensors
from lightning_hsdp.engine.whole.sources import source_of
from lightning_hsdp.mesh.placement import laid_out_alike, with_part
from lightning_hsdp.sharding.slots import REPLACED
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import Patches

# Their `step` gathers lists of tensors in `_init_group`, and then only updates those, element by element.
_LISTING_OPTIMIZERS = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
}


def parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return [grad for param in parameters(optimizer) if (grad := param.grad) is not None]


def check_optimizer(optimizer: Optimizer, names: dict[int, str], dtypes: Dtypes) -> None:
    params = parameters(optimizer)
    if stale := [getattr(param, REPLACED) for param in params if hasattr(param, REPLACED)]:
        raise ValueError(
            f"The optimizer holds parameters from before the model was sharded, so they would never train: {listed(stale)}."
            " Take them from the module inside `configure_optimizers`."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("LBFGS needs the whole gradient as one vector, so it cannot run on shards. Use DDP.")
    half = {names[id(p)]: p for p in params if p.dtype in HALF and p.requires_grad and id(p) in names}
    if half and dtypes.stored is None and dtypes.compute in HALF:
        rank_zero_warn(
            f"Mixed precision is meant to update float32 weights, but these are trained in {next(iter(half.values())).dtype}, where small updates are rounded away: {listed(list(half), 3)}."
            " Build the model with `dtype=torch.float32`, since transformers otherwise takes the dtype of its config."
        )


def updating_parts(optimizer: Optimizer) -> Patches:
    """Let torch's own optimizers work on this rank's parts, since DTensor's dispatch doubles the time of a step.

    Their state is still made, and kept, as sharded tensors.
    """

    def list_parts(original: Callable[..., Any], group: dict[str, Any], *lists: list[Tensor]) -> Any:
        result = original(group, *lists)
        # The compiler would keep the first step's parts for good. The first two lists are parameters and gradients.
        if not torch.compiler.is_compiling() and all(map(laid_out_alike, *lists[:2])):
            for tensors in lists:
                tensors[:] = map(local, tensors)
        return result

    patches = Patches()
    run_fused_optimizers_on_parts(patches)
    if type(optimizer) in _LISTING_OPTIMIZERS:
        patches.wrap(optimizer, "Optimizer._init_group", list_parts)
    return patches


def on_dtensors(optimizer: Optimizer) -> Patches:
    """Around the update itself, which all ranks run alike, and which may be written for torch's own ``DTensor``."""
    params, patches = parameters(optimizer), Patches()

    def draw(*call: Any) -> Any:
        for source in filter(None, map(source_of, params)):
            source.is_suspect = True
        return draw_whole(*call)

    patches.enter_context(as_dtensors(params))
    handle_random_operators(patches, draw)
    return patches


def move_to_host(optimizer: Optimizer, wholes: dict[int, nn.Parameter]) -> None:
    """Point it at the parameters that have replaced its shards."""

    def on_host(tensor: Tensor) -> Tensor:
        return with_part(tensor, local(tensor).cpu())

    for group in optimizer.param_groups:
        group["params"] = [wholes.get(id(param), param) for param in group["params"]]
    for key in list(optimizer.state):
        optimizer.state[wholes.get(id(key), key)] = tree_map_only(Tensor, on_host, optimizer.state.pop(key))
