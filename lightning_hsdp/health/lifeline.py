"""Hearing at once that a rank has died, without the store and whatever the main thread waits for.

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

from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.network import gloo_address
from lightning_hsdp.support.background import in_background

# Each end of a connection sends one line of JSON: a verdict, or this.
_GOODBYE = None
_open: "WeakSet[Lifeline]" = WeakSet()


class Lifeline:
    """One rank's connections. ``hear`` is called on a thread, with a verdict and whether this rank has reached it."""

    def __init__(self, hear: Callable[[str, bool], None]) -> None:
        self._hear = hear
        self._neighbors: dict[int, socket.socket] = {}
        self._has_spoken, self._lock = False, threading.Lock()

    def connect(self, world: HostGroup, store: dist.Store, timeout: float) -> None:
        """On all ranks at once. They wait only in ``world``'s barriers, which raise if one has died."""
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
        _open.add(self)
        for rank, connection in self._neighbors.items():
            connection.settimeout(None)
            in_background(partial(self._listen, rank, connection))

    def _listen(self, rank: int, connection: socket.socket) -> None:
        line = _read_line(connection)
        if self._has_spoken:
            return
        if not line.endswith(b"\n"):
            self._hear(f"Contact with rank {rank} was lost: rank {rank} or its node has died.", True)
        elif (verdict := json.loads(line)) is not _GOODBYE:
            self._hear(verdict, False)

    def tell(self, verdict: str | None) -> None:
        """Only the first call says anything."""
        with self._lock:
            if self._has_spoken:
                return
            self._has_spoken = True
            for connection in self._neighbors.values():
                with suppress(OSError):
                    connection.sendall(f"{json.dumps(verdict)}\n".encode())

    def leave(self) -> None:
        self.tell(_GOODBYE)
        for connection in self._neighbors.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # It wakes the thread that listens.
        self.drop()

    def drop(self) -> None:
        """Close this process's copies of the connections."""
        _open.discard(self)
        for connection in self._neighbors.values():
            connection.close()


def _read_line(connection: socket.socket) -> bytes:
    """Byte by byte, since a buffered file would keep the socket open in a forked child. It is cut short by an error."""
    line = bytearray()
    with suppress(OSError):
        while not line.endswith(b"\n") and (byte := connection.recv(1)):
            line += byte
    return bytes(line)


def leave_all() -> None:
    """The process is ending in order."""
    for lifeline in list(_open):
        lifeline.leave()


def _drop_all() -> None:
    """A child, such as a data loader's worker, would otherwise keep a dead rank's connections open."""
    for lifeline in list(_open):
        lifeline.drop()


atexit.register(leave_all)
os.register_at_fork(after_in_child=_drop_all)
