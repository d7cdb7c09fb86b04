"""Timing stretches of work on the device without making the host wait for it."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

# The host's clock, or an event on the device.
_Mark = float | torch.Event


class Stopwatch:
    """Does nothing until ``enabled``. On an accelerator a mark is an event on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False
        self._device = device
        self._started: _Mark | None = None
        self._laps: list[tuple[_Mark, _Mark]] = []

    def _mark(self) -> _Mark:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.get_device_module(self._device).Event(enable_timing=True)
        event.record()
        return event

    def start(self) -> None:
        self._started = self._mark() if self.enabled else None

    def stop(self) -> None:
        if self._started is not None:
            self._laps.append((self._started, self._mark()))
            self._started = None

    def running(self) -> AbstractContextManager[None]:
        return self._lap() if self.enabled else nullcontext()

    @contextmanager
    def _lap(self) -> Iterator[None]:
        outermost = self._started is None
        if outermost:
            self.start()
        yield
        if outermost:
            self.stop()

    def take(self) -> float:
        """Seconds since the last call in which any lap ran. This one does wait for the device."""
        laps = self._laps
        self._laps = []
        if not laps:
            return 0.0
        if self._device.type != "cpu":
            torch.get_device_module(self._device).synchronize(self._device)
        origin = laps[0][0]
        return covered([(_seconds(origin, start), _seconds(origin, end)) for start, end in laps])


def _seconds(start: _Mark, end: _Mark) -> float:
    if isinstance(start, float) and isinstance(end, float):
        return end - start
    assert not isinstance(start, float) and not isinstance(end, float)
    return start.elapsed_time(end) / 1000


def covered(laps: list[tuple[float, float]]) -> float:
    """The length of the laps' union. On an accelerator, one unit's exchange is queued while the last still runs."""
    total = 0.0
    reached = float("-inf")
    for start, end in sorted(laps):
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total
