"""Reading many byte ranges of many files with few requests, several of which are under way at once."""

import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from lightning_hsdp.checkpoint.storage.location import AT_ONCE, Location

# Ranges that lie closer than the gap share a request, up to a length. Requests run ahead by a number of bytes.
_GAP = 2**18
_REQUEST = 2**24
_AHEAD = 2**26
# NFS may remember for a minute that a name was missing. The user is told of the wait long before. Both are in seconds.
_VISIBLE_WITHIN = 70.0
_TELL_AFTER = 5.0


class ByteRange(NamedTuple):
    file: Location
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


def _requests(ranges: Iterable[ByteRange]) -> Iterator[tuple[ByteRange, list[ByteRange]]]:
    """Each request, with the ranges inside it."""
    request = None
    inside: list[ByteRange] = []
    for wanted in sorted(ranges, key=lambda each: (each.file.path, each.start)):
        is_near = request and wanted.file == request.file and wanted.start <= request.end + _GAP
        if request and is_near and wanted.end - request.start <= _REQUEST:
            request = request._replace(length=max(request.end, wanted.end) - request.start)
            inside.append(wanted)
            continue
        if request:
            yield request, inside
        request = wanted
        inside = [wanted]
    if request:
        yield request, inside


def fetch(ranges: Iterable[ByteRange]) -> Iterator[tuple[ByteRange, bytes]]:
    """The bytes of each range, file by file and from the start of each."""
    running: deque[tuple[ByteRange, list[ByteRange], Future[bytes]]] = deque()

    def finish_one() -> Iterator[tuple[ByteRange, bytes]]:
        request, inside, answer = running.popleft()
        data = answer.result()
        return ((each, data[each.start - request.start : each.end - request.start]) for each in inside)

    with ThreadPoolExecutor(AT_ONCE, "hsdp-storage") as pool:
        for request, inside in _requests(ranges):
            while running and (len(running) > AT_ONCE or request.length + sum(r[0].length for r in running) > _AHEAD):
                yield from finish_one()
            running.append((request, inside, pool.submit(request.file.read, request.start, request.length)))
        while running:
            yield from finish_one()


def becomes_visible(file: Location, rank: int, seen_by: int = 0) -> bool:
    """Wait for a file that another rank has seen."""
    started = time.monotonic()
    told = False
    while not file.is_file():
        waited = time.monotonic() - started
        if waited > (_VISIBLE_WITHIN if file.is_local else _TELL_AFTER):
            return False
        if waited > _TELL_AFTER and not told:
            told = True
            warnings.warn(
                f"Rank {rank} does not see {file}, which rank {seen_by} does. It waits up to {_VISIBLE_WITHIN:.0f} seconds, in case its node has cached the absence.",
                stacklevel=1,
            )
        time.sleep(min(0.1 + waited / 10, 2))
        folder = file.parent
        while folder.is_local and not folder.names() and folder != folder.parent:  # Listing makes NFS look again.
            folder = folder.parent
    return True
