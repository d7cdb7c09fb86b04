"""Ending every rank promptly, and with the cause, when only some of them fail.

A failing rank writes its error to the job's store, which works when no collective does. The first to do so waits a
moment for the others. If all fail at the same point, the groups stay usable, for a last checkpoint for instance. If not,
it gives a verdict, and each failing rank closes its connections, so that ranks waiting for it over gloo raise. A rank
that is stuck elsewhere, as in NCCL, is ended by its watchdog.
"""

import atexit
import faulthandler
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_hsdp import _compat
from lightning_hsdp.guards.watchdog import TOGETHER, VERDICT, Position, Watchdog
from lightning_hsdp.mesh import all_groups
from lightning_hsdp.ranks import Ranks, name_ranks

# Seconds that the first failing rank waits for the others to fail too, and that a stuck rank then has left.
_TOGETHER_WITHIN = 5.0
_GRACE = 15.0


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


class Failures:
    def __init__(
        self,
        world: Ranks,
        position: Callable[[], Position],
        collectives_begun: Callable[[], dict[str, int | None]],
        timeout: timedelta | None,
    ) -> None:
        self._world, self._position, self._collectives_begun = world, position, collectives_begun
        self._timeout = timeout.total_seconds() if timeout else float("inf")
        # The store outlives a run, and under torchrun a restart.
        self._store: Any = dist.PrefixStore(f"hsdp/{world.first(uuid.uuid4().hex)}", _compat.default_store())
        self.watchdog = Watchdog(world, self._store, position, self._timeout, _GRACE)
        # None until this rank fails. Then whether all ranks are at one point, and else the reason why not.
        self._together: bool | None = True if world.size == 1 else None
        self._verdict, self._is_first = "", False
        self._roll_calls = 0

    def _sign(self, register: str) -> None:
        self._store.append(register, f"{self._world.rank} ")

    def _absent(self, register: str, seconds: float) -> list[int]:
        """The ranks that have not signed in time."""

        def missing() -> set[int]:
            return set(range(self._world.size)) - set(map(int, self._store.get(register).split()))

        _until(lambda: not missing(), seconds)
        return sorted(missing())

    def roll_call(self, seconds: float) -> list[int]:
        """The ranks that will not get here. For places where the others may be stuck in a collective.

        A rank that is alive and has not gone past this point is only late, and gets the whole timeout.
        """
        self._roll_calls += 1
        self._sign(register := f"roll call {self._roll_calls}")
        deadline, before = time.monotonic() + self._timeout, None
        while (absent := self._absent(register, seconds)) and time.monotonic() < deadline:
            beats = self.watchdog.beats()
            if any(beats[rank][0] > self._position() or (before and beats[rank] == before[rank]) for rank in absent):
                return self._absent(register, 0)  # One that has just come may have gone on since.
            before = beats
        return absent

    def expect(self) -> None:
        """All ranks have agreed to raise here, so it does not matter how long each takes over it."""
        self._together = True

    def failed_together(self, error: BaseException | None) -> bool:
        """Report this rank's error, and say whether all ranks are at the same point and can still talk."""
        if self._together is None:
            try:
                self._verdict = self._report(error)
            except RuntimeError:
                self._verdict = "Contact with the job's store was lost: rank 0 or its node has died or left."
            self._together = not self._verdict
        return self._together

    def _report(self, error: BaseException | None) -> str:
        store, mine = self._store, f"Rank {self._world.rank} failed first, with {type(error).__name__}: {error}"
        self._is_first = store.compare_set("first", "", mine).decode() == mine
        # Ranks in one unit may still differ by a collective, such as a prefetch that only some had the memory to begin.
        for name, count in {"position": self._position(), **self._collectives_begun()}.items():
            if store.compare_set(f"count/{name}", "", str(count)).decode() != str(count):
                store.set("apart", "")
        self._sign("failed")
        if self._is_first:
            before = self.watchdog.beats()
            if (absent := self._absent("failed", _TOGETHER_WITHIN)) and is_from_a_collective(error):
                mine = f"{self._blame(absent, self.watchdog.silent_since(before))} {mine}"
            store.compare_set(VERDICT, "", mine if absent or store.check(["apart"]) else TOGETHER)
        elif not _until(lambda: store.check([VERDICT]), 2 * _TOGETHER_WITHIN):  # The first may have died since.
            store.compare_set(VERDICT, "", store.get("first").decode())
        return "" if (verdict := store.get(VERDICT).decode()) == TOGETHER else verdict

    def _blame(self, absent: list[int], silent: set[int]) -> str:
        """Of the ranks that have not failed, most only wait for another."""
        if dead := silent.intersection(absent):
            return f"Contact with {name_ranks(dead)} was lost: it was killed, crashed, froze or left."
        return f"A collective timed out because {name_ranks(self.watchdog.furthest_behind(absent))} did not take part."

    def spread(self, error: BaseException) -> None:
        """Release the other ranks, and add the first cause to this rank's error."""
        if self._world.size == 1:
            return
        if not self.failed_together(error):
            if not self._verdict.startswith(f"Rank {self._world.rank} ") and isinstance(error, RuntimeError):
                error.args = (f"{self._verdict}\nOn rank {self._world.rank}, that led to: {error}",)
            if self._is_first:  # Now, since a launcher or the watchdog may end this rank before Python prints it.
                traceback.print_exception(error)
            for group in all_groups():
                _disconnect(group)
            # At exit, NCCL waits for kernels that the other ranks will never match. This timer needs no GIL.
            atexit.register(faulthandler.dump_traceback_later, 2 * _GRACE, exit=True, file=2)
        with suppress(RuntimeError):
            # Leaving now could take the store away, or make the launcher kill ranks before they have said why.
            self._sign("done")
            self._absent("done", _TOGETHER_WITHIN)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def is_from_a_collective(error: BaseException | None) -> bool:
    """Gloo raises plain RuntimeErrors, which name its source file."""
    return any(isinstance(cause, dist.DistError) or "gloo/transport" in str(cause) for cause in _causes(error))


def _disconnect(group: dist.ProcessGroup) -> None:
    """Close this rank's gloo connections, so that ranks that wait for it fail at once.

    Gloo has no call for that, but it closes all of a group's connections when a receive times out.
    """
    if "cpu:gloo" not in dist.get_backend_config(group):
        return
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            Ranks(group).receive(torch.empty(1), peer, tag=1).wait(timedelta(milliseconds=1))
