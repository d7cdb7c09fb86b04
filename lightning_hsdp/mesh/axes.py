"""Arithmetic over the named axes of the mesh. Nothing here needs a process group."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_hsdp.config import options
from lightning_hsdp.config.settings import MeshRequest

REPLICATE = "replicate"
SHARD = "shard"
TENSOR = "tensor"
# From the outermost to the innermost, whose ranks are adjacent.
AXES = REPLICATE, SHARD, TENSOR
# Nested lists of ranks, with a level for each axis. A mesh has the tensor axis only if its size is above 1.
Grid = list[Any]


def mesh_shape(request: MeshRequest, world_size: int, per_node: int) -> tuple[int, ...]:
    """The sizes of the axes, from whichever are given. On two nodes of four, the default is (2, 4)."""
    if (tensor_size := request.tensor_size) == 1:
        return _data_shape(request, world_size, per_node, "the world size")
    _check_divides("tensor_parallel_size", tensor_size, world_size, "the world size")
    left_of_node = 1 if per_node % tensor_size else per_node // tensor_size
    name = "the world size over `tensor_parallel_size`"
    return *_data_shape(request, world_size // tensor_size, left_of_node, name), tensor_size


def _check_divides(argument: str, size: int, ranks: int, name: str) -> None:
    if ranks % options.count(argument, size):
        *smaller, largest = (str(n) for n in divisors(ranks))
        valid = f"{', '.join(smaller)} or {largest}" if smaller else largest
        raise ValueError(f"`{argument}` must divide {name} ({ranks}), but is {size}. Use {valid}.")


def _data_shape(request: MeshRequest, ranks: int, per_node: int, name: str) -> tuple[int, int]:
    """``(replicate_size, shard_size)`` for the ``ranks`` that get different batches, which messages call ``name``."""
    shard_size = request.shard_size
    replicate_size = request.replicate_size
    strategy = request.strategy
    for argument, size in (("shard_size", shard_size), ("replicate_size", replicate_size)):
        if size is not None:
            _check_divides(argument, size, ranks, name)
    if shard_size and replicate_size and shard_size * replicate_size != ranks:
        raise ValueError(
            f"`replicate_size` times `shard_size` must be {name} ({ranks}), but is {replicate_size} x {shard_size}."
            " Give only one of them."
        )
    implied = {"FULL_SHARD": ranks, "SHARD_GRAD_OP": ranks, "NO_SHARD": 1}.get(strategy)
    shards = shard_size or (ranks // replicate_size if replicate_size else implied or per_node)
    if implied not in (None, shards):
        raise ValueError(
            f"`sharding_strategy={strategy!r}` needs `shard_size={implied}` and `replicate_size={ranks // (implied or 1)}`, but they are {shards} and {ranks // shards}."
            " Leave the sizes out, or use 'HYBRID_SHARD'."
        )
    return ranks // shards, shards


def shape_text(shape: Sequence[int]) -> str:
    """Such as "2 x 4 (replicate x shard)"."""
    return f"{' x '.join(map(str, shape))} ({' x '.join(AXES[: len(shape)])})"


def ranks_text(shape: Sequence[int]) -> str:
    return f"{np.prod(shape)} ranks" + "".join(f" in tensor groups of {size}" for size in shape[2:])


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def adjacent_grid(*sizes: int) -> Grid:
    """The ranks in order, with a dimension for each axis. Sizes 2 and 4 give ``[[0, 1, 2, 3], [4, 5, 6, 7]]``."""
    return np.arange(np.prod(sizes)).reshape(sizes).tolist()


def groups_along(axes: str | Sequence[str], grid: Grid) -> Grid:
    """The ranks that differ only on these axes. Along "replicate", the grid above has ``[0, 4]``, ``[1, 5]`` and so on."""
    ranks = np.array(grid)
    names = [axes] if isinstance(axes, str) else axes
    moved = [index for index, name in enumerate(AXES[: ranks.ndim]) if name in names]
    size = math.prod(ranks.shape[index] for index in moved)
    return np.moveaxis(ranks, moved, range(-len(moved), 0)).reshape(-1, size).tolist()
