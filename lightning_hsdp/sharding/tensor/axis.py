"""Collectives inside a tensor group, with their gradients.

A whole tensor is the same on all ranks of the group, and so is its gradient. Each function here keeps that true.
They come in pairs that are each other's backward, so a gradient penalty can differentiate them again.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.mesh.axes import TENSOR
from lightning_hsdp.mesh.placement import chunk


@dataclass
class Axis:
    """This rank's place in its tensor group."""

    group: Any
    size: int
    rank: int

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Axis":
        group = mesh.get_group(TENSOR)
        return cls(group, group.size(), group.rank())

    def all_reduce(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.group)

    def all_gather(self, parts: list[Tensor], tensor: Tensor) -> None:
        dist.all_gather(parts, tensor, group=self.group)

    def span(self, length: int) -> slice:
        return chunk(length, self.size, self.rank)

    def sum(self, term: Tensor) -> Tensor:
        """From each rank's term of a sum to the whole."""
        return _Sum.apply(term, self)

    def spread(self, whole: Tensor) -> Tensor:
        """For a whole tensor that each rank goes on to use in its own way, so that each gets a term of its gradient."""
        return _Spread.apply(whole, self) if whole.requires_grad else whole

    def join(self, part: Tensor, dim: int, length: int) -> Tensor:
        """From each rank's slice of a dimension to the whole."""
        return _Join.apply(part, dim % part.ndim, length, self)

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """From the whole to this rank's slice of a dimension."""
        return _Take.apply(whole, dim % whole.ndim, self)


def uses_a_slice(whole: Tensor, weights: set[int]) -> bool:
    """Whether its graph leads into a split region past any sum or join. ``weights`` are the identities of slices."""
    waiting: list[Any] = [whole.grad_fn]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if not isinstance(node, BackwardCFunction):  # One of those is a sum or a join, or may hide one.
                waiting += [edge[0] for edge in node.next_functions]
            if node.name() in ("_SpreadBackward", "_TakeBackward") or id(getattr(node, "variable", None)) in weights:
                return True
    return False


def _joined(part: Tensor, dim: int, length: int, axis: Axis) -> Tensor:
    longest = chunk(length, axis.size, 0).stop
    if missing := longest - part.shape[dim]:
        part = torch.cat([part, part.new_zeros(*part.shape[:dim], missing, *part.shape[dim + 1 :])], dim)
    part = part.contiguous()
    parts = [torch.empty_like(part) for _ in range(axis.size)]
    axis.all_gather(parts, part)
    parts[-1] = parts[-1].narrow(dim, 0, max(length - longest * (axis.size - 1), 0))
    return torch.cat(parts, dim)


def _taken(whole: Tensor, dim: int, axis: Axis) -> Tensor:
    span = axis.span(whole.shape[dim])
    return whole.narrow(dim, span.start, span.stop - span.start).clone(memory_format=torch.contiguous_format)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, term: Tensor, axis: Axis) -> Tensor:
        context.axis, total = axis, term.clone(memory_format=torch.contiguous_format)
        axis.all_reduce(total)
        # Torch 2.11's compiler gives a zero gradient to a function whose result was last written in place.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return context.axis.spread(grad), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, axis: Axis) -> Tensor:
        context.axis = axis
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return context.axis.sum(grad), None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, dim: int, length: int, axis: Axis) -> Tensor:
        context.dim, context.axis = dim, axis
        return _joined(part, dim, length, axis)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return context.axis.take(grad, context.dim), None, None, None


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, dim: int, axis: Axis) -> Tensor:
        context.dim, context.length, context.axis = dim, whole.shape[dim], axis
        return _taken(whole, dim, axis)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Any:
        return context.axis.join(grad, context.dim, context.length), None, None
