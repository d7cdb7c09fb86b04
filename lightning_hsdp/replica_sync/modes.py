"""From the ``replica_sync`` argument to the object that does the work."""

from collections.abc import Mapping
from typing import Any

from lightning_hsdp.mesh import Topology
from lightning_hsdp.replica_sync.base import ReplicaSync
from lightning_hsdp.replica_sync.diloco import DiLoCo, Rounds
from lightning_hsdp.replica_sync.overlapped import Overlapped
from lightning_hsdp.replica_sync.wire import WIRES, wire_name


def parse_mode(value: object) -> str | DiLoCo | None:
    if value is None or isinstance(value, DiLoCo):
        return value
    if isinstance(value, Mapping):
        return DiLoCo(**value)
    return DiLoCo() if str(value).strip().lower() == "diloco" else wire_name("replica_sync", value, " or a DiLoCo(...)")


def build_sync(mode: str | DiLoCo | None, topology: Topology, params: dict[str, Any]) -> ReplicaSync | None:
    if mode is None or topology.replicas == 1:
        return None
    return Rounds(mode, topology, params) if isinstance(mode, DiLoCo) else Overlapped(WIRES[mode], topology, params)
