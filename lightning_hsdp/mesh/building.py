"""Making the mesh that the user has asked for, from sizes or from groups of their own."""

import os
import socket
from collections import Counter
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp._torch.distributed import default_store
from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.config.settings import GroupPair, MeshRequest, Settings
from lightning_hsdp.mesh.axes import AXES, REPLICATE, SHARD, TENSOR, Grid, adjacent_grid, groups_along, mesh_shape
from lightning_hsdp.mesh.groups import host_group, own_group, wait_for_all_links, with_host
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.network import choose_gloo_interface
from lightning_hsdp.mesh.roles import MessagingGroup, RankGroup, Role
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import name_ranks, rank_zero_warn, who_says_what


def build_mesh(grid: Grid, device_type: str, timeout: timedelta | None) -> DeviceMesh:
    """Its shard groups take host tensors too, such as the shards in a checkpoint that has just been loaded."""
    backend = with_host(dist.get_backend(), device_type)
    axes = AXES[: torch.tensor(grid, device="cpu").ndim]
    groups = [own_group(a, groups_along(a, grid), timeout, None if a == REPLICATE else backend) for a in axes]
    return DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=axes)


def _group_for(role: Role, mesh: DeviceMesh, timeout: timedelta | None) -> RankGroup:
    """On all ranks. Only a role that spans some of the mesh's axes, and not one or all, needs a new process group."""
    axes = [axis for axis in mesh.mesh_dim_names or () if axis in role.value]
    if not axes:
        return RankGroup.of(None)
    if len(axes) == 1:
        return RankGroup.of(mesh.get_group(axes[0]))
    if len(axes) == mesh.ndim:
        return RankGroup.of(dist.group.WORLD)
    backend = None if REPLICATE in axes else with_host(dist.get_backend(), mesh.device_type)
    return RankGroup.of(own_group(role.name, groups_along(axes, mesh.mesh.tolist()), timeout, backend))


def _messaging_group_for(role: Role, mesh: DeviceMesh, timeout: timedelta | None) -> MessagingGroup:
    host = host_group(f"{role.name} control", timeout, groups_along(role.value, mesh.mesh.tolist()))
    return _group_for(role, mesh, timeout).with_host(host)


def create_device_mesh(
    shard_size: int | None = None,
    replicate_size: int | None = None,
    device_type: str | None = None,
    *,
    tensor_parallel_size: int = 1,
) -> DeviceMesh:
    """The strategy's ``("replicate", "shard")`` mesh, for plain torch code under torchrun.

    Either size implies the other; with neither, each node is a shard group. The process group is started if it is
    not running. ``device_type`` defaults to the accelerator's, if there is one. A ``tensor_parallel_size`` above 1
    adds the axis ``"tensor"``.
    """
    backends = dist.Backend.default_device_backend_map
    found = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU is an accelerator too, but has no collectives of its own.
    device_type = device_type or (found.type if found and backends.get(found.type, "gloo") != "gloo" else "cpu")
    if device_type not in backends:
        raise ValueError(f"`device_type` must be one of {', '.join(map(repr, backends))}, but is {device_type!r}.")
    if dist.is_initialized():
        choose_gloo_interface(default_store(), dist.get_world_size())
    else:
        if device_type != "cpu":
            torch.get_device_module(device_type).set_device(int(os.environ.get("LOCAL_RANK", 0)))
        store, rank, size = next(dist.rendezvous("env://")) if "RANK" in os.environ else (dist.HashStore(), 0, 1)
        store = dist.PrefixStore("default_pg", store)
        choose_gloo_interface(store, size)
        dist.init_process_group(backends[device_type], store=store, rank=rank, world_size=size)
    world_size = dist.get_world_size()
    per_node = world_size
    if shard_size is None and replicate_size is None:
        hosts = host_group("control", None).gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        counts = sorted(set(Counter(hosts).values()))
        if len(counts) > 1:
            raise ValueError(f"`shard_size` must be given when nodes run different numbers of ranks ({counts}).")
        per_node = counts[0]
    request = MeshRequest(shard_size, replicate_size, tensor_size=tensor_parallel_size).checked()
    shape = mesh_shape(request, world_size, per_node)
    mesh = build_mesh(adjacent_grid(*shape), device_type, None)
    wait_for_all_links()
    return mesh


def build_topology(settings: Settings, device: torch.device, per_node: int, node_rank: int) -> Topology:
    timeout = settings.timeout or DEFAULT_TIMEOUT
    world = host_group("control", timeout)
    request, mesh = _users_mesh(settings.mesh, world, device.type)
    if mesh is not None:
        for group in mesh.get_all_groups():
            HostGroup(group).set_timeout(settings.timeout)
    shape = mesh_shape(request, world.size, per_node)
    answers = world.gather((" x ".join(map(str, shape)), (socket.gethostname(), node_rank)))
    shapes, hosts = (list(column) for column in zip(*answers, strict=True))
    if len(set(shapes)) > 1:
        raise ValueError(f"`shard_size` must be the same on every rank, but the mesh is {who_says_what(shapes)}.")
    mesh = mesh or build_mesh(adjacent_grid(*shape), device.type, timeout)
    grid = mesh.mesh.tolist()

    def spanning(axis: str) -> list[int] | None:
        return next((row for row in groups_along(axis, grid) if len({hosts[rank] for rank in row}) > 1), None)

    if row := spanning(SHARD):
        rank_zero_warn(
            f"The shard group of {name_ranks(row)} spans hosts, so weights cross the network in every forward and backward."
            f" If the model fits, use a `shard_size` that divides the processes per node ({per_node})"
            f"{' when multiplied by `tensor_parallel_size`' * (request.tensor_size > 1)}."
        )
    if row := spanning(TENSOR):
        rank_zero_warn(
            f"The tensor group of {name_ranks(row)} spans hosts, so activations cross the network in every layer."
            f" Use a `tensor_parallel_size` that divides the processes per node ({per_node})."
        )
    return Topology(
        mesh,
        device,
        timeout,
        world,
        replica=_messaging_group_for(Role.REPLICA, mesh, timeout),
        same_batch=_messaging_group_for(Role.SAME_BATCH, mesh, timeout),
        data_parallel=_group_for(Role.DATA_PARALLEL, mesh, timeout),
        same_shard=_group_for(Role.SAME_SHARD, mesh, timeout),
    )


def _users_mesh(request: MeshRequest, world: HostGroup, device_type: str) -> tuple[MeshRequest, DeviceMesh | None]:
    """The request with the sizes of the user's own mesh or groups, and those as a mesh with our axes."""
    argument = "device_mesh" if request.process_group is None else "process_group"
    given = getattr(request, argument)
    if given is None:
        return request, None
    given = given() if callable(given) else given
    if argument == "process_group" and isinstance(given, dist.ProcessGroup) and given.size() == world.size:
        return request.with_sizes(argument, (1, world.size)), None
    shard, replicate = world.together(lambda: _group_pair(argument, given, device_type))
    row = dist.get_process_group_ranks(shard)
    column = dist.get_process_group_ranks(replicate)
    first_row, first_column = world.first((row, column))
    rows = world.gather(row if world.rank in first_column else [])
    grid = [rows[rank] for rank in first_column]
    fits = sorted(rank for ranks in grid for rank in ranks) == list(range(world.size))
    fits = fits and len(set(map(len, grid))) == 1 and row in grid and column in groups_along(REPLICATE, grid)
    if world.maximum([not fits or (isinstance(given, DeviceMesh) and given.mesh.tolist() != grid)]) != [0]:
        raise ValueError(
            f"`{argument}` must lay all {world.size} ranks out as a grid with ascending rows and columns, but rank 0 shards with {first_row} and replicates with {first_column}."
            " Use `shard_size` instead."
        )
    request = request.with_sizes(argument, (len(grid), len(grid[0])))
    if isinstance(given, DeviceMesh) and given.mesh_dim_names == (REPLICATE, SHARD):
        return request, given
    return request, DeviceMesh.from_group([replicate, shard], device_type, grid, mesh_dim_names=(REPLICATE, SHARD))


def _group_pair(argument: str, given: object, device_type: str) -> GroupPair:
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
