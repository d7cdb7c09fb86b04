"""Keeping code that uses shards in order with the device's copies of them.

On an accelerator, FSDP2 gathers shards on streams of its own, offloaded shards and gradients cross to and from the
host without anyone waiting, and a background save downloads shards while training goes on. Code that then edits a
shard, or reads a gradient, would race with those copies. Waiting for each would lose their overlap, so the wait is put
off until something reaches for the memory of a sharded tensor, which in an ordinary forward nothing does.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from lightning_hsdp._torch.dtensor import local, watch_parts
from lightning_hsdp._torch.fsdp2.unit import Unit

# An ordered set. It is for the whole process, because a tensor does not know which model it belongs to.
_due: dict[Callable[[], None], None] = {}


def _run_due() -> None:
    while _due:
        _due.popitem()[0]()


def before_next_use(callback: Callable[[], None]) -> None:
    """Call ``callback`` once, before any code other than a gather next reads or writes a sharded tensor."""
    watch_parts(_run_due)
    _due[callback] = None


class Ordering:
    """Orders other code with one model's gathers and reductions. On CPU, only a prefetch needs that."""

    def __init__(self, units: list[Unit], device: torch.device, forward_prefetch: bool) -> None:
        self._root, self._device = units[0], device
        self._active = device.type != "cpu" or forward_prefetch
        self._prefetched = units if forward_prefetch else []
        self.offloaded = {u for u in units if device.type != "cpu" and u.params and local(u.params[0].shard).is_cpu}
        # Units whose gather had already begun when some shard was used, and so may have missed an edit.
        self.maybe_stale: set[Unit] = set()
        self._used_since_gather = False
        for unit in units if self._active else ():
            unit.around_gather(self._gather)

    def _on_use(self) -> None:
        self._used_since_gather = True
        self.maybe_stale.update(unit for unit in self._prefetched if unit.wait_for_prefetch())
        if self.offloaded:
            torch.get_device_module(self._device).synchronize(self._device)

    def _gather(self, gather: Callable[[], None]) -> None:
        if self._used_since_gather:
            self._used_since_gather = False
            self._root.gather_after_current_stream()
        waiting = dict(_due)  # A gather only reads, and so may run beside any other copy.
        _due.clear()
        try:
            gather()
        finally:
            _due.update(waiting)
            before_next_use(self._on_use)

    def reducing(self, unit: Unit) -> AbstractContextManager[None]:
        """Around a unit's reduction, which orders its own use of the gradients by streams."""
        return self._reducing(unit) if self._active else nullcontext()

    @contextmanager
    def _reducing(self, unit: Unit) -> Iterator[None]:
        _due.pop(self._on_use, None)
        try:
            yield
        finally:
            if unit in self.offloaded:  # One wait in `_on_use` takes the place of one for each parameter.
                unit.drop_download_waits()
            before_next_use(self._on_use)

    def finish(self) -> None:
        """At the end of a run, so that nothing here keeps the model alive."""
        _run_due()
