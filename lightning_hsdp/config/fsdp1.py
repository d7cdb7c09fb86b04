"""The arguments that only ``FSDPStrategy`` and FSDP1 have."""

from collections.abc import Iterable

from torch import nn

from lightning_hsdp.config import options
from lightning_hsdp.support.messages import rank_zero_warn


def check_fixed_behavior(
    use_orig_params: bool, sync_module_states: bool, limit_all_gathers: bool, device_id: int | None
) -> None:
    """The three flags are always true here, and code that asked for False runs unchanged."""
    for argument, value, fact in (
        ("use_orig_params", use_orig_params, "parameters always keep their names and shapes"),
        ("sync_module_states", sync_module_states, "every rank always starts from rank 0's weights"),
        ("limit_all_gathers", limit_all_gathers, "FSDP2 always bounds the gathers in flight, without stalling"),
    ):
        if not options.flag(argument, value):
            rank_zero_warn(f"`{argument}=False` has no effect: {fact}. Leave it out.")
    if device_id is not None:
        raise ValueError(
            f"`device_id` must be left out, but is {device_id!r}. Choose GPUs with `Trainer(devices=[...])`, or in Fabric."
        )


def checkpointing_policy(policy: options.Policy, old: bool | options.Policy) -> options.Policy:
    """``old`` is ``activation_checkpointing``, which ``FSDPStrategy`` still takes."""
    if old in (None, False):
        return options.policy("activation_checkpointing_policy", policy)
    if policy is not None:
        raise ValueError(
            "`activation_checkpointing` is the old name of `activation_checkpointing_policy`. Give only one."
        )
    return options.policy("activation_checkpointing", "auto" if old is True else old)


def ignored(
    ignored_modules: Iterable[object] | nn.Module | None, ignored_states: Iterable[object] | None
) -> list[str | nn.Module | nn.Parameter] | None:
    """Modules, parameters, and regular expressions that match whole module names."""
    found: list[str | nn.Module | nn.Parameter] = []
    for argument, value in (("ignored_modules", ignored_modules), ("ignored_states", ignored_states)):
        items = [value] if isinstance(value, str | nn.Module) else list(value or ())
        for item in items:
            if not isinstance(item, str | nn.Module | nn.Parameter):
                raise ValueError(
                    f"`{argument}` must hold modules, parameters or patterns of module names, but holds {item!r}."
                )
            found.append(options.pattern(argument, item) if isinstance(item, str) else item)
    return found or None
