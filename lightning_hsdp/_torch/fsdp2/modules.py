"""The hooks and marks that ``fully_shard`` puts on modules, and taking them off again."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard import _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState, _get_module_fsdp_state

from lightning_hsdp._torch.modules import hook_tables, plain_class
from lightning_hsdp.support.patches import Patches


def shard_keeping_class(module: nn.Module, **options: Any) -> None:
    """``fully_shard`` would give the module a subclass. That only adds methods, which `FSDPMethods` has too."""
    with Patches() as patches:
        patches.replace(_fully_shard, "_fully_shard.cls_to_fsdp_cls", {type(module): type(module)})
        fully_shard(module, **options)


def state_of(module: nn.Module) -> Any:
    """FSDP2's state, if the module is a unit."""
    return _get_module_fsdp_state(module)


class FSDPMethods(FSDPModule):
    """The methods of an ``FSDPModule``, for a unit that has kept its class. None of them may recurse."""

    def __new__(cls, state: FSDPState) -> "FSDPMethods":
        return object.__new__(cls)

    def __init__(self, state: FSDPState) -> None:
        self._state = state

    def _get_fsdp_state(self) -> FSDPState:
        return self._state


def without_fsdp_hooks(root: nn.Module) -> Patches:
    """Let the tree run as a plain module, and as fast. FSDP2's hooks and ours come back to their places in the order."""
    patches = Patches()
    for module in root.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks):
            if added := {key: hook for key, hook in hooks.items() if _is_added(hook)}:
                patches.undo_with("Module._forward_hooks", _put_back, hooks, added, list(hooks))
                for key in added:
                    del hooks[key]
        if hide_from_transformers(module):
            patches.undo_with("Module._is_fsdp_managed_module", show_to_transformers, module)
    return patches


def _put_back(hooks: Any, added: dict[int, Any], order: list[int]) -> None:
    hooks.update(added)
    for key in reversed(order):
        if key in hooks:
            hooks.move_to_end(key, last=False)


def remove_fsdp(root: nn.Module) -> None:
    """Undo ``fully_shard``, apart from the parameters, which the caller replaces."""
    for module in root.modules():
        _module_state_mapping.pop(module, None)
        strip(module)


def strip(module: nn.Module) -> None:
    """Take FSDP2's class, state and hooks off one module, and our hooks too."""
    if isinstance(module, FSDPModule):
        module.__class__ = plain_class(module)
    for key in (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(key, None)
    tables = hook_tables(module).values()
    added = {key for table in tables for key, hook in table.items() if _is_added(hook)}
    for table, key in itertools.product(tables, added):
        table.pop(key, None)


def _is_added(hook: Callable[..., object]) -> bool:
    hook = inspect.unwrap(getattr(hook, "hook", hook))  # `load_state_dict` and the compiler each wrap theirs.
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.startswith(("torch.distributed.fsdp", "lightning_hsdp."))


def hide_from_transformers(module: nn.Module) -> bool:
    """Transformers looks for this mark, and then runs every layer that LayerDrop would skip.

    Its ``generate`` then also asks all ranks after each token whether they have finished. Returns whether it was there.
    """
    return vars(module).pop("_is_fsdp_managed_module", False)


def show_to_transformers(module: nn.Module) -> None:
    vars(module)["_is_fsdp_managed_module"] = True
