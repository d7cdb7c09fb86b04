"""Where exchanges run while training goes on. Models share a executor, so that all ranks launch them in one order."""

import atexit
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.background import fulfil

T = TypeVar("T")


class ThreadExecutor:
    """Beside backward on the CPU. Gloo's collectives block their caller, so they run on a thread of their own."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "hsdp-replica-sync")
        self._running: list[Future[object]] = []

    def run(self, work: Callable[[], object], ready: Any) -> None:
        self._running.append(self._pool.submit(work))

    def join(self) -> None:
        running, self._running = self._running, []
        for future in running:
            future.result()


class StreamExecutor:
    """Beside backward on an accelerator. NCCL's collectives block only the current stream, and not their caller."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)

    def run(self, work: Callable[[], object], ready: Any) -> None:
        self._stream.wait_stream(self._module.current_stream())
        if ready is not None:
            self._stream.wait_event(ready)
        with self._module.stream(self._stream):
            work()

    def join(self) -> None:
        self._module.current_stream().wait_stream(self._stream)


class RoundExecutor:
    """Beside many steps, over a gloo group that nothing else uses. The work may touch nothing on a device.

    Unlike an executor, it does not keep a process that has failed or been signalled from ending.
    """

    def __init__(self, ranks: HostGroup) -> None:
        self._ranks = ranks
        self.group: Any = ranks.group
        self._queue: queue.Queue[tuple[Future[Any], Callable[[], Any]]] = queue.Queue()
        threading.Thread(target=self._serve, name="hsdp-rounds", daemon=True).start()
        atexit.register(self._abandon)

    def run(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, work))
        return future

    def join(self) -> None:
        self._queue.join()

    def _serve(self) -> None:
        while True:
            fulfil(*self._queue.get())
            self._queue.task_done()

    def _abandon(self) -> None:
        """Python may abort if it exits while a thread is inside torch."""
        if self._queue.unfinished_tasks:
            self._ranks.disconnect(self._ranks.neighbors)
            self.join()
