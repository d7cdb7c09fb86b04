"""Keeping a frozen store from holding a rank for ever.

Rank 0 runs the job's store, unless torchrun does. A call to it has no time limit: even a ``get`` that has timed out
then waits for the store to confirm so. Shutting down this process's connections to the store makes all such calls raise,
torch's as well as ours, on whichever thread they are.
"""

import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from lightning_hsdp.support.background import if_longer_than, in_background

LOST = "Contact with the job's store was lost: rank 0 or its node has died or left."
FROZEN = "The job's store does not answer: rank 0 or its node is frozen, or cut off from the network."
# Seconds in which a working store lets a new client in.
_ANSWERS_WITHIN = 10.0


def without_prefixes(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def another_connection(store: dist.Store, timeout: timedelta) -> dist.Store:
    """To a store without prefixes. A ``TCPStore``'s ``clone`` would stop all of Python while it waits for an answer."""
    if isinstance(store, dist.TCPStore):
        return dist.TCPStore(store.host, store.port, timeout=timeout)
    return store.clone()  # type: ignore[attr-defined]


def is_from_a_collective(error: BaseException | None) -> bool:
    """Gloo raises plain RuntimeErrors, which name its source file."""
    while error is not None:
        if isinstance(error, dist.DistError) or "gloo/transport" in str(error):
            return True
        error = error.__cause__
    return False


class Server:
    """Where the store listens. One that is not on the network, such as a file, has no address and is never cut off."""

    def __init__(self, address: tuple[str, int] | None) -> None:
        self._address = address
        self.is_frozen = False

    @classmethod
    def of(cls, store: dist.Store) -> "Server":
        store = without_prefixes(store)
        return cls((store.host, store.port) if isinstance(store, dist.TCPStore) else None)

    def must_answer_within(self, seconds: float) -> AbstractContextManager[None]:
        """If the block takes longer, the store counts as frozen and every call to it raises."""
        return if_longer_than(seconds, self._hang_up)

    def _hang_up(self) -> None:
        if self._address is None:
            return
        peers = {target[:2] for *_, target in socket.getaddrinfo(*self._address)}
        for link in psutil.Process().net_connections("tcp"):
            if link.raddr and (link.raddr.ip.removeprefix("::ffff:"), link.raddr.port) in peers:
                self.is_frozen = True
                with suppress(OSError), socket.fromfd(link.fd, link.family, link.type) as connection:
                    connection.shutdown(socket.SHUT_RDWR)

    def _knock(self) -> None:
        """Find out whether the store is frozen. One that is gone refuses the connection, and so holds nobody."""
        if self._address is None:
            return
        with suppress(OSError, RuntimeError), self.must_answer_within(_ANSWERS_WITHIN):
            socket.create_connection(self._address, 2 * _ANSWERS_WITHIN).close()  # Torch would retry, noisily.
            dist.TCPStore(*self._address, timeout=timedelta(seconds=_ANSWERS_WITHIN / 2))

    @contextmanager
    def watched(self, timeout: timedelta) -> Iterator[None]:
        """For a block that may take any time while the store works, as set-up may. Its error then names the cause."""
        finished = threading.Event()

        def watch() -> None:
            while not finished.wait(timeout.total_seconds()):
                self._knock()

        in_background(watch)
        try:
            yield
        except RuntimeError as error:
            if is_from_a_collective(error) and not self.is_frozen:
                self._knock()
            if self.is_frozen:
                raise dist.DistStoreError(FROZEN) from error
            raise
        finally:
            finished.set()
