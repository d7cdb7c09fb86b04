"""Ending every rank promptly, and with the cause, when only some of them fail.

A failing rank writes its error to the job's store, which works when no collective does. If all ranks fail together,
the groups stay usable, for a last checkpoint for instance. If not, the rank closes its connections, so that ranks
waiting for it over gloo raise. A rank that is stuck elsewhere, as in NCCL, is ended by its watchdog.
"""

import os
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from lightning_hsdp import _compat
from lightning_hsdp.mesh import all_groups
from lightning_hsdp.ranks import Ranks, disconnect, name_ranks

# Seconds that a failing rank waits for the others to fail too, and that a stuck rank then has left.
_TOGETHER_WITHIN = 5.0
_GRACE = 15.0


def _until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return met


class Failures:
    def __init__(self, world: Ranks) -> None:
        self._world = world
        # The store outlives a run, and under torchrun a restart.
        self._store = dist.PrefixStore(f"hsdp/{world.first(uuid.uuid4().hex)}", _compat.default_store())
        self._stopped = threading.Event()
        self._together: bool | None = None
        self._roll_calls = 0
        if world.size > 1:
            threading.Thread(target=self._watch, name="hsdp-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        with suppress(RuntimeError):  # The store is gone, with the rank that ran it. The launcher ends the rest.
            while not self._store.check(["verdict"]):
                if self._stopped.wait(1.0):
                    return
            verdict = self._store.get("verdict").decode()
            if not self._stopped.wait(_GRACE):
                print(f"Rank {self._world.rank} is stuck, and exits. {verdict}", file=sys.stderr, flush=True)
                os._exit(1)

    def _absent(self, name: str, seconds: float) -> list[int]:
        self._store.set(f"{name}/{self._world.rank}", "")
        keys = [f"{name}/{rank}" for rank in range(self._world.size)]
        if _until(lambda: self._store.check(keys) or self._store.check(["verdict"]), seconds) and self._store.check(
            keys
        ):
            return []
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])]

    def roll_call(self, seconds: float) -> list[int]:
        """The ranks that do not get here in time. For places where the others may be stuck in a collective."""
        self._roll_calls += 1
        return self._absent(f"roll call {self._roll_calls}", seconds)

    def failed_together(self, error: BaseException | None) -> bool:
        """Report this rank's error, and say whether all ranks are at the same point and can still talk."""
        if self._together is None:
            self._together = False
            with suppress(RuntimeError):
                self._together = self._world.size == 1 or self._report(error)
        return self._together

    def _report(self, error: BaseException | None) -> bool:
        first = f"Rank {self._world.rank} failed first, with {type(error).__name__}: {error}"
        first = self._store.compare_set("first", "", first).decode()
        if absent := self._absent("failed", _TOGETHER_WITHIN):
            if "imed out" in first or "imeout" in first:
                first = f"A collective timed out because {name_ranks(absent)} did not take part. {first}"
            self._store.compare_set("verdict", "", first)
        return not self._store.check(["verdict"])

    def spread(self, error: BaseException) -> None:
        """Release the other ranks, and add the first cause to this rank's error."""
        together = self.failed_together(error)
        self.stop()
        if self._world.size == 1:
            return
        with suppress(RuntimeError):
            if not together:
                verdict = self._store.get("verdict").decode()
                if not verdict.startswith(f"Rank {self._world.rank} ") and isinstance(error, RuntimeError):
                    error.args = (f"{verdict}\nOn rank {self._world.rank}, that led to: {error}",)
        if not together:
            for group in all_groups():
                disconnect(group)
        with suppress(RuntimeError):
            # Leaving now could take the store away, or make the launcher kill ranks before they have said why.
            self._store.add("done", 1)
            _until(lambda: self._store.add("done", 0) >= self._world.size, _TOGETHER_WITHIN)
