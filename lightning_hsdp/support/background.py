"""Waiting, with a limit, for calls that have none of their own."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    try:
        result = work()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def in_background(work: Callable[[], object]) -> Future[Any]:
    """Unlike an executor's thread, this one does not keep the process from ending if ``work`` never returns."""
    future: Future[Any] = Future()
    threading.Thread(target=fulfil, args=(future, work), name="hsdp-background", daemon=True).start()
    return future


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
