"""Locks that die with their process, which is how a live save is told from what a dead one left."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lightning_hsdp import runtime
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.support.patches import Patches

# How file systems without locks refuse one.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


class _ThreadQueue:
    """A POSIX lock belongs to the whole process, and ends when any thread closes the file. So threads queue here first."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._changed = threading.Condition()

    def acquire(self, name: str, wait: bool) -> bool:
        with self._changed:
            is_free = self._changed.wait_for(lambda: name not in self._taken, None if wait else 0)
            if is_free:
                self._taken.add(name)
            return is_free

    def release(self, name: str) -> None:
        with self._changed:
            self._taken.remove(name)
            self._changed.notify_all()


@runtime.shared
def _thread_queue(_: Patches) -> _ThreadQueue:
    return _ThreadQueue()


@contextmanager
def locked(file: Location, wait: bool) -> Iterator[bool]:
    """Yields whether the lock is ours. Where there are no locks, it is if we would have waited for it."""
    with Patches() as cleanup:
        threads = _thread_queue.keep_for(cleanup)
        name = os.path.realpath(file.path)
        if threads.acquire(name, wait):
            cleanup.callback(threads.release, name)
            yield _lock(file, wait, cleanup)
        else:
            yield False


def _lock(file: Location, wait: bool, cleanup: ExitStack) -> bool:
    cleanup.callback(_remove_if_empty, file.parent)
    while True:
        file.parent.make_dir()
        with suppress(FileNotFoundError):  # Whoever had the lock before has removed the file, or its folder.
            descriptor = os.open(file.path, os.O_CREAT | os.O_RDWR, 0o666)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES, *_NO_LOCKS):
                    raise
                if not wait:
                    return False
            else:
                if not os.path.samestat(os.fstat(descriptor), os.stat(file.path)):
                    continue
            cleanup.callback(file.unlink)
            return True


def _remove_if_empty(folder: Location) -> None:
    with suppress(OSError):
        os.rmdir(folder.path)
