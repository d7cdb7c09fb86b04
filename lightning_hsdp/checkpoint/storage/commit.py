"""Making a checkpoint appear, change and disappear in one step each. Only one rank writes, and looking writes nothing.

Anything new is built in a hidden folder beside its place and renamed there. Where that takes two renames, a whole file
takes the checkpoint's place in between, as its *spare*. A sharded checkpoint that is overwritten, or does not lie on a
disk, gets files with fresh names beside the old ones, and changes over when its index is replaced. An object store
needs none of the renames, since a file there appears whole or not at all.
"""

import errno
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lightning_hsdp.checkpoint.storage import remote
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.checkpoint.storage.locks import locked

INDEX = ".metadata"
META = "meta.pt"
STAGING = ".hsdp-staging"
_PART = re.compile(r"__\d+_\w+\.distcp|meta(\.\w+)?\.pt|\.metadata(\.\w+)?|\.hsdp-staging")
# How mounted buckets refuse to rename a folder. Gcsfuse says that too many files are open.
_NO_FOLDER_RENAME = (errno.ENOTSUP, errno.ENOSYS, errno.EMFILE, errno.EXDEV, errno.EPERM)


def _staged(target: Location, state: str) -> Location:
    """The state is "new" for what is being built or removed, "old" for the spare, or "lock"."""
    return target.parent / STAGING / f"{target.name}.{state}"


# Looking


def _or_spare(target: Location) -> Iterator[Location]:
    yield target
    if not target.is_object_store:
        spare = _staged(target, "old")
        if spare.is_link():
            yield Location.of(os.path.join(target.parent.path, os.readlink(spare.path)))
        else:
            yield spare
        yield target  # The spare may have taken its place just now.


def index_of(folder: Location) -> Location | None:
    return next((index for index in _or_spare(folder / INDEX) if index.is_file()), None)


def _marker(place: Location) -> Location | None:
    """The file whose presence makes a checkpoint whole: a folder's index, or the checkpoint itself."""
    kind = place.kind()
    index = index_of(place) if kind == "folder" or (kind and place.is_object_store) else None
    return index or (place if kind == "file" else None)


def find(target: Location) -> tuple[Location, Location] | None:
    """Where the whole checkpoint of this name lies, and the file that makes it whole. They differ for a folder."""
    return next(((place, marker) for place in _or_spare(target) if (marker := _marker(place))), None)


def committed_at(target: Location) -> float | None:
    """The time of the commit, or None if the checkpoint is not whole."""
    return found[1].modified() if (found := find(target)) else None


def was_whole(target: Location) -> bool:
    """Whether a checkpoint that is not whole has been damaged, and is not just the beginning of a save."""
    return target.is_link() or (target / META).is_file()


def names_in(folder: Location) -> set[str]:
    """The names in a folder, including those that have only a spare."""
    names = set(folder.names())
    staged = (folder / STAGING).names() if STAGING in names else []
    return names - {STAGING} | {entry.removesuffix(".old") for entry in staged if entry.endswith(".old")}


def is_part(name: str) -> bool:
    """Whether a sharded checkpoint may hold a file of this name."""
    return bool(_PART.fullmatch(name))


# Writing


@contextmanager
def replacing(target: Location, sharded: bool) -> Iterator[Location]:
    """Yields where to write. Once the block has ended without an error, that is what ``target`` holds."""
    kind = _kind(target)
    _check_replaceable(target, kind, sharded)
    if target.is_object_store:
        yield target
        if sharded and kind == "file":
            target.unlink()
        elif not sharded and kind:
            (target / INDEX).unlink()
            sweep(target, set())
        return
    _recover(target.parent)
    with _claimed(target, wait=True):
        if sharded and (not target.is_local or (target.is_dir() and not target.is_link())):
            if target.is_file():
                target.move_to(_staged(target, "old"))
            yield target
        else:
            new = _staged(target, "new")
            yield new
            _put_in_place(new, target, sharded)


@contextmanager
def replacing_under_own_name(target: Location) -> Iterator[Location]:
    """Like `replacing`, for code of the user's that writes a file, and may put others beside it.

    The path that it yields has the target's name, in an empty folder. The file itself takes its place last.
    """
    if target.is_object_store:
        with replacing(target, sharded=False) as place:
            yield place
        return
    _check_replaceable(target, _kind(target), sharded=False)
    _recover(target.parent)
    with _claimed(target, wait=True):
        folder = _staged(target, "new")
        folder.make_dir()
        yield folder / target.name
        for name in sorted(folder.names(), key=lambda name: name == target.name):
            (folder / name).sync()
            if name == target.name:
                _put_in_place(folder / name, target, sharded=False)
            else:
                if (folder / name).is_dir():
                    (target.parent / name).remove()
                (folder / name).move_to(target.parent / name)


def _kind(target: Location) -> str | None:
    return "link" if target.is_link() and target.kind() != "other" else target.kind()


def _check_replaceable(target: Location, kind: str | None, sharded: bool) -> None:
    if kind == "other":
        raise FileExistsError(f"The checkpoint path {target} is neither a file nor a folder. Choose another path.")
    # A sharded save leaves other files in a checkpoint's folder alone.
    if kind == "folder" and not all(map(is_part, target.names())) and not (sharded and index_of(target)):
        raise IsADirectoryError(
            f"The checkpoint path {target} is a folder with other files in it. Choose another path."
        )


def _put_in_place(new: Location, target: Location, sharded: bool) -> None:
    spare = _staged(target, "old")
    if sharded:
        if target.exists():
            target.move_to(spare)
        _move(new, target)
    elif not target.exists() or (target.is_local and (target.is_link() or target.is_file())):
        new.move_to(target)
    else:
        new.move_to(spare)
        _erase(target)
        spare.move_to(target)


def _move(source: Location, target: Location) -> None:
    """Where a folder cannot be renamed, its files move one by one, and the index last."""
    try:
        source.move_to(target)
    except OSError as error:
        if error.errno not in _NO_FOLDER_RENAME or not source.is_dir():
            raise
        target.make_dir()
        for name in sorted(source.names(), key=lambda name: (name == INDEX, name == META)):
            (source / name).move_to(target / name)


def _erase(target: Location) -> None:
    """A folder stops being a checkpoint before any of its data goes."""
    if not target.is_link() and (target.is_object_store or target.is_dir()):
        for name in (STAGING, INDEX, META):
            (target / name).remove()
    target.remove()


@contextmanager
def _claimed(target: Location, wait: bool) -> Iterator[None]:
    """Have a name's staging entries to ourselves, and leave none. Without ``wait``, those of a live save stay."""
    target.parent.make_dir()
    with locked(_staged(target, "lock"), wait) if target.is_local else nullcontext(True) as is_ours:
        if is_ours:
            (target.parent / STAGING).make_dir()
            _tidy(target)
        try:
            yield
        finally:
            if is_ours:
                _tidy(target)


def _tidy(target: Location) -> None:
    spare = _staged(target, "old")
    if spare.exists():
        if _marker(target):
            spare.remove()
        else:  # A job died between two renames.
            _erase(target)
            spare.move_to(target)
    _staged(target, "new").remove()


def _recover(folder: Location) -> None:
    """Undo what jobs that died in a save left in a folder. Only a disk has the locks that show them to be dead."""
    if folder.is_local:
        for name in {entry.rpartition(".")[0] for entry in (folder / STAGING).names()}:
            with _only_warning(f"What an interrupted save left of {folder / name}"), _claimed(folder / name, False):
                pass


@contextmanager
def _only_warning(leftover: str) -> Iterator[None]:
    """Leftovers may be another user's, or take a permission that saving does not."""
    try:
        yield
    except OSError as error:
        warnings.warn(f"{leftover} could not be cleared away: {error}", stacklevel=1)


def drop_unfinished_uploads(target: Location) -> None:
    if target.is_object_store:
        with _only_warning(f"Any unfinished uploads in {target.parent}"):
            remote.drop_unfinished_uploads(target.fs, target.path)


def sweep(folder: Location, keep: set[str]) -> None:
    """Remove the parts of earlier saves from a sharded checkpoint. Other files that the user put there stay."""
    folder.remove_inside(lambda name: is_part(name) and name not in keep)


def link(source: Location, target: Location) -> None:
    if source != target:
        with replacing(target, sharded=False) as new:
            os.symlink(os.path.relpath(source.path, target.parent.path), new.path)


def move_links(target: Location, successor: Location | None) -> None:
    """``ModelCheckpoint`` removes a checkpoint before it moves ``last.ckpt`` off it, so links go to ``successor``."""
    if successor is None or successor == target or not target.is_local:
        return
    for sibling in (target.parent / name for name in target.parent.names() if name.startswith("last")):
        if sibling.is_link() and os.readlink(sibling.path) == target.name:
            link(successor, sibling)


def remove(target: Location, successor: Location | None) -> None:
    if not target.is_local:
        if not target.is_object_store:
            _staged(target, "old").remove()
        _erase(target)
        return
    if not (target.exists() or find(target)):
        return
    move_links(target, successor)
    with _claimed(target, wait=True):
        try:
            target.move_to(_staged(target, "new"))
        except OSError as error:
            if error.errno not in _NO_FOLDER_RENAME:
                raise
            _erase(target)
