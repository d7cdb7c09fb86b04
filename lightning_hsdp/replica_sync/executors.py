"""Where exchanges run while training goes on. Models share an executor, so that all ranks launch them in one order."""

import atexit
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.background import fulfil
from lightning_hsdp.support.patches import Patches

T = TypeVar("T")


class ThreadExecutor:
    """Runs exchanges beside backward on the CPU. Gloo's collectives block their caller, so they need a thread."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "hsdp-replica-sync")
        self._running: list[Future[object]] = []

    def run(self, work: Callable[[], object], ready: torch.Event | None) -> None:
        self._running.append(self._pool.submit(work))

    def join(self) -> None:
        running = self._running
        self._running = []
        for future in running:
            future.result()


class StreamExecutor:
    """Runs exchanges beside backward on an accelerator. NCCL's collectives block only the current stream."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)

    def run(self, work: Callable[[], object], ready: torch.Event | None) -> None:
        self._stream.wait_stream(self._module.current_stream())
        if ready is not None:
            self._stream.wait_event(ready)
        with self._module.stream(self._stream):
            work()

    def join(self) -> None:
        self._module.current_stream().wait_stream(self._stream)


class RoundExecutor:
    """Runs exchanges beside many steps, over a gloo group that nothing else uses. They may touch nothing on a device.

    Unlike a `ThreadPoolExecutor`, it does not keep a process that has failed or been signalled from ending.
    """

    def __init__(self, ranks: HostGroup) -> None:
        assert ranks.group is not None
        self._ranks = ranks
        self.group: dist.ProcessGroup = ranks.group
        self._queue: queue.Queue[Callable[[], None]] = queue.Queue()
        # The exit hook exists only while an exchange is in flight. The lock keeps it in step with the queue.
        self._exit_hook = Patches()
        self._lock = threading.Lock()
        threading.Thread(target=self._work, name="hsdp-rounds", daemon=True).start()

    def run(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if not self._queue.unfinished_tasks:
                atexit.register(self._abort)
                self._exit_hook.undo_with("atexit.abort_round", atexit.unregister, self._abort)
            self._queue.put(partial(fulfil, future, work))
        return future

    def join(self) -> None:
        self._queue.join()

    def _work(self) -> None:
        while True:
            self._queue.get()()
            with self._lock:
                if self._queue.unfinished_tasks == 1:
                    self._exit_hook.close()
                self._queue.task_done()

    def _abort(self) -> None:
        """Makes an exchange in flight fail, since Python may crash if it exits while a thread is inside torch."""
        if self._queue.unfinished_tasks:
            self._ranks.disconnect(self._ranks.neighbors)
            self.join()
