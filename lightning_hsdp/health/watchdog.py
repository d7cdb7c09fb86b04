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
VERDICT, TOGETHER = "verdict", "together"
# Meetings of all ranks, those of its replica since, and collectives since. They are equal on ranks that are at the same point.
Position = list[int]

_SHORTEST_PACE = 0.5
# One thread of the store serves all ranks, so this is for the whole job.
BEATS_PER_SECOND = 256
# NCCL's timeout aborts a rank that waits, without naming the one waited for. This share of it is when we do.
_WARN_AT = 0.8
# Seconds that a rank which has gone past a meeting may stand still. If it comes to its next, all ranks raise together.
_STILL_FOR = 10.0
_BLOCKING_MODULES = (dist.all_reduce.__module__, HostGroup.__module__)


class Beat(NamedTuple):
    position: Position
    roll_calls: int
    # By the rank's own clock, so it tells only whether this is a new beat.
    time: float
    has_failed: bool
    # Whether the rank is waiting for a collective or a message.
    is_blocked: bool


class Watchdog:
    """``store`` is a connection of its own: NCCL's start-up blocks the shared one while it waits for a rank."""

    def __init__(
        self,
        world: HostGroup,
        store: dist.Store,
        server: Server,
        position: Callable[[], Position],
        timeout: float,
        exit_delay: float | None,
    ) -> None:
        self._world, self._store, self._server, self._position = world, store, server, position
        self._timeout, self._patience, self._exit_delay = timeout, _WARN_AT * timeout, exit_delay
        # Seconds from one of a rank's beats to its next.
        self.pace = max(_SHORTEST_PACE, world.size / BEATS_PER_SECOND)
        self.roll_calls = 0
        self.has_failed = False
        self._last: Position | None = None
        self._warn_at = self._moved_at = 0.0
        self.waiting: Waiting | None = None
        self._seen_late: Position | None = None
        # Why this rank must stop, once that is known.
        self.verdict: str | None = None
        self._lifeline, self._hearing = Lifeline(self._hear), threading.Lock()
        self._stopped = threading.Event()
        self._watched_thread = threading.get_ident()
        self._thread = threading.Thread(target=self._watch, name="hsdp-watchdog", daemon=True)

    def start(self) -> None:
        """On all ranks at once."""
        self.beat()
        # The ranks meet in there, so from here on every rank's beat can be read without waiting.
        self._lifeline.connect(self._world, self._store, self._timeout)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._lifeline.leave()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_SHORTEST_PACE)  # Python may abort if it exits during a call to the store.

    def beat(self) -> str | None:
        """Say where this rank is, and return the verdict if there is one."""
        position = self._position()
        mine = Beat(position, self.roll_calls, time.monotonic(), self.has_failed, self._is_blocked())
        self._store.set(f"beat/{self._world.rank}", json.dumps(mine))
        if self._store.check([VERDICT]):
            return self._store.get(VERDICT).decode()
        if position != self._last:
            self._last, self._moved_at = position, time.monotonic()
            self._warn_at = self._moved_at + self._patience
        elif time.monotonic() > self._moved_at + _STILL_FOR and (missed := self._missed_meeting(position)):
            return self._store.compare_set(VERDICT, "", missed).decode()
        elif time.monotonic() > self._warn_at:
            self._warn_at = float("inf")
            self._warn_of_stall(position)
        return None

    def _is_blocked(self) -> bool:
        """It decides only how long a failed rank waits, so it may miss a wait, such as one for the device."""
        return module_running_in(self._watched_thread) in _BLOCKING_MODULES

    def _missed_meeting(self, position: Position) -> str | None:
        """A rank that waits at a meeting says so in the store, where one that has gone past it finds that.

        The latter may be stuck in a collective of the user's, which the former will never join.
        """
        meetings, alone, _ = position
        if mine := self.waiting:
            if self.is_first_at(f"meeting {mine.number} after {mine.replica_barriers}"):
                line = json.dumps([self._world.rank, mine]) + "\n"
                self._store.append(f"meeting {mine.number}", line)  # type: ignore[attr-defined]
        elif alone and self._store.check([key := f"meeting {meetings + 1}"]):
            for rank, fields in map(json.loads, self._store.get(key).splitlines()):
                if (theirs := Waiting(*fields)).replica_barriers < alone:
                    return f"The ranks are at different points (rank {rank}: {theirs.name}; rank {self._world.rank} has gone past that). {theirs.advice}"
        return None

    def beats(self) -> list[Beat]:
        """Every rank's latest. It is a large request, so only one rank at a time should make it."""
        keys = [f"beat/{rank}" for rank in range(self._world.size)]
        return [Beat(*json.loads(text)) for text in self._store.multi_get(keys)]

    def is_first_at(self, event: str) -> bool:
        """True on one of the ranks that ask."""
        return self._store.add(event, 1) == 1

    def _watch(self) -> None:
        verdict, pause = None, self.pace * (self._world.rank + 1) / self._world.size  # The ranks take turns.
        while verdict is None and not self._stopped.wait(pause):
            pause = self.pace
            try:
                with (
                    if_longer_than(self._patience, self._note_silence),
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

    def _hear(self, verdict: str, is_own: bool) -> None:
        self.announce(verdict)
        if is_own:  # For ranks that already wait for a verdict there, or that lie beyond a frozen one.
            with suppress(RuntimeError):
                self._store.compare_set(VERDICT, "", verdict)

    def announce(self, verdict: str) -> None:
        """Pass the first verdict on, and start this rank's clock."""
        with self._hearing:
            if self.verdict is not None or self._stopped.is_set():
                return
            self.verdict = verdict
        # At once, since torch may abort this process as soon as NCCL notices that a rank has gone.
        say(f"Rank {self._world.rank} must stop. {verdict}")
        self._lifeline.tell(verdict)
        if self._exit_delay is not None:
            in_background(self._exit_if_stuck)

    def _exit_if_stuck(self) -> None:
        if not self._stopped.wait(self._exit_delay):
            say(f"Rank {self._world.rank} is stuck, and exits. {self.verdict}")
            os._exit(1)

    def _wait_for_standstill(self) -> None:
        """If torchrun ran the store, the ranks may be training on without it."""
        last = self._seen_late
        while (position := self._position()) != last and not self._stopped.wait(self._timeout):
            last = position

    def _warn_of_stall(self, position: Position) -> None:
        """One rank at each position looks at the others, and the first of those that is ahead speaks for all."""
        if self.is_first_at(f"stall at {position}"):
            beats = self.beats()
            behind = furthest_behind(beats, range(self._world.size))
            if self._world.rank not in behind and self.is_first_at(f"stall behind {beats[behind[0]].position}"):
                say(
                    f"The run has stood still for {self._patience:.0f} seconds and will soon reach `timeout`. Furthest behind: {name_ranks(behind)}."
                )

    def _note_silence(self) -> None:
        """Without the store the ranks cannot choose a speaker. The last is the least likely to share its node."""
        self._seen_late = self._position()
        if self._world.rank == self._world.size - 1 and not self._stopped.is_set():
            say(f"{FROZEN} It has been silent for {self._patience:.0f} seconds, and will soon reach `timeout`.")


def furthest_behind(beats: list[Beat], ranks: Iterable[int]) -> list[int]:
    positions = {rank: beats[rank].position for rank in ranks}
    least = min(positions.values())
    return [rank for rank, position in positions.items() if position == least]
