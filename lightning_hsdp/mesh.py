"""The replicate x shard mesh: its sizes, its process groups and its place on the hosts."""

import os
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_warn
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp import _compat, options
from lightning_hsdp.groups import Grid, host_ranks, own_group, with_host
from lightning_hsdp.network import choose_gloo_interface
from lightning_hsdp.ranks import Ranks, name_ranks, who_says_what

AXES = ("replicate", "shard")
GroupPair = tuple[dist.ProcessGroup, dist.ProcessGroup]


def mesh_shape(
    world_size: int, per_node: int, shard_size: int | None, replicate_size: int | None, strategy: str = "HYBRID_SHARD"
) -> tuple[int, int]:
    """``(replicate_size, shard_size)`` from whichever is given. On two nodes of four, the default is (2, 4)."""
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


def adjacent_grid(replicate_size: int, shard_size: int) -> Grid:
    """A row for each shard group. Eight ranks with ``shard_size=4`` give ``[[0, 1, 2, 3], [4, 5, 6, 7]]``."""
    return [list(range(row * shard_size, (row + 1) * shard_size)) for row in range(replicate_size)]


def _columns(grid: Grid) -> Grid:
    return [list(column) for column in zip(*grid, strict=True)]


def build_mesh(grid: Grid, device_type: str, timeout: timedelta | None) -> DeviceMesh:
    """Its shard groups take host tensors too, such as the shards in a checkpoint that has just been loaded."""
    backend = with_host(dist.get_backend(), device_type)
    groups = [own_group("replicate", _columns(grid), timeout), own_group("shard", grid, timeout, backend)]
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=AXES)


def create_device_mesh(
    shard_size: int | None = None, replicate_size: int | None = None, device_type: str | None = None
) -> DeviceMesh:
    """The strategy's ``("replicate", "shard")`` mesh, for plain torch code under torchrun.

    Either size implies the other; with neither, each node is a shard group. The process group is started if it is
    not running. ``device_type`` defaults to the accelerator's, if there is one.
    """
    backends, found = (
        dist.Backend.default_device_backend_map,
        torch.accelerator.current_accelerator(check_available=True),
    )
    # Apple's GPU is an accelerator too, but has no collectives of its own.
    device_type = device_type or (found.type if found and backends.get(found.type, "gloo") != "gloo" else "cpu")
    if device_type not in backends:
        raise ValueError(f"`device_type` must be one of {', '.join(map(repr, backends))}, but is {device_type!r}.")
    if dist.is_initialized():
        choose_gloo_interface(_compat.default_store(), dist.get_world_size())
    else:
        if device_type != "cpu":
            torch.get_device_module(device_type).set_device(int(os.environ.get("LOCAL_RANK", 0)))
        store, rank, size = next(dist.rendezvous("env://")) if "RANK" in os.environ else (dist.HashStore(), 0, 1)
        store = dist.PrefixStore("default_pg", store)
        choose_gloo_interface(store, size)
        dist.init_process_group(backends[device_type], store=store, rank=rank, world_size=size)
    world_size = per_node = dist.get_world_size()
    if shard_size is None and replicate_size is None:
        hosts = host_ranks("control", None).gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        counts = sorted(set(Counter(hosts).values()))
        if len(counts) > 1:
            raise ValueError(f"`shard_size` must be given when nodes run different numbers of ranks ({counts}).")
        per_node = counts[0]
    return build_mesh(adjacent_grid(*mesh_shape(world_size, per_node, shard_size, replicate_size)), device_type, None)


@dataclass(frozen=True)
class Topology:
    """The mesh, with the host-side groups that go with it."""

    mesh: DeviceMesh
    device: torch.device
    world: Ranks
    shard_peers: Ranks
    timeout: timedelta | None

    @cached_property
    def replicas(self) -> int:
        return self.mesh.size(0)

    @cached_property
    def shards(self) -> int:
        return self.mesh.size(1)

    @cached_property
    def replicate_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(0)

    @cached_property
    def shard_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group(1)

    @property
    def gathers_on_host(self) -> bool:
        """Whether the shard group takes host tensors. One that the user made may not."""
        return "cpu:" in dist.get_backend_config(self.shard_group)

    def touch_groups(self) -> None:
        """NCCL connects and takes its buffers at a group's first collective, which would be in the middle of a step."""
        for group in (dist.group.WORLD, self.replicate_group, self.shard_group):
            if (size := dist.get_world_size(group)) > 1:
                values = torch.zeros(size, device=self.device)
                dist.all_reduce(values, group=group)
                dist.all_gather(list(values.split(1)), values.new_zeros(1), group=group)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).synchronize(self.device)


@dataclass
class MeshRequest:
    """What the user asked for: sizes, a mesh or groups."""

    shard_size: int | None
    replicate_size: int | None
    strategy: str
    device_mesh: DeviceMesh | tuple[int, int] | Callable[[], Any] | None
    process_group: Any

    def __post_init__(self) -> None:
        for argument in ("shard_size", "replicate_size"):
            if getattr(self, argument) is not None:
                options.count(argument, getattr(self, argument))
        if self.device_mesh is not None and self.process_group is not None:
            raise ValueError("`device_mesh` and `process_group` both describe the mesh. Give only one of them.")
        if not (self.device_mesh is None or isinstance(self.device_mesh, DeviceMesh) or callable(self.device_mesh)):
            self._take_sizes("device_mesh", self.device_mesh)
            self.device_mesh = None

    def _take_sizes(self, argument: str, sizes: Any) -> None:
        if not isinstance(sizes, tuple | list) or len(sizes) != 2:
            raise ValueError(
                f"`{argument}` must be a (replicate, shard) pair, a 2-D DeviceMesh or a function that returns one, but is {sizes!r}."
            )
        for name, size in zip(("replicate_size", "shard_size"), sizes, strict=True):
            if getattr(self, name) not in (None, options.count(argument, size)):
                raise ValueError(
                    f"`{name}` must agree with `{argument}`, whose sizes are {tuple(sizes)}, but is {getattr(self, name)}."
                    " Give only one of them."
                )
            setattr(self, name, size)

    def shape(self, world_size: int, per_node: int) -> tuple[int, int]:
        return mesh_shape(world_size, per_node, self.shard_size, self.replicate_size, self.strategy)

    def build(self, device: torch.device, per_node: int, node_rank: int, timeout: timedelta | None) -> Topology:
        world = host_ranks("control", timeout)
        mesh = self._users_mesh(world, device.type)
        if mesh is not None and timeout is not None:
            for group in mesh.get_all_groups():
                _compat.set_timeout(group, timeout)
        shape = self.shape(world.size, per_node)
        answers = world.gather((f"{shape[0]} x {shape[1]}", (socket.gethostname(), node_rank)))
        shapes, hosts = (list(column) for column in zip(*answers, strict=True))
        if len(set(shapes)) > 1:
            raise ValueError(f"`shard_size` must be the same on every rank, but the mesh is {who_says_what(shapes)}.")
        mesh = mesh or build_mesh(adjacent_grid(*shape), device.type, timeout)
        grid = mesh.mesh.tolist()
        if spanning := next((row for row in grid if len({hosts[rank] for rank in row}) > 1), None):
            rank_zero_warn(
                f"The shard group of {name_ranks(spanning)} spans hosts, so weights cross the network in every forward and backward."
                f" If the model fits, use a `shard_size` that divides the processes per node ({per_node})."
            )
        return Topology(mesh, device, world, host_ranks("shard control", timeout, grid), timeout)

    def _users_mesh(self, world: Ranks, device_type: str) -> DeviceMesh | None:
        argument = "device_mesh" if self.process_group is None else "process_group"
        given = getattr(self, argument)
        if given is None:
            return None
        given = given() if callable(given) else given
        if argument == "process_group" and isinstance(given, dist.ProcessGroup) and given.size() == world.size:
            self._take_sizes(argument, (1, world.size))
            return None
        shard, replicate = world.together(lambda: _group_pair(argument, given, device_type))
        row, column = dist.get_process_group_ranks(shard), dist.get_process_group_ranks(replicate)
        first_row, first_column = world.first((row, column))
        rows = world.gather(row if world.rank in first_column else [])
        grid = [rows[rank] for rank in first_column]
        fits = sorted(rank for ranks in grid for rank in ranks) == list(range(world.size))
        fits = fits and len(set(map(len, grid))) == 1 and row in grid and column in _columns(grid)
        if world.maximum([not fits or (isinstance(given, DeviceMesh) and given.mesh.tolist() != grid)]) != [0]:
            raise ValueError(
                f"`{argument}` must lay all {world.size} ranks out as a grid with ascending rows and columns, but rank 0 shards with {first_row} and replicates with {first_column}."
                " Use `shard_size` instead."
            )
        self._take_sizes(argument, (len(grid), len(grid[0])))
        if isinstance(given, DeviceMesh) and given.mesh_dim_names == AXES:
            return given
        return DeviceMesh.from_group([replicate, shard], device_type, grid, mesh_dim_names=AXES)


def _group_pair(argument: str, given: Any, device_type: str) -> GroupPair:
    if argument == "process_group":
        if isinstance(given, tuple | list) and [isinstance(g, dist.ProcessGroup) for g in given] == [True, True]:
            return given[0], given[1]
        raise ValueError(f"`process_group` must be a (shard group, replicate group) pair, but is {given!r}.")
    if not isinstance(given, DeviceMesh) or given.ndim != 2 or given.device_type != device_type:
        raise ValueError(
            f"`device_mesh` must be a 2-D (replicate, shard) mesh on {device_type!r}, but is {given!r}. Use `shard_size` instead."
        )
    if "shard" in (given.mesh_dim_names or ("",))[0]:
        raise ValueError(f"`device_mesh` must have its replicate axis first, but its axes are {given.mesh_dim_names}.")
    return given.get_group(1), given.get_group(0)
