"""A path or URL, with the few file operations that checkpoints need.

Something is absent only if the storage says so. Any other error is raised, which rules out ``os.path.exists``,
fsspec's ``isfile`` and ``find``, and their like. Local writes are durable when they return.
"""

import errno
import os
import posixpath
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Literal, TypeVar

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from lightning_hsdp.checkpoint.storage import remote

ABSENT = (FileNotFoundError, NotADirectoryError)
# Requests that one rank has under way at once.
AT_ONCE = 16

T = TypeVar("T")
R = TypeVar("R")


def side_by_side(request: Callable[[T], R], subjects: Iterable[T]) -> list[R]:
    """Make the requests on several threads. Storage takes long to answer, but answers many at once."""
    with ThreadPoolExecutor(AT_ONCE, "hsdp-storage") as pool:
        return list(pool.map(request, subjects))


@dataclass(frozen=True)
class Location:
    path: str
    # None on the local disk, where fsspec would neither sync nor take "[" and "*" in a name literally.
    fs: AbstractFileSystem | None = None
    # What the user calls it. A URL may name a host or an account, which `path` leaves out.
    text: str = field(default="", compare=False)

    @classmethod
    def of(cls, text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text)
        if "://" in text:
            fs, inner = url_to_fs(text)
            if not isinstance(fs, LocalFileSystem):
                return cls(inner.rstrip("/"), fs, text.rstrip("/"))
            text = inner
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.text or self.path

    def __truediv__(self, name: str) -> "Location":
        return Location(posixpath.join(self.path, name), self.fs, self.text and f"{self.text}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.path), self.fs, self.text.rpartition("/")[0])

    @property
    def is_local(self) -> bool:
        return self.fs is None

    @property
    def is_object_store(self) -> bool:
        """Whether a file appears whole or not at all, and may have the same name as a folder."""
        return self.fs is not None and remote.is_object_store(self.fs)

    def _fresh(self) -> AbstractFileSystem:
        """The remote file system without its cached listings, since other ranks write too."""
        assert self.fs is not None
        self.fs.invalidate_cache()
        return self.fs

    # Looking

    def kind(self) -> Literal["file", "folder", "other", None]:
        """What is at the path. It is None if nothing is there, or a link to nothing."""
        try:
            if self.fs:
                found = self._fresh().info(self.path)["type"]
                is_file = found == "file"
                is_folder = found == "directory"
            else:
                mode = os.stat(self.path).st_mode
                is_file = stat.S_ISREG(mode)
                is_folder = stat.S_ISDIR(mode)
        except ABSENT:
            return None
        if is_file:
            return "file"
        return "folder" if is_folder else "other"

    def is_file(self) -> bool:
        return self.kind() == "file"

    def is_dir(self) -> bool:
        return self.kind() == "folder"

    def is_link(self) -> bool:
        with suppress(*ABSENT):
            return self.is_local and stat.S_ISLNK(os.lstat(self.path).st_mode)
        return False

    def exists(self) -> bool:
        """A link to nothing exists."""
        return self.kind() is not None or self.is_link()

    def _entries(self) -> dict[str, bool]:
        """The names in a folder, and which of them are folders and not links."""
        try:
            if self.fs:
                found = {e["name"].rstrip("/"): e["type"] for e in self._fresh().ls(self.path, detail=True)}
                inside = {path: kind for path, kind in found.items() if path.strip("/") != self.path.strip("/")}
                return {posixpath.basename(path): kind == "directory" for path, kind in inside.items()}
            with os.scandir(self.path) as entries:
                return {entry.name: entry.is_dir(follow_symlinks=False) for entry in entries}
        except ABSENT:
            return {}

    def names(self) -> list[str]:
        return sorted(self._entries())

    def size(self) -> int:
        return self._fresh().size(self.path) if self.fs else os.stat(self.path).st_size

    def modified(self) -> float:
        return self._fresh().modified(self.path).timestamp() if self.fs else os.stat(self.path).st_mtime

    # Reading

    def open(self) -> IO[bytes]:
        return self._fresh().open(self.path, "rb", cache_type="none") if self.fs else open(self.path, "rb")

    def read_all(self) -> bytes:
        with self.open() as file:
            return file.read()

    def read(self, start: int, length: int) -> bytes:
        """Read with one request, from any thread. The result is shorter if the file is."""
        if self.fs:
            return self.fs.cat_file(self.path, start=start, end=start + length) if length else b""
        chunks = []
        with self.open() as file:
            while length and (chunk := os.pread(file.fileno(), min(length, 2**30), start)):
                chunks.append(chunk)
                start += len(chunk)
                length -= len(chunk)
        return b"".join(chunks)

    def kept_open(self, until: ExitStack) -> "Location":
        """The local file that is here now, even after it has been replaced or removed."""
        return Location(f"/dev/fd/{until.enter_context(self.open()).fileno()}", text=str(self))

    # Writing

    @contextmanager
    def create(self, expected_size: int = 0) -> Iterator[IO[bytes]]:
        if self.is_object_store:
            with remote.upload(self.fs, self.path, expected_size) as file:
                yield file
        elif self.fs:
            with self.fs.open(self.path, "wb") as file:
                yield file
        else:
            with open(self.path, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())

    def claim(self, content: bytes) -> bool:
        """Write the file unless it exists. On a disk, only one of several callers succeeds."""
        if self.fs is None:
            try:
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o666))
            except FileExistsError:
                return False
        elif self.is_file():
            return False
        with self.create() as file:
            file.write(content)
        return True

    def make_dir(self) -> None:
        if not self.is_dir():
            (self.fs or os).makedirs(self.path, exist_ok=True)

    def move_to(self, target: "Location") -> None:
        """Only on a disk and on an object store does this replace a file in one step."""
        if self.fs:
            remote.move(self._fresh(), self.path, target.path)
        else:
            os.replace(self.path, target.path)
            target.parent.sync()

    def sync(self) -> None:
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot sync a folder.
                    raise
            finally:
                os.close(descriptor)

    def unlink(self) -> None:
        """Remove a file or a link, if it is there."""
        with suppress(*ABSENT):
            if self.fs:
                self.fs.rm_file(self.path)
            else:
                os.unlink(self.path)

    def remove(self) -> None:
        """Remove whatever is here, with everything in it."""
        kind = "other" if self.is_link() else self.kind()
        if kind == "folder" or (kind and self.is_object_store):
            self.remove_inside(lambda name: True)
        if kind not in ("folder", None):
            self.unlink()
        elif kind and not self.is_object_store:
            with suppress(*ABSENT):
                (self.fs or os).rmdir(self.path)

    def remove_inside(self, chosen: Callable[[str], object]) -> None:
        folders = {self / name: is_folder for name, is_folder in self._entries().items() if chosen(name)}

        def remove(entry: Location) -> None:
            if folders[entry]:
                entry.remove()
            else:
                entry.unlink()

        side_by_side(remove, folders)
