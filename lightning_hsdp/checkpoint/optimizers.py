"""Giving each parameter the optimizer state that was saved for it."""

import io
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.layout import SECTION, rewrite
from lightning_hsdp.checkpoint.plain_state import UNQUANTIZED, plain_keys
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.proxy.writable_copy import is_view_of_full_copy
from lightning_hsdp.mesh.flat import is_packed
from lightning_hsdp.mesh.placement import conform, owner_of, whole, with_part
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.layout import OptimizerLayout
from lightning_hsdp.optim.owners_state import OwnerOnly, with_all_objects
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.optim.state import Path, leaves, mapped, parameters, replace_state, wrapped_by
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights.replaced import successor
from lightning_hsdp.weights.slots import REPLACED, plain_name


def parameter_names(optimizer: Optimizer, names: dict[int, str]) -> list[str]:
    """An optimizer of an earlier run may hold parameters that have been sharded again since."""
    return [
        names.get(id(param)) or plain_name(getattr(param, REPLACED, f"outside_the_model_{index}"))
        for index, param in enumerate(parameters(optimizer))
    ]


def _runners(optimizer: Optimizer) -> list[OptimizerRunner]:
    """Of the optimizers that do the updating, which are those inside it if it is a wrapper."""
    return runner.leaves if (runner := OptimizerRunner.of(optimizer)) else []


def _other_layouts(optimizer: Optimizer) -> dict[int, OptimizerLayout]:
    """By each parameter's identity, unless it is updated on shards."""
    others = [runner for runner in _runners(optimizer) if runner.layout.name != "shards"]
    return {id(param): runner.layout for runner in others for param in parameters(runner.optimizer)}


def not_on_shards(live: Sequence[Optimizer], names: dict[int, str]) -> set[str]:
    return {names[key] for optimizer in live for key in _other_layouts(optimizer) if key in names}


def add_what_owners_have(
    checkpoint: dict[str, Any], live: Sequence[Optimizer], topology: Topology, coordinator: GatherCoordinator
) -> None:
    """On all ranks: the objects in the state that are no tensors, and the seeds for random numbers."""
    if any(map(_other_layouts, live)):
        with coordinator.spmd_region():
            states = mapped(checkpoint["optimizer_states"], _with_whole_tensors)
        checkpoint["optimizer_states"] = with_all_objects(states, topology, torch.device("cpu"))
        checkpoint[SECTION]["optimizer_draws"] = {
            number: [runner.seeds and [runner.seeds.seed, runner.seeds.steps] for runner in _runners(optimizer)]
            for number, optimizer in enumerate(live)
        }


def _with_whole_tensors(_: Path, value: Any) -> Any:
    """An object in the state, such as a preconditioner, may hold sharded tensors, which are gathered to be pickled."""
    return value if isinstance(value, Tensor | OwnerOnly) else _copy_of(value, None)


def _copy_of(value: Any, device: torch.device | None) -> Any:
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), device, weights_only=False)


def whole_entries(optimizer: Optimizer, names: dict[int, str]) -> dict[str, list[Any]]:
    """On demand: the entries with a sharded parameter's shape that are whole, as they must be after an exact resume."""
    found: dict[str, list[Any]] = {}
    for runner in (runner for runner in _runners(optimizer) if runner.layout.name in ("on demand", "whole")):
        for param in (p for p in parameters(runner.optimizer) if isinstance(p, DTensor) and id(p) in names):
            for path, value in leaves(runner.optimizer.state.get(param)).items():
                if path and isinstance(value, Tensor) and not isinstance(value, DTensor) and value.shape == param.shape:
                    found.setdefault(names[id(param)], []).append(path[0])
    return found


def restore_draws(optimizer: Optimizer, saved: list[list[int] | None]) -> None:
    for runner, numbers in zip(_runners(optimizer), saved, strict=False):
        if runner.seeds and numbers:
            runner.seeds.seed, runner.seeds.steps = numbers


def plain_entries(
    optimizer: Optimizer, section: dict[str, Any], number: int, names: dict[int, str]
) -> dict[str, set[Any]]:
    """For each parameter, those that must not become ``DTensor``s. On shards they are parts, and on demand whole."""
    others = not_on_shards([optimizer], names)
    if (
        others
        and (differing := section.get("plain_state", {}).get("differing"))
        and others & plain_keys(section, number).keys()
    ):
        raise ValueError(
            f"The optimizer's state ({listed(differing)}) was saved for each shard, and has no meaning in another layout."
            " Resume with `optimizer_layout='shards'`."
        )
    parts = {name: keys for name, keys in plain_keys(section, number).items() if name not in others}
    wholes = section.get("whole_state", {}).get(number, {})
    return parts | {name: set(keys) for name, keys in wholes.items() if name in others}


def load_state(
    optimizer: Optimizer,
    saved: dict[str, Any],
    saved_names: list[str] | None,
    names: dict[int, str],
    plain: dict[str, set[Any]],
    by_fsdp1: bool,
) -> None:
    """``names`` are all of the model's parameters, in its own order. ``plain`` has the entries that are no ``DTensor``s."""
    settings = leaves([_settings(group) for group in optimizer.param_groups])
    on_host = {"step"} | {path[1] for path, value in settings.items() if getattr(value, "is_cpu", False)}
    if "param_groups" in saved and "state" in saved:
        optimizer.load_state_dict(_matched(optimizer, saved, saved_names, names, plain, by_fsdp1))
    else:  # A wrapper's own form, in which only it knows what belongs to which parameter.
        optimizer.load_state_dict(rewrite(saved, _copied))
        for runner in (runner for runner in _runners(optimizer) if runner.layout.name in ("shards", "on demand")):
            for param in (param for param in parameters(runner.optimizer) if param in runner.optimizer.state):
                replace_state(runner.optimizer, param, laid_out(runner.optimizer.state[param], param, set()))
    for runner in _runners(optimizer):
        runner.layout.place_state()
        _move_the_rest(runner.optimizer, on_host, with_objects=runner.layout.name != "shards")
    if _has_packed(saved) and not _has_packed([runner.optimizer.state for runner in _runners(optimizer)]):
        rank_zero_warn(UNQUANTIZED)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _move_the_rest(optimizer: Optimizer, on_host: set[Any], with_objects: bool) -> None:
    """Torch moves a parameter's own tensors to its device, but none in a group, under another key or in an object.

    Those under the keys ``on_host`` stay, such as a learning rate that was given as a tensor there.
    """
    params = parameters(optimizer)
    if not params or (device := local(params[0]).device).type == "cpu":
        return

    def move_tensor(path: Path, value: Any) -> Any:
        is_stray = type(value) is Tensor and value.is_floating_point() and on_host.isdisjoint(path)
        return value.to(device) if is_stray else value

    def move_object(_: Path, value: Any) -> Any:
        return value if isinstance(value, Tensor | OwnerOnly) else _copy_of(value, device)

    for group in optimizer.param_groups:
        group.update(mapped(_settings(group), move_tensor))
    for key, state in list(optimizer.state.items()):
        if not isinstance(key, Tensor):
            replace_state(optimizer, key, mapped(state, move_tensor, (key,)))
        elif with_objects:
            replace_state(optimizer, key, mapped(state, move_object))


def _has_packed(state: Any) -> bool:
    """Or might have, on the owner of an object."""
    return any(isinstance(leaf, OwnerOnly) or is_packed(local(leaf)) for leaf in leaves(state).values())


def _copied(_: Any, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return whole(value).to("cpu", copy=True) if owner_of(value) is not None else with_part(value, local(value).clone())


def _matched(
    optimizer: Optimizer,
    saved: dict[str, Any],
    saved_names: list[str] | None,
    names: dict[int, str],
    plain: dict[str, set[Any]],
    by_fsdp1: bool,
) -> dict[str, Any]:
    """The state with this optimizer's numbering, and laid out as it needs it."""
    params, own_names, layouts = parameters(optimizer), parameter_names(optimizer, names), _other_layouts(optimizer)
    ids = [index for group in saved["param_groups"] for index in group["params"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != (saved_sizes := [len(group["params"]) for group in saved["param_groups"]]):
        raise ValueError(
            f"The optimizer must have the checkpoint's parameter groups, whose sizes are {saved_sizes}, but has {sizes}."
            " To change the optimizer, load only the weights."
        )
    if saved_names is not None and sorted(map(plain_name, saved_names)) == sorted(own_names):
        by_name = dict(zip(map(plain_name, saved_names), ids, strict=True))
        ids = [by_name[name] for name in own_names]
    elif saved_names is None:
        ids = _numbering(saved, ids, params, names, by_fsdp1)

    states = [(name, p, saved["state"].get(i)) for name, p, i in zip(own_names, params, ids, strict=True)]
    if misfits := [n for n, p, state in states if id(p) not in layouts and not _fits(state, p, plain.get(n, set()))]:
        raise ValueError(f"The checkpoint's optimizer state does not have the shape of: {listed(misfits)}.")
    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    for index, (param, saved_id) in enumerate(zip(params, ids, strict=True)):
        if saved_id in saved["state"] and id(param) in layouts and layouts[id(param)].name != "on demand":
            state[index] = layouts[id(param)].loaded(param, saved["state"][saved_id])
        elif saved_id in saved["state"]:
            state[index] = laid_out(saved["state"][saved_id], param, plain.get(own_names[index], set()))
    positions = iter(range(len(params)))
    groups = [
        {**group, "params": [next(positions) for _ in range(size)]}
        for group, size in zip(saved["param_groups"], sizes, strict=True)
    ]
    return {**saved, "state": state, "param_groups": groups}


def put_shards_in(optimizer: Optimizer, by_copy: dict[int, Any], sharded_since: Container[int]) -> None:
    """In place of replaced parameters, and of the gathered copies whose identities ``by_copy`` has.

    Its state for the parameters with the identities ``sharded_since`` may be older than their shards.
    """
    for inner in wrapped_by(optimizer):
        put_shards_in(inner, by_copy, sharded_since)
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = by_copy.get(id(old), successor(old))
            if old not in optimizer.state:
                continue
            tensors = [leaf for leaf in tree_leaves(optimizer.state[old]) if isinstance(leaf, Tensor)]
            if any(tensor.is_meta for tensor in tensors) and not new.is_meta:
                raise ValueError(
                    f"{type(optimizer).__name__} has made its state on the meta device."
                    " Make it in `configure_optimizers`, or after `fabric.setup_module`."
                )
            if new is not old or (id(new) in sharded_since and any(_is_misplaced(each, new) for each in tensors)):
                optimizer.state[new] = laid_out(optimizer.state.pop(old), new, set())


def _is_misplaced(state: Tensor, param: Tensor) -> bool:
    def place(tensor: Tensor) -> tuple[Any, torch.device]:
        return getattr(tensor, "device_mesh", None), local(tensor).device

    is_view = not isinstance(state, DTensor) and is_view_of_full_copy(
        state
    )  # Of a sharded tensor, which it has to follow.
    is_like_param = state.shape == param.shape and state.ndim > 0 and not is_view
    return (is_like_param or isinstance(state, DTensor)) and place(state) != place(param)


def accept_whole_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A hook for ``optimizer.load_state_dict``, which may be given what ``fabric.load`` has returned."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    params = dict(zip(indices, parameters(optimizer), strict=False))
    state = {key: laid_out(each, params[key], set()) if key in params else each for key, each in saved["state"].items()}
    return {**saved, "state": state}


def laid_out(state: Any, param: Tensor, plain: set[Any]) -> Any:
    def copy(path: Any, value: Any) -> Any:
        """The optimizer would go on using the very tensor, which may be mapped from the file."""
        if not isinstance(value, Tensor):
            return value
        if path and path[0] in plain:
            value = local(conform(value, param)) if isinstance(value, DTensor) else value
        elif value.shape == param.shape:
            value = conform(value, param)
        elif owner_of(value) is not None:
            value = whole(value).to(local(value).device)
        device = local(param).device if isinstance(value, DTensor) else value.device
        # Parameters are contiguous here, and fused kernels need their moments laid out alike.
        layout = torch.contiguous_format if value.layout == torch.strided else torch.preserve_format
        return with_part(value, local(value).to(device, copy=True, memory_format=layout))

    return rewrite(state, copy)


def _fits(state: Any, param: Tensor, plain: set[Any]) -> bool:
    """Whether the moments that torch's optimizers keep could be this parameter's."""
    keys = {"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"} - plain
    moments = [state[key] for key in keys if isinstance(state, dict) and isinstance(state.get(key), Tensor)]
    return all(moment.shape == param.shape for moment in moments)


def _numbering(
    saved: dict[str, Any], ids: list[int], params: list[Tensor], names: dict[int, str], by_fsdp1: bool
) -> list[int]:
    """Ordinary files number parameters in the optimizer's order, but Lightning's sharded strategies in the model's."""
    position = {param_id: index for index, param_id in enumerate(names)}
    in_model_order = [position.get(id(param), -1) for param in params]
    # `ModelParallelStrategy` leaves no mark, but keeps the state in the optimizer's order after renumbering it.
    order = [key for key in saved["state"] if isinstance(key, int)]
    renumbered = order != sorted(order) and order == [index for index in in_model_order if index in saved["state"]]
    if sorted(in_model_order) == sorted(ids) and (by_fsdp1 or renumbered or ids != list(range(len(ids)))):
        return in_model_order
    return ids
