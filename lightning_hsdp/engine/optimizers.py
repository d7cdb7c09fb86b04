"""Checking that an optimizer can train shards, and running it on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import after_slicing, handle_random_operators, local, run_fused_optimizers_on_parts
from lightning_hsdp._torch.tensors import own_grad, tree_map_only
from lightning_hsdp.config.options import HALF, Dtypes
from lightning_hsdp.engine.whole.operators import draw_whole
from lightning_hsdp.engine.whole.parameters import Parameter
from lightning_hsdp.engine.whole.sharded import as_dtensors, refusing_edits
from lightning_hsdp.engine.whole.sources import source_of
from lightning_hsdp.mesh.placement import laid_out_alike, with_part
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
    return [grad for grad in map(own_grad, parameters(optimizer)) if grad is not None]


def check_optimizer(optimizer: Optimizer, names: dict[int, str], dtypes: Dtypes) -> None:
    params = parameters(optimizer)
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

    states = [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
    patches.callback(adopt_state, optimizer)
    patches.enter_context(as_dtensors([*params, *map(own_grad, params), *states]))
    handle_random_operators(patches, draw)
    after_slicing(patches, refusing_edits)
    return patches


def adopt_state(optimizer: Optimizer) -> None:
    """Between steps, state that is sharded like its parameter acts as the whole tensor too."""
    for param, state in optimizer.state.items():
        if isinstance(param, DTensor) and isinstance(state, dict) and isinstance(source := source_of(param), Parameter):
            for key, value in state.items():
                if type(value) is DTensor and value.shape == param.shape and laid_out_alike(value, param):
                    source.adopt_state(value, key)


def move_to_host(optimizer: Optimizer, wholes: dict[int, nn.Parameter]) -> None:
    """Point it at the parameters that have replaced its shards."""

    def on_host(tensor: Tensor) -> Tensor:
        return with_part(tensor, local(tensor).cpu())

    for group in optimizer.param_groups:
        group["params"] = [wholes.get(id(param), param) for param in group["params"]]
    for key in list(optimizer.state):
        optimizer.state[wholes.get(id(key), key)] = tree_map_only(Tensor, on_host, optimizer.state.pop(key))
