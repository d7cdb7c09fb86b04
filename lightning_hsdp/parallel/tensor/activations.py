"""An activation of which each rank has a slice, and which acts as the whole tensor.

It has the whole tensor's shape, and lies below autograd, so backward and custom functions get it too. An operator runs
on the slices if `rules.py` knows that this gives its result. Any other gathers them first.
"""

from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lightning_hsdp import runtime
from lightning_hsdp._torch.autograd import is_filling_a_grad
from lightning_hsdp._torch.compiler import allow_in_graph
from lightning_hsdp._torch.tensors import (
    OpOverload,
    decomposed,
    give_full_tensors_to_flex_attention,
    no_torch_function,
    operator_name,
    own_data,
    refuse_pointers,
    set_geometry,
    without_memory,
    written_arguments,
)
from lightning_hsdp.parallel.tensor import rules
from lightning_hsdp.parallel.tensor.axis import Axis, AxisContext, Cut, unsplit
from lightning_hsdp.parallel.tensor.parts import Geometry, Part
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.registration import on_new_buffer

# What the compiler keeps of a split tensor besides its slice: the two numbers of its `Cut`, and that of its axis.
_Flattened = tuple[int, int, int]


class _SharedMemory:
    """What a split tensor and its views have in common.

    Once a view or an edit has reached beyond one slice, each rank keeps all of it in ``whole``, so that they stay aliases.
    """

    def __init__(self, part: Part) -> None:
        self.first = part
        self.whole: Tensor | None = None


class SplitTensor(Tensor):
    """``part`` and ``memory`` hold its values. It is made by `as_split`, or by an operator."""

    part: Part
    memory: _SharedMemory
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls, part: Part, memory: _SharedMemory | None = None) -> "SplitTensor":
        tensor = without_memory(cls, *part.geometry, part.local.dtype, part.local.device)
        tensor.part = part
        tensor.memory = memory or _SharedMemory(part)
        refuse_pointers(tensor)
        return tensor

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, func: OpOverload, types: object, args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        return _run(func, args, kwargs or {})

    @property
    def local(self) -> Tensor:
        """This rank's slice, outside autograd."""
        part = self.part
        return part.local if self.memory.whole is None else part.axis.own(self.turn_whole(), part.cut)

    def gather_for(self, user: str) -> Tensor:
        """On all ranks of the tensor group: a plain tensor with its values, outside autograd."""
        return self.part.gather(user) if self.memory.whole is None else self.turn_whole()

    def turn_whole(self, user: str = "") -> Tensor:
        """The same, as an alias: from now on, this tensor and its views have no slices."""
        memory = self.memory
        if memory.whole is None:
            geometry = memory.first.geometry
            # An expanded dimension is written once.
            once = tuple(slice(None if step else 1) for step in geometry.stride)
            values = memory.first.gather(user)
            with torch.inference_mode(self.is_inference()):
                memory.whole = values.new_empty(geometry.extent)
                memory.whole.as_strided(*geometry)[once].copy_(values[once])
        whole = memory.whole
        if whole.dtype != self.dtype:  # One is complex, and the other its pairs.
            whole = whole[: len(whole) // 2 * 2 if self.is_complex() else None].view(self.dtype)
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def as_plain(self) -> Tensor:
        return _Gather.apply(self)

    def take_memory_of(self, whole: Tensor) -> None:
        self.memory = _SharedMemory(self.part)
        self.memory.whole = whole.new_empty(0).set_(whole.untyped_storage())
        set_geometry(self, whole)

    # Torch has no operators for these.

    @property
    def data(self) -> Tensor:
        return own_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if (value.dtype, value.device) != (self.dtype, self.device):
            raise ValueError(
                f"The `data` of a split activation must keep its dtype and device, but {self.dtype} on {self.device} would become {value.dtype} on {value.device}."
            )
        if isinstance(value, SplitTensor):
            self.part = value.part
            self.memory = value.memory
            set_geometry(self, value)
        else:
            self.take_memory_of(value.detach())

    def cpu(self, *args: Any, **kwargs: Any) -> Tensor:
        """As from an accelerator, it gives a plain tensor, which one rank may keep."""
        return self.as_plain().cpu(*args, **kwargs)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.turn_whole("`dlpack`").__dlpack__(**kwargs)

    def data_ptr(self) -> int:
        _warn_of_gather("data_ptr")
        return self.turn_whole("`data_ptr`").data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return (
            self.turn_whole("`numpy`").requires_grad_(self.requires_grad and torch.is_grad_enabled()).numpy(force=force)
        )

    def tolist(self) -> Any:
        return self.gather_for("`tolist`").tolist()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        return self.gather_for("`pickle`").__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.gather_for("`deepcopy`").clone()

    def __repr__(self) -> str:  # type: ignore[override]
        """A traceback or a debugger must not wait for other ranks."""
        return f"SplitTensor(shape={tuple(self.shape)}, dim={self.part.cut.dim}, this rank's slice={self.local})"

    # For the compiler.

    def __tensor_flatten__(self) -> tuple[list[str], _Flattened]:
        return ["local"], (*self.part.cut, self.part.axis.number)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, Tensor], context: _Flattened, shape: Sequence[int], stride: Sequence[int]
    ) -> "SplitTensor":
        dim, outer, number = context
        return SplitTensor(Part(inner["local"], Cut(dim, outer), Axis.numbered(number), Geometry(shape, stride, 0)))


def _as_tangent(grad: Tensor, context: _Flattened, expected: type = SplitTensor) -> Tensor | None:
    """For a compiled backward, which has counted on a gradient of the ``expected`` class and cut."""
    if expected is not SplitTensor:
        return grad.gather_for("a compiled backward") if isinstance(grad, SplitTensor) and expected is Tensor else None
    dim, outer, number = context
    axis = Axis.numbered(number)
    whole = grad.gather_for("a compiled backward") if isinstance(grad, SplitTensor) else grad
    return SplitTensor(Part.of(axis.own(whole, Cut(dim, outer)).contiguous(), Cut(dim, outer), axis, grad.shape[dim]))


def _gathered_for_flex_attention(tensor: SplitTensor) -> Tensor:
    """Its functions may go by a head's number."""
    _warn_of_gather("flex_attention")
    return tensor.gather_for("`flex_attention`")


@runtime.shared
def split_activations(patches: Patches) -> None:
    """For as long as a model has split layers."""
    patches.replace(Tensor, "Tensor.__coerce_same_metadata_as_tangent__", _as_tangent)
    give_full_tensors_to_flex_attention(SplitTensor, _gathered_for_flex_attention, patches)
    on_new_buffer(_unsplit_buffer, patches)
    for function in (unsplit, _from_slice, _to_slice):
        allow_in_graph(function, patches)


def _unsplit_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    """One rank alone may save or read a buffer."""
    return None if buffer is None else unsplit(buffer)


def _map_split(value: Any, change: Callable[[SplitTensor], object]) -> Any:
    """An operator's arguments, with each split tensor changed. It is ten times as quick as torch's ``tree_map``."""
    if isinstance(value, SplitTensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_map_split(each, change) for each in value])
    return {key: _map_split(each, change) for key, each in value.items()} if type(value) is dict else value


def _run(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if (result := decomposed(operator, args, kwargs)) is not NotImplemented:
        return result
    if operator_name(operator) in rules.WITHOUT_VALUES:
        return operator(args[0].part.local, *args[1:], **kwargs)
    # A parameter's gradient has to be a plain tensor.
    if not is_filling_a_grad():
        operands = _map_split(
            (args, kwargs), lambda each: each.part if each.memory.whole is None else each.turn_whole()
        )
        if (result := rules.run(operator, *operands)) is not NotImplemented:
            return _wrapped(result, operator, args[0] if args else None)
    return _run_on_wholes(operator, args, kwargs)


def _wrapped(result: Any, operator: OpOverload, first: Any) -> Any:
    if isinstance(result, Part):
        if isinstance(first, SplitTensor) and result.local is first.part.local:
            return first
        if not operator.is_view:
            return SplitTensor(result)
        if first.is_inference() == torch.is_inference_mode_enabled():
            return SplitTensor(result, first.memory)
        with torch.inference_mode(first.is_inference()):
            return SplitTensor(result, first.memory)
    return (
        type(result)([_wrapped(each, operator, first) for each in result]) if type(result) in (list, tuple) else result
    )


def _run_on_wholes(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    name = operator_name(operator)

    def whole(tensor: SplitTensor, is_alias: bool = False) -> Tensor:
        if tensor.memory.whole is None and not is_filling_a_grad():
            _warn_of_gather(name)
        return tensor.turn_whole(f"`{name}`") if is_alias else tensor.gather_for(f"`{name}`")

    # Only torch's own operators are sure to say what they write.
    may_alias = operator.is_view or operator.namespace != "aten" or name == "set_"
    _map_split(
        (args, kwargs) if may_alias else written_arguments(operator, args, kwargs), lambda each: whole(each, True)
    )
    operands, keywords = _map_split((args, kwargs), whole)
    result = operator(*operands, **keywords)
    if torch.Tag.inplace_view in operator.tags and isinstance(args[0], SplitTensor):
        args[0].take_memory_of(result)
    return result


def _warn_of_gather(name: str) -> None:
    rank_zero_warn(
        f"`{name}` needs all of an activation that `tensor_parallel_plan` has split, so each call gathers it, and what follows runs whole on every rank."
        " If that is slow, keep the features apart between 'colwise' and 'rowwise' layers, or leave those layers out of the plan."
    )


class _FromSlice(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, local: Tensor, dim: int, length: int, axis: Axis) -> Tensor:
        context.dim = dim
        context.axis = axis
        axis.has_split_tensors = True
        return SplitTensor(Part.of(local.detach(), Cut(dim), axis, length))

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _to_slice(grad, context.dim, context.axis.number), None, None, None


class _ToSlice(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, tensor: SplitTensor) -> Tensor:
        context.dim = tensor.part.cut.dim
        context.axis = tensor.part.axis
        context.length = tensor.shape[context.dim]
        return tensor.local.detach()

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> Tensor:
        return _FromSlice.apply(grad, context.dim, context.length, context.axis)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, tensor: SplitTensor) -> Tensor:
        whole = tensor.gather_for("the next layer")
        return whole if tensor.memory.whole is None else whole.clone()

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> Tensor:
        return grad


class _PlainGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> Tensor:
        return unsplit(grad)


def with_plain_gradient(whole: Tensor) -> Tensor:
    """For a plain tensor that was computed from slices, whose backward must not get a split one."""
    return _PlainGradient.apply(whole) if whole.requires_grad else whole


def split_dim(tensor: Tensor) -> int | None:
    """The dimension of which each rank has one chunk, if there is one."""
    if isinstance(tensor, SplitTensor) and tensor.part.cut.outer == 1:
        return tensor.part.cut.dim
    return None


# `split_activations` has the compiler put these two calls into its graph as they are, and look inside only once it has
# the tensors' classes.


def _from_slice(local: Tensor, dim: int, length: int, axis: int) -> Tensor:
    return _FromSlice.apply(local, dim, length, Axis.numbered(axis))


def _to_slice(tensor: Tensor, dim: int, axis: int) -> Tensor:
    if isinstance(tensor, SplitTensor) and tensor.part.cut == Cut(dim) and tensor.memory.whole is None:
        return _ToSlice.apply(tensor)
    return Axis.numbered(axis).take(tensor, dim)


def as_split(local: Tensor, dim: int, length: int, axis: Axis) -> Tensor:
    """The tensor of which this rank has this slice."""
    return _from_slice(local, dim % local.ndim, length, axis.number)


def own_slice(tensor: Tensor, dim: int, axis: Axis) -> Tensor:
    """This rank's slice, of a split tensor or of a plain whole one."""
    return _to_slice(tensor, dim % tensor.ndim, axis.number)
