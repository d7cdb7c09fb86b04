"""Layers that torch's ``parallelize_module`` has split.

It replaces a module's parameters by ``DTensor``s, which unties them, and adds hooks. Before sharding we take both out
again. The module's forward then gets its slices as such ``DTensor``s, and runs between those hooks.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import (
    register_module_parameter_registration_hook,
)

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import own_buffers, own_parameters, take_forward_hooks
from lightning_hsdp._torch.tensors import tree_leaves, tree_map_only, version
from lightning_hsdp.mesh.placement import from_slice, split_of, whole
from lightning_hsdp.parallel.tensor.activations import as_split, own_slice, split_dim, with_plain_gradient
from lightning_hsdp.parallel.tensor.axis import Axis, unsplit
from lightning_hsdp.parallel.tensor.layers import Forward, Layer, swapped_in
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.replaced import redirect_to

# For each module, the parameters that it had before it was split.
_replaced: WeakKeyDictionary[nn.Module, dict[str, nn.Parameter]] = WeakKeyDictionary()


@dataclass
class _Note:
    """What has been taken out of a module. It is kept for later runs."""

    mesh: DeviceMesh | None = None
    # For each tensor, the dimension along which it is split, if any.
    dims: dict[str, Any] = field(default_factory=dict)
    # Each hook, and whether it takes keyword arguments.
    before: list[tuple[Forward, bool]] = field(default_factory=list)
    after: list[tuple[Forward, bool]] = field(default_factory=list)


_notes: WeakKeyDictionary[nn.Module, _Note] = WeakKeyDictionary()


def _is_torchs_slice(tensor: Any) -> bool:
    return type(tensor) is DTensor and tensor.device_mesh.ndim == 1 and not vars(tensor).keys() - {"_is_param"}


def _on_new_parameter(module: nn.Module, name: str, new: nn.Parameter | None) -> None:
    old = own_parameters(module).get(name)
    if _is_torchs_slice(new) and old is not None:
        if isinstance(old, DTensor):  # The user ties it again.
            _replaced.get(module, {}).pop(name, None)
        else:
            _replaced.setdefault(module, {})[name] = old


@runtime.shared
def watch_splits_by_hand(patches: Patches) -> None:
    hook = register_module_parameter_registration_hook(_on_new_parameter)
    patches.undo_with("Module.register_parameter", hook.remove)


def is_split_by_hand(root: nn.Module) -> bool:
    return any(map(_is_torchs_slice, root.parameters())) or any(module in _notes for module in root.modules())


def take_out(root: nn.Module, mesh: DeviceMesh) -> None:
    """On all ranks: make each module plain and whole again, with its ties."""
    modules, wholes = dict(root.named_modules()), dict[int, Any]()
    tensors = [
        (name, module, table, key, tensor)
        for name, module in modules.items()
        for table in (own_parameters(module), own_buffers(module))
        for key, tensor in table.items()
        if _is_torchs_slice(tensor)
    ]
    for name, module, table, key, tensor in sorted(tensors, key=lambda each: each[3] not in _replaced.get(each[1], {})):
        if tensor.device_mesh.mesh.tolist() != mesh.mesh.tolist():
            raise ValueError(
                f"`{name}.{key}` was split by hand over ranks {tensor.device_mesh.mesh.tolist()}, but this rank's tensor group is {mesh.mesh.tolist()}."
                ' Call `parallelize_module` on `device_mesh["tensor"]`.'
            )
        note, old = _notes.setdefault(module, _Note()), _replaced.get(module, {}).pop(key, tensor)
        note.mesh, note.dims[key] = tensor.device_mesh, split_of(tensor)
        if id(old) not in wholes:
            wholes[id(old)] = _made_whole(f"{name}.{key}", tensor, old), old
        wholes[id(tensor)] = wholes[id(old)][0], tensor
        table[key] = wholes[id(old)][0]
    for param, former in wholes.values():
        if former is not param and isinstance(former, nn.Parameter):
            redirect_to(former, param)
    for module in modules.values():
        own = own_parameters(module)
        own.update({key: wholes[id(param)][0] for key, param in own.items() if id(param) in wholes})
        before, after = take_forward_hooks(module, "torch.distributed.tensor.")
        if before or after:
            note = _notes.setdefault(module, _Note())
            note.before, note.after = note.before + before, note.after + after


def _made_whole(name: str, split: DTensor, old: Any) -> Tensor:
    """The old parameter itself, if it can hold the values, since a meta one has its recorded initialization."""
    if split.is_meta and (old is split or version(split) or version(local(split))):
        raise ValueError(
            f"`{name}` was changed on the meta device after `parallelize_module`, or was split before the ranks started, so its first values are not known."
            " Build and initialize the model first, and split it at the end of `configure_model`."
        )
    if split.is_meta:
        return old.requires_grad_(split.requires_grad)
    value = whole(split).to("cpu", copy=True)
    if old is split or old.is_meta or old.device != value.device:
        return nn.Parameter(value, split.requires_grad) if isinstance(split, nn.Parameter) else value
    old.data = value
    return old.requires_grad_(split.requires_grad)


@dataclass(eq=False)
class ByHand(Layer):
    note: _Note = field(default_factory=_Note)
    mesh: Any = None

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        module, note, tensors = self.module, self.note, {}
        for name, dim in note.dims.items():
            held = getattr(module, name)
            part = self.own(name, axis) if name in self.slices else held
            part = part.full_tensor() if isinstance(part, DTensor) else part
            part = axis.take(part, dim) if dim is not None and name not in self.slices else part
            tensors[name] = from_slice(part, note.mesh, dim, held.shape)
        if note.before:
            args, kwargs = self._between_styles(self._prepare, (args, kwargs), axis, stay=bool(note.dims))
        with swapped_in(module, tensors):
            output = forward(*args, **kwargs)
        if note.after:
            output = self._between_styles(functools.partial(self._finish, args, kwargs), output, axis, stay=False)
        return output

    def _prepare(self, arguments: Any) -> Any:
        args, kwargs = arguments
        for hook, with_kwargs in self.note.before:
            if (changed := hook(self.module, args, kwargs) if with_kwargs else hook(self.module, args)) is not None:
                changed = changed if isinstance(changed, tuple) else (changed,)
                args, kwargs = changed if with_kwargs else (changed, kwargs)
        return args, kwargs

    def _finish(self, args: Any, kwargs: Any, output: Any) -> Any:
        for hook, with_kwargs in self.note.after:
            changed = hook(self.module, args, kwargs, output) if with_kwargs else hook(self.module, args, output)
            output = output if changed is None else changed
        return output

    def _between_styles(self, hooks: Callable[[Any], Any], values: Any, axis: Axis, stay: bool) -> Any:
        """A style would take a plain tensor for a slice, and may give one. Here each plain tensor is whole.

        So it gets ``DTensor``s, and a slice that it gives becomes a split tensor. With ``stay``, so do those that it ignores.
        """
        before = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
        given = [_as_dtensor(tensor, self.mesh, axis) for tensor in before]
        waiting, pairs = iter(given), iter(zip(before, given, strict=True))

        def convert(tensor: Tensor) -> Tensor:
            old, as_given = next(pairs)
            if tensor is as_given and not stay:
                return old
            if isinstance(tensor, DTensor):
                return tensor
            for dim in range(tensor.ndim):
                if tensor.shape[dim] != old.shape[dim]:
                    return as_split(tensor, dim, old.shape[dim], axis)
            return with_plain_gradient(tensor)

        return tree_map_only(Tensor, convert, hooks(tree_map_only(Tensor, lambda _: next(waiting), values)))


def _as_dtensor(tensor: Tensor, mesh: DeviceMesh, axis: Axis) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor
    if (dim := split_dim(tensor)) is None:
        return from_slice(unsplit(tensor), mesh, None, tensor.shape)
    return from_slice(own_slice(tensor, dim, axis), mesh, dim, tensor.shape)


def layers_in(root: nn.Module, mesh: DeviceMesh) -> list[Layer]:
    found: list[Layer] = []
    for name, module in root.named_modules():
        if (note := _notes.get(module)) is not None:
            if note.mesh is not None and note.mesh.mesh.tolist() != mesh.mesh.tolist():
                raise ValueError(
                    f"`{name}` was split by hand for an earlier run with `tensor_parallel_size={note.mesh.size()}`. Keep that size, or build the model anew."
                )
            dims = {key: dim for key, dim in note.dims.items() if dim is not None and key in own_parameters(module)}
            found.append(ByHand(module, name, dims, note=note, mesh=mesh))
    return found
