"""Timing stretches of work on the device without making the host wait for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Does nothing until ``enabled``. On CUDA a mark is an event on the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = False
        self._device = device
        self._started: Any = None
        self._laps: list[tuple[Any, Any]] = []

    def _mark(self) -> Any:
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

    @contextmanager
    def running(self) -> Iterator[None]:
        outermost = self._started is None
        self.start() if outermost else None
        yield
        self.stop() if outermost else None

    def take(self) -> float:
        """Seconds since the last call. This one does wait for the device."""
        laps, self._laps = self._laps, []
        if self._device.type == "cpu":
            return sum(end - start for start, end in laps)
        torch.get_device_module(self._device).synchronize(self._device)
        return sum(start.elapsed_time(end) for start, end in laps) / 1000
