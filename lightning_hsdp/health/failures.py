"""Ending every rank promptly, and with the cause, when only some of them fail.

A failing rank writes its error to the job's store, which works when no collective does. The first to do so waits a
moment for the others, and longer while they are only busy. If all fail at the same point, the groups stay usable, for a
last checkpoint or for a sweep's next trial. If not, it gives a verdict, and each failing rank closes its connections, so
that ranks waiting for it over gloo raise. A rank that is stuck elsewhere, as in NCCL, is ended by its watchdog. A rank
that dies raises nothing, and the verdict then comes from its neighbors on the lifeline.

Only the first rank to fail reads what the others wrote. Each of those makes a few small requests, however many they are.
"""

import atexit
import faulthandler
import json
import time
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

import torch.distributed as dist

from lightning_hsdp import runtime
from lightning_hsdp._torch.distributed import default_store
from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.health.watchdog import (
    BEATS_PER_SECOND,
    TOGETHER,
    VERDICT,
    Beat,
    Position,
    Watchdog,
    furthest_behind,
)
from lightning_hsdp.mesh.groups import disconnect_all
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.store import FROZEN, LOST, Server, another_connection, is_from_a_collective, without_prefixes
from lightning_hsdp.support.background import in_background
from lightning_hsdp.support.messages import name_ranks, say
from lightning_hsdp.support.patches import Patches

# Seconds that the first failing rank waits for the others to fail too.
_TOGETHER_WITHIN = 5.0
# Seconds that it waits on, as long as no other rank has gone past that point or waits for it.
_LATE_WITHIN = 30.0
# How often a rank polls the store, at most, while it waits for the others.
_POLLS = 250


@dataclass
class _Disconnection:
    """Whether this rank has closed its connections after a failure. There is one for each default process group."""

    # The verdict on which it closed them, or None while they are open.
    verdict: str | None = None
    # Nothing undoes these, since connections that were closed stay so until the process ends.
    patches: Patches = field(default_factory=Patches)

    def limit_exit_time(self, seconds: float) -> None:
        """At exit, NCCL waits for kernels that the other ranks will never match. This timer needs no GIL."""
        start_timer = partial(faulthandler.dump_traceback_later, seconds, exit=True, file=2)
        atexit.register(start_timer)
        self.patches.undo_with("atexit.exit_timer", atexit.unregister, start_timer)


def refuse_closed_connections() -> None:
    """Raises before a run if the script has caught an error for which an earlier run closed the connections."""
    verdict = runtime.for_this_world(_Disconnection).verdict
    if verdict is not None:
        raise RuntimeError(
            f"The ranks cannot run again, since they closed their connections when they did not all fail at one point. {verdict}"
            "\nTo go on after an error, raise it on every rank at the same point, as after `strategy.reduce_boolean_decision`."
        )


class Failures:
    """One rank's handling of failures, for one run. It owns the watchdog."""

    def __init__(
        self,
        world: HostGroup,
        position: Callable[[], Position],
        collectives_begun: Callable[[], dict[str, int | None]],
        timeout: timedelta | None,
        exit_delay: timedelta | None,
    ) -> None:
        self._world = world
        self._position = position
        self._collectives_begun = collectives_begun
        self._exit_delay = exit_delay.total_seconds() if exit_delay else None
        # The store outlives a run, and under torchrun a restart.
        prefix = f"hsdp/{world.first(uuid.uuid4().hex)}"
        shared = without_prefixes(default_store())
        self._store = dist.PrefixStore(prefix, shared)
        self._server = Server.of(shared)
        timeout = timeout or DEFAULT_TIMEOUT
        self._timeout = timeout
        own = dist.PrefixStore(prefix, another_connection(shared, timeout)) if world.size > 1 else self._store
        self.watchdog = Watchdog(world, own, self._server, position, timeout.total_seconds(), self._exit_delay)
        # In a large job, this is long enough for every living rank to beat.
        self._window = max(_TOGETHER_WITHIN, 1.25 * self.watchdog.interval)
        # None until this rank fails. Then it says whether all ranks have failed at one point.
        self._together: bool | None = True if world.size == 1 else None
        # Why they have not, if so.
        self._verdict = ""
        self._is_first = False
        if world.size > 1:
            self.watchdog.start()

    def _is_full(self, counter: str) -> bool:
        return self._store.add(counter, 0) >= self._world.size

    def absent_ranks(self, seconds: float) -> list[int]:
        """The ranks that will not get here. It is for places where the others may be stuck in a collective.

        A rank that is alive and has not gone past this point is only late, and gets the whole timeout. The store is
        asked only after ``seconds``, and by one rank. The others wait on, until that one's error releases them.
        """
        self.watchdog.absence_checks += 1
        number = self.watchdog.absence_checks
        interval = self.watchdog.interval
        arrived = in_background(self._world.barrier)
        turn = interval * self._world.rank / self._world.size
        if wait([arrived], seconds + turn).not_done and self.watchdog.is_first_at(f"absence check {number}"):
            before: list[Beat] | None = None
            while not arrived.done():
                beats = self.watchdog.beats()
                absent = [rank for rank, beat in enumerate(beats) if beat.absence_checks < number]
                gone = {rank for rank in absent if beats[rank].position > self._position()}
                if before is not None:
                    gone.update(_silent(before, beats, absent))
                if gone:
                    return sorted(gone)
                before = beats
                wait([arrived], max(seconds, 1.25 * interval))
        arrived.result()
        return []

    def expect(self) -> None:
        """All ranks have agreed to raise here, so it does not matter how long each takes over it."""
        self._together = True

    def failed_together(self, error: BaseException | None, enters_barrier: bool) -> bool:
        """Reports this rank's error, and returns whether all ranks are at the same point and can still communicate.

        ``enters_barrier`` is whether it is about to wait for the others, as for a last checkpoint. All or none must.
        """
        if self._together is None:
            self.watchdog.has_failed = True
            try:
                if not is_from_a_collective(error):
                    self._wait_for_slower_replicas()
                self._verdict = self.watchdog.verdict or self._report(error, enters_barrier)
            except RuntimeError:
                self._verdict = self.watchdog.verdict or (FROZEN if self._server.is_frozen else LOST)
            self._together = not self._verdict
            if self._verdict:
                self.watchdog.announce(self._verdict)
        return self._together

    def _wait_for_slower_replicas(self) -> None:
        """Inside an accumulation window, a slower replica may still be on its way to the same error."""
        position = self._position()
        if not position.replica_barriers or self.watchdog.verdict:
            return

        def is_behind(beat: Beat) -> bool:
            """Its latest beat may be from before the last barrier. Collectives do not count here."""
            return beat.position[:2] < position[:2] and not beat.has_failed

        def have_caught_up() -> bool:
            with self._store_deadline():
                own = str(self._world.rank)
                is_the_reader = self._store.compare_set("reader", "", own).decode() == own
                if is_the_reader and not any(map(is_behind, self.watchdog.beats())):
                    self._store.set("caught up", "yes")
                return self._store.check(["caught up"])

        _wait_until(
            lambda: self.watchdog.verdict or have_caught_up(), self._timeout.total_seconds(), self.watchdog.interval
        )

    def _report(self, error: BaseException | None, enters_barrier: bool) -> str:
        """Returns the verdict, which is empty if all ranks have failed at one point."""
        store = self._store
        mine = f"Rank {self._world.rank} failed first, with {type(error).__name__}: {error}"
        # Ranks in one unit may still differ by a collective, such as a prefetch that only some had the memory to begin.
        counts = {"position": self._position(), "enters barrier": enters_barrier, **self._collectives_begun()}
        with self._store_deadline():
            first = store.compare_set("first", "", mine).decode()
            self._is_first = first == mine
            store.append("reports", json.dumps([self._world.rank, counts]) + "\n")  # type: ignore[attr-defined]
            store.add("failed", 1)
            before = self.watchdog.beats() if self._is_first else []
        if self._is_first:
            self._wait_for_the_others(error, mine)
        else:
            self._wait_for_the_first()
        with self._store_deadline():
            if self._is_first:
                first = self._judge(error, mine, before)
            verdict = store.compare_set(VERDICT, "", first).decode()
        return "" if verdict == TOGETHER else verdict

    def _store_deadline(self) -> AbstractContextManager[object]:
        """Requests to the store inside this block raise if it is frozen."""
        return self._server.must_answer_within(3 * self._window)

    def _wait_for_the_others(self, error: BaseException | None, mine: str) -> None:
        """A rank may be late for the same error, as rank 0 is when it alone writes a plot first."""

        def is_decided() -> bool:
            return bool(self.watchdog.verdict) or self._is_full("failed")

        def has_gone_on(beat: Beat) -> bool:
            return not beat.has_failed and (beat.is_blocked or beat.position > self._position())

        def is_over() -> bool:
            with self._store_deadline():
                return is_decided() or any(map(has_gone_on, self.watchdog.beats()))

        with self._store_deadline():
            _wait_until(is_decided, self._window, self._window / _POLLS)
        if not is_from_a_collective(error) and not is_over():
            say(f"{mine}\nIt waits up to {_LATE_WITHIN:.0f} seconds for the others, which are busy, to fail too.")
            _wait_until(is_over, _LATE_WITHIN, self.watchdog.interval)

    def _wait_for_the_first(self) -> None:
        """The first rank to fail may have died since. Its error then stands as the verdict."""

        def has_verdict() -> bool:
            with self._store_deadline():
                return bool(self.watchdog.verdict) or self._store.check([VERDICT])

        with self._store_deadline(), suppress(dist.DistStoreError):
            self._store.wait([VERDICT], timedelta(seconds=2 * self._window))
        _wait_until(has_verdict, _LATE_WITHIN, self.watchdog.interval)

    def _judge(self, error: BaseException | None, mine: str, before: list[Beat]) -> str:
        if self.watchdog.verdict:
            return self.watchdog.verdict
        reports = dict(map(json.loads, self._store.get("reports").splitlines()))
        absent = [rank for rank in range(self._world.size) if rank not in reports]
        if absent:
            return f"{_blame(absent, before, self.watchdog.beats())} {mine}" if is_from_a_collective(error) else mine
        agreed: dict[str, object] = {}
        alike = all(agreed.setdefault(name, n) == n for counts in reports.values() for name, n in counts.items())
        return TOGETHER if alike else mine

    def spread(self, error: BaseException) -> None:
        """Releases the other ranks, and adds the first cause to this rank's error."""
        if self._world.size == 1:
            return
        if not self.failed_together(error, enters_barrier=False):
            if not self._verdict.startswith(f"Rank {self._world.rank} ") and isinstance(error, RuntimeError):
                error.args = (f"{self._verdict}\nOn rank {self._world.rank}, that led to: {error}",)
            if self._is_first:  # Now, since a launcher or the watchdog may end this rank before Python prints it.
                traceback.print_exception(error)
            disconnect_all()
            disconnection = runtime.for_this_world(_Disconnection)
            disconnection.verdict = self._verdict
            if self._exit_delay is not None:
                disconnection.limit_exit_time(2 * self._exit_delay)
        if self._verdict not in (FROZEN, LOST):
            self._leave_last()

    def _leave_last(self) -> None:
        """Leaving now could take the store away, or make the launcher kill ranks before they have said why."""
        with suppress(RuntimeError), self._server.must_answer_within(3 * _TOGETHER_WITHIN):
            if self._store.add("done", 1) < self._world.size:
                pause = max(_TOGETHER_WITHIN / _POLLS, self._world.size / BEATS_PER_SECOND)  # All ranks poll here.
                _wait_until(lambda: self._is_full("done"), _TOGETHER_WITHIN, pause)


def _wait_until(condition: Callable[[], object], seconds: float, pause: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() + pause > deadline:
            time.sleep(max(deadline - time.monotonic(), 0))
            return
        time.sleep(pause)


def _silent(before: list[Beat], now: list[Beat], ranks: list[int]) -> list[int]:
    return [rank for rank in ranks if now[rank] == before[rank]]


def _blame(absent: list[int], before: list[Beat], now: list[Beat]) -> str:
    """Of the ranks that have not failed, most only wait for another."""
    dead = _silent(before, now, absent)
    if dead:
        return f"Contact with {name_ranks(dead)} was lost: it was killed, crashed, froze or left."
    return f"A collective timed out because {name_ranks(furthest_behind(now, absent))} did not take part."
