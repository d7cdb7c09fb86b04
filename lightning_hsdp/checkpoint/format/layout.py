"""Between Lightning's checkpoint dict and flat items that are named alike on every rank and mesh.

The items follow ``FSDPStrategy``: ``model.<key>``, ``optimizer_N.state.<parameter>.<key>`` and
``optimizer_N.param_groups``. Shards found anywhere else become ``hsdp_tensors.<path>`` and each rank's own state
``hsdp_ranks.<rank>.*``. Whatever remains is the meta dict.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import module_versions, with_module_versions
from lightning_hsdp.mesh.placement import owner_of, split_of, summed

# The key of our own section in a checkpoint dict.
SECTION = "hsdp"
_REFERENCE = "__hsdp_tensor__"
# Random state alone holds thousands of these, and training pauses while they are looked at.
_SCALARS = {int, float, bool, str, type(None)}

KeyPath = tuple[Any, ...]
Items = dict[KeyPath, Any]


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def rewrite(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Apply ``change`` from the top down, to all but scalars. A container is copied only if a member changed."""
    if (changed := change(path, value)) is not value:
        return changed
    if isinstance(value, Mapping):
        members = dict(value)
    elif isinstance(value, list | tuple):
        members = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    else:
        return value
    visited = {key: rewrite(each, change, (*path, key)) for key, each in members.items() if type(each) not in _SCALARS}
    if all(member is members[key] for key, member in visited.items()):
        return value
    new = members | visited
    if isinstance(value, list | tuple):
        return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)(new.values())
    result: Any = copy.copy(value)
    for key, member in new.items():
        (result.__setitem__ if isinstance(value, Mapping) else object.__setattr__.__get__(result))(key, member)
    return result


def take_apart(checkpoint: dict[str, Any], rank: int) -> tuple[Items, dict[str, Any]]:
    """The items, and the meta dict. The checkpoint's section names each optimizer's parameters."""
    meta = dict(checkpoint)
    section = meta[SECTION] = dict(meta[SECTION])
    items: Items = {}
    section["sharded"] = sharded = {}

    def add(path: KeyPath, value: Any) -> None:
        # What has an owner is of no use outside an optimizer's state, unless it comes back whole.
        if isinstance(value, DTensor) and (owner_of(value := summed(value)) is None or path[1] == "state"):
            sharded[key_of(path)] = split_of(value)
        items[path] = value if isinstance(value, Tensor) else rewrite(value, set_aside, path)

    def set_aside(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, DTensor):
            return value
        add(("hsdp_tensors", key_of(path)), value)
        return {_REFERENCE: key_of(path)}

    def set_aside_own(path: KeyPath, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        name = str(len(items))
        items["hsdp_ranks", str(rank), name] = local(value)
        return {_REFERENCE: name}

    weights = meta.pop("state_dict", {})
    section["module_versions"] = module_versions(weights)
    for name, value in weights.items():
        add(("model", name), value)
    if meta.get("optimizer_states"):
        for index, optimizer in enumerate(meta.pop("optimizer_states")):
            for path, value in _optimizer_items(optimizer, section["optimizer_params"][index]).items():
                add((f"optimizer_{index}", *path), value)
    items["hsdp_ranks", str(rank), "state"] = rewrite(section.pop("own"), set_aside_own)
    return items, rewrite(meta, set_aside)


def _optimizer_items(optimizer: dict[str, Any], names: list[str]) -> Items:
    def name(key: Any) -> str:
        return key if not isinstance(key, int) else names[key] if key < len(names) else str(key)

    items: Items = {(key,): value for key, value in optimizer.items() if key != "state"}
    if "param_groups" in optimizer:
        items["param_groups",] = [{**g, "params": list(map(name, g["params"]))} for g in optimizer["param_groups"]]
    for key, state in optimizer.get("state", {}).items():
        if isinstance(state, dict) and state and all(isinstance(field, str) for field in state):
            items.update({("state", name(key), field): value for field, value in state.items()})
        else:
            items["state", name(key)] = state
    return items


def _nest(items: Items) -> dict[str, Any]:
    """In the paths of ``torch.distributed.checkpoint``, a number is a position in a list."""
    tree: dict[Any, Any] = {}
    for path, value in items.items():
        node = tree
        for part in path[:-1]:
            node = node.setdefault(part, {})
        node[path[-1]] = value
    listed = {path[:depth] for path in items for depth, part in enumerate(path) if isinstance(part, int)}

    def lists(path: KeyPath, node: Any) -> Any:
        if path not in listed:
            return node
        return [rewrite(node.get(index), lists, (*path, index)) for index in range(max(node) + 1)]

    return rewrite(tree, lists) if listed else tree


def _resolve(value: Any, tensors: dict[str, Tensor]) -> Any:
    return rewrite(value, lambda _, v: tensors[v[_REFERENCE]] if isinstance(v, dict) and _REFERENCE in v else v)


def own_states(items: Items) -> dict[int, Any]:
    """The own state of each rank that has items here."""
    by_rank = _nest({path[1:]: value for path, value in items.items() if path[0] == "hsdp_ranks"})
    return {int(rank): _resolve(parts["state"], parts) for rank, parts in by_rank.items()}


def put_together(items: Items, meta: dict[str, Any]) -> dict[str, Any]:
    """An ordinary Lightning checkpoint, from our items or those of ``FSDPStrategy`` or ``ModelParallelStrategy``."""
    tree = _nest({path: value for path, value in items.items() if path[0] != "hsdp_ranks"})
    tensors = tree.pop("hsdp_tensors", {})
    checkpoint = _resolve({**meta, **tree}, tensors) if tensors else {**meta, **tree}
    section = checkpoint[SECTION] = {**checkpoint.get(SECTION, {}), "ranks": own_states(items)}

    weights = checkpoint.pop("model", None) or tree.get("state_dict", {})
    checkpoint["state_dict"] = with_module_versions(weights, section.pop("module_versions", {}))
    numbered = [key for key in tree if re.fullmatch(r"optimizer_\d+", key)]
    if numbered:
        optimizers = [_by_position(checkpoint.pop(f"optimizer_{index}")) for index in range(len(numbered))]
        checkpoint["optimizer_states"], section["optimizer_params"] = map(list, zip(*optimizers, strict=True))
    return checkpoint


def _by_position(optimizer: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    if (groups := optimizer.get("param_groups")) is None:  # A wrapper's own form.
        return optimizer, []
    names = [name for group in groups for name in group["params"]]
    position = {name: index for index, name in enumerate(names)}
    state = {position.get(name, name): value for name, value in optimizer.get("state", {}).items()}
    groups = [{**group, "params": [position[name] for name in group["params"]]} for group in groups]
    return {**optimizer, "state": state, "param_groups": groups}, names


def item_key(path: KeyPath, section: dict[str, Any]) -> str:
    """The name of the item that a path into the checkpoint dict was stored as, apart from the model's own tensors."""
    if path[0] == "optimizer_states" and len(path) >= 5 and path[2] == "state" and isinstance(path[3], int):
        names = section["optimizer_params"]
        if path[1] < len(names) and path[3] < len(names[path[1]]):
            key = key_of((f"optimizer_{path[1]}", "state", names[path[1]][path[3]], *path[4:]))
            return key if len(path) == 5 else f"hsdp_tensors.{key}"
    return f"hsdp_tensors.{key_of(path)}"
