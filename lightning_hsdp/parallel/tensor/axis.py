"""Collectives inside a tensor group, with their gradients.

A whole tensor is the same on all ranks of the group, and so is its gradient. Each function here keeps that true.
They come in pairs that are each other's backward, so a gradient penalty can differentiate them again.
"""

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp import runtime
from lightning_hsdp._torch.distributed import all_gather_in_graph, all_reduce_in_graph
from lightning_hsdp._torch.tensors import is_traced
from lightning_hsdp.mesh.axes import TENSOR
from lightning_hsdp.mesh.placement import chunk
from lightning_hsdp.support.patches import Patches


@runtime.shared
def _axes_by_number(patches: Patches) -> WeakValueDictionary[int, "Axis"]:
    """Each axis has a lease on this table."""
    return WeakValueDictionary()


class Cut(NamedTuple):
    """Where a tensor is split: dimension ``dim`` consists of ``outer`` runs, and each rank has a chunk of each run.

    There are several once a reshape has merged it with earlier dimensions, as a product does with batch and heads.
    """

    dim: int
    outer: int = 1


@dataclass
class Axis:
    """This rank's place in its tensor group."""

    # None for a rank that is alone, and for an axis that only counts what it would send.
    group: dist.ProcessGroup | None
    size: int
    rank: int

    def __post_init__(self) -> None:
        # The engine's hook before each collective outside compiled code. It gets what this rank is about to do.
        self.before_collective: Callable[[str], None] = lambda action: None
        self.has_split_tensors = False
        # Only a number can go into a compiled graph. It is never used again, since a graph may outlive its axis.
        self.number = uuid.uuid4().int % 2**62
        self._table = _axes_by_number.lease()
        self._table.state[self.number] = self

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Axis":
        group = mesh.get_group(TENSOR)
        return cls(group, group.size(), group.rank())

    @staticmethod
    def numbered(number: int) -> "Axis":
        axes = _axes_by_number.current
        assert axes is not None
        return axes[int(number)]

    def all_reduce(self, tensor: Tensor) -> None:
        assert self.group is not None
        if is_traced(tensor):
            all_reduce_in_graph(tensor, self.group)
        else:
            self.before_collective("sums the slices of a split layer")
            dist.all_reduce(tensor, group=self.group)

    def all_gather(self, parts: list[Tensor], tensor: Tensor, user: str) -> None:
        assert self.group is not None
        if is_traced(tensor):
            all_gather_in_graph(parts, tensor, self.group)
        else:
            self.before_collective(f"gathers a split activation for {user}")
            dist.all_gather(parts, tensor, group=self.group)

    def span(self, length: int) -> slice:
        return chunk(length, self.size, self.rank)

    # Outside autograd

    def total(self, term: Tensor) -> Tensor:
        """In place."""
        term = term.contiguous()
        self.all_reduce(term)
        return term

    def own(self, whole: Tensor, cut: Cut) -> Tensor:
        if cut.outer > 1:
            runs = whole.unflatten(cut.dim, (cut.outer, -1))
            return self.own(runs, Cut(cut.dim + 1)).flatten(cut.dim, cut.dim + 1)
        span = self.span(whole.shape[cut.dim])
        return whole.narrow(cut.dim, span.start, span.stop - span.start)

    def gather(self, part: Tensor, cut: Cut, length: int, user: str) -> Tensor:
        dim = cut.dim
        if cut.outer > 1:
            runs = part.unflatten(dim, (cut.outer, -1))
            return self.gather(runs, Cut(dim + 1), length // cut.outer, user).flatten(dim, dim + 1)
        longest = chunk(length, self.size, 0).stop
        if missing := longest - part.shape[dim]:
            part = torch.cat([part, part.new_zeros(*part.shape[:dim], missing, *part.shape[dim + 1 :])], dim)
        part = part.contiguous()
        parts = [torch.empty_like(part) for _ in range(self.size)]
        self.all_gather(parts, part, user)
        spans = [chunk(length, self.size, rank) for rank in range(self.size)]
        return torch.cat([each.narrow(dim, 0, s.stop - s.start) for each, s in zip(parts, spans, strict=True)], dim)

    # Inside autograd

    def sum(self, term: Tensor) -> Tensor:
        """From each rank's term of a sum to the whole."""
        return _SumOverRanks.apply(term, self)

    def spread(self, whole: Tensor) -> Tensor:
        """For a whole tensor that each rank goes on to use in its own way, so that each gets a term of its gradient."""
        whole = unsplit(whole)
        return _Spread.apply(whole, self) if whole.requires_grad else whole

    def join(self, part: Tensor, dim: int, length: int) -> Tensor:
        """From each rank's slice of a dimension to the whole."""
        return _Join.apply(part, dim % part.ndim, length, self)

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """From the whole to this rank's slice of a dimension."""
        return _Take.apply(unsplit(whole), dim % whole.ndim, self)


def unsplit(tensor: Tensor) -> Tensor:
    """On all ranks of the tensor group: a plain tensor in place of a `SplitTensor`, inside autograd."""
    return tensor.as_plain() if hasattr(type(tensor), "as_plain") else tensor  # type: ignore[attr-defined]


def join_slices(part: Tensor, mesh: DeviceMesh, dim: int, length: int) -> Tensor:
    """The full tensor from each rank's slice of a split parameter on ``mesh``, or of its gradient."""
    return Axis.of(mesh).join(part, dim, length)


def all_gather_with_gradient(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The ranks' tensors, stacked. Backward gives each rank the sum of all ranks' gradients for its own tensor."""
    axis = Axis(group, group.size(), group.rank())
    return axis.spread(axis.join(tensor[None], 0, axis.size))


def uses_a_slice(whole: Tensor, weights: set[int]) -> bool:
    """Whether its graph leads into a split region past any sum or join. ``weights`` are the identities of slices."""
    waiting = [whole.grad_fn]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if not isinstance(node, BackwardCFunction):  # One of those is a sum or a join, or may hide one.
                waiting += [edge[0] for edge in node.next_functions]
            if node.name() in ("_SpreadBackward", "_TakeBackward") or id(getattr(node, "variable", None)) in weights:
                return True
    return False


class AxisContext(Protocol):
    """What the autograd functions of an axis keep for their backward."""

    axis: Axis
    dim: int
    length: int


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, term: Tensor, axis: Axis) -> Tensor:
        context.axis = axis
        total = term.clone(memory_format=torch.contiguous_format)
        axis.all_reduce(total)
        # Torch 2.11's compiler gives a zero gradient to a function whose result was last written in place.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> tuple[Tensor, None]:
        return context.axis.spread(grad), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, whole: Tensor, axis: Axis) -> Tensor:
        context.axis = axis
        return whole.view_as(whole)

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> tuple[Tensor, None]:
        return context.axis.sum(grad), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, part: Tensor, dim: int, length: int, axis: Axis) -> Tensor:
        context.dim = dim
        context.axis = axis
        return axis.gather(part, Cut(dim), length, "a split layer")

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return context.axis.take(grad, context.dim), None, None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(context: AxisContext, whole: Tensor, dim: int, axis: Axis) -> Tensor:
        context.dim = dim
        context.length = whole.shape[dim]
        context.axis = axis
        return axis.own(whole, Cut(dim)).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: AxisContext, grad: Tensor) -> tuple[Tensor, None, None]:
        return context.axis.join(grad, context.dim, context.length), None, None
