"""Keeping code that uses shards in order with the device's copies of them.

On an accelerator, FSDP2 gathers shards on streams of its own, offloaded shards and gradients are copied to and from the
host without anyone waiting, and a background save downloads shards while training goes on. Code that then edits a
shard, or reads a gradient, would race with those copies. Waiting for each would lose their overlap, so the wait is put
off until something reaches for the memory of a sharded tensor, which in an ordinary forward nothing does.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from weakref import WeakMethod

import torch

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import local, watch_local_shards
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.support.patches import Patches


class PendingWaits:
    """What must run before a sharded tensor is next used. It is for the process, since a tensor does not know its model."""

    def __init__(self) -> None:
        # An ordered set.
        self.due: dict[Callable[[], None], None] = {}

    def run(self) -> None:
        while self.due:
            callback, _ = self.due.popitem()
            callback()


@runtime.shared
def pending_waits(patches: Patches) -> PendingWaits:
    waits = PendingWaits()
    watch_local_shards(waits.run, patches)
    return waits


def before_next_use(callback: Callable[[], None]) -> None:
    """Call ``callback`` once, before any code other than a gather next reads or writes a sharded tensor."""
    if pending_waits.current is None:  # No model is sharded on an accelerator, so nothing would notice a use.
        callback()
    else:
        pending_waits.current.due[callback] = None


class StreamOrdering:
    """Orders other code with one model's gathers and reductions. On CPU, only a prefetch needs that."""

    def __init__(self, units: list[Unit], device: torch.device, forward_prefetch: bool, patches: Patches) -> None:
        self._root = units[0]
        self._device = device
        self._is_active = device.type != "cpu" or forward_prefetch
        self._waits = pending_waits.keep_for(patches) if self._is_active else PendingWaits()
        self._prefetched = units if forward_prefetch else []
        self.offloaded = {u for u in units if device.type != "cpu" and u.params and local(u.params[0].shard).is_cpu}
        # Units whose gather had already begun when some shard was used, and so may have missed an edit.
        self.maybe_stale: set[Unit] = set()
        self._used_since_gather = False
        # The process-wide list must not keep a model alive that the user has dropped.
        self._on_next_use = partial(_call_if_alive, WeakMethod(self._on_use))

    def _on_use(self) -> None:
        self._used_since_gather = True
        self.maybe_stale.update(unit for unit in self._prefetched if unit.wait_for_prefetch())
        if self.offloaded:
            torch.get_device_module(self._device).synchronize(self._device)

    def gathering(self) -> AbstractContextManager[None]:
        """Around an all-gather, which only reads the shards, and so may run beside any other copy."""
        return self._gathering() if self._is_active else nullcontext()

    @contextmanager
    def _gathering(self) -> Iterator[None]:
        if self._used_since_gather:
            self._used_since_gather = False
            self._root.gather_after_current_stream()
        due = self._waits.due
        put_off = dict(due)
        due.clear()
        try:
            yield
        finally:
            due.update(put_off)
            due[self._on_next_use] = None

    def reducing(self, unit: Unit) -> AbstractContextManager[None]:
        """Around a unit's reduction, which orders its own use of the gradients by streams."""
        return self._reducing(unit) if self._is_active else nullcontext()

    @contextmanager
    def _reducing(self, unit: Unit) -> Iterator[None]:
        self._waits.due.pop(self._on_next_use, None)
        try:
            yield
        finally:
            if unit in self.offloaded:  # One wait in `_on_use` takes the place of one for each parameter.
                unit.drop_download_waits()
            self._waits.due[self._on_next_use] = None

    def finish(self) -> None:
        """At the end of a run."""
        self._waits.run()


def _call_if_alive(method: WeakMethod[Callable[[], None]]) -> None:
    if (bound := method()) is not None:
        bound()
