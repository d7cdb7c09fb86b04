"""Talking between ranks on the host, over gloo, so that no GPU has to wait."""

import pickle
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """A gloo group, or with no group one process on its own."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self.group = group
        self.rank = group.rank() if group is not None else 0
        self.size = group.size() if group is not None else 1
        # Seconds spent in `maximum`, which is where ranks meet.
        self.waited = 0.0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather_on_first(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and an empty list on the others."""
        values = [value] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.group, group_dst=0)
        return values

    def first(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]

    def maximum(self, values: list[int]) -> list[int]:
        """The elementwise maximum. It takes log2(size) hops, where gloo's ring would take two for each rank."""
        started = time.perf_counter()
        mine = torch.tensor(values, dtype=torch.int64, device="cpu")
        theirs = torch.empty_like(mine)
        distance, tag = 1, 2 + len(values)  # Gloo aborts the process if a message has another length than expected.
        while distance < self.size:
            receiving = self.receive(theirs, (self.rank - distance) % self.size, tag)
            self.send(mine, (self.rank + distance) % self.size, tag).wait()
            receiving.wait()
            torch.maximum(mine, theirs, out=mine)
            distance *= 2
        self.waited += time.perf_counter() - started
        return mine.tolist()

    def send(self, tensor: Tensor, rank: int, tag: int = 0) -> Any:
        return dist.isend(tensor, group=self.group, group_dst=rank, tag=tag)

    def receive(self, tensor: Tensor, rank: int, tag: int = 0) -> Any:
        return dist.irecv(tensor, group=self.group, group_src=rank, tag=tag)

    def together(self, work: Callable[[], T]) -> T:
        """Run ``work`` on every rank. If it fails anywhere, every rank raises the first failure."""
        result, error = None, None
        try:
            result = work()
        except Exception as caught:
            error = caught
        if self.maximum([error is not None]) == [0]:
            return result  # type: ignore[return-value]
        errors = self.gather(error and _portable(error))
        if error is not None:
            raise error
        rank, failure = next((rank, failure) for rank, failure in enumerate(errors) if failure is not None)
        raise failure from RuntimeError(f"The error below happened on rank {rank}.")

    def on_first(self, work: Callable[[], T]) -> T:
        """Run ``work`` on the first rank, and give every rank its result or its failure."""
        return self.first(self.together(lambda: work() if self.rank == 0 else None))  # type: ignore[return-value]


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def name_ranks(ranks: Iterable[int]) -> str:
    """For messages: "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    starts = [rank for rank in ordered if rank - 1 not in ordered]
    ends = [rank for rank in ordered if rank + 1 not in ordered]
    spans = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"


def who_says_what(answers: list[str]) -> str:
    """For messages: "ranks 0-2: one answer; rank 3: another"."""
    return "; ".join(
        f"{name_ranks(rank for rank, given in enumerate(answers) if given == answer)}: {answer}"
        for answer in dict.fromkeys(answers)
    )
