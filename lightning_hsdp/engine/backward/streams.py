"""Keeping our work in a backward in order with user code that ran its forward on another stream.

Autograd runs each node on the stream of its forward. Our own nodes lie on the host, and so run on the caller's.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from lightning_hsdp._torch.autograd import Actions
from lightning_hsdp.engine.unit_uses import UnitUse


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


@contextmanager
def joined(device: torch.device, streams: Iterable[torch.Stream | None]) -> Iterator[None]:
    """Run the block after all that is queued on ``streams``, and before whatever they are given next."""
    current = current_stream(device)
    others = [stream for stream in streams if stream is not None and stream != current]
    for stream in others:
        current.wait_stream(stream)  # type: ignore[union-attr]
    yield
    for stream in others:
        stream.wait_stream(current)  # type: ignore[arg-type]


def joining_forward_streams(actions: Actions, uses: list[UnitUse], device: torch.device) -> Actions:
    """If all units were called on the current stream, which is usual, this changes nothing."""
    others = {use.stream for use in uses} - {None, current_stream(device)}
    return [(number, joined(device, others)(action)) for number, action in actions] if others else actions
