"""The class, hooks and marks that ``fully_shard`` puts on modules, and taking them off again."""

import inspect
import itertools
from typing import Any

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fully_shard

from lightning_hsdp._torch.modules import hook_tables, plain_class
from lightning_hsdp.support.patches import Patches


def allow_as_unit(cls: type) -> None:
    """Make the subclass that ``fully_shard`` will give such modules. Its own would have "FSDP" before its name.

    Python would also refuse that one for a module whose first base has no ``__dict__``, as ``Generic`` and ``ABC``.
    """
    if cls not in _fully_shard.cls_to_fsdp_cls:
        base: Any = cls
        while base.__dictoffset__:
            base = base.__base__
        front = FSDPModule if base is object else type("FSDPModule", (base, FSDPModule), {"__orig_bases__": ()})
        _fully_shard.cls_to_fsdp_cls[cls] = type(cls.__name__, (front, cls), {})


def without_fsdp_hooks(root: nn.Module) -> Patches:
    """Let the tree run as a plain module, and as fast. FSDP2's hooks and ours come back to their places in the order."""
    patches = Patches()
    for module in root.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks):
            if added := {key: hook for key, hook in hooks.items() if _is_added(hook)}:
                patches.undo_with("Module._forward_hooks", _put_back, hooks, added, list(hooks))
                for key in added:
                    del hooks[key]
        if "_is_fsdp_managed_module" in vars(module):
            patches.undo_with("Module._is_fsdp_managed_module", vars(module).update, {"_is_fsdp_managed_module": True})
            hide_from_transformers(module)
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


def _is_added(hook: Any) -> bool:
    hook = inspect.unwrap(getattr(hook, "hook", hook))  # `load_state_dict` and the compiler each wrap theirs.
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.startswith(("torch.distributed.fsdp", "lightning_hsdp."))


def hide_from_transformers(module: nn.Module) -> None:
    """Transformers looks for this mark, and then runs every layer that LayerDrop would skip.

    Its ``generate`` then also asks all ranks after each token whether they have finished.
    """
    vars(module).pop("_is_fsdp_managed_module", None)
