"""Messages between ranks on the host, over gloo, so that no GPU has to wait.

Every message goes to a rank that is a power of two away, counting round the end, so a rank needs at most
2 log2(size) connections. Among eight ranks, rank 0 is connected to 1, 2, 4, 6 and 7.
"""

import pickle
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# Gloo aborts the process if a message has another length than expected, so each kind has a tag of its own. Tag 0 is the
# caller's, and `maximum` adds the number of its bytes to the last.
_NEVER_SENT, _BARRIER, _LENGTH, _OBJECT, _MAXIMUM = range(1, 6)
_BELOW_ALL = -(2**63)


class Bounds(NamedTuple):
    """The lowest and the highest of the numbers that the ranks have given."""

    lowest: int
    highest: int

    @property
    def is_equal(self) -> bool:
        return self.lowest == self.highest


class HostGroup:
    """Sends Python values and small host tensors over a gloo group. With no group, it is one process on its own.

    Everything travels by `send`, `receive` and `wait`, so a subclass that replaces those has another transport.
    """

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        # None stands for the one that the group was made with.
        self.timeout: timedelta | None = None
        self.rank = group.rank() if group is not None else 0
        self.size = group.size() if group is not None else 1
        self._distances = [2**power for power in range((self.size - 1).bit_length())]
        # For each hop of a message: the rank to send to, and the one to hear from.
        self._around = [((self.rank + d) % self.size, (self.rank - d) % self.size) for d in self._distances]
        # In pairs, the short hops stay inside a node. That takes a size that is a power of two.
        in_pairs = [(self.rank ^ distance, self.rank ^ distance) for distance in self._distances]
        self._quickest = in_pairs if self.size.bit_count() == 1 else self._around
        # Seconds spent in `maximum`, which is where ranks wait for each other.
        self.waited = 0.0
        # On the group of all ranks: the collectives, requests and calls of units since the last barrier.
        self.collectives = 0

    def set_timeout(self, timeout: timedelta | None) -> None:
        """For the group's collectives, and for its sends and receives. None leaves it as it is."""
        if timeout not in (None, self.timeout) and self.group is not None:
            self.group.set_timeout(timeout)
            self.timeout = timeout

    def mark_progress(self) -> None:
        """Ranks that fail or stall compare their counts, to see whether they are at the same point."""
        self.collectives += 1

    @property
    def neighbors(self) -> set[int]:
        """The ranks that this one is connected to."""
        return {(self.rank + step) % self.size for distance in self._distances for step in (distance, -distance)}

    def disconnect(self, peers: Iterable[int]) -> None:
        """Close this rank's connections, so that ranks that wait for it fail at once.

        Gloo has no call for that, but it closes all of a group's connections when a receive times out. That takes one
        of ``peers`` whose connection is still open.
        """
        for peer in peers:
            with suppress(RuntimeError):
                self.receive(torch.empty(1, device="cpu"), peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def barrier(self) -> None:
        """Wait for all ranks. It uses the connection to every neighbor."""
        self._spread(torch.zeros(1, dtype=torch.int64, device="cpu"), _BARRIER, self._around)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        return self.first(self.gather_on_first(value))

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others.

        Among eight ranks, 4 hears from 5 and then from 6, who has heard from 7, and passes all four values to 0.
        """
        # Only the first rank unpickles the values. Those in between pass them on as they are.
        pickled = [pickle.dumps(value)] if self.rank else []
        for distance in self._distances:
            if self.rank & distance:
                self._send_bytes(pickle.dumps(pickled), self.rank - distance)
                return []
            if self.rank + distance < self.size:
                pickled += pickle.loads(self._receive_bytes(self.rank + distance))
        return [value, *map(pickle.loads, pickled)]

    def first(self, value: T) -> T:
        """The first rank's value."""
        return self._broadcast(value, 0)

    def _broadcast(self, value: T, source: int) -> T:
        """The ranks that have the value double in each round."""
        place = (self.rank - source) % self.size
        pickled = pickle.dumps(value) if place == 0 and self.size > 1 else b""
        for distance in self._distances:
            if distance <= place < 2 * distance:
                pickled = self._receive_bytes((self.rank - distance) % self.size)
            elif place < distance and place + distance < self.size:
                self._send_bytes(pickled, (self.rank + distance) % self.size)
        return value if place == 0 else pickle.loads(pickled)

    def _send_bytes(self, data: bytes, rank: int) -> None:
        self.wait(self.send(torch.tensor([len(data)], device="cpu"), rank, _LENGTH))
        self.wait(self.send(_over(bytearray(data)), rank, _OBJECT))

    def _receive_bytes(self, rank: int) -> bytes:
        length = torch.empty(1, dtype=torch.int64, device="cpu")
        self.wait(self.receive(length, rank, _LENGTH))
        data = bytearray(int(length))
        self.wait(self.receive(_over(data), rank, _OBJECT))
        return bytes(data)

    def maximum(self, values: list[int], dtype: torch.dtype = torch.int64) -> list[int]:
        """The elementwise maximum. It takes log2(size) hops, where gloo's ring would take two for each rank."""
        started = time.perf_counter()
        mine = torch.tensor(values, dtype=dtype, device="cpu")
        self._spread(mine, _MAXIMUM + mine.nbytes, self._quickest)
        self.waited += time.perf_counter() - started
        return mine.tolist()

    def anywhere(self, flags: list[bool]) -> list[bool]:
        """For each flag, whether any rank has set it."""
        return list(map(bool, self.maximum(list(flags), torch.uint8)))

    def bounds(self, values: Sequence[int | None]) -> list[Bounds]:
        """For each place in the list, in one message.

        A rank that gives None for a place does not count there. If all do, its lowest is above any number.
        """
        highs = [_BELOW_ALL if value is None else value for value in values]
        negated_lows = [_BELOW_ALL if value is None else -value for value in values]
        found = self.maximum(highs + negated_lows)
        return [Bounds(-found[len(values) + place], found[place]) for place in range(len(values))]

    def all_equal(self, *values: int | None) -> bool:
        """Whether the ranks have the same number in every place."""
        return all(each.is_equal for each in self.bounds(values))

    def _spread(self, mine: Tensor, tag: int, hops: list[tuple[int, int]]) -> None:
        """Turn ``mine`` into the maximum over all ranks."""
        theirs = torch.empty_like(mine)
        for target, source in hops:
            receiving = self.receive(theirs, source, tag)
            self.wait(self.send(mine, target, tag))
            self.wait(receiving)
            torch.maximum(mine, theirs, out=mine)

    def send(self, tensor: Tensor, rank: int, tag: int = 0) -> dist.Work:
        """Start sending to one of `neighbors`. Any other rank would cost a connection more."""
        return cast(dist.Work, dist.isend(tensor, group=self.group, group_dst=rank, tag=tag))

    def receive(self, tensor: Tensor, rank: int, tag: int = 0) -> dist.Work:
        return cast(dist.Work, dist.irecv(tensor, group=self.group, group_src=rank, tag=tag))

    def wait(self, work: dist.Work) -> None:
        """For a send or a receive. Gloo's own ``set_timeout`` does not reach those."""
        work.wait(self.timeout or timedelta(0))

    def together(self, work: Callable[[], T]) -> T:
        """Run ``work`` on every rank. If it fails anywhere, every rank raises the first failure."""
        result = None
        error = None
        try:
            result = work()
        except Exception as caught:
            error = caught
        lowest = self.bounds([self.size if error is None else self.rank])[0].lowest
        if lowest == self.size:
            return result  # type: ignore[return-value]
        failure = self._broadcast(_portable(error) if error is not None else None, lowest)
        if error is not None:
            raise error
        assert failure is not None
        raise failure from RuntimeError(f"The error below happened on rank {lowest}.")

    def on_first(self, work: Callable[[], T]) -> T:
        """Run ``work`` on the first rank, and give every rank its result or its failure."""
        return self.first(self.together(lambda: work() if self.rank == 0 else None))  # type: ignore[return-value]


class Channel(HostGroup):
    """The same ranks with tags of its own, for one of several users of a group that each have a thread."""

    def __init__(self, ranks: HostGroup, number: int) -> None:
        super().__init__(ranks.group)
        self.timeout = ranks.timeout
        self._first_tag = (number + 1) % 2**20 * 2**10

    def send(self, tensor: Tensor, rank: int, tag: int = 0) -> dist.Work:
        return super().send(tensor, rank, self._first_tag + tag)

    def receive(self, tensor: Tensor, rank: int, tag: int = 0) -> dist.Work:
        return super().receive(tensor, rank, self._first_tag + tag)


ALONE = HostGroup()


def _over(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
