"""Making a checkpoint appear, change and disappear in one step each. Only rank 0 writes.

On a disk, anything new is built in a hidden folder beside its place and renamed there. A sharded checkpoint that is
overwritten, or lies on an object store, gets files with fresh names beside the old ones, and changes over when its
index is replaced.
"""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lightning_hsdp.checkpoint.location import Location

INDEX, META = ".metadata", "meta.pt"
STAGING = ".hsdp-staging"
_PART = re.compile(r"__\d+_\w+\.distcp|meta(\.\w+)?\.pt|\.metadata(\.\w+)?")


def is_complete(location: Location) -> bool:
    return location.is_file() or (location / INDEX).is_file()


def committed_at(target: Location) -> float | None:
    """None if the checkpoint is incomplete. One that `recover` would bring back counts."""
    for location in (target, _staged(target, "old")):
        if is_complete(location):
            return (location if location.is_file() else location / INDEX).modified()
    return None


def names_in(folder: Location) -> set[str]:
    """Including those that `recover` would bring back. Every rank may call this, since it changes nothing."""
    return {*folder.names(), *(entry.rpartition(".")[0] for entry in (folder / STAGING).names())}


def _staged(target: Location, state: str) -> Location:
    return target.parent / STAGING / f"{target.name}.{state}"


@contextmanager
def _claimed(target: Location, wait: bool) -> Iterator[bool]:
    """Lock a name's staging entries. The lock dies with its process, which is how leftovers are told from live saves."""
    lock = _staged(target, "lock")
    target.parent.make_dir()
    descriptor = None
    while descriptor is None:
        lock.parent.make_dir()
        with suppress(FileNotFoundError):  # Another job may have just removed the folder, finding it empty.
            descriptor = os.open(lock.path, os.O_CREAT | os.O_RDWR, 0o666)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:  # Held by a live save, or a file system without locks, where only our own name is safe.
            held = wait
        try:
            yield held
        finally:
            if held:
                _tidy(target)
                lock.remove()
    finally:
        os.close(descriptor)
        with suppress(OSError):
            os.rmdir(lock.parent.path)


def _tidy(target: Location) -> None:
    old = _staged(target, "old")
    if (old.exists() or old.is_link()) and not os.path.lexists(target.path):
        old.move_to(target)  # The job died between the two renames.
    old.remove()
    _staged(target, "new").remove()


def recover(folder: Location) -> None:
    """Undo what jobs that died in a save left in a folder. A folder that cannot be written to is left as it is."""
    if folder.is_local:
        for name in {entry.rpartition(".")[0] for entry in (folder / STAGING).names()}:
            with suppress(OSError), _claimed(folder / name, wait=False):
                pass


def _check_replaceable(target: Location) -> None:
    if not target.is_link() and not is_complete(target) and not all(map(_PART.fullmatch, target.names())):
        raise IsADirectoryError(
            f"The checkpoint path {target} is a folder with other files in it. Choose another path."
        )


@contextmanager
def replacing(target: Location, sharded: bool) -> Iterator[Location]:
    """Yields where to write. Once the block has ended without an error, that is what ``target`` holds."""
    _check_replaceable(target)
    if not target.is_local:
        was_file = target.is_file()
        yield target
        if sharded and was_file:
            target.fs.rm_file(target.path)
        elif not sharded:
            sweep(target, set())
        return
    recover(target.parent)
    with _claimed(target, wait=True):
        _tidy(target)
        if sharded and target.is_dir() and not target.is_link():
            yield target
            return
        new = _staged(target, "new")
        yield new
        if os.path.lexists(target.path) and (sharded or (target.is_dir() and not target.is_link())):
            target.move_to(_staged(target, "old"))  # A folder can neither replace a file nor be replaced.
        new.move_to(target)


def sweep(folder: Location, keep: set[str]) -> None:
    """Remove the parts of earlier saves from a sharded checkpoint. Other files that the user put there stay."""
    for name in folder.names():
        if _PART.fullmatch(name) and name not in keep:
            (folder / name).remove()


def link(source: Location, target: Location) -> None:
    if source != target:
        with replacing(target, sharded=False) as new:
            os.symlink(os.path.relpath(source.path, target.parent.path), new.path)


def remove(target: Location, successor: Location | None) -> None:
    """``ModelCheckpoint`` removes a checkpoint before it moves ``last.ckpt`` off it, so links go to ``successor``."""
    if not target.is_local:
        (target / INDEX).remove()
        target.remove()
    elif os.path.lexists(target.path):
        for sibling in (target.parent / name for name in target.parent.names() if name.startswith("last")):
            if successor not in (None, target) and sibling.is_link() and os.readlink(sibling.path) == target.name:
                link(successor, sibling)
        with _claimed(target, wait=True):
            _tidy(target)
            target.move_to(_staged(target, "new"))
