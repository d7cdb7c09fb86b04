"""A thread on each rank that says how far the rank has got, and ends it if it is stuck after another has failed."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from lightning_hsdp.ranks import Ranks, name_ranks

# The key under which a failure is announced, and its value if no rank needs ending.
VERDICT, TOGETHER = "verdict", "together"
# Counts of collective calls begun, which are equal on ranks that are at the same point.
Position = list[int]

_BEAT = 0.5
# NCCL's timeout aborts a rank that waits, without naming the one waited for. This share of it is when we do.
_WARN_AT = 0.8


class Watchdog:
    def __init__(
        self, world: Ranks, store: Any, position: Callable[[], Position], timeout: float, grace: float
    ) -> None:
        self._world, self._position, self._grace = world, position, grace
        self._patience = _WARN_AT * timeout
        self._stopped = threading.Event()
        if world.size > 1:
            # A connection of its own: NCCL's start-up blocks the shared one while it waits for a rank.
            self._store = store.clone()
            self._beat()
            world.maximum([0])  # From here on, every rank's beat can be read without waiting.
            threading.Thread(target=self._watch, name="hsdp-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> Position:
        position = self._position()
        self._store.set(f"beat/{self._world.rank}", json.dumps([position, time.monotonic()]))
        return position

    def beats(self) -> list[tuple[Position, float]]:
        """Each rank's position, and when by its own clock it last gave it."""
        return list(map(json.loads, self._store.multi_get([f"beat/{rank}" for rank in range(self._world.size)])))

    def silent_since(self, earlier: list[tuple[Position, float]]) -> set[int]:
        return {rank for rank, beat in enumerate(self.beats()) if beat == earlier[rank]}

    def furthest_behind(self, ranks: Iterable[int]) -> list[int]:
        beats = self.beats()
        positions = {rank: beats[rank][0] for rank in ranks}
        least = min(positions.values())
        return [rank for rank, position in positions.items() if position == least]

    def _watch(self) -> None:
        last, warn_at = None, 0.0
        with suppress(RuntimeError):  # The store is gone, with the rank that ran it. The launcher ends the rest.
            while not self._store.check([VERDICT]):
                if self._stopped.wait(_BEAT):
                    return
                if (position := self._beat()) != last:
                    last, warn_at = position, time.monotonic() + self._patience
                elif time.monotonic() > warn_at:
                    warn_at = float("inf")
                    self._warn()
            verdict = self._store.get(VERDICT).decode()
            if verdict != TOGETHER and not self._stopped.wait(self._grace):
                print(f"Rank {self._world.rank} is stuck, and exits. {verdict}", file=sys.stderr, flush=True)
                os._exit(1)

    def _warn(self) -> None:
        """The first rank that is ahead speaks for all."""
        everyone = range(self._world.size)
        behind = self.furthest_behind(everyone)
        if self._world.rank == min(set(everyone) - set(behind), default=None):
            print(
                f"The run has stood still for {self._patience:.0f} seconds and will soon reach `timeout`. Furthest behind: {name_ranks(behind)}.",
                file=sys.stderr,
                flush=True,
            )
