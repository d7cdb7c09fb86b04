"""The format version, checksums, and the footer that carries both at the end of a file.

Pickle and zip readers ignore bytes after their own data, so a file with a footer still opens with torch alone.
"""

import errno
import json
import pickle
import re
import zlib
from collections.abc import Callable
from typing import IO, Any, NamedTuple, TypedDict

import torch

from lightning_hsdp.checkpoint.storage.fetching import ByteRange, fetch
from lightning_hsdp.checkpoint.storage.location import ABSENT, Location, side_by_side

FORMAT = 2
_OPENING = b"\n<lightning-hsdp>"
_CLOSING = b"</lightning-hsdp>\n"
# The least bytes that one checksum covers, and the most in one write and in one read.
_BLOCK = 2**24
_WRITE = 2**22
_READ = 2**24


class Digest(TypedDict):
    """A file's length, the length of its blocks, and each block's checksum."""

    size: int
    block: int
    crc32: list[int]


class Footer(TypedDict, total=False):
    format: int
    # The digest of the file that it ends.
    self: Digest
    # Only an index has these: the save's ID, and the digests of the folder's other files by their names.
    id: str
    files: dict[str, Digest]


# It is called with each number of bytes that have been read or written.
ReportProgress = Callable[[int], object]


def silently(size: int) -> None:
    """The `ReportProgress` of callers that show none."""


class DamagedCheckpointError(ValueError):
    """A file is missing, cut short or altered."""


class UnsafeCheckpointError(pickle.UnpicklingError):
    """A file could run code, and the user has not said to trust it."""


def damaged(file: Location, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"The checkpoint file {file} is damaged or incomplete: {reason}.")


def check_format(version: object, location: Location) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise ValueError(
            f"The checkpoint {location} has format {version}, but this lightning-hsdp reads formats up to {FORMAT}."
            " Upgrade lightning-hsdp."
        )


class ChecksumWriter:
    """Passes writes on to a file and keeps a CRC-32 of each block, so that ranks can share the checking."""

    def __init__(self, file: IO[bytes], expected_size: int = 0, progress: ReportProgress = silently) -> None:
        self._file = file
        self._progress = progress
        # Zip readers search only the last 64 kB for their index, which bounds the footer's length.
        self._block = max(_BLOCK, expected_size // 1024)
        self._sums: list[int] = []
        self._error: Exception | None = None
        self.size = 0

    def write(self, data: bytes | memoryview) -> int:
        view = memoryview(data).cast("B")
        rest = view
        while rest:
            if self.size % self._block == 0:
                self._sums.append(0)
            length = min(len(rest), self._block - self.size % self._block, _WRITE)
            self._sums[-1] = zlib.crc32(rest[:length], self._sums[-1])
            try:
                self._file.write(rest[:length])
            except Exception as error:
                self._error = self._error or error
                raise
            self.size += length
            rest = rest[length:]
        self._progress(len(view))
        return len(view)

    def flush(self) -> None:
        pass

    def save(self, value: object) -> None:
        """``torch.save``, which would report a full disk as an unexpected position in a zip file."""
        try:
            torch.save(value, self)  # type: ignore[arg-type]
        except Exception as error:
            raise (self._error or error) from None

    def digest(self) -> Digest:
        return {"size": self.size, "block": self._block, "crc32": list(self._sums)}

    def write_footer(self, **details: object) -> None:
        text = json.dumps({"format": FORMAT, "self": self.digest(), **details}).encode()
        self._file.write(_OPENING + text + b"%08x" % zlib.crc32(text) + _CLOSING)


def read_footer(file: Location, tail: bytes, size: int) -> Footer | None:
    """The footer in the last bytes of a file, or None if another tool wrote it."""
    start = tail.rfind(_OPENING)
    if start < 0 and not tail.endswith(_CLOSING):
        return None
    text = tail[start + len(_OPENING) : -len(_CLOSING) - 8]
    checksum = tail[-len(_CLOSING) - 8 : -len(_CLOSING)]
    if start < 0 or not tail.endswith(_CLOSING) or checksum != b"%08x" % zlib.crc32(text):
        raise damaged(file, "its closing record is cut off or altered")
    footer = json.loads(text)
    check_format(footer["format"], file)
    if size - len(tail) + start != footer["self"]["size"]:
        raise damaged(file, "its length is not the one that was written")
    return footer


class Block(NamedTuple):
    """A byte range of a file, the checksum that it must have, and the lengths that the file may have."""

    file: Location
    start: int
    size: int
    crc32: int
    file_lengths: range = range(2**62)


def blocks(file: Location, digest: Digest, has_footer: bool = False) -> list[Block]:
    """The blocks that a digest describes. `read_footer` checks the length of a file that has a footer."""
    size = digest["size"]
    lengths = range(size, 2**62 if has_footer else size + 1)
    return [
        Block(file, start, min(digest["block"], size - start), checksum, lengths)
        for start, checksum in zip(range(0, size, digest["block"]), digest["crc32"], strict=True)
    ]


def check_length(file: Location, length: int, allowed: range) -> None:
    if length not in allowed:
        raise damaged(file, f"its length of {length} bytes is not the one that was written")


def check_files(found: list[Block]) -> None:
    """Find missing and truncated files without reading them."""

    def check(block: Block) -> None:
        try:
            check_length(block.file, block.file.size(), block.file_lengths)
        except ABSENT:
            raise damaged(block.file, "it is missing") from None

    side_by_side(check, {block.file: block for block in found}.values())


def _check_sum(block: Block, checksum: int) -> None:
    if checksum != block.crc32:
        raise damaged(block.file, f"bytes {block.start} to {block.start + block.size} do not match their checksum")


def check_bytes(data: bytes, found: list[Block]) -> None:
    """Check a file that has been read whole."""
    for block in found:
        check_length(block.file, len(data), block.file_lengths)
        _check_sum(block, zlib.crc32(memoryview(data)[block.start : block.start + block.size]))


def check_blocks(found: list[Block], progress: ReportProgress) -> None:
    check_files(found)
    owners = {
        ByteRange(block.file, block.start + done, min(_READ, block.size - done)): block
        for block in found
        for done in range(0, block.size, _READ)
    }
    checksum = 0
    for part, data in fetch(owners):
        block = owners[part]
        checksum = zlib.crc32(data, 0 if part.start == block.start else checksum)
        if part.end == block.start + block.size:
            _check_sum(block, checksum)
        progress(len(data))


def refusal(file: Location, name: str) -> UnsafeCheckpointError:
    return UnsafeCheckpointError(
        f"The checkpoint file {file} refers to `{name}`, which could run code when it is loaded."
        f" If you trust the file, allow it with `torch.serialization.add_safe_globals([{name}])`, or pass `weights_only=False`."
    )


def load(source: str | IO[bytes], file: Location, weights_only: bool | None, mmap: bool | None = None) -> Any:
    """``torch.load`` to the host, with errors that name the file."""
    try:
        return torch.load(source, map_location="cpu", weights_only=weights_only, mmap=mmap)
    except (ImportError, AttributeError, MemoryError):
        raise  # The file may be fine, and a class that it needs missing.
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # That is a seek out of bounds.
            raise
        if found := re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", str(error)):
            raise refusal(file, found[1] or found[2]) from error
        raise DamagedCheckpointError(
            f"The file {file} is damaged or is not a checkpoint: torch cannot read it."
        ) from error
