"""Layers that torch's ``parallelize_module`` has split.

It replaces a module's parameters by ``DTensor``s, which unties them, and adds hooks. Before sharding we take both out
again. The module's forward then gets its slices as such ``DTensor``s, and runs between those hooks.
"""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeGuard
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import own_buffers, own_parameters, take_forward_hooks
from lightning_hsdp._torch.tensors import tree_leaves, tree_map_only, version
from lightning_hsdp.mesh.placement import from_slice, whole
from lightning_hsdp.parallel.tensor.activations import as_split, own_slice, split_dim, with_plain_gradient
from lightning_hsdp.parallel.tensor.axis import Axis, unsplit
from lightning_hsdp.parallel.tensor.layers import Forward, Layer, swapped_in
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.registration import on_new_parameter
from lightning_hsdp.weights.replaced import redirect_to


@dataclass
class _Note:
    """What has been taken out of a module. It is kept for later runs."""

    mesh: DeviceMesh | None = None
    # For each tensor, the dimension along which it is split, if any.
    dims: dict[str, int | None] = field(default_factory=dict)
    # Each hook, and whether it takes keyword arguments.
    before: list[tuple[Forward, bool]] = field(default_factory=list)
    after: list[tuple[Forward, bool]] = field(default_factory=list)


def _new_notes() -> WeakKeyDictionary[nn.Module, _Note]:
    return WeakKeyDictionary()


def _notes() -> WeakKeyDictionary[nn.Module, _Note]:
    """A note outlasts its run, but its mesh and hooks are of no use in another process group or in a module's copy."""
    return runtime.for_this_world(_new_notes)


def _is_torchs_slice(tensor: object) -> TypeGuard[DTensor]:
    return type(tensor) is DTensor and tensor.device_mesh.ndim == 1 and not vars(tensor).keys() - {"_is_param"}


@runtime.shared
def watch_splits_by_hand(patches: Patches) -> WeakKeyDictionary[nn.Module, dict[str, nn.Parameter]]:
    """Keeps each parameter that ``parallelize_module`` replaces, since that has its ties and its initialization."""
    originals: WeakKeyDictionary[nn.Module, dict[str, nn.Parameter]] = WeakKeyDictionary()

    def keep_original(module: nn.Module, name: str, new: Tensor | None) -> Tensor | None:
        old = own_parameters(module).get(name) if _is_torchs_slice(new) else None
        if isinstance(old, DTensor):  # The user ties it again.
            originals.get(module, {}).pop(name, None)
        elif old is not None:
            originals.setdefault(module, {})[name] = old
        return new

    on_new_parameter(keep_original, patches)
    return originals


def is_split_by_hand(root: nn.Module) -> bool:
    """Whether ``parallelize_module`` has split a part of the model, for this run or an earlier one."""
    notes = _notes()
    return any(map(_is_torchs_slice, root.parameters())) or any(module in notes for module in root.modules())


def take_out(root: nn.Module, mesh: DeviceMesh) -> None:
    """On all ranks: make each module plain and whole again, with its ties."""
    modules = dict(root.named_modules())
    notes = _notes()
    originals = watch_splits_by_hand.lease().state
    # By the identity of each slice and of each original: the full tensor that takes its place, and the tensor itself.
    wholes: dict[int, tuple[Tensor, Tensor]] = {}
    tensors = [
        (name, module, table, key, tensor)
        for name, module in modules.items()
        for table in (own_parameters(module), own_buffers(module))
        for key, tensor in table.items()
        if _is_torchs_slice(tensor)
    ]
    # Those with an original come first, so that a slice that the user has tied again gets that original too.
    for name, module, table, key, tensor in sorted(tensors, key=lambda each: each[3] not in originals.get(each[1], {})):
        if tensor.device_mesh.mesh.tolist() != mesh.mesh.tolist():
            raise ValueError(
                f"`{name}.{key}` was split by hand over ranks {tensor.device_mesh.mesh.tolist()}, but this rank's tensor group is {mesh.mesh.tolist()}."
                ' Call `parallelize_module` on `device_mesh["tensor"]`.'
            )
        note = notes.setdefault(module, _Note())
        note.mesh = tensor.device_mesh
        (placement,) = tensor.placements
        note.dims[key] = placement.dim if isinstance(placement, Shard) else None
        old = originals.get(module, {}).pop(key, tensor)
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
            note = notes.setdefault(module, _Note())
            note.before += before
            note.after += after


def _made_whole(name: str, split: DTensor, old: Tensor) -> Tensor:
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
    """A module that runs between the hooks of one of torch's styles."""

    _: KW_ONLY
    note: _Note
    mesh: DeviceMesh

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        note = self.note
        tensors = {}
        for name, dim in note.dims.items():
            param = getattr(module, name)
            part = self.own(name, axis) if name in self.slices else param
            part = part.full_tensor() if isinstance(part, DTensor) else part
            part = axis.take(part, dim) if dim is not None and name not in self.slices else part
            assert note.mesh is not None
            tensors[name] = from_slice(part, note.mesh, dim, param.shape)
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
        waiting = iter(given)
        pairs = iter(zip(before, given, strict=True))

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
        if (note := _notes().get(module)) is not None:
            if note.mesh is not None and note.mesh.mesh.tolist() != mesh.mesh.tolist():
                raise ValueError(
                    f"`{name}` was split by hand for an earlier run with `tensor_parallel_size={note.mesh.size()}`. Keep that size, or build the model anew."
                )
            dims = {key: dim for key, dim in note.dims.items() if dim is not None and key in own_parameters(module)}
            found.append(ByHand(module, name, dims, note=note, mesh=mesh))
    return found
