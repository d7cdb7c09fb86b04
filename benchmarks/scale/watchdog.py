"""How much of the store's one thread the watchdogs take, in a steady run and in a stall.

python -m benchmarks.scale watchdog

The store is a real TCPStore in a process of its own, on loopback, and its CPU time is measured. One client plays every
rank in turn with the strategy's own code, over a few connections where a job has two for each rank.

The steady share is measured for some seconds at the job's true rate. In the stall, one rank hangs, all the others notice,
time out, report and leave. Those requests are all made and measured, but without the waits between them. The stall's
share is extrapolated: their cost over a `timeout` of ten minutes, on top of the steady share.
"""

import itertools
import multiprocessing
import time
from contextlib import contextmanager, redirect_stderr
from datetime import timedelta
from io import StringIO
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from benchmarks import measure
from lightning_hsdp.health import failures, watchdog

RANKS, TIMEOUT, STEADY_SECONDS, CONNECTIONS = (64, 1_024, 16_384), timedelta(minutes=10), 5, 32
AT_MOST_PERCENT = 5


def serve(pipe):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipe.send(store.port)
    while pipe.recv():
        pipe.send(time.process_time())


@contextmanager
def running_store():
    """Its port, and a function that gives its CPU seconds so far."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    (server := context.Process(target=serve, args=(theirs,), daemon=True)).start()

    def cpu_seconds():
        pipe.send(True)
        return pipe.recv()

    yield pipe.recv(), cpu_seconds
    pipe.send(False)
    server.join()


class Clock:
    """For the strategy's code, so that its waits take no time."""

    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def job(size, port):
    """Each rank's `Failures`, without the watchdog's thread. The last rank is one collective behind the others."""
    connections = itertools.cycle([dist.TCPStore("127.0.0.1", port) for _ in range(CONNECTIONS)])
    begun = {"world 0": 7, "shard 0": 7, "replicate 0": 7}
    with (
        mock.patch.object(failures, "default_store", lambda: next(connections)),
        mock.patch.object(failures, "another_connection", lambda *_: next(connections)),
        mock.patch.object(watchdog.Watchdog, "start", watchdog.Watchdog.beat),
    ):
        return [
            failures.Failures(
                SimpleNamespace(rank=rank, size=size, first=lambda _: f"job of {size}"),
                lambda rank=rank: watchdog.Position(1000, 0, int(rank < size - 1)),
                lambda: begun,
                TIMEOUT,
                None,
            )
            for rank in range(size)
        ]


def steady_share(ranks, cpu_seconds):
    gap, before, started = ranks[0].watchdog.interval / len(ranks), cpu_seconds(), time.monotonic()
    beats = round(STEADY_SECONDS / gap)
    for turn, rank in zip(range(beats), itertools.cycle(ranks)):
        time.sleep(max(started + turn * gap - time.monotonic(), 0))
        rank.watchdog.beat()
    return (cpu_seconds() - before) / (beats * gap)


def stall_seconds(ranks, clock, cpu_seconds):
    before, said = cpu_seconds(), StringIO()
    with redirect_stderr(said), mock.patch.object(failures, "disconnect_all"):
        clock.sleep(TIMEOUT.total_seconds())
        for rank in ranks:
            rank.watchdog.beat()
        for rank in ranks[:-1]:
            rank.spread(error := dist.DistError("Timed out."))
            rank.watchdog.beat()  # It hears the verdict.
    assert f"Furthest behind: rank {len(ranks) - 1}." in said.getvalue() and "Rank 0 failed first" in str(error)
    return cpu_seconds() - before


def main():
    rows, clock = [], Clock()
    with (
        running_store() as (port, cpu_seconds),
        mock.patch.object(failures, "time", clock),
        mock.patch.object(watchdog, "time", clock),
    ):
        for size in RANKS:
            ranks = job(size, port)
            steady = 100 * steady_share(ranks, cpu_seconds)
            seconds = stall_seconds(ranks, clock, cpu_seconds)
            shares = (steady, steady + 100 * seconds / TIMEOUT.total_seconds())
            verdicts = (measure.verdict(share, AT_MOST_PERCENT) for share in shares)
            rows.append([f"{size:,}", f"{ranks[0].watchdog.interval:g}", *verdicts, f"{seconds:.2f}"])
    measure.table(
        "The watchdogs' use of the store's thread",
        [
            "Ranks",
            "Seconds between a rank's beats",
            "Steady, %",
            "In a stall, %",
            "The stall and its failure, CPU seconds",
        ],
        rows,
    )
