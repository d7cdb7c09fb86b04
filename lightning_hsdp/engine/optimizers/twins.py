"""Calling an optimizer for some of its parameters, without changing it.

Beside each parameter's state, an optimizer has *common* state: its attributes, its groups' settings, and entries of
``state`` that belong to no parameter. A twin has a copy of that.
"""

import copy
import random
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.optim import OutOfReach, is_hook_table
from lightning_hsdp.engine.optimizers.contents import SCALARS, Path, mapped
from lightning_hsdp.mesh.flat import as_bytes

# The attribute under which an optimizer holds its `Runner`.
RUNNER = "_hsdp_runner"
# Entries of a group that have a value for each of its parameters.
_LISTS = ("params", "param_names")


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without methods that have been replaced, as a scheduler replaces ``step``. Those lead back to the original."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("state", "param_groups", "_opt_called", RUNNER)
        and not (callable(value) and callable(getattr(type(optimizer), name, None)))
    }


def _common_entries(optimizer: Optimizer) -> dict[Any, Any]:
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _lists_for(group: dict[str, Any], members: Collection[int]) -> dict[str, list[Any]]:
    places = [index for index, param in enumerate(group["params"]) if id(param) in members]
    return {key: [group[key][index] for index in places] for key in _LISTS if key in group}


def _is_its_own(value: object, optimizer: Optimizer) -> bool:
    """Whether it is a helper from the optimizer's own package. Anything else, such as a logger, is shared."""
    packages = {cls.__module__.partition(".")[0] for cls in type(optimizer).__mro__[:-1] if cls is not Optimizer}
    is_helper = hasattr(value, "__dict__") and not isinstance(value, nn.Module | type | Tensor) and not callable(value)
    return is_helper and type(value).__module__.partition(".")[0] in packages - {"torch"}


def twin_of(optimizer: Optimizer, members: Collection[int], state: Mapping[Any, Any]) -> Optimizer:
    """Its groups have only the parameters with these identities, and ``state`` is theirs."""
    twin: Any = object.__new__(type(optimizer))
    copies: dict[int, Any] = {id(optimizer): twin}

    def copied(_: Path, value: Any) -> Any:
        if id(value) in copies or isinstance(value, nn.Parameter):
            return copies.get(id(value), value)
        if isinstance(value, DTensor):
            raise OutOfReach(
                "The optimizer keeps a sharded tensor outside its `state`. Pass `optimizer_layout='whole'`."
            )
        if isinstance(value, MethodType) and value.__self__ is optimizer:
            return MethodType(value.__func__, twin)
        if isinstance(value, Tensor | torch.Generator):
            copies[id(value)] = value.detach().clone() if isinstance(value, Tensor) else value.clone_state()
        elif isinstance(value, set | random.Random | np.ndarray):
            copies[id(value)] = copy.copy(value)
        elif isinstance(value, np.random.Generator | np.random.RandomState):
            copies[id(value)] = copy.deepcopy(value)
        elif _is_its_own(value, optimizer):
            copies[id(value)] = helper = copy.copy(value)
            vars(helper).update(mapped(vars(value), copied))
        return copies.get(id(value), value)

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
    return [vars(optimizer), optimizer.state, *optimizer.param_groups]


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
        if id(leaf) not in seen and _is_its_own(leaf, optimizer):
            seen.add(id(leaf))
            return _flat(mapped(vars(leaf), described))
        return type(leaf).__name__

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
