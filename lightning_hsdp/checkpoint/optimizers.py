"""Giving each parameter the optimizer state that was saved for it, laid out as the parameter is."""

from collections.abc import Container, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.layout import KeyPath, rewrite
from lightning_hsdp.checkpoint.optimizer_metadata import copy_if_object, inner_runners, other_layouts, parameter_names
from lightning_hsdp.checkpoint.plain_state import UNQUANTIZED
from lightning_hsdp.engine.proxy.writable_copy import is_view_of_full_copy
from lightning_hsdp.mesh.flat import is_packed
from lightning_hsdp.mesh.placement import conform, owner_of, whole, with_part
from lightning_hsdp.optim.owners_state import OwnerOnly
from lightning_hsdp.optim.state import leaves, mapped, parameters, replace_state, wrapped_by
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights.replaced import successor
from lightning_hsdp.weights.slots import plain_name

T = TypeVar("T")

# The keys under which torch's optimizers keep moments, which have their parameter's shape.
_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum"})


def load_state(
    optimizer: Optimizer,
    saved: dict[str, Any],
    saved_names: list[str] | None,
    names: dict[int, str],
    plain: Mapping[str | None, set[object]],
    by_fsdp1: bool,
) -> None:
    """Load a ``state_dict`` from any mesh and layout.

    ``names`` has all of the model's parameters in its own order, and ``plain`` the entries that are not ``DTensor``s.
    """
    settings = leaves([_settings(group) for group in optimizer.param_groups])
    on_host = {"step"} | {path[1] for path, value in settings.items() if getattr(value, "is_cpu", False)}
    if "param_groups" in saved and "state" in saved:
        optimizer.load_state_dict(_matched(optimizer, saved, saved_names, names, plain, by_fsdp1))
    else:
        _load_wrappers_state(optimizer, saved)
    runners = inner_runners(optimizer)
    for runner in runners:
        runner.layout.place_state()
        _move_the_rest(runner.optimizer, on_host, with_objects=runner.layout.name != "shards")
    if _may_be_quantized(saved) and not _may_be_quantized([runner.optimizer.state for runner in runners]):
        rank_zero_warn(UNQUANTIZED)


def _load_wrappers_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A wrapper may have a form of its own, in which only it knows what belongs to which parameter."""
    optimizer.load_state_dict(rewrite(saved, _copied))
    for runner in inner_runners(optimizer):
        if runner.layout.name not in ("shards", "on demand"):
            continue
        inner = runner.optimizer
        for param in parameters(inner):
            if param in inner.state:
                replace_state(inner, param, laid_out(inner.state[param], param, set()))


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _move_the_rest(optimizer: Optimizer, on_host: set[str], with_objects: bool) -> None:
    """Torch moves a parameter's own tensors to its device, but none in a group, under another key or in an object.

    Those under the keys ``on_host`` stay, such as a learning rate that was given as a tensor there.
    """
    params = parameters(optimizer)
    if not params:
        return
    device = local(params[0]).device
    if device.type == "cpu":
        return

    def move_tensor(path: KeyPath, value: object) -> object:
        if type(value) is Tensor and value.is_floating_point() and on_host.isdisjoint(path):
            return value.to(device)
        return value

    def move_object(_: KeyPath, value: object) -> object:
        return copy_if_object(value, device)

    for group in optimizer.param_groups:
        group.update(mapped(_settings(group), move_tensor))
    for key, state in list(optimizer.state.items()):
        if not isinstance(key, Tensor):
            replace_state(optimizer, key, mapped(state, move_tensor, (key,)))
        elif with_objects:
            replace_state(optimizer, key, mapped(state, move_object))


def _may_be_quantized(state: object) -> bool:
    """Whether the state has a quantized tensor, or an object that might have one on its owner."""
    return any(isinstance(leaf, OwnerOnly) or is_packed(local(leaf)) for leaf in leaves(state).values())


def _copied(_: KeyPath, value: object) -> object:
    if not isinstance(value, Tensor):
        return value
    if owner_of(value) is not None:
        return whole(value).to("cpu", copy=True)
    return with_part(value, local(value).clone())


def _matched(
    optimizer: Optimizer,
    saved: dict[str, Any],
    saved_names: list[str] | None,
    names: dict[int, str],
    plain: Mapping[str | None, set[object]],
    by_fsdp1: bool,
) -> dict[str, Any]:
    """The state with this optimizer's numbering, and laid out as it needs it."""
    params = parameters(optimizer)
    own_names = parameter_names(optimizer, names)
    layouts = other_layouts(optimizer)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"The optimizer must have the checkpoint's parameter groups, whose sizes are {saved_sizes}, but has {sizes}."
            " To change the optimizer, load only the weights."
        )
    ids = [index for group in saved["param_groups"] for index in group["params"]]
    if saved_names is None:
        ids = _numbering(saved, ids, params, names, by_fsdp1)
    elif sorted(map(plain_name, saved_names)) == sorted(own_names):
        by_name = dict(zip(map(plain_name, saved_names), ids, strict=True))
        ids = [by_name[name] for name in own_names]

    matches = list(zip(own_names, params, ids, strict=True))
    misfits = [
        name
        for name, param, saved_id in matches
        if id(param) not in layouts and not _fits(saved["state"].get(saved_id), param, plain.get(name, set()))
    ]
    if misfits:
        raise ValueError(f"The checkpoint's optimizer state does not have the shape of: {listed(misfits)}.")
    state = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    for index, (name, param, saved_id) in enumerate(matches):
        if saved_id not in saved["state"]:
            continue
        layout = layouts.get(id(param))
        if layout is not None and layout.name != "on demand":
            state[index] = layout.loaded(param, saved["state"][saved_id])
        else:
            state[index] = laid_out(saved["state"][saved_id], param, plain.get(name, set()))
    positions = iter(range(len(params)))
    groups = [
        {**group, "params": [next(positions) for _ in range(size)]}
        for group, size in zip(saved["param_groups"], sizes, strict=True)
    ]
    return {**saved, "state": state, "param_groups": groups}


def put_shards_in(optimizer: Optimizer, by_copy: Mapping[int, Tensor], sharded_since: Container[int]) -> None:
    """Give an optimizer the shards of its replaced parameters, and of the unsharded ones in ``by_copy``.

    Its state for the parameters with the identities ``sharded_since`` may be older than their shards.
    """
    for inner in wrapped_by(optimizer):
        put_shards_in(inner, by_copy, sharded_since)
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = by_copy.get(id(old), successor(old))
            group["params"][index] = new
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
    def place(tensor: Tensor) -> tuple[DeviceMesh | None, torch.device]:
        return getattr(tensor, "device_mesh", None), local(tensor).device

    # A view of a sharded tensor has to follow that tensor.
    is_view = not isinstance(state, DTensor) and is_view_of_full_copy(state)
    is_like_param = state.shape == param.shape and state.ndim > 0 and not is_view
    return (is_like_param or isinstance(state, DTensor)) and place(state) != place(param)


def accept_whole_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """A hook for ``optimizer.load_state_dict``, which may be given what ``fabric.load`` has returned."""
    indices = [index for group in saved["param_groups"] for index in group["params"]]
    params = dict(zip(indices, parameters(optimizer), strict=False))
    state = {key: laid_out(each, params[key], set()) if key in params else each for key, each in saved["state"].items()}
    return {**saved, "state": state}


def laid_out(state: T, param: Tensor, plain: set[object]) -> T:
    """One parameter's state, sharded like it. It is a copy, since the optimizer must not keep a file's mapped tensor."""

    def copy(path: KeyPath, value: object) -> object:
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


def _fits(state: object, param: Tensor, plain: set[object]) -> bool:
    """Whether the moments that torch's optimizers keep could be this parameter's."""
    if not isinstance(state, dict):
        return True
    moments = [state[key] for key in _MOMENTS - plain if isinstance(state.get(key), Tensor)]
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
