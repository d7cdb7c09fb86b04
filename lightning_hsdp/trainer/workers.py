"""Keeping data loader workers alive through a SIGTERM, so that their rank can reach the end of its step.

torchrun and SLURM signal all of a job's processes. A worker that dies makes torch raise at whatever line the rank is on.
"""

import atexit
import os
import signal
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakSet

from torch.utils.data import DataLoader

from lightning_hsdp.support.patches import Patches
from lightning_hsdp.trainer import internals


@dataclass
class _WorkerInit:
    """A ``worker_init_fn``. SIGTERM is also how Python ends workers at exit, so it is ignored only during the run."""

    users_function: Callable[[int], None] | None
    # A file that is removed when the run ends.
    marker: str

    def __call__(self, worker: int) -> None:
        if os.path.exists(self.marker):
            signal.signal(signal.SIGTERM, self._on_sigterm)
        if self.users_function is not None:
            self.users_function(worker)

    def _on_sigterm(self, *_: object) -> None:
        if not os.path.exists(self.marker):
            os._exit(0)


class WorkerShield:
    """Gives a run's loaders a `_WorkerInit`, and takes it away again. It does not keep the loaders alive."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._marker: str | None = None
        self._loaders: WeakSet[DataLoader] = WeakSet()
        self._patches = Patches()

    def shield(self, loader: object) -> None:
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return
        if isinstance(loader.worker_init_fn, _WorkerInit):
            return
        if self._marker is None:
            self._marker = self._start()
        internals.add_worker_seeding(loader, self._rank)  # Lightning adds it only to a loader without a function.
        loader.worker_init_fn = _WorkerInit(loader.worker_init_fn, self._marker)
        self._loaders.add(loader)

    def close(self) -> None:
        self._patches.close()
        self._marker = None

    def _start(self) -> str:
        """Make the marker file, and return its path."""
        descriptor, marker = tempfile.mkstemp(prefix="hsdp-running-")
        os.close(descriptor)
        self._patches.callback(Path(marker).unlink, missing_ok=True)
        atexit.register(self.close)
        self._patches.undo_with("atexit.WorkerShield.close", atexit.unregister, self.close)
        self._patches.undo_with("DataLoader.worker_init_fn", self._restore_loaders)
        return marker

    def _restore_loaders(self) -> None:
        for loader in self._loaders:
            if isinstance(loader.worker_init_fn, _WorkerInit):
                loader.worker_init_fn = loader.worker_init_fn.users_function
        self._loaders.clear()
