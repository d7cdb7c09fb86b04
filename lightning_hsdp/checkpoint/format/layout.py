"""Between Lightning's checkpoint dict and flat items that are named alike on every rank and mesh.

The items follow ``FSDPStrategy``: ``model.<key>``, ``optimizer_N.state.<parameter>.<key>`` and
``optimizer_N.param_groups``. Shards found anywhere else become ``hsdp_tensors.<path>`` and each rank's own state
``hsdp_ranks.<rank>.*``. Whatever remains is the meta dict.
"""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import module_versions, with_module_versions
from lightning_hsdp.checkpoint.schema import Section
from lightning_hsdp.mesh.placement import SplitDims, owner_of, split_of, summed

T = TypeVar("T")

# The first part of the path of an item that is a shard from a hook, or belongs to a rank's own state.
_HOOK_SHARDS = "hsdp_tensors"
RANK_STATE = "hsdp_ranks"
# A dict with this key marks the place of a tensor that has become an item.
_REFERENCE = "__hsdp_tensor__"
# Random state alone has thousands of these, and training pauses while they are looked at.
_SCALARS = frozenset({int, float, bool, str, type(None)})

# The keys and positions that lead to a value in nested containers.
KeyPath = tuple[Any, ...]
Items = dict[KeyPath, Any]


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def rewrite(value: T, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> T:
    """Apply ``change`` from the top down, to all but scalars. A container is copied only if a member changed."""
    if (changed := change(path, value)) is not value:
        return changed
    members = _members_of(value)
    if not members:
        return value
    visited = {key: rewrite(each, change, (*path, key)) for key, each in members.items() if type(each) not in _SCALARS}
    if all(member is members[key] for key, member in visited.items()):
        return value
    return _with_members(value, members | visited)


def _members_of(value: object) -> dict[object, object]:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _with_members(container: Any, members: dict[Any, object]) -> Any:
    """A copy of any container that `_members_of` knows, with other members."""
    if isinstance(container, list | tuple):
        is_named_tuple = hasattr(container, "_fields")
        cls: type = type(container)
        return cls(*members.values()) if is_named_tuple else cls(members.values())
    result = copy.copy(container)
    for key, member in members.items():
        if isinstance(container, Mapping):
            result[key] = member
        else:
            object.__setattr__(result, key, member)  # The dataclass may be frozen.
    return result


def take_apart(checkpoint: dict[str, Any], rank: int) -> tuple[Items, dict[str, Any]]:
    """Split a checkpoint into its items and the meta dict. Its section's own state is that of the global ``rank``."""
    meta = dict(checkpoint)
    section = Section.of(checkpoint)
    items: Items = {}
    sharded: dict[str, SplitDims] = {}

    def add(path: KeyPath, value: object) -> None:
        if isinstance(value, DTensor):
            value = summed(value)
            # A tensor on one owner is of no use outside an optimizer's state, unless it comes back as a full tensor.
            if owner_of(value) is None or path[1] == "state":
                sharded[key_of(path)] = split_of(value)
        items[path] = value if isinstance(value, Tensor) else rewrite(value, extract_shard, path)

    def extract_shard(path: KeyPath, value: object) -> object:
        if not isinstance(value, DTensor):
            return value
        add((_HOOK_SHARDS, key_of(path)), value)
        return {_REFERENCE: key_of(path)}

    def extract_own_tensor(_: KeyPath, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        name = str(len(items))
        items[RANK_STATE, str(rank), name] = local(value)
        return {_REFERENCE: name}

    weights = meta.pop("state_dict", {})
    for name, value in weights.items():
        add(("model", name), value)
    if meta.get("optimizer_states"):
        assert section.optimizer_params is not None
        for index, optimizer in enumerate(meta.pop("optimizer_states")):
            for path, value in _optimizer_items(optimizer, section.optimizer_params[index]).items():
                add((f"optimizer_{index}", *path), value)
    own = section.own.to_dict() if section.own is not None else {}
    items[RANK_STATE, str(rank), "state"] = rewrite(own, extract_own_tensor)

    section.own = None
    section.module_versions = module_versions(weights)
    section.sharded = sharded
    section.store_in(meta)
    # This adds the meta dict's shards to `sharded`, which the result refers to and does not copy.
    return items, rewrite(meta, extract_shard)


def _optimizer_items(optimizer: dict[str, Any], names: list[str]) -> Items:
    """An optimizer's ``state_dict`` as items, with the parameters' names in place of their positions."""

    def name(key: object) -> object:
        if not isinstance(key, int):
            return key
        return names[key] if key < len(names) else str(key)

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
    """The nested containers that the items came from. In the paths of DCP, a number is a position in a list."""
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


def _resolve(tree: T, tensors: dict[str, Tensor]) -> T:
    """Replace each reference by its tensor."""

    def look_up(_: KeyPath, value: object) -> object:
        return tensors[value[_REFERENCE]] if isinstance(value, dict) and _REFERENCE in value else value

    return rewrite(tree, look_up)


def rank_states(items: Items) -> dict[int, dict[str, Any]]:
    """The own state of each global rank that has items here."""
    by_rank = _nest({path[1:]: value for path, value in items.items() if path[0] == RANK_STATE})
    return {int(rank): _resolve(parts["state"], parts) for rank, parts in by_rank.items()}


def put_together(items: Items, meta: dict[str, Any]) -> dict[str, Any]:
    """An ordinary Lightning checkpoint, from our items or those of ``FSDPStrategy`` or ``ModelParallelStrategy``."""
    tree = _nest({path: value for path, value in items.items() if path[0] != RANK_STATE})
    tensors = tree.pop(_HOOK_SHARDS, {})
    checkpoint = _resolve({**meta, **tree}, tensors) if tensors else {**meta, **tree}
    section = Section.of(checkpoint)
    section.ranks = rank_states(items)

    weights = checkpoint.pop("model", None) or tree.get("state_dict", {})
    checkpoint["state_dict"] = with_module_versions(weights, section.module_versions or {})
    section.module_versions = None
    count = sum(1 for key in tree if re.fullmatch(r"optimizer_\d+", key))
    if count:
        optimizers = [_by_position(checkpoint.pop(f"optimizer_{index}")) for index in range(count)]
        checkpoint["optimizer_states"] = [state for state, _ in optimizers]
        section.optimizer_params = [names for _, names in optimizers]
    section.store_in(checkpoint)
    return checkpoint


def _by_position(optimizer: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The inverse of `_optimizer_items`' naming: the ``state_dict`` with positions, and the names in that order."""
    if (groups := optimizer.get("param_groups")) is None:  # A wrapper may have a form of its own.
        return optimizer, []
    names = [name for group in groups for name in group["params"]]
    position = {name: index for index, name in enumerate(names)}
    state = {position.get(name, name): value for name, value in optimizer.get("state", {}).items()}
    groups = [{**group, "params": [position[name] for name in group["params"]]} for group in groups]
    return {**optimizer, "state": state, "param_groups": groups}, names


def item_key(path: KeyPath, section: Section) -> str:
    """The name of the item that a path into the checkpoint dict was stored as, apart from the model's own tensors."""
    if path[0] == "optimizer_states" and len(path) >= 5 and path[2] == "state" and isinstance(path[3], int):
        names = section.optimizer_params or []
        if path[1] < len(names) and path[3] < len(names[path[1]]):
            key = key_of((f"optimizer_{path[1]}", "state", names[path[1]][path[3]], *path[4:]))
            return key if len(path) == 5 else f"{_HOOK_SHARDS}.{key}"
    return f"{_HOOK_SHARDS}.{key_of(path)}"
