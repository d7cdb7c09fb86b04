"""Locks that die with their process, which is how a live save is told from what a dead one left."""

import errno
import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lightning_hsdp.checkpoint.storage.location import Location

# A POSIX lock belongs to the whole process, and goes when any of its threads closes the file. So threads queue here.
_taken: set[str] = set()
_changed = threading.Condition()
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL)


@contextmanager
def locked(file: Location, wait: bool) -> Iterator[bool]:
    """Yields whether the lock is ours. Where there are no locks, it is if we would have waited for it."""
    with ExitStack() as held:
        name = os.path.realpath(file.path)
        with _changed:
            if is_free := _changed.wait_for(lambda: name not in _taken, None if wait else 0):
                _taken.add(name)
                held.callback(_release, name)
        yield is_free and _lock(file, wait, held)


def _release(name: str) -> None:
    with _changed:
        _taken.remove(name)
        _changed.notify_all()


def _lock(file: Location, wait: bool, held: ExitStack) -> bool:
    held.callback(_remove_if_empty, file.parent)
    while True:
        file.parent.make_dir()
        with suppress(FileNotFoundError):  # Whoever had the lock before has removed the file, or its folder.
            descriptor = os.open(file.path, os.O_CREAT | os.O_RDWR, 0o666)
            held.callback(os.close, descriptor)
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
            held.callback(file.unlink)
            return True


def _remove_if_empty(folder: Location) -> None:
    with suppress(OSError):
        os.rmdir(folder.path)
