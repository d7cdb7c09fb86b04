"""Arithmetic over the named axes of the mesh. Nothing here needs a process group."""

import numpy as np

from lightning_hsdp.config import options
from lightning_hsdp.config.settings import MeshRequest

# From the outermost to the innermost, whose ranks are adjacent.
AXES = REPLICATE, SHARD = "replicate", "shard"
Grid = list[list[int]]


def mesh_shape(request: MeshRequest, world_size: int, per_node: int) -> tuple[int, int]:
    """``(replicate_size, shard_size)`` from whichever is given. On two nodes of four, the default is (2, 4)."""
    shard_size, replicate_size, strategy = request.shard_size, request.replicate_size, request.strategy
    for argument, size in (("shard_size", shard_size), ("replicate_size", replicate_size)):
        if size is not None and world_size % options.count(argument, size):
            *smaller, largest = (str(n) for n in divisors(world_size))
            valid = f"{', '.join(smaller)} or {largest}" if smaller else largest
            raise ValueError(f"`{argument}` must divide the world size ({world_size}), but is {size}. Use {valid}.")
    if shard_size and replicate_size and shard_size * replicate_size != world_size:
        raise ValueError(
            f"`replicate_size` times `shard_size` must be the world size ({world_size}), but is {replicate_size} x {shard_size}."
            " Give only one of them."
        )
    implied = {"FULL_SHARD": world_size, "SHARD_GRAD_OP": world_size, "NO_SHARD": 1}.get(strategy)
    shards = shard_size or (world_size // replicate_size if replicate_size else implied or per_node)
    if implied not in (None, shards):
        raise ValueError(
            f"`sharding_strategy={strategy!r}` needs `shard_size={implied}` and `replicate_size={world_size // (implied or 1)}`, but they are {shards} and {world_size // shards}."
            " Leave the sizes out, or use 'HYBRID_SHARD'."
        )
    return world_size // shards, shards


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def adjacent_grid(*sizes: int) -> Grid:
    """The ranks in order, with a dimension for each axis. Sizes 2 and 4 give ``[[0, 1, 2, 3], [4, 5, 6, 7]]``."""
    return np.arange(np.prod(sizes)).reshape(sizes).tolist()


def groups_along(axis: str, grid: Grid) -> Grid:
    """The ranks that differ only on one axis. Along "replicate", the grid above has ``[0, 4]``, ``[1, 5]`` and so on."""
    ranks = np.moveaxis(np.array(grid), AXES.index(axis), -1)
    return ranks.reshape(-1, ranks.shape[-1]).tolist()
