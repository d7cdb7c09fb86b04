"""The arguments that only ``FSDPStrategy`` and FSDP1 have."""

from typing import Any

import torch

from lightning_hsdp.config import options
from lightning_hsdp.support.messages import rank_zero_warn


def check_fixed_behavior(given: Any) -> None:
    """The three flags are always true here, and code that asked for False runs unchanged."""
    for argument, fact in (
        ("use_orig_params", "parameters always keep their names and shapes"),
        ("sync_module_states", "every rank always starts from rank 0's weights"),
        ("limit_all_gathers", "FSDP2 always bounds the gathers in flight, without stalling"),
    ):
        if not options.flag(argument, getattr(given, argument)):
            rank_zero_warn(f"`{argument}=False` has no effect: {fact}. Leave it out.")
    if given.device_id is not None:
        raise ValueError(
            f"`device_id` must be left out, but is {given.device_id!r}. Choose GPUs with `Trainer(devices=[...])`, or in Fabric."
        )


def checkpointing_policy(policy: Any, old: Any) -> options.Policy:
    if old in (None, False):
        return options.policy("activation_checkpointing_policy", policy)
    if policy is not None:
        raise ValueError(
            "`activation_checkpointing` is the old name of `activation_checkpointing_policy`. Give only one."
        )
    return options.policy("activation_checkpointing", "auto" if old is True else old)


def ignored(ignored_modules: Any, ignored_states: Any) -> list[Any] | None:
    """Modules, parameters, and regular expressions that match whole module names."""
    found: list[Any] = []
    for argument, value in (("ignored_modules", ignored_modules), ("ignored_states", ignored_states)):
        for item in [value] if isinstance(value, str | torch.nn.Module) else value or ():
            if not isinstance(item, str | torch.nn.Module | torch.nn.Parameter):
                raise ValueError(
                    f"`{argument}` must hold modules, parameters or patterns of module names, but holds {item!r}."
                )
            found.append(options.pattern(argument, item) if isinstance(item, str) else item)
    return found or None
