"""A thread on each rank that says how far the rank has got, and ends it if it is stuck after another has failed."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from lightning_hsdp.engine.protocol.barriers import Waiting
from lightning_hsdp.health.lifeline import Lifeline
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.store import FROZEN, Server
from lightning_hsdp.support.background import if_longer_than, in_background, module_running_in
from lightning_hsdp.support.messages import name_ranks, say

# The key under which a failure is announced, and its value if no rank needs ending.
VERDICT = "verdict"
TOGETHER = "together"

_SHORTEST_INTERVAL = 0.5
# One thread of the store serves all ranks, so this is for the whole job.
BEATS_PER_SECOND = 256
# NCCL's timeout aborts a rank that waits, without naming the one waited for. This share of it is when we do.
_WARN_AT = 0.8
# Seconds that a rank which has gone past a barrier may stand still. If it comes to its next, all ranks raise together.
_STILL_FOR = 10.0
_BLOCKING_MODULES = (dist.all_reduce.__module__, HostGroup.__module__)


class Position(NamedTuple):
    """How far a rank has got. Ranks at the same point have equal positions, and a later one compares as greater."""

    world_barriers: int
    # These two are counted from the latest barrier of all ranks.
    replica_barriers: int
    collectives: int


class Beat(NamedTuple):
    """What a rank's watchdog writes to the store at each interval."""

    position: Position
    # How often the rank has entered `Failures.absent_ranks`.
    absence_checks: int
    # This is by the rank's own clock, so it tells only whether this is a new beat.
    time: float
    has_failed: bool
    # Whether the rank is waiting for a collective or a message.
    is_blocked: bool


class Watchdog:
    """One rank's thread and lifeline.

    ``store`` is a connection of its own: NCCL's start-up blocks the shared one while it waits for a rank.
    """

    def __init__(
        self,
        world: HostGroup,
        store: dist.Store,
        server: Server,
        position: Callable[[], Position],
        timeout: float,
        exit_delay: float | None,
    ) -> None:
        self._world = world
        self._store = store
        self._server = server
        self._position = position
        self._timeout = timeout
        self._warn_after = _WARN_AT * timeout
        self._exit_delay = exit_delay
        # Seconds from one of a rank's beats to its next.
        self.interval = max(_SHORTEST_INTERVAL, world.size / BEATS_PER_SECOND)
        self.absence_checks = 0
        self.has_failed = False
        self._last: Position | None = None
        self._moved_at = 0.0
        self._warn_at = 0.0
        # The barrier of all ranks that this one is in, if any.
        self.waiting: Waiting | None = None
        # Where this rank was when the store last took long to answer.
        self._position_at_silence: Position | None = None
        # Why this rank must stop, once that is known.
        self.verdict: str | None = None
        self._verdict_lock = threading.Lock()
        self._lifeline = Lifeline(self._on_lifeline_verdict)
        self._stopped = threading.Event()
        self._watched_thread = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="hsdp-watchdog", daemon=True)

    def start(self) -> None:
        """All ranks call this together."""
        self.beat()
        # That has a barrier, so from here on every rank's beat can be read without waiting.
        self._lifeline.connect(self._world, self._store, self._timeout)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._lifeline.leave()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_SHORTEST_INTERVAL)  # Python may abort if it exits during a call to the store.

    def beat(self) -> str | None:
        """Writes this rank's `Beat`, and returns the verdict if there is one."""
        position = self._position()
        mine = Beat(position, self.absence_checks, time.monotonic(), self.has_failed, self._is_blocked())
        self._store.set(f"beat/{self._world.rank}", json.dumps(mine))
        if self._store.check([VERDICT]):
            return self._store.get(VERDICT).decode()
        if position != self._last:
            self._last = position
            self._moved_at = time.monotonic()
            self._warn_at = self._moved_at + self._warn_after
        elif time.monotonic() > self._moved_at + _STILL_FOR and (missed := self._missed_barrier(position)):
            return self._store.compare_set(VERDICT, "", missed).decode()
        elif time.monotonic() > self._warn_at:
            self._warn_at = float("inf")
            self._warn_of_stall(position)
        return None

    def _is_blocked(self) -> bool:
        """It decides only how long a failed rank waits, so it may miss a wait, such as one for the device."""
        return module_running_in(self._watched_thread) in _BLOCKING_MODULES

    def _missed_barrier(self, position: Position) -> str | None:
        """A rank that waits at a barrier says so in the store, where one that has gone past it finds that.

        The latter may be stuck in a collective of the user's, which the former will never join.
        """
        mine = self.waiting
        if mine is not None:
            if self.is_first_at(f"barrier {mine.number} after {mine.replica_barriers}"):
                line = json.dumps([self._world.rank, mine]) + "\n"
                self._store.append(f"barrier {mine.number}", line)  # type: ignore[attr-defined]
            return None
        key = f"barrier {position.world_barriers + 1}"
        if not position.replica_barriers or not self._store.check([key]):
            return None
        for rank, fields in map(json.loads, self._store.get(key).splitlines()):
            theirs = Waiting(*fields)
            if theirs.replica_barriers < position.replica_barriers:
                return f"The ranks are at different points (rank {rank}: {theirs.name}; rank {self._world.rank} has gone past that). {theirs.advice}"
        return None

    def beats(self) -> list[Beat]:
        """Every rank's latest beat. It is a large request, so only one rank at a time should make it."""
        keys = [f"beat/{rank}" for rank in range(self._world.size)]
        rows = map(json.loads, self._store.multi_get(keys))
        return [Beat(Position(*position), *rest) for position, *rest in rows]

    def is_first_at(self, event: str) -> bool:
        """True on one of the ranks that ask."""
        return self._store.add(event, 1) == 1

    def _watch(self) -> None:
        verdict = None
        pause = self.interval * (self._world.rank + 1) / self._world.size  # The ranks take turns.
        while verdict is None and not self._stopped.wait(pause):
            pause = self.interval
            try:
                with (
                    if_longer_than(self._warn_after, self._note_silence),
                    self._server.must_answer_within(self._timeout),
                ):
                    verdict = self.beat()
            except RuntimeError:
                if not self._server.is_frozen:
                    return  # The store is gone. Whether its rank has died or left in order, the lifeline tells.
                verdict = FROZEN
                self._wait_for_standstill()
        if verdict is not None and verdict != TOGETHER:
            self.announce(verdict)

    def _on_lifeline_verdict(self, verdict: str, is_own: bool) -> None:
        self.announce(verdict)
        if is_own:  # For ranks that already wait for a verdict there, or that lie beyond a frozen one.
            with suppress(RuntimeError):
                self._store.compare_set(VERDICT, "", verdict)

    def announce(self, verdict: str) -> None:
        """Passes the first verdict on, and starts the timer that ends this rank if it is stuck."""
        with self._verdict_lock:
            if self.verdict is not None or self._stopped.is_set():
                return
            self.verdict = verdict
        # At once, since torch may abort this process as soon as NCCL notices that a rank has gone.
        say(f"Rank {self._world.rank} must stop. {verdict}")
        self._lifeline.send(verdict)
        if self._exit_delay is not None:
            in_background(self._exit_if_stuck)

    def _exit_if_stuck(self) -> None:
        if not self._stopped.wait(self._exit_delay):
            say(f"Rank {self._world.rank} is stuck, and exits. {self.verdict}")
            os._exit(1)

    def _wait_for_standstill(self) -> None:
        """If torchrun ran the store, the ranks may be training on without it."""
        last = self._position_at_silence
        while (position := self._position()) != last and not self._stopped.wait(self._timeout):
            last = position

    def _warn_of_stall(self, position: Position) -> None:
        """One rank at each position looks at the others, and the first of those that is ahead warns for all."""
        if self.is_first_at(f"stall at {list(position)}"):
            beats = self.beats()
            behind = furthest_behind(beats, range(self._world.size))
            if self._world.rank not in behind and self.is_first_at(f"stall behind {list(beats[behind[0]].position)}"):
                say(
                    f"The run has stood still for {self._warn_after:.0f} seconds and will soon reach `timeout`. Furthest behind: {name_ranks(behind)}."
                )

    def _note_silence(self) -> None:
        """Without the store the ranks cannot choose who warns. The last is the least likely to share its node."""
        self._position_at_silence = self._position()
        if self._world.rank == self._world.size - 1 and not self._stopped.is_set():
            say(f"{FROZEN} It has been silent for {self._warn_after:.0f} seconds, and will soon reach `timeout`.")


def furthest_behind(beats: list[Beat], ranks: Iterable[int]) -> list[int]:
    positions = {rank: beats[rank].position for rank in ranks}
    least = min(positions.values())
    return [rank for rank, position in positions.items() if position == least]
