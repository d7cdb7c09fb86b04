"""How replicas that do not meet in a step still hear of each other.

A thread on the first rank of each replica exchanges a few numbers with the others, once a second. Training never waits
for it, unless there is news such as a signal. The threads then choose a training call that no replica has begun yet, and
all ranks meet there. They also notice a replica that has died, or has gone past a place where another waits for it.
"""

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from lightning_hsdp.health.places import Place, different_places
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.replica_sync.link import Link

_PACE = 1.0
# Seconds that a rank which leaves gives the others to hear of it.
_GOODBYE_WITHIN = 10.0
_CALL_BITS = 32
_channels = itertools.count(1)


class _Channel(HostGroup):
    """With tags of its own, since a process may hold two jobs at once, and they share their groups."""

    def __init__(self, ranks: HostGroup) -> None:
        super().__init__(ranks.group)
        self.timeout = ranks.timeout
        self._first_tag = next(_channels) % 2**20 * 2**10

    def send(self, tensor: Tensor, rank: int, tag: int = 0) -> Any:
        return super().send(tensor, rank, self._first_tag + tag)

    def receive(self, tensor: Tensor, rank: int, tag: int = 0) -> Any:
        return super().receive(tensor, rank, self._first_tag + tag)


class _Progress(NamedTuple):
    # How many meetings of all ranks are over.
    meetings: int
    place: Place
    is_waiting: bool = False


class Pulse:
    """One rank's side of that. On any but its replica's first, it only counts."""

    def __init__(self, link: Link) -> None:
        topology = link.topology
        self._leaders, self._replica = _Channel(link.on_host("pulse")), topology.replica_ranks
        self._now = _Progress(0, Place("set-up"))
        # The calls at which all ranks are to meet. The lock holds training back while the threads choose one.
        self._due, self._lock = set[int](), threading.Lock()
        self._has_news = False
        self._error: Exception | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="hsdp-pulse", daemon=True)
        if topology.shard_peers.rank == 0:
            self._thread.start()

    @property
    def calls(self) -> int:
        """How many training calls this rank has begun: batches, or under Fabric forwards and backwards."""
        return self._now.place.calls

    def begin_call(self, place: Place) -> bool:
        """Whether all ranks are to meet here."""
        self.check()
        with self._lock:
            self._now = self._now._replace(place=place._replace(calls=self.calls + 1))
            is_due = self.calls in self._due
            self._due.discard(self.calls)
        return is_due

    def announce(self) -> None:
        """Ask for a meeting of all ranks, unless one is already coming."""
        with self._lock:
            self._has_news = not self._due

    @contextmanager
    def waiting(self, place: Place) -> Iterator[None]:
        """Around a meeting of all ranks."""
        self._now = _Progress(self._now.meetings, place, is_waiting=True)
        try:
            yield
        finally:
            self._now = _Progress(self._now.meetings + 1, place)

    def check(self) -> None:
        """Raise if training cannot go on, because of another replica."""
        if self._error is not None:
            raise self._error

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_GOODBYE_WITHIN)

    def _beat(self) -> None:
        try:
            while self._exchange(self._stopped.wait(_PACE)):
                pass
        except Exception as error:
            self._error = error

    def _exchange(self, is_leaving: bool) -> bool:
        """Whether there will be another."""
        now = self._now
        mine = now.meetings << _CALL_BITS | now.place.calls
        values = [is_leaving, self._has_news, mine, -mine if now.is_waiting else -(2**62)]
        one_leaves, has_news, furthest, negated_waiting = self._leaders.maximum(values)
        first_waiting = -negated_waiting
        # A replica that is a meeting ahead may just have been quicker to come out of this one.
        if furthest > first_waiting and furthest >> _CALL_BITS == first_waiting >> _CALL_BITS:
            replicas = self._leaders.gather((self._replica, now.place))
            raise different_places({rank: place for ranks, place in replicas for rank in ranks})
        if has_news:
            with self._lock:
                self._due.add(self._leaders.maximum([self.calls])[0] + 1)
                self._has_news = False
        return not one_leaves
