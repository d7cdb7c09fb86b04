"""Choosing the modules that are gathered as one, and which of them owns each tensor."""

import importlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList
from torchmetrics import Metric

from lightning_hsdp._torch.modules import RunningStatsNorm, is_scripted, plain_class, run_policy_object
from lightning_hsdp.config.options import Policy
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.slots import Slot, children_first, slots_of

# A list with such a name holds alternatives, which ranks may choose between, and every rank must call every unit.
_ROUTED = re.compile("expert|head|branch|adapter|task|route|lora", re.IGNORECASE)
# In parameters. A smaller block computes for less time than its collectives take to start, so "auto" leaves it in the
# root, unless all such blocks together would take too much memory when they are gathered at once.
SMALL_BLOCK = 2**20
_MOST_JOINED = 2**23


@dataclass
class UnitPlan:
    """Which unit owns which tensors. ``units`` lists children before their parents, and the root last."""

    units: dict[nn.Module, list[Slot]]
    # Parameters that stay whole on every rank. They are also listed under their unit.
    replicated: set[Slot] = field(default_factory=set)
    # Blocks that "auto" has found and left in the root, since they are small.
    joined: list[nn.Module] = field(default_factory=list)

    @property
    def blocks(self) -> list[nn.Module]:
        """What ``activation_checkpointing_policy="auto"`` recomputes."""
        return [*list(self.units)[:-1], *self.joined]

    def above_root_parameters(self) -> set[nn.Module]:
        """The modules whose calls may need the root's weights. As in a unit, those inside a joined block are left out."""
        *_, in_root = self.units.values()
        joined = set(self.joined)
        sharded = [slot for slot in in_root if slot.is_parameter and slot not in self.replicated]
        found: set[nn.Module] = set()
        for slot in sharded:
            for path in slot.paths:
                end = next((depth for depth, module in enumerate(path, 1) if module in joined), len(path))
                found.update(path[:end])
        return found


def select(argument: str, policy: Policy, root: nn.Module) -> list[nn.Module]:
    """The modules below the root that a policy names."""
    if policy is None:
        return []
    if policy == "auto":
        chosen = list(_automatic(root, set()))
    elif isinstance(policy, list):
        chosen = [module for wanted in policy for module in _instances(argument, wanted, root)]
    elif (picked := run_policy_object(policy, root)) is not None:
        if any(picked.values()):
            rank_zero_warn(f"`{argument}` returns options for single modules. They have no effect here.")
        chosen = list(picked)
    else:
        chosen = []
        _by_size(root, policy, chosen)
    usable = _callable_modules(root)
    chosen = [module for module in dict.fromkeys(chosen) if module in usable]
    if not chosen and policy != "auto":
        raise _matches_nothing(argument, policy, root)
    return chosen


def _callable_modules(root: nn.Module) -> set[nn.Module]:
    """Weights are gathered when their unit is called, so a module that is never called cannot be one."""
    read_by_parent = {module.out_proj for module in root.modules() if isinstance(module, nn.MultiheadAttention)}
    containers = nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict | ParametrizationList
    return {
        module
        for module in root.modules()
        if module is not root
        and module not in read_by_parent
        and not is_scripted(module)
        and (type(module).forward is not nn.Module.forward or "forward" in vars(module))
        and not (isinstance(module, containers) and type(module).__module__.startswith("torch."))
    }


def _matches_nothing(argument: str, policy: object, root: nn.Module) -> ValueError:
    classes = sorted({_class_name(module) for module in _callable_modules(root)})
    return ValueError(
        f"`{argument}` must match a module that has a `forward`, but {policy!r} matches none."
        f" The model has these classes: {', '.join(classes)}."
    )


def _class_name(module: nn.Module) -> str:
    return plain_class(module).__name__


def _instances(argument: str, wanted: type | str, root: nn.Module) -> list[nn.Module]:
    def matches(cls: type) -> bool:
        return wanted in (cls, cls.__name__, f"{cls.__module__}.{cls.__qualname__}")

    found = [module for module in root.modules() if any(map(matches, type(module).__mro__))]
    if not found and isinstance(wanted, str) and "." in wanted:  # An import path need not be where it was defined.
        path, _, name = wanted.rpartition(".")
        try:
            cls = getattr(importlib.import_module(path), name)
            found = [module for module in root.modules() if isinstance(module, cls)]
        except (ImportError, AttributeError, TypeError, ValueError) as error:
            raise _matches_nothing(argument, wanted, root) from error
    if not found:
        raise _matches_nothing(argument, wanted, root)
    return found


def _automatic(module: nn.Module, declared: set[str]) -> Iterator[nn.Module]:
    """The outermost modules that Hugging Face declares indivisible or, without such a list, that repeat."""
    if names := huggingface.indivisible_classes(module):
        declared = declared | (names & {_class_name(inner) for inner in module.modules()})
    stack = isinstance(module, nn.ModuleList | nn.Sequential) or _is_numbered(module)
    repeats = Counter(map(_class_name, module.children()))
    for name, child in module.named_children():
        is_block = _class_name(child) in declared if declared else stack and repeats[_class_name(child)] > 1
        if is_block and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            if _size(child):
                yield child
        elif not (isinstance(child, nn.ModuleList | nn.ModuleDict) and _ROUTED.search(name)):
            yield from _automatic(child, declared)


def _too_small(blocks: list[nn.Module]) -> list[nn.Module]:
    """The smallest come first, and blocks of one size are treated alike."""
    sizes = {block: _size(block) for block in blocks}
    joined = 0
    largest_joined = 0
    for size, count in sorted(Counter(sizes.values()).items()):
        joined += size * count
        if size >= SMALL_BLOCK or joined > _MOST_JOINED:
            break
        largest_joined = size
    return [block for block in blocks if sizes[block] <= largest_joined]


def _is_numbered(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleDict) and all(key.isdecimal() for key in module)


def _size(module: nn.Module) -> int:
    return sum(param.numel() for param in module.parameters())


def _by_size(module: nn.Module, policy: Any, chosen: list[nn.Module]) -> int:
    """FSDP1's walk, for a parameter count or one of its callable policies. Returns how much was given to units."""

    def accepts(recurse: bool, size: int) -> bool:
        if isinstance(policy, int):
            return size >= policy and (recurse or not isinstance(module, nn.ModuleList | nn.ModuleDict))
        return policy(module=module, recurse=recurse, nonwrapped_numel=size)

    size = _size(module)
    if not accepts(True, size):
        return 0
    taken = sum(_by_size(child, policy, chosen) for child in module.children())
    if not accepts(False, size - taken):
        return taken
    chosen.append(module)
    return size


def ignored_slots(
    ignored: Iterable[str | nn.Module | nn.Parameter] | None, root: nn.Module, slots: list[Slot]
) -> set[Slot]:
    found: set[Slot] = set()
    by_tensor = {id(slot.tensor): slot for slot in slots}
    for item in ignored or ():
        if isinstance(item, str):
            targets = [module for name, module in root.named_modules() if re.fullmatch(item, name)]
        else:
            targets = [item]
        params = {id(p) for t in targets for p in (t.parameters() if isinstance(t, nn.Module) else [t])}
        matched = {by_tensor[param] for param in params if param in by_tensor}
        if not matched and (params or not targets):
            names = [name for name, _ in root.named_modules() if name]
            raise ValueError(
                f"`ignored_modules` must name parts of the model, but {item if isinstance(item, str) else type(item).__name__!r} names none."
                f" Its modules are: {listed(names, 30)}."
            )
        found |= matched
    return found


def plan_units(
    root: nn.Module, options: ShardingOptions, marked: Iterable[nn.Module] = (), kept_whole: Collection[str] = ()
) -> UnitPlan:
    """``marked`` are modules that the user made units by hand. They take the place of the automatic choice."""
    chosen = set(marked)
    joined = []
    if not (chosen and options.wrap_policy == "auto"):
        named = select("auto_wrap_policy", options.wrap_policy, root)
        joined = _too_small(named) if options.wrap_policy == "auto" else []
        chosen.update(set(named) - set(joined))
    chosen.add(root)
    slots = slots_of(root)
    params = [slot for slot in slots if slot.is_parameter]

    # FSDP2 rejects scalars, and a norm with running statistics needs weights in the dtype of those statistics.
    replicated = ignored_slots(options.ignored, root, params)
    replicated |= {slot for slot in params if slot.tensor.ndim == 0 or slot.tensor.numel() == 0}
    replicated |= {slot for slot in params if slot.name in kept_whole}
    # Lightning moves a logged metric between devices, with any network inside it.
    replicated |= {slot for slot in params if any(isinstance(module, Metric) for module in slot.paths[0])}
    replicated |= {slot for slot in params if any(is_scripted(module) for module, _ in slot.holders)}
    if options.dtypes.param or options.dtypes.autocast:
        replicated |= {slot for slot in params if isinstance(slot.module, RunningStatsNorm)}

    def owner(slot: Slot) -> nn.Module:
        """The lowest unit that contains every use."""
        above_all = set.intersection(*(set(map(id, path)) for path in slot.paths))  # A metric equals anything.
        return next(m for m in reversed(slot.paths[0]) if m in chosen and id(m) in above_all)

    # The trainable parameters of a unit must share a dtype, so those of a rarer one move out.
    usable = _callable_modules(root)
    trainable = [slot for slot in params if slot.tensor.requires_grad and slot not in replicated]
    for may_split in (True, False):
        owners = {slot: owner(slot) for slot in trainable}
        weights: dict[nn.Module, Counter[torch.dtype]] = {}
        for slot, unit in owners.items():
            weights.setdefault(unit, Counter())[slot.tensor.dtype] += slot.tensor.numel()
        for slot, unit in owners.items():
            if slot.tensor.dtype != weights[unit].most_common(1)[0][0]:
                if not may_split:
                    replicated.add(slot)
                elif slot.module in usable:
                    chosen.add(slot.module)

    chosen = {root} | {owner(slot) for slot in params if slot not in replicated}
    units: dict[nn.Module, list[Slot]] = {module: [] for module in children_first(root) if module in chosen}
    for slot in slots:
        units[owner(slot)].append(slot)
    return UnitPlan(units, replicated, [block for block in joined if block not in units])
