"""From a plan's patterns to the layers of a model, with an error for whatever would not give one process's result."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle, parallelize_module

from lightning_hsdp._torch.modules import own_parameters
from lightning_hsdp.config.options import TensorPlan
from lightning_hsdp.mesh.axes import divisors
from lightning_hsdp.mesh.placement import chunk
from lightning_hsdp.parallel.tensor import by_hand, styles
from lightning_hsdp.parallel.tensor.layers import Embedding, Layer, Linear, Slice
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.slots import ModulePath, Slot, plain_name, slots_of, walk

# The attributes in which attention modules keep the number of their heads, and the width of one.
_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "num_attention_heads", "num_key_value_heads", "n_kv_heads")
_HEAD_WIDTHS = ("head_dim", "head_size")


@dataclass
class _Target:
    """What a pattern can match: a module, or with a ``key`` one of its parameters."""

    name: str
    path: ModulePath
    key: str | None = None

    @property
    def full_name(self) -> str:
        return self.name if self.key is None else f"{self.name}.{self.key}".lstrip(".")


def _targets(root: nn.Module) -> list[_Target]:
    """A module that ``torch.compile`` has wrapped counts in place of its wrapper."""
    modules = {plain_name(prefix).rstrip("."): path for prefix, path in walk(root)}
    return [_Target(n, path, key) for n, path in modules.items() for key in (None, *own_parameters(path[-1]))]


def _matching(pattern: str, targets: list[_Target], prefix: str | None = None) -> list[_Target]:
    """A pattern is the end of a name, or all that follows ``prefix``. A star stands for anything but a dot."""
    start = r"(?:^|\.)" if prefix is None else f"^{re.escape(prefix)}"
    regex = re.compile(start + "[^.]*".join(map(re.escape, pattern.split("*"))) + "$")
    return [target for target in targets if target.full_name and regex.search(target.full_name)]


def _entries(root: nn.Module, plan: TensorPlan) -> Iterator[tuple[_Target, str | ParallelStyle]]:
    """Each match, with its style."""
    targets = _targets(root)
    if isinstance(plan, Mapping):
        for pattern, style in plan.items():
            style = styles.checked(style, pattern) if isinstance(style, str) else style
            if not (found := _matching(pattern, targets)):
                names = dict.fromkeys(re.sub(r"\.\d+(?=\.)", ".*", t.name) for t in targets if t.key == "weight")
                raise ValueError(
                    f"Each pattern in `tensor_parallel_plan` must match a module, but {pattern!r} matches none."
                    f" The layers are: {listed(list(names), 30)}."
                )
            yield from ((target, style) for target in found)
        return
    for name, model in huggingface.outermost(root, huggingface.is_model).items():
        for pattern, style in huggingface.tensor_plan(model).items():
            found = _matching(pattern, targets, plain_name(f"{name}.").lstrip("."))
            yield from ((target, styles.checked(style, pattern)) for target in found)


def check_plan(root: nn.Module, plan: TensorPlan) -> None:
    """Raise unless the plan has something to say about this model."""
    if not list(_entries(root, plan)):
        raise ValueError(
            "`tensor_parallel_size` needs to know which layers to split, but the model has no plan of transformers' in it."
            ' Pass one, such as `tensor_parallel_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}`, or call `parallelize_module` on `device_mesh["tensor"]`.'
        )


def plan_layers(root: nn.Module, plan: TensorPlan, size: int, mesh: DeviceMesh | None) -> list[Layer]:
    """On all ranks. What has been split by hand takes the place of "auto". Without a ``mesh``, only names count."""
    if mesh is not None and plan == "auto" and by_hand.is_split_by_hand(root):
        plan = {}
    elif plan:
        check_plan(root, plan)
    # The last pattern that matches decides.
    chosen = {(target.path[-1], target.key): (target, style) for target, style in _entries(root, plan)}
    layers: dict[nn.Module, Layer] = {}
    earlier = {layer.module for layer in by_hand.layers_in(root, mesh)} if mesh is not None else set()
    for (module, key), (target, style) in chosen.items():
        if not isinstance(style, str):
            if mesh is not None and earlier.isdisjoint(module.modules()):
                parallelize_module(module, mesh, style, src_data_rank=None)
                by_hand.take_out(module, mesh)
        elif key is not None:
            for layer in styles.for_parameter(style, target.name, module, key):
                layers.setdefault(module, layer).dims.update(layer.dims)
        else:
            parent = target.path[-2:][0]
            layers |= {layer.module: layer for layer in styles.layers_for(style, target.name, module, parent)}
            if style == "colwise" and module not in earlier:
                _check_heads(target.name, module, parent, size)
    if mesh is not None:
        layers |= {layer.module: layer for layer in by_hand.layers_in(root, mesh)}
    slots = [slot for slot in slots_of(root) if slot.is_parameter]
    for slot in slots:
        if len(slot.holders) > 1:
            _follow_ties(slot, layers)
    for slot in slots:
        _give_slice(slot, layers, size)
    _check_pairs(list(layers.values()))
    return list(layers.values())


def _check_heads(name: str, module: Any, parent: nn.Module, size: int) -> None:
    """An attention module must get whole heads."""
    outputs = module.out_features
    numbers = {k: v for k, v in vars(parent).items() if type(v) is int and v > 0}
    counts = [outputs // numbers[key] for key in _HEAD_WIDTHS if key in numbers and outputs % numbers[key] == 0]
    counts += [numbers[key] for key in _HEAD_COUNTS if key in numbers and outputs % numbers[key] == 0]
    if heads := next((count for count in counts if count % size), None):
        valid = [str(n) for n in divisors(heads)]
        raise ValueError(
            f"`tensor_parallel_size` must divide the number of heads in `{name}` ({heads}), but is {size}."
            f" Use {' or '.join(valid[-3:])}, or pass a `tensor_parallel_plan` that leaves attention out."
        )


def _follow_ties(slot: Slot, layers: dict[nn.Module, Layer]) -> None:
    """All who hold a tied weight split it alike. Those whose input and output are whole can do so in either way."""
    holders = [(layers.get(m), m, key, name) for (m, key), name in zip(slot.holders, slot.names, strict=True)]
    split = [(layer, key) for layer, _, key, _ in holders if layer is not None and key in layer.dims]
    fixed = [(layer, key) for layer, key in split if not _is_closed(layer)]
    if len(dims := {layer.dims[key] for layer, key in fixed or split[:1]}) > 1:
        raise ValueError(
            f"{listed([f'`{layer.name}`' for layer, _ in fixed])} share a weight, but split it along different dimensions."
            " Give them styles that split the same one, such as 'embedding_rowwise' and 'colwise_gather_output'."
        )
    if not dims:
        return
    for layer, module, key, name in holders:
        may_follow = key == "weight" and (layer is None or _is_closed(layer))
        if may_follow and (follower := styles.sharing(module, plain_name(name).rpartition(".")[0], *dims)):
            layers[module] = follower


def _is_closed(layer: Layer) -> bool:
    return isinstance(layer, Linear | Embedding) and layer.takes_whole and layer.gives_whole


def _give_slice(slot: Slot, layers: dict[nn.Module, Layer], size: int) -> None:
    users = [(layers[module], key) for module, key in slot.holders if module in layers and key in layers[module].dims]
    if not users:
        return
    dim = users[0][0].dims[users[0][1]]
    split = Slice(dim, slot.tensor.shape[dim])
    if chunk(split.length, size, size - 1).start == split.length:
        raise ValueError(
            f"`{slot.name}` has {split.length} entries along the dimension to split, which leaves one of {size} ranks without any."
            " Leave it out of `tensor_parallel_plan`."
        )
    for layer, key in users:
        layer.slices[key] = split


def _check_pairs(layers: list[Layer]) -> None:
    opening = [each for each in layers if not each.gives_whole]
    closing = [each for each in layers if not each.takes_whole]
    if opening and not closing and not any(isinstance(layer, by_hand.ByHand) for layer in layers):
        raise ValueError(
            f"The style 'colwise' leaves the output of `{opening[0].name}` split, but no layer with the style 'rowwise' takes it."
            " Add that layer to `tensor_parallel_plan`, or use 'colwise_gather_output'."
        )
