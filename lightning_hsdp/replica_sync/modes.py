"""From the ``replica_sync`` argument to the object that does the work."""

from collections.abc import Mapping
from typing import Any

from lightning_hsdp.replica_sync.all_reduce import AllReduce, ReplicaSync
from lightning_hsdp.replica_sync.delayed import DelayedRounds
from lightning_hsdp.replica_sync.diloco import DiLoCo, Rounds
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.overlapped import Overlapped
from lightning_hsdp.replica_sync.wire import wire_name


def parse_mode(value: object) -> str | DiLoCo | None:
    if value is None or isinstance(value, DiLoCo):
        return value
    if isinstance(value, Mapping):
        return DiLoCo(**value)
    return DiLoCo() if str(value).strip().lower() == "diloco" else wire_name("replica_sync", value, " or a DiLoCo(...)")


def build_sync(link: Link, params: dict[str, Any]) -> ReplicaSync:
    if link.async_rounds:
        return DelayedRounds(link, params)
    mode = AllReduce if link.mode is None else Rounds if isinstance(link.mode, DiLoCo) else Overlapped
    return mode(link, params)
