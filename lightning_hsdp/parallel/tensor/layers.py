"""How a layer computes when its weights are split over the tensor axis.

Its module keeps the shard, which acts as the full tensor. Only the code here sees a rank's slice.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from lightning_hsdp._torch.modules import own_buffers, own_parameters
from lightning_hsdp.parallel.tensor.activations import as_split, own_slice
from lightning_hsdp.parallel.tensor.axis import Axis, unsplit
from lightning_hsdp.support.patches import temporarily
from lightning_hsdp.weights.layer_copy import LayerCopy

if TYPE_CHECKING:
    from lightning_hsdp.parallel.tensor.regions import Region

Forward = Callable[..., Any]


@dataclass(eq=False)
class Slice(LayerCopy):
    """This rank's slice of one parameter."""

    dim: int
    length: int

    def of(self, param: Tensor, axis: Axis) -> Tensor:
        """Where the gathered slice will not do, it is cut from the module's ``param``."""
        copy = self.gathered_for(param)
        return _cut(param, self.dim, axis) if copy is None or self.is_too_coarse(copy) else copy


@torch.compiler.disable
def _cut(param: Tensor, dim: int, axis: Axis) -> Tensor:
    return axis.take(param.full_tensor() if isinstance(param, DTensor) else param, dim)


@contextmanager
def swapped_in(module: nn.Module, tensors: Mapping[str, Tensor]) -> Iterator[None]:
    """The module has these in place of its parameters or buffers."""
    tables = {
        name: own_parameters(module) if name in own_parameters(module) else own_buffers(module) for name in tensors
    }
    before = {name: table[name] for name, table in tables.items()}
    for name, table in tables.items():
        table[name] = tensors[name]
    try:
        yield
    finally:
        for name, table in tables.items():
            table[name] = before[name]


@dataclass(eq=False)
class Layer:
    """A module whose own code works on the slices of some of its parameters, such as one value for each head."""

    module: Any
    name: str
    # The dimension along which each of these parameters is split.
    dims: dict[str, int] = field(default_factory=dict)
    slices: dict[str, Slice] = field(default_factory=dict)
    # Whether its input and its output are whole, or each rank has a slice of their last dimension.
    takes_whole: bool = True
    gives_whole: bool = True
    # The part of a transformers model that it lies in, if that may compute on plain slices.
    region: "Region | None" = None
    # Whether its `forward` is the one that torch has written for its kind of layer.
    has_torchs_forward = False

    def own(self, name: str, axis: Axis) -> Tensor:
        return self.slices[name].of(getattr(self.module, name), axis)

    @property
    def has_plain_slices(self) -> bool:
        """If not, the code around it sees split tensors, which act as whole ones."""
        return self.region is not None and self.region.is_open

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        tensors = {name: self.own(name, axis) for name in self.slices}
        if not self.has_plain_slices:
            tensors = {name: as_split(tensors[name], each.dim, each.length, axis) for name, each in self.slices.items()}
        with swapped_in(self.module, tensors):
            return forward(*args, **kwargs)


class Summed(Layer):
    """A module, such as a norm for each head, that each rank applies to its slice with the same parameters."""

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        params = own_parameters(self.module).items() if torch.is_grad_enabled() and self.has_plain_slices else ()
        trained = {name: param for name, param in params if param is not None and param.requires_grad}
        spread = {name: axis.spread(p if type(p) is nn.Parameter else p.clone()) for name, p in trained.items()}
        with swapped_in(self.module, spread):
            return forward(*args, **kwargs)


@dataclass(eq=False)
class SharedKeys(Layer):
    """Latent attention's projection, whose last ``width`` outputs go straight into every rank's heads."""

    width: int = 0

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if not self.has_plain_slices:
            return output
        latent, keys = output.split([output.shape[-1] - self.width, self.width], dim=-1)
        return torch.cat([latent, axis.spread(keys)], dim=-1)


class RowwiseLora(Layer):
    """PEFT's wrapper around a "rowwise" layer. Its dropout draws one process's mask only on a split activation."""

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        drops_out = any(each.training and type(each) is not nn.Identity for each in self.module.lora_dropout.values())
        if self.region is None or not (self.region.is_open and drops_out):
            return forward(*args, **kwargs)
        x, *others = args
        with temporarily(self.region, "is_open", False):
            return forward(as_split(x, -1, x.shape[-1] * axis.size, axis), *others, **kwargs)


class _InterceptCall(TorchFunctionMode):
    """Sends one function's call on one weight to ``compute``."""

    def __init__(self, function: Forward, weight: Tensor, compute: Callable[..., Tensor]) -> None:
        self._function = function
        self._weight = weight
        self._compute = compute

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        is_ours = func is self._function and len(args) > 1 and args[1] is self._weight
        return self._compute(*args, **(kwargs or {})) if is_ours else func(*args, **(kwargs or {}))


@torch.compiler.disable
def _intercepted(mode: _InterceptCall, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    """For a subclass with a ``forward`` of its own, such as an embedding that scales its output."""
    with mode:
        return forward(*args, **kwargs)


class Linear(Layer):
    """Split by its outputs, which are the weight's rows, or by its inputs."""

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.has_torchs_forward and len(args) == 1:
            return self._compute(axis, args[0], module.bias)
        mode = _InterceptCall(F.linear, module.weight, lambda x, _, bias=None: self._compute(axis, x, bias))
        return _intercepted(mode, forward, *args, **kwargs)

    def _compute(self, axis: Axis, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self.own("weight", axis)
        split = self.slices["weight"]
        if split.dim == 0:
            bias = None if bias is None else self.slices.get("bias", Slice(0, split.length)).of(bias, axis)
            output = F.linear(axis.spread(x), weight, bias)
            if self.gives_whole:
                return axis.join(output, -1, split.length)
            return output if self.has_plain_slices else as_split(output, -1, split.length, axis)
        is_slice = self.has_plain_slices and not self.takes_whole
        output = axis.sum(F.linear(x if is_slice else own_slice(x, -1, axis), weight))
        return output if bias is None else output + bias.to(output.dtype)


class Embedding(Layer):
    """Split by its vocabulary, which is the weight's rows, or by its width."""

    def run(self, forward: Forward, axis: Axis, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if self.has_torchs_forward and len(args) == 1:
            return self._compute(axis, args[0], module.padding_idx)

        def compute(ids: Tensor, _: Tensor, padding_idx: int | None = None, *__: object, **___: object) -> Tensor:
            return self._compute(axis, ids, padding_idx)

        return _intercepted(_InterceptCall(F.embedding, module.weight, compute), forward, *args, **kwargs)

    def _compute(self, axis: Axis, ids: Tensor, padding: int | None) -> Tensor:
        ids = unsplit(ids)
        weight = self.own("weight", axis)
        split = self.slices["weight"]
        if split.dim == 1:
            return axis.join(F.embedding(ids, weight, padding), -1, split.length)
        rows = axis.span(split.length)
        padding = padding - rows.start if padding is not None and rows.start <= padding < rows.stop else None
        # An id outside the vocabulary is looked up all the same, so that it fails as it would in one process.
        elsewhere = ((ids >= 0) & (ids < rows.start)) | ((ids >= rows.stop) & (ids < split.length))
        found = F.embedding((ids - rows.start).masked_fill(elsewhere, 0), weight, padding)
        return axis.sum(found.masked_fill(elsewhere[..., None], 0))
