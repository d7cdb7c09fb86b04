"""What a plan is made for: a model with its config, and the command's flags, which take precedence."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

import yaml
from torch import nn

from lightning_hsdp.config.options import count, dtypes_for
from lightning_hsdp.config.settings import Settings, ShardingOptions
from lightning_hsdp.planning.report import TrainerArguments
from lightning_hsdp.replica_sync.modes import parse_mode

_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


@dataclass
class ConfiguredModel:
    """The model to plan for, and what its config says."""

    model: nn.Module
    settings: Settings
    strategy_class: str
    strategy_args: dict[str, object] = field(default_factory=dict)
    # The config's `trainer` section, whose values are used for flags that are not given.
    trainer: dict[str, object] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass
class PlanFlags:
    """The command's flags. One that is None is taken from the config."""

    memory: int
    nodes: int | None
    devices: int | None
    link: float | None
    batch_shape: tuple[int, ...] | None
    precision: str | None
    accumulate: int | None
    optimizer: str | None
    zero2: bool
    activation_checkpointing: bool
    replica_sync: str | dict[str, object] | None
    backend: str | None
    tensor_parallel_size: int | None = None
    step_time: float | None = None


def trainer_arguments(configured: ConfiguredModel, flags: PlanFlags) -> TrainerArguments:
    def number(flag: str, given: int | None, key: str, default: int | None) -> int:
        if given is not None:
            return count(flag, given)
        value = configured.trainer.get(key)
        if isinstance(value, str):  # LightningCLI reads "2" as 2, and the Trainer reads "0,1" as two devices.
            value = re.findall(r"\d+", value) if "," in value else yaml.safe_load(value)
        if key == "devices" and isinstance(value, list):
            value = len(value)
        if value not in (None, "auto", -1):
            return count(f"trainer.{key}", value)
        if default is None:
            raise ValueError(f"`{flag}` must be a whole number, since no config gives one. Add, say, `{flag} 8`.")
        return default

    precision = str(flags.precision or configured.trainer.get("precision") or "32-true")
    return {
        "num_nodes": number("--nodes", flags.nodes, "num_nodes", 1),
        "devices": number("--devices", flags.devices, "devices", None),
        "precision": _SHORT_PRECISIONS.get(precision, precision),
        "accumulate_grad_batches": number("--accumulate", flags.accumulate, "accumulate_grad_batches", 1),
    }


def sharding_options(configured: ConfiguredModel, flags: PlanFlags, precision: str) -> ShardingOptions:
    given = configured.settings.sharding
    return replace(
        given,
        dtypes=dtypes_for(precision, configured.settings.mixed_precision),
        reshard_after_forward=given.reshard_after_forward and not flags.zero2,
        checkpointing_policy="auto" if flags.activation_checkpointing else given.checkpointing_policy,
        replica_sync=parse_mode(flags.replica_sync) or given.replica_sync,
    )


def wanted_tensor_size(configured: ConfiguredModel, flags: PlanFlags) -> int:
    """The `tensor_parallel_size` that the user asks for. With 1, the plan may choose a larger one."""
    if flags.tensor_parallel_size is None:
        return configured.settings.mesh.tensor_size
    return count("--tensor-parallel-size", flags.tensor_parallel_size)


def uses_gloo(configured: ConfiguredModel, flags: PlanFlags) -> bool:
    if flags.backend:
        return flags.backend == "gloo"
    return configured.trainer.get("accelerator") == "cpu"
