"""What a checkpoint records about an optimizer beside its ``state_dict``: names, seeds and which entries are full.

``names`` has the key of each of the models' parameters in the checkpoint, by the parameter's identity.
"""

import io
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp.checkpoint.format.layout import KeyPath
from lightning_hsdp.checkpoint.plain_state import plain_keys
from lightning_hsdp.checkpoint.schema import Section
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.layout import OptimizerLayout
from lightning_hsdp.optim.owners_state import OwnerOnly, with_all_objects
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.optim.state import leaves, mapped, parameters
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights.slots import REPLACED, plain_name


def parameter_names(optimizer: Optimizer, names: dict[int, str]) -> list[str]:
    """The names in the optimizer's order. One of an earlier run may have parameters that were sharded again since."""
    return [
        names.get(id(param)) or plain_name(getattr(param, REPLACED, f"outside_the_model_{index}"))
        for index, param in enumerate(parameters(optimizer))
    ]


def inner_runners(optimizer: Optimizer) -> list[OptimizerRunner]:
    """The runners of the optimizers that do the updating, which are those inside it if it is a wrapper."""
    runner = OptimizerRunner.of(optimizer)
    return runner.leaves if runner else []


def other_layouts(optimizer: Optimizer) -> dict[int, OptimizerLayout]:
    """The layout of each parameter that is not updated on shards, by the parameter's identity."""
    others = [runner for runner in inner_runners(optimizer) if runner.layout.name != "shards"]
    return {id(param): runner.layout for runner in others for param in parameters(runner.optimizer)}


def not_on_shards(live: Sequence[Optimizer], names: dict[int, str]) -> set[str]:
    return {names[key] for optimizer in live for key in other_layouts(optimizer) if key in names}


def copy_if_object(value: object, device: torch.device | None) -> object:
    """A copy of an object such as a preconditioner. Pickling it all-gathers the sharded tensors inside."""
    if isinstance(value, Tensor | OwnerOnly):
        return value
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, device, weights_only=False)


def add_to(
    checkpoint: dict[str, Any],
    section: Section,
    live: Sequence[Optimizer],
    names: dict[int, str],
    topology: Topology,
    coordinator: GatherCoordinator,
) -> None:
    """Record the seeds and the full entries, and fetch the state's objects from their owners in this replica."""

    def with_full_tensors(_: KeyPath, value: object) -> object:
        return copy_if_object(value, None)

    if any(map(other_layouts, live)):
        with coordinator.spmd_region():
            states = mapped(checkpoint["optimizer_states"], with_full_tensors)
        checkpoint["optimizer_states"] = with_all_objects(states, topology, torch.device("cpu"))
        section.optimizer_draws = {number: _seeds(optimizer) for number, optimizer in enumerate(live)}
    full_entries = {number: _full_entries(optimizer, names) for number, optimizer in enumerate(live)}
    if any(full_entries.values()):
        section.whole_state = full_entries


def _seeds(optimizer: Optimizer) -> list[list[int] | None]:
    return [[runner.seeds.seed, runner.seeds.steps] if runner.seeds else None for runner in inner_runners(optimizer)]


def restore_seeds(optimizer: Optimizer, section: Section, number: int) -> None:
    saved = (section.optimizer_draws or {}).get(number, [])
    for runner, numbers in zip(inner_runners(optimizer), saved, strict=False):
        if runner.seeds and numbers:
            runner.seeds.seed, runner.seeds.steps = numbers


def _full_entries(optimizer: Optimizer, names: dict[int, str]) -> dict[str, list[object]]:
    """The entries with a sharded parameter's shape that are full tensors, as they must be after an exact resume."""
    found: dict[str, list[object]] = {}
    for runner in inner_runners(optimizer):
        if runner.layout.name not in ("on demand", "whole"):
            continue
        for param in parameters(runner.optimizer):
            if not isinstance(param, DTensor) or id(param) not in names:
                continue
            for path, value in leaves(runner.optimizer.state.get(param)).items():
                if path and isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == param.shape:
                    found.setdefault(names[id(param)], []).append(path[0])
    return found


def plain_entries(
    optimizer: Optimizer, section: Section, number: int, names: dict[int, str]
) -> dict[str | None, set[object]]:
    """The entries that must not become ``DTensor``s, by the parameter's name.

    They are local shards if the parameter is updated on shards, and full tensors in the other layouts.
    """
    others = not_on_shards([optimizer], names)
    saved = plain_keys(section, number)
    differing = section.plain_state.differing if section.plain_state else None
    if differing and not others.isdisjoint(saved):
        raise ValueError(
            f"The optimizer's state ({listed(differing)}) was saved for each shard, and has no meaning in another layout."
            " Resume with `optimizer_layout='shards'`."
        )
    entries = {name: keys for name, keys in saved.items() if name not in others}
    for name, full_keys in (section.whole_state or {}).get(number, {}).items():
        if name in others:
            entries[name] = set(full_keys)
    return entries
