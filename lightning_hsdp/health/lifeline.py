"""Detecting at once that a rank has died, without the store and whatever the main thread waits for.

The ranks are joined in a binary tree of idle TCP connections. A rank that leaves in order says goodbye first. If its
connections close without that, the operating system has closed them, and so the process is dead. No clock is involved,
so a rank that is only slow is never taken for dead. A death splits the tree, but each part has a neighbor that passes
the news on. Among eight ranks, 3 is joined to 1 and to 7.
"""

import atexit
import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from weakref import WeakSet

import torch.distributed as dist

from lightning_hsdp import runtime
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.network import gloo_address
from lightning_hsdp.support.background import in_background
from lightning_hsdp.support.patches import Patches

# Each end of a connection sends one line of JSON: a verdict, or this.
_GOODBYE = None


@runtime.shared
def _connected(patches: Patches) -> "WeakSet[Lifeline]":
    """This process's connected lifelines, with the hooks that close them at exit and in a forked child."""
    lifelines: WeakSet[Lifeline] = WeakSet()
    atexit.register(leave_all)
    patches.undo_with("atexit.leave_lifelines", atexit.unregister, leave_all)
    # Python cannot remove a fork hook. This one does nothing once the set is empty.
    os.register_at_fork(after_in_child=partial(_close_in_child, lifelines))
    patches.undo_with("os.register_at_fork", lifelines.clear)
    return lifelines


class Lifeline:
    """One rank's connections. ``on_verdict`` is called on a thread, with a verdict and whether it is this rank's own."""

    def __init__(self, on_verdict: Callable[[str, bool], None]) -> None:
        self._on_verdict = on_verdict
        self._neighbors: dict[int, socket.socket] = {}
        self._has_sent = False
        self._lock = threading.Lock()
        self._lease: runtime.Lease[WeakSet[Lifeline]] | None = None

    def connect(self, world: HostGroup, store: dist.Store, timeout: float) -> None:
        """All ranks call this together. They wait only in ``world``'s barriers, which raise if one has died."""
        family, host = gloo_address()
        parent = (world.rank - 1) // 2
        with socket.create_server((host, 0), family=family) as listener:
            store.set(f"lifeline/{world.rank}", json.dumps(listener.getsockname()[:2]))
            world.barrier()
            if world.rank:
                address = tuple(json.loads(store.get(f"lifeline/{parent}")))
                self._neighbors[parent] = socket.create_connection(address, timeout)
                self._neighbors[parent].sendall(f"{world.rank}\n".encode())
            world.barrier()
            listener.settimeout(timeout)
            for _ in range(2 * world.rank + 1, min(2 * world.rank + 3, world.size)):
                connection, _ = listener.accept()
                connection.settimeout(timeout)
                self._neighbors[int(_read_line(connection))] = connection
        self._lease = _connected.lease()
        self._lease.state.add(self)
        for rank, connection in self._neighbors.items():
            connection.settimeout(None)
            in_background(partial(self._receive, rank, connection))

    def _receive(self, rank: int, connection: socket.socket) -> None:
        line = _read_line(connection)
        if self._has_sent:
            return
        if not line.endswith(b"\n"):
            self._on_verdict(f"Contact with rank {rank} was lost: rank {rank} or its node has died.", True)
            return
        verdict = json.loads(line)
        if verdict is not _GOODBYE:
            self._on_verdict(verdict, False)

    def send(self, verdict: str | None) -> None:
        """Sends the neighbors a verdict or a goodbye. Only the first call sends anything."""
        with self._lock:
            if self._has_sent:
                return
            self._has_sent = True
            for connection in self._neighbors.values():
                with suppress(OSError):
                    connection.sendall(f"{json.dumps(verdict)}\n".encode())

    def leave(self) -> None:
        """Says goodbye and closes the connections."""
        self.send(_GOODBYE)
        for connection in self._neighbors.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # It wakes the thread that receives.
        self.close()
        self._lease = None

    def close(self) -> None:
        """Closes this process's copies of the connections. It takes no lock, so a forked child can call it."""
        lease = self._lease
        if lease is not None:
            lease.state.discard(self)
        for connection in self._neighbors.values():
            connection.close()


def _read_line(connection: socket.socket) -> bytes:
    """Reads byte by byte, since a buffered file would keep the socket open in a forked child. An error ends it."""
    line = bytearray()
    with suppress(OSError):
        while not line.endswith(b"\n") and (byte := connection.recv(1)):
            line += byte
    return bytes(line)


def leave_all() -> None:
    """Says goodbye on every lifeline, because the process is ending in order."""
    for lifeline in list(_connected.current or ()):
        lifeline.leave()


def _close_in_child(lifelines: WeakSet[Lifeline]) -> None:
    """A child, such as a data loader's worker, would otherwise keep a dead rank's connections open."""
    for lifeline in list(lifelines):
        lifeline.close()
