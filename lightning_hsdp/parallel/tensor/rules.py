"""The operators that give a slice of their result when they get a slice of their operands.

A rule returns ``NotImplemented`` for a call that needs more than one slice, which is then run on whole tensors. So a rule that
is missing costs time, and never changes a result. None of them is tied to a certain dimension.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from lightning_hsdp._torch.tensors import OpOverload, argument, operator_name, written_arguments
from lightning_hsdp.parallel.tensor.axis import Cut
from lightning_hsdp.parallel.tensor.parts import Geometry, Part, with_length

_aten: Any = torch.ops.aten


class _NeedsFullTensor(Exception):
    """A rule raises it for a call that it cannot run on slices."""


class _RuleCall:
    """An operator and its arguments, of which ``first`` is the first split one."""

    def __init__(self, operator: OpOverload, args: Any, kwargs: dict[str, Any], first: Part) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.first = first

    def argument(self, *names: str) -> Any:
        return argument(self.operator, self.args, self.kwargs, names)

    def dims(self, ndim: int) -> list[int]:
        """Those that it works along. Naming none means all."""
        dims = self.argument("dim", "dims")
        dims = [dims] if isinstance(dims, int) else dims or range(ndim)
        return [dim % ndim for dim in dims]

    def sliced(self, operand: Part | Tensor, dim: int) -> Tensor:
        """For an operand whose dimension ``dim`` lines up with the first one's cut. One that is broadcast there stays as it is."""
        cut = Cut(dim, self.first.cut.outer)
        if isinstance(operand, Part):
            if operand.cut != cut or operand.length != self.first.length:
                raise _NeedsFullTensor
            return operand.local
        if dim < 0 or operand.shape[dim] == 1:
            return operand
        if operand.shape[dim] != self.first.length:
            raise _NeedsFullTensor
        return self.first.axis.own(operand, cut)

    def on_slices(self, dim_in: Callable[[Part | Tensor], int]) -> Any:
        def convert(value: object) -> object:
            if isinstance(value, Part | Tensor):
                return self.sliced(value, dim_in(value))
            return list(map(convert, value)) if isinstance(value, list | tuple) else value

        return self.operator(*map(convert, self.args), **{key: convert(value) for key, value in self.kwargs.items()})

    def on_aligned_slices(self) -> Any:
        """The operands' last dimensions line up, as in broadcasting."""
        return self.on_slices(self.dim_in)

    def dim_in(self, other: Part | Tensor) -> int:
        return self.first.cut.dim + other.ndim - self.first.ndim


def _each(result: object, change: Callable[[Tensor], object]) -> object:
    if isinstance(result, list | tuple):
        return type(result)([_each(each, change) for each in result])
    return change(result) if isinstance(result, Tensor) else result


def _elementwise(call: _RuleCall) -> object:
    if call.kwargs.get("device", call.first.local.device) not in (None, call.first.local.device):
        raise _NeedsFullTensor  # A copy on the host outlives the step, and may be read by one rank.
    return _each(call.on_aligned_slices(), lambda local: call.first.like(local, call.dim_in(local)))


def _along_other_dims(call: _RuleCall) -> object:
    """It keeps the number of dimensions, or drops those that it works along."""
    first = call.first
    dims = call.dims(first.ndim)
    if first.cut.dim in dims:
        raise _NeedsFullTensor
    without = first.cut.dim - sum(dim < first.cut.dim for dim in dims)
    result = call.on_aligned_slices()
    return _each(result, lambda local: first.like(local, first.cut.dim if local.ndim == first.ndim else without))


def _sum(call: _RuleCall) -> object:
    first = call.first
    if first.cut.dim not in call.dims(first.ndim):
        return _along_other_dims(call)
    dtype = call.kwargs.get("dtype") or first.local.dtype
    if not dtype.is_floating_point:
        return first.axis.total(call.on_aligned_slices())
    call.kwargs = {**call.kwargs, "dtype": torch.promote_types(dtype, torch.float32)}
    return first.axis.total(call.on_aligned_slices()).to(dtype)


def _stack(call: _RuleCall) -> object:
    first = call.first
    (new,) = call.dims(first.ndim + 1)
    return first.like(call.on_aligned_slices(), first.cut.dim + (new <= first.cut.dim))


def _slice_backward(call: _RuleCall) -> object:
    """Also that of ``select``, which gives a dimension back."""
    first = call.first
    _, shape, along, *rest = call.args
    along %= len(shape)
    dim = first.cut.dim + (len(shape) > first.ndim and along <= first.cut.dim)
    if dim == along:
        raise _NeedsFullTensor
    return first.like(
        call.operator(first.local, with_length(shape, dim, first.local.shape[first.cut.dim]), along, *rest), dim
    )


def _norm(call: _RuleCall) -> object:
    """Over the last dimensions, or its backward, in which each rank has a term of the weights' gradients."""
    first = call.first
    if first.cut.dim >= first.ndim - len(call.argument("normalized_shape")):
        raise _NeedsFullTensor
    result = call.on_aligned_slices()
    return _each(result, lambda t: first.like(t, first.cut.dim) if t.ndim == first.ndim else first.axis.total(t))


def _product(call: _RuleCall) -> object:
    """Of two matrices, or of two stacks of them."""
    first = call.first
    left, right = call.args[:2]
    rows = first.ndim - 2
    columns = first.ndim - 1
    if first.cut.dim < rows:
        return first.like(call.on_aligned_slices(), first.cut.dim)
    is_kept = first.cut.dim == (rows if first is left else columns)
    # The dimension of each operand that is sliced, where -1 is none.
    if not is_kept:
        left_dim = columns
        right_dim = rows
    else:
        left_dim = rows if first is left else -1
        right_dim = -1 if first is left else columns
    local = call.operator(call.sliced(left, left_dim), call.sliced(right, right_dim), *call.args[2:])
    return first.like(local, first.cut.dim) if is_kept else first.axis.total(local)


def _product_and_sum(call: _RuleCall) -> object:
    term, left, right = call.args[:3]
    product = run(_aten.mm.default if left.ndim == 2 else _aten.bmm.default, (left, right), {})
    beta = call.kwargs.get("beta", 1)
    alpha = call.kwargs.get("alpha", 1)
    if product is NotImplemented or len(call.args) > 3:
        raise _NeedsFullTensor
    product = product if alpha == 1 else run(_aten.mul.Tensor, (product, alpha), {})
    return product if beta == 0 else run(_aten.add.Tensor, (product, term), {"alpha": beta})


def _attention(call: _RuleCall) -> object:
    """Any device's kernel, and its backward. Each tensor for the heads begins with the batch and the heads."""
    first = call.first
    query = call.argument("query")
    key = call.argument("key")
    if first.ndim != 4 or first.cut.dim > 1 or first.cut.outer > 1:
        raise _NeedsFullTensor
    if call.argument("dropout_p"):  # The kernel would give each rank's heads the same mask.
        raise _NeedsFullTensor
    heads = [each.geometry.shape[1] if isinstance(each, Part) else each.shape[1] for each in (query, key)]
    is_grouped = first.cut.dim == 1 and heads[0] != heads[1]
    if is_grouped and (heads[1] % first.axis.size or not isinstance(query, Part) or not isinstance(key, Part)):
        raise _NeedsFullTensor

    def sliced(operand: object) -> object:
        if isinstance(operand, Part) and operand.cut == first.cut:
            return operand.local
        if not isinstance(operand, Part | Tensor):
            return operand
        # A mask lacks the first dimensions if it is the same for all of them.
        is_mask = operand is call.argument("attn_mask", "attn_bias")
        usual = first.cut.dim if operand.ndim > 2 else -1
        own = call.dim_in(operand) if is_mask else usual
        if not is_mask and own >= 0 and not isinstance(operand, Part) and operand.shape[own] != first.length:
            raise _NeedsFullTensor
        return call.sliced(operand, own)

    result = call.operator(*map(sliced, call.args), **{name: sliced(value) for name, value in call.kwargs.items()})
    dim = first.cut.dim
    size = first.axis.size

    def split(local: Tensor) -> Part | Tensor:
        if local.ndim < 3:
            return local
        return Part.of(local, first.cut, first.axis, local.shape[dim] * size if is_grouped else first.length)

    return _each(result, split)


def _random(call: _RuleCall) -> object:
    """Each rank draws the whole tensor's numbers, so they are one process's, and the ranks' generators stay alike."""
    first = call.first
    if (
        call.args[0] is not first
        or any(isinstance(each, Part | Tensor) for each in call.args[1:])
        or call.kwargs.get("device")
    ):
        raise _NeedsFullTensor
    whole = first.empty_whole(first.local.device)
    drawn = call.operator(whole, *call.args[1:], **call.kwargs)
    if drawn is whole:
        first.local.copy_(first.axis.own(drawn, first.cut))
        return first
    if call.operator is not _aten.native_dropout.default:
        return first.like(first.axis.own(drawn, first.cut).clone(), first.cut.dim)
    chance = call.args[1] * (call.args[2] is not False)
    mask = first.axis.own(drawn[1], first.cut).clone()
    kept = _aten.native_dropout_backward(first.local, mask, 1 / (1 - chance) if chance < 1 else 0.0)
    return first.like(kept, first.cut.dim), first.like(mask, first.cut.dim)


def _same_view(call: _RuleCall) -> object:
    return replace(call.first, local=call.operator(call.first.local))


def _view(call: _RuleCall) -> object:
    """One that moves, adds, drops or narrows other dimensions. The split one is found again by its length and stride."""
    first = call.first
    name = operator_name(call.operator)
    wholes = call.operator(first.as_meta(), *call.args[1:], **call.kwargs)
    wanted = first.length, first.geometry.stride[first.cut.dim]
    views = wholes if isinstance(wholes, list | tuple) else [wholes]
    dims: list[Any] = [
        next((d for d in range(view.ndim) if (view.shape[d], view.stride(d)) == wanted), None) for view in views
    ]
    if name.startswith("view_as_"):  # Between pairs and complex numbers, which count their strides otherwise.
        dims = [first.cut.dim if first.cut.dim < min(first.ndim, wholes.ndim) else None]
    if None in dims or (name.startswith("split") and first.cut.dim in call.dims(first.ndim)):
        raise _NeedsFullTensor
    shapes = [
        with_length(view.shape, dim, first.local.shape[first.cut.dim]) for view, dim in zip(views, dims, strict=True)
    ]
    if name in ("expand", "squeeze"):  # A slice may have the length 1.
        found = [first.local.expand(shapes[0]) if name == "expand" else first.local.view(shapes[0])]
    else:
        found = call.operator(first.local, *call.args[1:], **call.kwargs)
        found = found if isinstance(found, list | tuple) else [found]
    parts = [
        Part(local, Cut(dim, first.cut.outer), first.axis, Geometry.of(view))
        for local, dim, view in zip(found, dims, views, strict=True)
    ]
    return parts if views is wholes else parts[0]


def _reshape(call: _RuleCall) -> object:
    first = call.first
    size = first.axis.size
    if not isinstance(call.args[1], list | tuple):  # A dtype.
        raise _NeedsFullTensor
    whole = first.as_meta().view(call.args[1])
    # How often the ranks' slices follow each other, from the tensor's first element to its last.
    turns = math.prod(first.geometry.shape[: first.cut.dim]) * first.cut.outer
    is_even = first.length % size == 0
    for dim, length in enumerate(whole.shape):
        before = math.prod(whole.shape[:dim])
        if before == 0 or turns == 0 or turns % before:
            break
        outer = int(turns // before)
        fits = length % (outer * size) == 0 if is_even else (outer, length) == (1, first.length)
        if fits:
            own = length // size if is_even else first.local.shape[first.cut.dim]
            local = first.local.view(with_length(whole.shape, dim, own))
            return Part(local, Cut(dim, outer), first.axis, Geometry.of(whole))
    raise _NeedsFullTensor


WITHOUT_VALUES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "record_stream", "is_pinned"}
_NAMES: dict[Callable[[_RuleCall], object], str] = {
    _elementwise: "clone _to_copy copy fill zero masked_fill where empty_like zeros_like ones_like full_like"
    " relu gelu silu elu celu mish leaky_relu softplus hardtanh hardswish hardsigmoid threshold native_dropout_backward"
    " gelu_backward silu_backward elu_backward mish_backward leaky_relu_backward softplus_backward hardtanh_backward"
    " hardswish_backward hardsigmoid_backward threshold_backward complex",
    _along_other_dims: "mean amax amin argmax argmin var std var_mean logsumexp linalg_vector_norm cumsum flip cat"
    " topk sort _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data",
    _sum: "sum",
    _stack: "stack",
    _slice_backward: "slice_backward select_backward",
    _norm: "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward",
    _product: "mm bmm",
    _product_and_sum: "addmm baddbmm",
    _random: "bernoulli_ normal_ uniform_ rand_like randn_like native_dropout",
    _same_view: "detach alias",
    _view: "t transpose permute unsqueeze squeeze expand slice select split split_with_sizes unbind view_as_real view_as_complex",
    _reshape: "view _unsafe_view",
}
_RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}


@functools.cache
def _rule_for(operator: OpOverload) -> Callable[[_RuleCall], object] | None:
    name = operator_name(operator)
    tags = set(operator.tags)
    if operator.namespace != "aten" or tags & {torch.Tag.inplace_view, torch.Tag.data_dependent_output}:
        return None
    if name.startswith("_scaled_dot_product_") and "math" not in name:
        return _attention
    if operator is _aten.bernoulli.p:
        return _random
    if operator in (_aten.max.dim, _aten.min.dim):
        return _along_other_dims
    if name in _RULES:
        return _RULES[name]
    is_pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return _elementwise if is_pointwise or _RULES.get(name.removesuffix("_")) is _elementwise else None


def _operands(values: Iterable[object]) -> Iterator[Part | Tensor]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _operands(value)
        elif isinstance(value, Part | Tensor):
            yield value


def run(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    """Each `Part` among the arguments and the results stands for a whole tensor."""
    operands = list(_operands([*args, *kwargs.values()]))
    first = next((each for each in operands if isinstance(each, Part)), None)
    if first is None:
        return operator(*args, **kwargs) if torch.Tag.inplace_view not in operator.tags else NotImplemented
    written = written_arguments(operator, args, kwargs)
    rule = _rule_for(operator)
    if rule is None or any(each is not first or each is not args[0] for each in written):
        return NotImplemented
    if any(hasattr(each, "placements") for each in operands):  # A sharded weight has rules of its own.
        return NotImplemented
    try:
        result = rule(_RuleCall(operator, args, kwargs, first))
    except _NeedsFullTensor:
        return NotImplemented
    is_new = not (written or operator.is_view or rule is _reshape)
    if is_new and any(isinstance(each, Part) and each.length < 2 * each.axis.size for each in operands):
        _take_strides_from_meta(result, operator, args, kwargs)
    return result


def _take_strides_from_meta(result: Any, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """A slice of length 1, such as one head, does not show where that dimension lies in the whole tensor's memory."""

    def meta(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(meta, value))
        if isinstance(value, Part):
            return value.as_meta()
        return value.to("meta") if isinstance(value, Tensor) else value

    parts = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(each, Part) and each.ndim > 1 for each in parts):
        wholes = operator(*meta(args), **{key: meta(value) for key, value in kwargs.items() if key != "device"})
        for part, whole in zip(parts, wholes if parts is result else [wholes], strict=True):
            if isinstance(part, Part) and list(whole.shape) == list(part.geometry.shape):
                part.geometry = Geometry.of(whole)
                part.local = _in_order_of(whole, part.local)


def _in_order_of(whole: Tensor, local: Tensor) -> Tensor:
    """Whatever view the whole tensor allows, its slice must allow too."""
    order = sorted(range(whole.ndim), key=whole.stride, reverse=True)
    if local.permute(order).is_contiguous():
        return local
    return torch.empty_permuted(local.shape, order, dtype=local.dtype, device=local.device).copy_(local)
