"""Training runs that take turns step by step, so that a machine whose speed drifts slows them all alike."""

import queue
import threading
import time

import torch
import torch.distributed as dist

from benchmarks import network

# Steps that are not timed. In its first three, HSDPStrategy makes checks that it then drops.
WARM_UP = 3


class Run:
    """Calls ``train(after_step)`` on a thread of its own, which moves only while the caller waits for it."""

    def __init__(self, device, train):
        self._device = torch.get_device_module(device)
        self._asked, self._answers = queue.SimpleQueue(), queue.SimpleQueue()
        self.seconds, self.bytes = [], []
        threading.Thread(target=self._main, args=(train, self._device.current_device()), daemon=True).start()
        for _ in range(WARM_UP):
            self.advance()

    def _main(self, train, index):
        try:
            self._device.set_device(index)
            self._asked.get()
            train(self._after_step)
            self._answers.put(None)
        except BaseException as error:
            self._answers.put(error)

    def _after_step(self):
        self._answers.put(None)
        self._asked.get()

    def advance(self):
        """To the end of the next step, or after the last one to the end of the run."""
        self._asked.put(None)
        if (error := self._answers.get()) is not None:
            raise error

    def _settle(self):
        self._device.synchronize()
        dist.barrier()
        return time.perf_counter(), network.bytes_sent() or 0

    def measure(self, steps):
        """Time some steps, until the slowest rank has finished them."""
        start, sent_before = self._settle()
        for _ in range(steps):
            self.advance()
        end, sent = self._settle()
        self.seconds += [(end - start) / steps] * steps
        self.bytes += [(sent - sent_before) / steps] * steps
