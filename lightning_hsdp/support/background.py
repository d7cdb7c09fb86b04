"""Waiting, with a limit, for calls that have none of their own."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    try:
        result = work()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def in_background(work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the process from ending if ``work`` never returns."""
    future: Future[T] = Future()
    threading.Thread(target=fulfil, args=(future, work), name="hsdp-background", daemon=True).start()
    return future


def module_running_in(thread: int) -> str | None:
    """The name of the module whose code that thread is in."""
    # Before Python 3.12, a collection can start while the list of threads is locked, and then deadlock the interpreter.
    must_pause = sys.version_info < (3, 12) and gc.isenabled()
    if must_pause:
        gc.disable()
    try:
        frame = sys._current_frames().get(thread)
    finally:
        if must_pause:
            gc.enable()
    return frame.f_globals.get("__name__") if frame else None


@contextmanager
def if_longer_than(seconds: float, act: Callable[[], object]) -> Iterator[None]:
    """Call ``act`` on another thread if the block is still running after that time."""
    timer = threading.Timer(seconds, act)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Alarm:
    """`if_longer_than` for a block that runs very often, since it starts a thread only once in that time."""

    def __init__(self) -> None:
        # For the block that is running: when it is late, and what to do then.
        self._due: tuple[float, Callable[[], object]] | None = None
        self._watching: Future[None] | None = None

    @contextmanager
    def if_longer_than(self, seconds: float, act: Callable[[], object]) -> Iterator[None]:
        self._due = time.monotonic() + seconds, act
        if self._watching is None or self._watching.done():
            self._watching = in_background(self._watch)
        try:
            yield
        finally:
            self._due = None

    def _watch(self) -> None:
        while due := self._due:
            time.sleep(max(due[0] - time.monotonic(), 0))
            if self._due is due:
                due[1]()
                return
