"""Choosing the network interface for gloo, which carries the ranks' messages even when NCCL carries the model.

Gloo listens on whatever the hostname resolves to. On stock Ubuntu and in many containers that is a loopback address,
which no other node can reach. The job's store is known to be reachable, so its route shows the right interface.
"""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

from lightning_hsdp.mesh.store import without_prefixes
from lightning_hsdp.support.patches import for_good

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, world_size: int) -> None:
    """On every rank. It sets ``GLOO_SOCKET_IFNAME`` unless the user has, or all ranks are on the store's host."""
    server = without_prefixes(store)
    if not isinstance(server, dist.TCPStore):
        return
    address = _own_address_towards(server.host)
    # The store's own host has no route to go by, so it waits to hear of another host, or that there is none.
    if address is not None:
        store.compare_set("hsdp/other host", "", address)
    if store.add("hsdp/routed", 1) % world_size == 0:
        store.compare_set("hsdp/other host", "", "127.0.0.1")
    if os.environ.get(_VARIABLE):
        return
    address = address or _own_address_towards(store.get("hsdp/other host").decode())
    if address is not None and (interface := _interfaces().get(address)):
        for_good("environ.GLOO_SOCKET_IFNAME")
        os.environ[_VARIABLE] = interface


def gloo_address() -> tuple[socket.AddressFamily, str]:
    """Where gloo listens: on the chosen interface, or else at the hostname's address, or else on loopback."""
    if name := os.environ.get(_VARIABLE):
        entries = psutil.net_if_addrs()[name.partition(",")[0]]
        return next((e.family, e.address) for e in entries if e.family in (socket.AF_INET, socket.AF_INET6))
    with suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return family, str(address[0])
    return socket.AF_INET, "127.0.0.1"


def _interfaces() -> dict[str, str]:
    """This host's interfaces, by each of their addresses. Gloo listens on an interface's first, so loopback is out."""
    found = {name: [e.address.partition("%")[0] for e in entries] for name, entries in psutil.net_if_addrs().items()}
    return {address: name for name, addresses in found.items() if "127.0.0.1" not in addresses for address in addresses}


def _own_address_towards(host: str) -> str | None:
    """The address from which this host reaches another, or None if ``host`` is this one."""
    for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
        # Connecting a datagram socket looks up the route and sends nothing.
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
            return None if address == target[0] or ipaddress.ip_address(address).is_loopback else address
    return None
