"""Running saves, links and removals in the order that they were asked for, at once or in the background."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

from lightning_hsdp.checkpoint.format import full_writer, sharded_writer
from lightning_hsdp.checkpoint.format.snapshot import Snapshot, take_snapshot
from lightning_hsdp.checkpoint.participants import ONE_PROCESS, Participants
from lightning_hsdp.checkpoint.plugin import NO_PLUGIN, CheckpointPlugin
from lightning_hsdp.checkpoint.staging import HostBuffers
from lightning_hsdp.checkpoint.storage import commit
from lightning_hsdp.checkpoint.storage.location import Location


class _QueuedWork(NamedTuple):
    future: Future[None]
    target: Location
    # Whether the target exists once the work is done.
    leaves_target: bool


class Saver:
    """The queue of one group of participants. All of them make the same calls."""

    def __init__(
        self,
        participants: Participants = ONE_PROCESS,
        device: torch.device | None = None,
        serving: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """``serving`` lets one rank all-gather the shards that it finds inside an object, such as a module."""
        self._participants = participants
        self._ranks = participants.ranks
        self._writers = participants.writers
        self._serving = serving
        self._pool = ThreadPoolExecutor(1, "hsdp-checkpoint")
        self._buffers = HostBuffers(device or torch.device("cpu"))
        self._queue: list[_QueuedWork] = []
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
        """Take a snapshot on this thread, and then write and commit it, on another thread if ``background``."""
        target = Location.of(path)
        step = checkpoint.get("global_step")

        def snapshot_here() -> Snapshot:
            with self._serving():
                return take_snapshot(checkpoint, self._participants, take_turns=is_sharded)

        snapshot = self._ranks.together(snapshot_here)
        wait_for_copy = None
        if background:
            is_same_step = step == self._latest_step and self.busy
            wait_for_copy = self._ranks.together(lambda: self._buffers.stage(snapshot, is_same_step, self.drain))

        def write() -> None:
            if wait_for_copy is not None:
                self._writers.together(wait_for_copy)
            self._writers.on_first(lambda: commit.drop_unfinished_uploads(target))
            if is_sharded:
                sharded_writer.save(snapshot, target, self._writers)
            else:
                full_writer.save(snapshot, target, self._writers, plugin)

        self._latest = target
        self._latest_step = step
        self._submit(write, target, background)

    def link(self, source: str, path: str, background: bool) -> None:
        target = Location.of(path)

        def link() -> None:
            commit.link(Location.of(source), target)

        self._submit(lambda: self._writers.on_first(link), target, background)

    def remove(self, path: str, background: bool, plugin: CheckpointPlugin = NO_PLUGIN) -> None:
        target = Location.of(path)
        successor = self._latest

        def remove() -> None:
            if plugin.remove is None or target.is_dir():
                commit.remove(target, successor)
            else:
                commit.move_links(target, successor)
                plugin.remove(path)

        self._submit(lambda: self._writers.on_first(remove), target, background, leaves_target=False)

    def _submit(self, work: Callable[[], None], target: Location, background: bool, leaves_target: bool = True) -> None:
        if not background:
            self.wait()
            work()
            return

        def work_unless_failed() -> None:
            # After a failed save, a removal would take the only checkpoint that there is.
            if self._error is None:
                try:
                    work()
                except BaseException as error:
                    self._error = error

        self._queue = [queued for queued in self._queue if not queued.future.done()]
        self._queue.append(_QueuedWork(self._pool.submit(work_unless_failed), target, leaves_target))

    def will_exist(self, path: str) -> bool:
        """Whether the path exists once the queue is empty."""
        location = Location.of(path)
        for queued in reversed(self._queue):
            if queued.target == location and not queued.future.done():
                return queued.leaves_target
        return bool(commit.find(location)) or (location.is_local and location.exists())

    @property
    def busy(self) -> bool:
        return any(not queued.future.done() for queued in self._queue)

    @property
    def failed(self) -> bool:
        return self._error is not None

    def drain(self) -> None:
        """Finish what is queued, and keep its error for `wait`."""
        for queued in self._queue:
            queued.future.result()
        self._queue.clear()

    def wait(self) -> None:
        """Finish what is queued, and raise its error if it had one."""
        self.drain()
        error = self._error
        self._error = None
        if error is not None:
            raise error
