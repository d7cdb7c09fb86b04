"""A rank's slice of an activation, and how the whole tensor would lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_hsdp.parallel.tensor.axis import Axis, Cut


class Geometry(NamedTuple):
    """Of the whole tensor."""

    shape: Sequence[int]
    stride: Sequence[int]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    @property
    def extent(self) -> int:
        """The elements of memory that it takes."""
        return 1 + self.offset + sum((n - 1) * step for n, step in zip(self.shape, self.stride, strict=True))


@dataclass
class Part:
    """This rank's slice of a tensor."""

    local: Tensor
    cut: Cut
    axis: Axis
    geometry: Geometry

    @classmethod
    def of(cls, local: Tensor, cut: Cut, axis: Axis, length: int) -> "Part":
        """For new memory. The whole tensor's dimensions lie in the same order as the slice's."""
        shape = with_length(local.shape, cut.dim, length)
        order = list(reversed(range(local.ndim)))
        if not local.is_contiguous():
            order.sort(key=local.stride)
        stride = [0] * local.ndim
        step = 1
        for dim in order:
            stride[dim] = step
            step = step * shape[dim]
        return cls(local, cut, axis, Geometry(shape, stride, 0))

    @property
    def ndim(self) -> int:
        return self.local.ndim

    @property
    def length(self) -> int:
        return self.geometry.shape[self.cut.dim]

    def like(self, local: Tensor, dim: int) -> "Part":
        """A result that has the same slice in its dimension ``dim``."""
        return Part.of(local, Cut(dim, self.cut.outer), self.axis, self.length)

    def empty_whole(self, device: torch.device | str) -> Tensor:
        """The whole tensor, without values."""
        return self.local.new_empty(self.geometry.extent, device=device).as_strided(*self.geometry)

    def as_meta(self) -> Tensor:
        return self.empty_whole("meta")

    def gather(self, user: str) -> Tensor:
        return self.axis.gather(self.local, self.cut, self.length, user)


def with_length(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]
