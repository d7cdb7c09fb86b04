"""``fabric.save`` and ``fabric.load``, through the formats that the Trainer uses."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.modules import module_versions, move_metrics, with_module_versions
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.fabric import as_fabric_state, from_fabric_state
from lightning_hsdp.checkpoint.format.layout import SECTION, rewrite
from lightning_hsdp.checkpoint.manager import load_weights, state_dict
from lightning_hsdp.checkpoint.opening import read_in_one_process
from lightning_hsdp.checkpoint.plain_state import checksum
from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.fabric.module import ShardedModuleWrapper
from lightning_hsdp.job import Job
from lightning_hsdp.mesh.axes import ranks_text
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.placement import whole
from lightning_hsdp.parallel import parameter_mesh
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights import huggingface

Filters = Mapping[str, Callable[[str, Any], bool]]


def _plain(value: Any) -> Any:
    return value.module if isinstance(value, ShardedModuleWrapper) else value


def _of_type(state: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {key: _plain(value) for key, value in state.items() if isinstance(value, kind)}


def _sharded(modules: Mapping[str, nn.Module], prefixes: Mapping[str, str]) -> dict[str, ShardedModel]:
    return {
        prefixes[key]: model
        for key, module in modules.items()
        if key in prefixes and (model := ShardedModel.of(module))
    }


def _contents(key: str, value: Any, filters: Filters) -> Any:
    if isinstance(value, nn.Module):
        value = state_dict(_plain(value))
    elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        value = value.state_dict()
    if key not in filters or not isinstance(value, dict):
        return value
    kept = {name: each for name, each in value.items() if filters[key](name, each)}
    return with_module_versions(kept, module_versions(value))


def save(job: Job, path: str, state: Mapping[str, Any], filters: Filters, plugin: CheckpointPlugin) -> None:
    modules, optimizers, world = _of_type(state, nn.Module), _of_type(state, Optimizer), job.topology.world
    # A lone model's tensors keep their own names, as under the Trainer.
    prefixes = {key: f"{key}." if len(modules) > 1 else "" for key in modules}

    def collect() -> dict[str, Any]:
        if SECTION in state:
            raise ValueError(f"The key {SECTION!r} is the strategy's own. Give that entry of the state another name.")
        if nested := [b for a in prefixes.values() for b in prefixes.values() if a != b and b.startswith(a)]:
            raise ValueError(f"No model's key may begin with another's and a dot, as {nested[0][:-1]!r} does.")
        contents = {key: _contents(key, value, filters) for key, value in state.items()}
        if empty := [
            f"{key}.{name}" for key in modules for name, t in contents[key].items() if getattr(t, "is_meta", 0)
        ]:
            raise ValueError(f"These have no values yet: {listed(empty, 3)}. Save after `fabric.setup`.")
        return contents

    section = {
        "fabric": {"modules": prefixes, "optimizers": list(optimizers)},
        "models": {
            prefixes[key] + name: each for key, m in modules.items() for name, each in huggingface.describe(m).items()
        },
        "scaler": job.precision.state_dict(),
    }
    checkpoint = from_fabric_state({**world.together(collect), SECTION: section})
    own = _what_differs(checkpoint["fabric"], world)
    section |= {"own": {"fabric": own}, "differs_by_rank": world.maximum([bool(own)]) == [1]}
    models = _sharded(modules, prefixes)
    job.checkpoints.save(checkpoint, path, models, list(optimizers.values()), may_be_async=True, plugin=plugin)


def _what_differs(entries: dict[str, Any], world: HostGroup) -> dict[str, Any]:
    """This rank's entries that are not rank 0's, such as a loader's position or random state."""
    plain = {k: v for k, v in entries.items() if not any(isinstance(leaf, DTensor) for leaf in tree_leaves(v))}
    mine = world.together(lambda: {key: checksum(value) for key, value in plain.items()})
    first = world.first(mine)
    return {key: value for key, value in plain.items() if mine[key] != first.get(key)}


def load(
    job: Job, path: str, state: Any, strict: bool, weights_only: bool | None, plugin: CheckpointPlugin
) -> dict[str, Any]:
    """Restore what ``state`` has keys for, and return the other entries."""
    mesh = parameter_mesh(job.topology, job.options) if state else None
    checkpoint = job.checkpoints.load(path, weights_only, mesh, resuming=True, plugin=plugin)
    saved = _own_view(checkpoint, job.topology.mesh.shape)
    if isinstance(state, nn.Module):  # From `load_raw`.
        _load_module(_plain(state), saved, strict)
        return {}
    if isinstance(state, Optimizer):
        state.load_state_dict(saved)
        return {}
    if strict and (missing := [key for key in state or () if key not in saved]):
        raise KeyError(
            f"The checkpoint {path} has no {missing[0]!r}. Its keys are {listed(list(map(repr, saved)))}. To load only those, pass `strict=False`."
        )
    wanted = {key: value for key, value in (state or {}).items() if key in saved}
    modules, optimizers = _of_type(wanted, nn.Module), _of_type(wanted, Optimizer)
    for key, module in modules.items():
        _load_module(module, saved[key], strict)
    if optimizers:
        _load_optimizers(job, checkpoint, saved, modules, optimizers)
    for key, value in wanted.items():
        if key not in modules and key not in optimizers:
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(_detached(saved[key]))
            else:
                state[key] = _detached(saved[key])
    rest = {key: value for key, value in saved.items() if key not in wanted}
    return rewrite(rest, lambda _, each: whole(each).cpu() if isinstance(each, DTensor) else each)


def load_without_ranks(path: str, state: Any, weights_only: bool | None, plugin: CheckpointPlugin) -> dict[str, Any]:
    """Before ``fabric.launch``, or in the parent of child processes that have ended."""
    if state:
        raise RuntimeError(
            "`fabric.load` can restore objects only on the ranks, after `fabric.launch()`."
            " In this process, `fabric.load(path)` returns the whole checkpoint, for your own `load_state_dict`."
        )
    return read_in_one_process(path, weights_only, plugin)


def _detached(value: Any) -> Any:
    """A tensor may be mapped from the file."""
    return rewrite(value, lambda _, each: each.clone() if isinstance(each, Tensor) else each)


def _own_view(checkpoint: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The entries as this rank has saved them."""
    section, saved = checkpoint.get(SECTION, {}), dict(as_fabric_state(checkpoint))
    saved.pop(SECTION, None)
    if section.get("differs_by_rank") and section["own"] is None:
        rank_zero_warn(
            f"The checkpoint holds entries that differ between {ranks_text(section['mesh'])}, which cannot be mapped onto {ranks_text(shape)}. Every rank gets rank 0's."
        )
    return saved | (section.get("own") or {}).get("fabric", {})


def _load_module(module: nn.Module, weights: Mapping[str, Any], strict: bool) -> None:
    if any(param.is_meta for param in module.parameters()):
        raise ValueError("A model on the meta device can keep no weights. Load it after `fabric.setup`.")
    if not any(isinstance(param, DTensor) for param in module.parameters()):
        weights = with_module_versions(full_tensors(weights), module_versions(weights))
    load_weights(module, weights, strict)
    if model := ShardedModel.of(module):
        move_metrics(module, model.topology.device)
        model.sync.load_state({}, None)  # A round that began with other weights is over.


def full_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: whole(value).cpu() if isinstance(value, Tensor) else value for key, value in state.items()}


def _load_optimizers(
    job: Job,
    checkpoint: dict[str, Any],
    saved: dict[str, Any],
    modules: dict[str, nn.Module],
    optimizers: dict[str, Optimizer],
) -> None:
    section = checkpoint.get(SECTION, {})
    keys = section.get("fabric")
    if keys is None or not optimizers.keys() <= set(keys["optimizers"]):  # They were saved as plain dicts.
        keys = {"modules": {key: f"{key}." for key in modules}, "optimizers": list(optimizers)}
        checkpoint = {"state_dict": {}, "optimizer_states": [saved[key] for key in optimizers]}
    live = {keys["optimizers"].index(key): optimizer for key, optimizer in optimizers.items()}
    if job.precision.scaler and section.get("scaler"):
        job.precision.scaler.load_state_dict(section["scaler"])
    job.checkpoints.load_optimizers(checkpoint, _sharded(modules, keys["modules"]), live)
