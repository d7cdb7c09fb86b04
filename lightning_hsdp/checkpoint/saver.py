"""Running saves, links and removals in the order that they were asked for, at once or in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from lightning_hsdp.checkpoint.format import full_writer, sharded_writer
from lightning_hsdp.checkpoint.format.snapshot import Snapshot, take_snapshot
from lightning_hsdp.checkpoint.plugin import NO_PLUGIN, CheckpointPlugin
from lightning_hsdp.checkpoint.staging import HostBuffers
from lightning_hsdp.checkpoint.storage import commit
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup


class Saver:
    """Every rank makes the same calls. ``world`` belongs to the calling thread and ``writers`` to the saves."""

    def __init__(
        self,
        world: HostGroup,
        writers: HostGroup,
        device: torch.device | None = None,
        serving: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """``serving`` lets one rank gather the shards that it finds inside an object, such as a module."""
        self._serving = serving
        self._world, self._writers = world, writers
        self._pool = ThreadPoolExecutor(1, "hsdp-checkpoint")
        self._buffers = HostBuffers(device or torch.device("cpu"))
        # What is queued: the job, its path, and whether the path will exist after it.
        self._queue: list[tuple[Future[None], Location, bool]] = []
        self._error: BaseException | None = None
        self._latest: Location | None = None
        self._latest_step: object = None

    def save(
        self,
        checkpoint: dict[str, Any],
        path: str,
        is_sharded: bool,
        background: bool,
        plugin: CheckpointPlugin = NO_PLUGIN,
    ) -> None:
        target, step = Location.of(path), checkpoint.get("global_step")

        def fix() -> Snapshot:
            with self._serving():
                return take_snapshot(checkpoint, self._world.rank, spread=is_sharded)

        snapshot = self._world.together(fix)
        wait_for_copy = None
        if background:
            again = step == self._latest_step and self.busy
            wait_for_copy = self._world.together(lambda: self._buffers.hold(snapshot, again, self.drain))

        def write() -> None:
            if wait_for_copy is not None:
                self._writers.together(wait_for_copy)
            self._writers.on_first(lambda: commit.drop_unfinished_uploads(target))
            if is_sharded:
                sharded_writer.save(snapshot, target, self._writers)
            else:
                full_writer.save(snapshot, target, self._writers, plugin)

        self._latest, self._latest_step = target, step
        self._submit(write, target, background)

    def link(self, source: str, path: str, background: bool) -> None:
        target = Location.of(path)
        self._submit(
            lambda: self._writers.on_first(lambda: commit.link(Location.of(source), target)), target, background
        )

    def remove(self, path: str, background: bool, plugin: CheckpointPlugin = NO_PLUGIN) -> None:
        target, successor = Location.of(path), self._latest

        def remove() -> None:
            if plugin.remove is None or target.is_dir():
                commit.remove(target, successor)
            else:
                commit.move_links(target, successor)
                plugin.remove(path)

        self._submit(lambda: self._writers.on_first(remove), target, background, exists=False)

    def _submit(self, work: Callable[[], None], target: Location, background: bool, exists: bool = True) -> None:
        if not background:
            self.wait()
            work()
            return

        def job() -> None:
            # After a failed save, a removal would take the only checkpoint that there is.
            if self._error is None:
                try:
                    work()
                except BaseException as error:
                    self._error = error

        self._queue = [entry for entry in self._queue if not entry[0].done()]
        self._queue.append((self._pool.submit(job), target, exists))

    def will_exist(self, path: str) -> bool:
        location = Location.of(path)
        for future, target, exists in reversed(self._queue):
            if target == location and not future.done():
                return exists
        return bool(commit.find(location)) or (location.is_local and location.exists())

    @property
    def busy(self) -> bool:
        return any(not future.done() for future, _, _ in self._queue)

    @property
    def failed(self) -> bool:
        return self._error is not None

    def drain(self) -> None:
        for future, _, _ in self._queue:
            future.result()
        self._queue.clear()

    def wait(self) -> None:
        """Finish what is queued, and raise its error if it had one."""
        self.drain()
        error, self._error = self._error, None
        if error is not None:
            raise error
