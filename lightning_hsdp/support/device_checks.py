"""Checks that run on the device. Each is read once the device has got there, so the host never waits."""

from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor

Message = Callable[[list[bool]], str]


class DeviceChecks:
    def __init__(self, device: torch.device, error: type[RuntimeError]) -> None:
        self._device = device
        self._error = error
        self._unread: deque[tuple[Tensor, torch.Event | None, Message]] = deque()

    def add(self, flags: Tensor, message: Message, at_once: bool) -> None:
        """It is an error if any of the ``flags`` is set."""
        event = None
        if not flags.is_cpu:
            flags = torch.empty_like(flags, device="cpu").pin_memory().copy_(flags, non_blocking=True)
            (event := torch.get_device_module(self._device).Event()).record()
        self._unread.append((flags, event, message))
        self.read(wait=at_once)

    def clear(self) -> None:
        self._unread.clear()

    def read(self, wait: bool) -> None:
        while self._unread and ((event := self._unread[0][1]) is None or wait or event.query()):
            if event is not None and wait:
                event.synchronize()
            flags, _, message = self._unread.popleft()
            if flags.any():
                raise self._error(message(flags.tolist()))
