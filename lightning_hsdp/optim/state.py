"""Walks an optimizer's parameters, its nested state and the optimizers that it wraps."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import add_step_pre_hook
from lightning_hsdp._torch.tensors import own_grad, tree_map_only
from lightning_hsdp.config.options import HALF, Dtypes
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.engine.proxy.sharded import adopt
from lightning_hsdp.engine.proxy.swapping import swap_in_shards_of
from lightning_hsdp.mesh.placement import with_part
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.replaced import successor

# The keys and indices that lead to a value in nested state.
Path = tuple[Any, ...]
SCALARS = (int, float, complex, str, bytes, type(None))
# Entries of a group that have a value for each of its parameters.
LISTS = ("params", "param_names")


def parameters(optimizer: Optimizer) -> list[Tensor]:
    """Its parameters, with their shards swapped in, also in the middle of a step."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    swap_in_shards_of(params)
    return params


@torch.compiler.disable
def swap_in_shards(optimizer: Optimizer, *_: object) -> None:
    """A hook for an optimizer, whose state must be made like the shards even if it is called in the middle of a step."""
    parameters(optimizer)


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in LISTS}


def gradients(optimizer: Optimizer) -> list[Tensor]:
    return [grad for grad in map(own_grad, parameters(optimizer)) if grad is not None]


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers to which a wrapper, such as Lookahead or SAM, leaves the update."""
    found: dict[int, Optimizer] = {}
    for value in vars(optimizer).values():
        if isinstance(value, dict):
            members = list(value.values())
        else:
            members = list(value) if isinstance(value, list | tuple) else [value]
        found |= {id(each): each for each in members if issubclass(type(each), Optimizer) and each is not optimizer}
    return list(found.values())


def innermost(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that make the update. That is the optimizer itself, unless it is a wrapper."""
    found = {id(leaf): leaf for inner in wrapped_by(optimizer) for leaf in innermost(inner)}
    return list(found.values()) or [optimizer]


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of nested state, with ``change`` applied to all but the scalars. It is several times as quick as torch's."""
    if isinstance(value, SCALARS):
        return value
    if isinstance(value, dict):
        copy = value.copy()
        copy.update({key: mapped(each, change, (*path, key)) for key, each in value.items()})
        return copy
    if type(value) not in (list, tuple, deque):
        return change(path, value)
    members = [mapped(each, change, (*path, index)) for index, each in enumerate(value)]
    return deque(members, value.maxlen) if isinstance(value, deque) else type(value)(members)


def leaves(value: Any) -> dict[Path, Any]:
    """The values in nested state by their paths, apart from the scalars."""
    found: dict[Path, Any] = {}
    mapped(value, found.setdefault)
    return found


def replace_state(optimizer: Optimizer, param: Tensor, state: Any) -> None:
    """Replace a parameter's state within the same dict, to which a wrapper may refer."""
    if isinstance(old := optimizer.state.get(param), dict) and isinstance(state, dict) and old is not state:
        old.clear()
        old.update(state)
    else:
        optimizer.state[param] = state


def warn_of_half_weights(optimizer: Optimizer, names: dict[int, str], dtypes: Dtypes) -> None:
    half = {names[id(p)]: p for p in parameters(optimizer) if p.dtype in HALF and p.requires_grad and id(p) in names}
    if half and dtypes.stored is None and dtypes.compute in HALF:
        rank_zero_warn(
            f"Mixed precision is meant to update float32 weights, but these are trained in {next(iter(half.values())).dtype}, where small updates are rounded away: {listed(list(half), 3)}."
            " Build the model with `dtype=torch.float32`, since transformers otherwise takes the dtype of its config."
        )


def move_to_host(optimizer: Optimizer) -> None:
    """Called once its model is unsharded. The state stays sharded, and moves to the host."""

    def on_host(tensor: Tensor) -> Tensor:
        moved: Any = with_part(tensor, local(tensor).cpu())
        if (record := record_of(tensor)) is None:
            return moved
        return adopt(moved, ShardRecord(record.tracker, record.number, moved, record.label))

    for group in optimizer.param_groups:
        group["params"] = list(map(successor, group["params"]))
    for key in list(optimizer.state):
        optimizer.state[successor(key)] = tree_map_only(Tensor, on_host, optimizer.state.pop(key))
    for inner in wrapped_by(optimizer):
        move_to_host(inner)
    with suppress(AttributeError):  # A wrapper around another optimizer may have no hooks.
        # This patch is never undone, since the state stays sharded for as long as the optimizer exists.
        add_step_pre_hook(optimizer, _refuse_sharded_state, Patches())


def _refuse_sharded_state(optimizer: Optimizer, *_: object) -> None:
    is_unsharded = not any(isinstance(param, DTensor) for param in parameters(optimizer))
    if is_unsharded and any(isinstance(leaf, DTensor) for leaf in leaves(list(optimizer.state.values())).values()):
        raise RuntimeError(
            "`unshard_after_run` has made the model whole, but this optimizer's state is still sharded, so it cannot step."
            " Make a new optimizer, or resume from a checkpoint."
        )
