"""From the ``replica_sync`` argument to the object that does the work."""

from collections.abc import Mapping

from torch import Tensor

from lightning_hsdp.replica_sync.all_reduce import AllReduce, ReplicaSync
from lightning_hsdp.replica_sync.delayed import DelayedRounds
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.overlapped import Overlapped
from lightning_hsdp.replica_sync.rounds import Rounds
from lightning_hsdp.replica_sync.wire import WIRES, wire_name


def parse_mode(value: object) -> str | DiLoCo | None:
    """The checked argument: None for the default, the name of a wire format, or a `DiLoCo`."""
    if value is None or isinstance(value, DiLoCo):
        return value
    if isinstance(value, Mapping):
        return DiLoCo(**value)
    if str(value).strip().lower() == "diloco":
        return DiLoCo()
    return wire_name("replica_sync", value, " or a DiLoCo(...)")


def build_sync(link: Link, params: Mapping[str, Tensor]) -> ReplicaSync:
    """The object that runs the link's mode for one model's parameters."""
    mode = link.mode
    if mode is None:
        return AllReduce(link, params)
    if isinstance(mode, str):
        return Overlapped(link, params, WIRES[mode])
    if mode.delay:
        return DelayedRounds(link, params, mode)
    return Rounds(link, params, mode)
