"""Calling an optimizer for some of its parameters, without changing it.

Beside each parameter's state, an optimizer has *common* state: its attributes, its groups' settings, and entries of
``state`` that belong to no parameter. A twin has a copy of that.
"""

import itertools
import random
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.optim import is_hook_table
from lightning_hsdp.engine.optimizers.contents import SCALARS, Path, mapped
from lightning_hsdp.engine.optimizers.copying import Copier, NotCopyable, contents_of
from lightning_hsdp.mesh.flat import as_bytes

# The attribute under which an optimizer holds its `Runner`.
RUNNER = "_hsdp_runner"
# Entries of a group that have a value for each of its parameters.
_LISTS = ("params", "param_names")


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without the two methods that schedulers and we replace, which lead back to the original."""
    left_out = ("state", "param_groups", "_opt_called", "step", "zero_grad", RUNNER)
    return {name: value for name, value in vars(optimizer).items() if name not in left_out}


def _has_own_step(optimizer: Optimizer) -> bool:
    """Whether any code but torch's and ours has been put around its class's ``step``."""
    step: Any = optimizer.step
    while (step := getattr(step, "__func__", step)) is not type(optimizer).step:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith(("torch.", "lightning_hsdp.")):
            return True
        step = getattr(step, "__wrapped__", None)
    return False


def _common_entries(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _lists_for(group: dict[str, Any], members: Collection[int]) -> dict[str, list[Any]]:
    places = [index for index, param in enumerate(group["params"]) if id(param) in members]
    return {key: [group[key][index] for index in places] for key in _LISTS if key in group}


def twin_of(optimizer: Optimizer, members: Collection[int], state: Mapping[Any, Any]) -> Optimizer:
    """Its groups have only the parameters with these identities, and ``state`` is theirs."""
    if _has_own_step(optimizer):
        raise NotCopyable("The optimizer's `step` has been replaced")
    twin: Any = object.__new__(type(optimizer))
    copied = Copier(optimizer, twin)
    twin.param_groups = [{} for _ in optimizer.param_groups]
    twin.state = defaultdict(dict, state)
    attributes = {name: type(v)() if is_hook_table(name) else v for name, v in _attributes(optimizer).items()}
    vars(twin).update(mapped(attributes, copied))
    twin.state.update(mapped(_common_entries(optimizer), copied))
    for own, group in zip(twin.param_groups, optimizer.param_groups, strict=True):
        own |= mapped({key: value for key, value in group.items() if key not in _LISTS}, copied)
        own |= _lists_for(group, members)
    return twin


@contextmanager
def narrowed(optimizer: Optimizer, members: Collection[int]) -> Iterator[None]:
    """The optimizer itself has only these parameters and their state meanwhile."""
    before = [(group, {key: group[key] for key in _LISTS if key in group}) for group in optimizer.param_groups]
    others = [key for key in optimizer.state if isinstance(key, Tensor) and id(key) not in members]
    aside = {param: optimizer.state.pop(param) for param in others}
    try:
        for group, _ in before:
            group.update(_lists_for(group, members))
        yield
    finally:
        optimizer.state.update(aside)
        for group, lists in before:
            group.update(lists)


def holders(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """The dicts that hold its common state."""
    helpers = [contents_of(value) for value in _attributes(optimizer).values() if hasattr(value, "__dict__")]
    return [vars(optimizer), optimizer.state, *optimizer.param_groups, *(each or {} for each in helpers)]


def common_state(optimizer: Optimizer) -> dict[str, Any]:
    """By names that a message can show."""
    found = {name: value for name, value in _attributes(optimizer).items() if not is_hook_table(name)}
    found |= {f"state[{key!r}]": value for key, value in _common_entries(optimizer).items()}
    for index, group in enumerate(optimizer.param_groups):
        found |= {f"param_groups[{index}][{key!r}]": value for key, value in group.items() if key not in _LISTS}
    return found


def fingerprint(value: Any, optimizer: Optimizer, reads_device: bool) -> Any:
    """Equal for equal values, on any rank. Reading a tensor on the device would make the host wait."""
    seen = {id(optimizer)}

    def described(_: Path, leaf: Any) -> Any:
        if isinstance(leaf, nn.Parameter | DTensor):
            return "a parameter"
        if isinstance(leaf, Tensor):
            is_read = (leaf.is_cpu or reads_device) and type(leaf) is Tensor and leaf.layout == torch.strided
            return tuple(leaf.shape), is_read and zlib.crc32(as_bytes(leaf.cpu().contiguous()).numpy().data)
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.tolist()
        if isinstance(leaf, random.Random):
            return hash(leaf.getstate()[1])
        if isinstance(leaf, set):
            return len(leaf)
        if id(leaf) not in seen and len(seen) < 1000 and (contents := contents_of(leaf)):
            seen.add(id(leaf))
            return _flat(mapped(contents, described))
        return repr(leaf) if isinstance(leaf, itertools.count) else type(leaf).__name__

    return repr(value) if isinstance(value, SCALARS) else repr(_flat(mapped(value, described)))


def _flat(value: Any) -> Any:
    """Without keys, which may be parameters."""
    members = list(value.values()) if isinstance(value, dict) else value
    return members if isinstance(members, SCALARS) else [_flat(each) for each in members]


def fingerprints(optimizer: Optimizer, reads_device: bool = False) -> dict[str, Any]:
    return {name: fingerprint(value, optimizer, reads_device) for name, value in common_state(optimizer).items()}


def switches(optimizer: Optimizer) -> list[tuple[str, Any]]:
    """The settings that may choose what its step does. Of a number, that is only whether it is 0."""
    scalars = ((name, value) for name, value in common_state(optimizer).items() if isinstance(value, SCALARS))
    return [(name, value == 0 if type(value) in (int, float) else value) for name, value in scalars]
