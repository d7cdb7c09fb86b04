"""How replicas that share no barrier in a step still hear of each other.

A thread on the first rank of each replica exchanges a few numbers with the others, once a second. Training never waits
for it, unless there is news such as a signal. The threads then choose a training call that no replica has begun yet, and
all ranks have a barrier there. They also notice a replica that has died, or has passed a barrier at which another waits.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lightning_hsdp.engine.protocol.labels import Label, mismatch_error
from lightning_hsdp.mesh.host import HostGroup

_SECONDS_BETWEEN_BEATS = 1.0
# Seconds that a rank which leaves gives the others to hear of it.
_GOODBYE_WITHIN = 10.0
_CALL_BITS = 32


class _Status(NamedTuple):
    # How many barriers of all ranks are over.
    barriers: int
    label: Label
    is_waiting: bool = False


class Heartbeat:
    """One rank's side of the heartbeat. Without `start`, as on any but a replica's first rank, it only counts."""

    def __init__(self, leaders: HostGroup, replica_ranks: list[int]) -> None:
        self._leaders = leaders
        self._replica_ranks = replica_ranks
        self._status = _Status(0, Label("set-up"))
        # The calls before which all ranks have a barrier. The lock keeps training back while the threads choose one.
        self._due: set[int] = set()
        self._lock = threading.Lock()
        self._has_news = False
        self._error: Exception | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="hsdp-heartbeat", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_GOODBYE_WITHIN)

    @property
    def calls(self) -> int:
        """How many training calls this rank has begun: batches, or under Fabric forwards and backwards."""
        return self._status.label.calls

    def begin_call(self, label: Label) -> bool:
        """Whether all ranks are to have a barrier here."""
        self.check()
        with self._lock:
            self._status = self._status._replace(label=label._replace(calls=self.calls + 1))
            is_due = self.calls in self._due
            self._due.discard(self.calls)
        return is_due

    def announce(self) -> None:
        """Ask for a barrier of all ranks, unless one is already coming."""
        with self._lock:
            self._has_news = not self._due

    @contextmanager
    def waiting(self, label: Label) -> Iterator[None]:
        """Around a barrier of all ranks."""
        self._status = _Status(self._status.barriers, label, is_waiting=True)
        try:
            yield
        finally:
            self._status = _Status(self._status.barriers + 1, label)

    def check(self) -> None:
        """Raise if training cannot go on, because of another replica."""
        if self._error is not None:
            raise self._error

    def _beat(self) -> None:
        try:
            while self.exchange(is_leaving=self._stopped.wait(_SECONDS_BETWEEN_BEATS)):
                pass
        except Exception as error:
            self._error = error

    def exchange(self, is_leaving: bool) -> bool:
        """One beat. Returns whether there will be another."""
        status = self._status
        position = status.barriers << _CALL_BITS | status.label.calls
        mine = [is_leaving, self._has_news, position, position if status.is_waiting else None]
        leaving, news, positions, waiting = self._leaders.bounds(mine)
        # A replica that is a barrier ahead may just have been quicker to come out of this one.
        is_same_barrier = positions.highest >> _CALL_BITS == waiting.lowest >> _CALL_BITS
        if is_same_barrier and positions.highest > waiting.lowest:
            replicas = self._leaders.gather((self._replica_ranks, status.label))
            raise mismatch_error({rank: label for ranks, label in replicas for rank in ranks})
        if news.highest:
            with self._lock:
                self._due.add(self._leaders.maximum([self.calls])[0] + 1)
                self._has_news = False
        return not leaving.highest
