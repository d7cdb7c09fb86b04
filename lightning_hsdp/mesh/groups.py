"""Making process groups whose gloo connections grow with the logarithm of the ranks.

Gloo connects all pairs of a group, unless it is told to connect each at its first use. Our groups are, and at once use
the connections to their `HostGroup.neighbors`. Those serve gloo's rings and trees as well.
"""

import os
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from weakref import WeakSet

import torch
import torch.distributed as dist

from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.mesh.axes import Grid
from lightning_hsdp.mesh.host import ALONE, HostGroup
from lightning_hsdp.runtime import for_this_world
from lightning_hsdp.support.background import in_background
from lightning_hsdp.support.messages import name_ranks
from lightning_hsdp.support.patches import Patches

_LAZY = "TORCH_GLOO_LAZY_INIT"


@dataclass
class _OwnGroups:
    """Torch never frees a group, so each Trainer in a process reuses those of the one before."""

    by_purpose: dict[tuple[str, str], HostGroup] = field(default_factory=dict)
    # The lazy groups whose neighbors are connected. The default group may be one.
    linked: WeakSet[dist.ProcessGroup] = field(default_factory=WeakSet)


def _own_groups() -> _OwnGroups:
    return for_this_world(_OwnGroups)


def with_host(backend: str, device_type: str) -> str:
    """A backend that also takes host tensors: "cpu:gloo,cuda:nccl" for "nccl"."""
    devices = dist.BackendConfig(dist.Backend(backend)).get_device_backend_map()
    return backend if "cpu" in devices or device_type == "cpu" else f"cpu:gloo,{device_type}:{devices[device_type]}"


@contextmanager
def connecting_lazily() -> Iterator[None]:
    """For groups made inside the block, and no others. Torch takes this setting only from the environment."""
    before = os.environ.get(_LAZY)
    with Patches() as patches:
        if before is None:
            patches.undo_with("environ.TORCH_GLOO_LAZY_INIT", os.environ.pop, _LAZY)
        else:
            patches.undo_with("environ.TORCH_GLOO_LAZY_INIT", os.environ.update, {_LAZY: before})
        os.environ[_LAZY] = "1"
        yield


def _has_gloo(group: dist.ProcessGroup) -> bool:
    return "cpu:gloo" in dist.get_backend_config(group)


def connect_neighbors(group: dist.ProcessGroup, timeout: timedelta | None) -> None:
    """Connect a lazy group's neighbors now, so that a network fault shows in set-up and a death shows at once."""
    if not _has_gloo(group):
        return
    ranks = HostGroup(group)
    limit = timeout or DEFAULT_TIMEOUT
    linking = in_background(ranks.barrier)  # Gloo would wait five times as long for a connection.
    if wait([linking], limit.total_seconds()).not_done:
        peers = name_ranks(dist.get_global_rank(group, peer) for peer in ranks.neighbors)
        raise dist.DistNetworkError(
            f"Rank {dist.get_rank()} could not exchange a first message with {peers} within `timeout` ({limit})."
            " Check that all ranks are running, and that `GLOO_SOCKET_IFNAME` names a network that joins all nodes."
        )
    linking.result()
    _own_groups().linked.add(group)


@contextmanager
def _unbound() -> Iterator[torch.device | None]:
    """Gives the default group's device. While it is bound to one, each new group is a collective of the whole world."""
    world = dist.group.WORLD
    assert world is not None
    device = world.bound_device_id
    with Patches() as patches:
        patches.undo_with("ProcessGroup.bound_device_id", setattr, world, "bound_device_id", device)
        world.bound_device_id = None
        yield device


def _new_group(rows: Grid, timeout: timedelta | None, backend: str | None) -> dist.ProcessGroup:
    """All ranks name every row, and only a row's own members connect."""
    with connecting_lazily(), _unbound() as device:
        device_id = None if backend == "gloo" else device
        groups = [dist.new_group(row, timeout, backend, device_id=device_id) for row in rows]
    return next(group for row, group in zip(rows, groups, strict=True) if dist.get_rank() in row)


def _host_side(purpose: str, rows: Grid, timeout: timedelta | None, backend: str | None) -> HostGroup:
    known = _own_groups().by_purpose
    key = (purpose, str(rows))
    if key not in known:
        group = _new_group(rows, timeout, backend)
        connect_neighbors(group, timeout)
        known[key] = HostGroup(group)
        known[key].timeout = timeout
    known[key].set_timeout(timeout)
    return known[key]


def own_group(purpose: str, rows: Grid, timeout: timedelta | None, backend: str | None = None) -> dist.ProcessGroup:
    """This rank's group among ``rows``. ``init_device_mesh`` would make one that ignores the timeout."""
    group = _host_side(purpose, rows, timeout, backend).group
    assert group is not None
    return group


def host_group(purpose: str, timeout: timedelta | None, rows: Grid | None = None) -> HostGroup:
    """Each purpose gets its own gloo group, because one group cannot serve two threads."""
    rows = rows or [list(range(dist.get_world_size()))]
    return _host_side(purpose, rows, timeout, "gloo") if len(rows[0]) > 1 else ALONE


def is_own_group(group: dist.ProcessGroup) -> bool:
    return any(group is each.group for each in _own_groups().by_purpose.values())


def wait_for_all_links() -> None:
    """Ranks connect through the store, which may end with rank 0. So that must not leave before all have connected."""
    if _own_groups().linked:
        host_group("control", None).barrier()


def disconnect_all() -> None:
    """Release the ranks that wait for this one over gloo, in the default group or one of ours."""
    groups = [dist.group.WORLD, *(each.group for each in _own_groups().by_purpose.values())]
    for group in filter(_has_gloo, filter(None, groups)):
        ranks = HostGroup(group)
        # In a lazy group, turning to any other rank would wait for it to connect.
        ranks.disconnect(ranks.neighbors if group in _own_groups().linked else set(range(ranks.size)) - {ranks.rank})
