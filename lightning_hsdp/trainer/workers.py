"""Keeping data loader workers alive through a SIGTERM, so that their rank can reach the end of its step.

torchrun and SLURM signal all of a job's processes. A worker that dies makes torch raise at whatever line the rank is on.
"""

import atexit
import os
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet

from torch.utils.data import DataLoader

from lightning_hsdp.trainer import internals


@dataclass
class _Start:
    """A ``worker_init_fn``. SIGTERM is also how Python ends workers at exit, so it is ignored only during the run."""

    then: Callable[[int], None] | None
    exists_during_run: str

    def __call__(self, worker: int) -> None:
        if os.path.exists(self.exists_during_run):
            signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.then is not None:
            self.then(worker)

    def _on_sigterm(self, *_: object) -> None:
        if not os.path.exists(self.exists_during_run):
            os._exit(0)


class WorkerShield:
    """Gives a run's loaders such a function, and takes it away again."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._file: str | None = None
        self._loaders: WeakSet[DataLoader] = WeakSet()

    def shield(self, loader: object) -> None:
        if not isinstance(loader, DataLoader) or not loader.num_workers or isinstance(loader.worker_init_fn, _Start):
            return
        if self._file is None:
            descriptor, self._file = tempfile.mkstemp(prefix="hsdp-running-")
            os.close(descriptor)
            atexit.register(self.close)  # Lightning skips teardown if an `on_exception` hook raises.
        internals.add_worker_seeding(loader, self._rank)  # Lightning adds it only to a loader without a function.
        loader.worker_init_fn = _Start(loader.worker_init_fn, self._file)
        self._loaders.add(loader)

    def close(self) -> None:
        for loader in self._loaders:
            if isinstance(loader.worker_init_fn, _Start):
                loader.worker_init_fn = loader.worker_init_fn.then
        self._loaders.clear()
        if self._file is not None:
            atexit.unregister(self.close)
            with suppress(FileNotFoundError):
                os.unlink(self._file)
            self._file = None
