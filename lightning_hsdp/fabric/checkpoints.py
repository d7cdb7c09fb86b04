"""``fabric.save`` and ``fabric.load``, through the formats that the Trainer uses."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.modules import module_versions, move_metrics, with_module_versions
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.fabric import FABRIC_ENTRIES, as_fabric_state, from_fabric_state
from lightning_hsdp.checkpoint.format.layout import rewrite
from lightning_hsdp.checkpoint.manager import load_weights, state_dict
from lightning_hsdp.checkpoint.opening import read_in_one_process
from lightning_hsdp.checkpoint.plain_state import checksum
from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.checkpoint.schema import SECTION, FabricKeys, RankState, Section
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.fabric.module import ShardedModuleWrapper
from lightning_hsdp.job import Job
from lightning_hsdp.mesh.axes import ranks_text
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.placement import whole
from lightning_hsdp.parallel import parameter_mesh
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights import huggingface

T = TypeVar("T")
Filters = Mapping[str, Callable[[str, Any], bool]]


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, ShardedModuleWrapper) else module


def _modules_in(state: Mapping[str, object]) -> dict[str, nn.Module]:
    return {key: _unwrapped(value) for key, value in state.items() if isinstance(value, nn.Module)}


def _optimizers_in(state: Mapping[str, object]) -> dict[str, Optimizer]:
    return {key: value for key, value in state.items() if isinstance(value, Optimizer)}


def _sharded(modules: Mapping[str, nn.Module], prefixes: Mapping[str, str]) -> dict[str, ShardedModel]:
    """The sharded ones among the modules, by their prefix."""
    return {
        prefixes[key]: model
        for key, module in modules.items()
        if key in prefixes and (model := ShardedModel.of(module))
    }


def _contents(key: str, value: object, filters: Filters) -> object:
    """What is saved for one entry of the state."""
    if isinstance(value, nn.Module):
        value = state_dict(_unwrapped(value))
    elif hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        value = value.state_dict()
    if key not in filters or not isinstance(value, dict):
        return value
    kept = {name: each for name, each in value.items() if filters[key](name, each)}
    return with_module_versions(kept, module_versions(value))


def save(job: Job, path: str, state: Mapping[str, Any], filters: Filters, plugin: CheckpointPlugin) -> None:
    """Convert the state to Lightning's layout, and save it on all ranks."""
    modules = _modules_in(state)
    optimizers = _optimizers_in(state)
    participants = job.checkpoints.all_ranks
    ranks = participants.ranks
    # A lone model's tensors keep their own names, as under the Trainer.
    prefixes = {key: f"{key}." if len(modules) > 1 else "" for key in modules}

    def collect() -> dict[str, Any]:
        if SECTION in state:
            raise ValueError(f"The key {SECTION!r} is the strategy's own. Give that entry of the state another name.")
        if nested := [b for a in prefixes.values() for b in prefixes.values() if a != b and b.startswith(a)]:
            raise ValueError(f"No model's key may begin with another's and a dot, as {nested[0][:-1]!r} does.")
        contents: dict[str, Any] = {key: _contents(key, value, filters) for key, value in state.items()}
        if empty := [
            f"{key}.{name}" for key in modules for name, t in contents[key].items() if getattr(t, "is_meta", 0)
        ]:
            raise ValueError(f"These have no values yet: {listed(empty, 3)}. Save after `fabric.setup`.")
        return contents

    descriptions = {
        prefixes[key] + name: description
        for key, module in modules.items()
        for name, description in huggingface.describe(module).items()
    }
    section = Section(
        fabric=FabricKeys(prefixes, list(optimizers)), models=descriptions, scaler=job.precision.state_dict()
    )
    contents = ranks.together(collect)
    section.store_in(contents)
    checkpoint = from_fabric_state(contents)
    differing = _what_differs(checkpoint[FABRIC_ENTRIES], ranks)
    section.own = RankState(fabric=differing)
    section.differs_by_rank = ranks.anywhere([bool(differing)])[0]
    models = _sharded(modules, prefixes)
    live = list(optimizers.values())
    job.checkpoints.save(checkpoint, section, path, models, live, participants, may_be_async=True, plugin=plugin)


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
        _load_module(_unwrapped(state), saved, strict)
        return {}
    if isinstance(state, Optimizer):
        state.load_state_dict(saved)
        return {}
    if strict and (missing := [key for key in state or () if key not in saved]):
        raise KeyError(
            f"The checkpoint {path} has no {missing[0]!r}. Its keys are {listed(list(map(repr, saved)))}. To load only those, pass `strict=False`."
        )
    wanted = {key: value for key, value in (state or {}).items() if key in saved}
    modules = _modules_in(wanted)
    optimizers = _optimizers_in(wanted)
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
    """Load before ``fabric.launch``, or in the parent of child processes that have ended."""
    if state:
        raise RuntimeError(
            "`fabric.load` can restore objects only on the ranks, after `fabric.launch()`."
            " In this process, `fabric.load(path)` returns the whole checkpoint, for your own `load_state_dict`."
        )
    return read_in_one_process(path, weights_only, plugin)


def _detached(value: T) -> T:
    """The value with copies of its tensors, which may be mapped from the file."""
    return rewrite(value, lambda _, each: each.clone() if isinstance(each, Tensor) else each)


def _own_view(checkpoint: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """The entries as this rank has saved them."""
    section = Section.of(checkpoint)
    saved = dict(as_fabric_state(checkpoint))
    saved.pop(SECTION, None)
    if section.own is not None:
        saved.update(section.own.fabric or {})
    elif section.differs_by_rank:
        rank_zero_warn(
            f"The checkpoint holds entries that differ between {section.describe_ranks()}, which cannot be mapped onto {ranks_text(shape)}. Every rank gets rank 0's."
        )
    return saved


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
    section = Section.of(checkpoint)
    keys = section.fabric
    if keys is None or not optimizers.keys() <= set(keys.optimizers):  # They were saved as plain dicts.
        keys = FabricKeys({key: f"{key}." for key in modules}, list(optimizers))
        checkpoint = {"state_dict": {}, "optimizer_states": [saved[key] for key in optimizers]}
    live = {keys.optimizers.index(key): optimizer for key, optimizer in optimizers.items()}
    if job.precision.scaler and section.scaler:
        job.precision.scaler.load_state_dict(section.scaler)
    job.checkpoints.load_optimizers(checkpoint, _sharded(modules, keys.modules), live)
