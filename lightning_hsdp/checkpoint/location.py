"""A path or URL, with the few file operations that checkpoints need. Local writes are durable when they return."""

import errno
import os
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem


@dataclass(frozen=True)
class Location:
    path: str
    # None on the local disk, where fsspec would neither sync nor take "[" and "*" in a name literally.
    fs: Any = None

    @classmethod
    def of(cls, text: str | os.PathLike[str]) -> "Location":
        text = os.fspath(text)
        if "://" in text:
            fs, inner = url_to_fs(text)
            if not isinstance(fs, LocalFileSystem):
                return cls(inner.rstrip("/"), fs)
            text = inner
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return self.fs.unstrip_protocol(self.path) if self.fs else self.path

    def __truediv__(self, name: str) -> "Location":
        return Location(posixpath.join(self.path, name), self.fs)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Location":
        return Location(posixpath.dirname(self.path), self.fs)

    @property
    def is_local(self) -> bool:
        return self.fs is None

    def _fresh(self) -> Any:
        self.fs.invalidate_cache()  # Other ranks write too.
        return self.fs

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def is_file(self) -> bool:
        return self._fresh().isfile(self.path) if self.fs else os.path.isfile(self.path)

    def is_dir(self) -> bool:
        return self._fresh().isdir(self.path) if self.fs else os.path.isdir(self.path)

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def names(self) -> list[str]:
        if not self.is_dir():
            return []
        paths = self.fs.ls(self.path, detail=False) if self.fs else os.listdir(self.path)
        return sorted({posixpath.basename(path.rstrip("/")) for path in paths})

    def size(self) -> int:
        return self._fresh().size(self.path) if self.fs else os.path.getsize(self.path)

    def modified(self) -> float:
        return self._fresh().modified(self.path).timestamp() if self.fs else os.path.getmtime(self.path)

    def open(self) -> IO[bytes]:
        return self._fresh().open(self.path, "rb", cache_type="none") if self.fs else open(self.path, "rb")

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """On an object store, the file appears whole at the end of the block or not at all."""
        if self.fs:
            file = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with file:
                    yield file
            except BaseException:
                file.discard()
                raise
            file.commit()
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
        (self.fs or os).makedirs(self.path, exist_ok=True)

    def move_to(self, target: "Location") -> None:
        if self.fs:
            self.fs.cp_file(self.path, target.path)
            self.fs.rm_file(self.path)
        else:
            os.replace(self.path, target.path)
            target.parent.sync_dir()

    def sync_dir(self) -> None:
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno != errno.EINVAL:  # Some network file systems cannot sync a folder.
                    raise
            finally:
                os.close(descriptor)

    def remove(self) -> None:
        if self.fs:
            for path in self._fresh().find(self.path):
                self.fs.rm_file(path)
        elif self.is_link() or self.is_file():
            os.unlink(self.path)
        elif self.is_dir():
            shutil.rmtree(self.path)
