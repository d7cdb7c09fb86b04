"""The tables inside a module, a metric and a state dict."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp.wrap import CustomPolicy, ModuleWrapPolicy
from torch.nn.modules.batchnorm import _NormBase
from torchmetrics import Metric

from lightning_hsdp._torch.names import require

RunningStatsNorm = _NormBase
_HOOK_TABLES = {name for name in vars(nn.Module()) if "_hooks" in name}


def metric_defaults(module: nn.Module) -> list[dict[str, Any]]:
    return [module._defaults] if isinstance(module, Metric) else []


def move_metrics(root: nn.Module, device: torch.device) -> None:
    """Move their state, but not a network inside one, which is placed with the other parameters."""
    for metric in [module for module in root.modules() if isinstance(module, Metric)]:
        modules = metric._modules
        metric._modules = {}
        metric._device = device  # It may still say meta.
        metric.to(device)
        metric._modules = modules


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The live table of children. Unlike ``named_children``, it lists a module again under its second name."""
    return module._modules


def plain_class(module: nn.Module) -> type:
    """The class that the module had before the user gave it to ``fully_shard``."""
    return type(module).__mro__[2] if isinstance(module, FSDPModule) else type(module)


def is_scripted(module: nn.Module) -> bool:
    """TorchScript runs such a module, without Python's hooks and on parameters of its own keeping."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def hook_tables(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The live tables of its hooks and of their options, by attribute."""
    return {name: table for name, table in vars(module).items() if name in _HOOK_TABLES}


def hook_ids(module: nn.Module) -> list[int]:
    """The ids of the hooks that see its inputs, its outputs or their gradients."""
    return [*module._forward_pre_hooks, *module._forward_hooks, *module._backward_pre_hooks, *module._backward_hooks]


def has_backward_hooks(root: nn.Module) -> bool:
    return has_global_hooks() or any(each._backward_pre_hooks or each._backward_hooks for each in root.modules())


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def take_forward_hooks(module: nn.Module, package: str) -> list[list[tuple[Callable[..., Any], bool]]]:
    """Remove the hooks that a package has defined. Returns those for before and for after, and which take keywords."""
    sides = (
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        (module._forward_hooks, module._forward_hooks_with_kwargs),
    )
    taken = []
    for hooks, with_kwargs in sides:
        keys = [key for key, hook in hooks.items() if (getattr(hook, "__module__", None) or "").startswith(package)]
        taken.append([(hooks.pop(key), with_kwargs.pop(key, False)) for key in keys])
    return taken


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. Unlike ``named_parameters``, it can be written to."""
    return module._parameters


def convert(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """What ``to()`` and its like call, as the module's class defines it."""
    return type(module)._apply(module, *args, **kwargs)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def run_policy_object(policy: Any, root: nn.Module) -> dict[nn.Module, dict[str, Any]] | None:
    """What a ``ModuleWrapPolicy`` or ``CustomPolicy`` selects, or None for any other object."""
    if not isinstance(policy, ModuleWrapPolicy | CustomPolicy) and not hasattr(policy, "_run_policy"):
        return None
    require("A wrap policy object")
    return policy._run_policy(root, set(), {})


def module_versions(state: Mapping[str, Any]) -> dict[str, Any]:
    """What ``state_dict`` notes for ``load_state_dict`` about each module, by its name."""
    return dict(getattr(state, "_metadata", None) or {})


def with_module_versions(state: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    result: Any = OrderedDict(state)
    result._metadata = OrderedDict(versions)
    return result


def has_own_loader(module: nn.Module) -> bool:
    """Whether its class overrides how ``load_state_dict`` fills its tensors."""
    return type(module)._load_from_state_dict is not nn.Module._load_from_state_dict
