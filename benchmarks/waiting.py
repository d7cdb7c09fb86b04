"""The suites of `benchmarks.link` that show what replicas wait for, and the one on the floor."""

import itertools
import os
import statistics
import time
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist

from benchmarks import measure, network
from benchmarks.turns import WARM_UP, Run
from examples.gpt import Block
from lightning_hsdp import DiLoCo, HSDPStrategy

ROUND = 50
UNLIMITED, SLOW, FAR, STALLING = "Unlimited", "A gradient takes 100 steps", "100 ms of round trip", "Stalls in turn"
BOUNDS = {UNLIMITED: None, SLOW: 1.05, FAR: 1.05, STALLING: 1.1}


def zero2(mode):
    return partial(HSDPStrategy, auto_wrap_policy=Block, sharding_strategy="HYBRID_SHARD_ZERO2", replica_sync=mode)


def compute_time(bench, steps=10):
    floor = bench.start({}, steps)
    floor.measure(steps)
    floor.advance()
    return statistics.mean(floor.seconds)


def for_each_thread(change, *arguments):
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            change(int(thread), *arguments)


@contextmanager
def without_preemption():
    """Where ranks share a core, gloo's threads otherwise interrupt the rank that they wait for, and spin for a time slice."""
    for_each_thread(os.sched_setscheduler, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        for_each_thread(os.sched_setscheduler, os.SCHED_OTHER, os.sched_param(0))


@contextmanager
def cores_apart():
    """Each host gets half of the cores, or one that stalls would lend its share to the other."""
    cores = sorted(os.sched_getaffinity(0))
    for_each_thread(os.sched_setaffinity, cores[int(os.environ["NODE_RANK"]) :: 2] or cores)
    try:
        yield
    finally:
        for_each_thread(os.sched_setaffinity, cores)


class Stalls:
    """In each step one replica stands still for ``seconds``, and in the next step the other."""

    def __init__(self):
        self.seconds, self._steps = 0.0, 0

    def after(self, after_step):
        self._steps += 1
        after_step()
        if self._steps % 2 == int(os.environ["NODE_RANK"]):
            time.sleep(self.seconds)


class Round(NamedTuple):
    """Means over its steps."""

    seconds: float
    # The CPU time of a host's ranks, for each of its cores, and then its own stalls.
    busy: float
    stalled: float
    sent: float


def under_each_condition(bench, mode, turns):
    """One run has a round's steps under each condition in turn. Runs that took turns would give a round extra time."""
    rate, stalls, found = bench.model_bytes / (100 * compute_time(bench)), Stalls(), {}
    order = [name for turn in range(turns) for name in list(BOUNDS)[:: -1 if turn % 2 else 1]]
    lead = ROUND - 10  # So that a round is sent and applied under one condition.

    def train(after_step):
        bench.train(zero2(mode), lead + ROUND * len(order), 1, "32-true", partial(stalls.after, after_step))

    run = Run(bench.device, train)
    run.measure(lead - WARM_UP)
    stall, cores = max(measure.from_all_ranks(run.seconds[-1])), 2 * len(os.sched_getaffinity(0))
    for name in order:
        network.set_rate(rate if name == SLOW else None)
        stalls.seconds = stall * (name == STALLING)
        with network.round_trip(0.1) if name == FAR else nullcontext():
            before = time.process_time()
            run.measure(ROUND)
            used = time.process_time() - before
        busy = sum(measure.from_all_ranks(used)) / cores / ROUND
        found.setdefault(name, []).append(Round(run.seconds[-1], busy, stalls.seconds / 2, run.bytes[-1]))
    network.set_rate(None)
    run.advance()
    return found


def over_unlimited(rounds, unlimited):
    """The machine's speed drifts from one round to the next, and the CPU time of a round's work shows by how much."""
    seconds_per_busy = sum(each.seconds for each in unlimited) / sum(each.busy for each in unlimited)
    return sum(each.seconds for each in rounds) / sum(each.busy * seconds_per_busy + each.stalled for each in rounds)


def delay(bench):
    if not network.is_ours():
        return
    with cores_apart():
        ours = under_each_condition(bench, DiLoCo(ROUND, wire="int4", delay=25), bench.arguments.rounds)
        control = under_each_condition(bench, DiLoCo(ROUND, wire="int4"), 1)
    lines = []
    for name, rounds in ours.items():
        sent = statistics.mean(each.sent for each in rounds) / bench.model_bytes
        lines.append([
            name,
            measure.verdict(over_unlimited(rounds, ours[UNLIMITED]), BOUNDS[name]),
            f"{over_unlimited(control[name], control[UNLIMITED]):.2f}",
            measure.verdict(sent, 0.003 if name == SLOW else None, digits=4),
            ", ".join(f"{each.seconds:.2f} ({each.busy:.2f})" for each in rounds),
        ])  # fmt: skip
    measure.table(
        "delay: the step of DiLoCo(every=50, wire='int4'), over that on an unlimited link plus its own stalls",
        ["", "`delay=25`", "`delay=0`", "Link, model sizes", "Seconds (CPU seconds) in each round"],
        lines,
    )


def messages(bench):
    """With four micro-batches, in which plain FSDP2's replicas never wait for each other."""
    if not network.is_ours():
        return
    turns, calls, lines = bench.arguments.steps, itertools.count(int(os.environ["NODE_RANK"])), []
    stall = max(measure.from_all_ranks(compute_time(bench))) / 4
    ways = {"reshard": True}, partial(HSDPStrategy, auto_wrap_policy=Block)
    conditions = {
        UNLIMITED: nullcontext(),
        "20 ms of round trip": network.round_trip(0.02),
        STALLING: mock.patch.object(bench, "before_forward", lambda: time.sleep(stall * (next(calls) % 2))),
    }
    runs = [bench.start(way, turns * len(conditions), 4) for way in ways]
    for name, condition in conditions.items():
        with cores_apart(), without_preemption(), condition:
            for turn in range(turns):
                for run in runs[:: -1 if turn % 2 else 1]:
                    run.measure(1)
        theirs, mine = (statistics.mean(run.seconds[-turns:]) for run in runs)
        lines.append([name, f"{theirs:.2f}", f"{mine:.2f}", measure.verdict(mine / theirs, 1.05)])
    for run in runs:
        run.advance()
    measure.table("messages: a step of 4 micro-batches", ["", "Hand-written, s", "HSDPStrategy, s", "Ratio"], lines)


def int4(bench):
    """Each mode takes a step on the limited link and one on the unlimited, in turn."""
    turns, rate = bench.arguments.steps, bench.model_bytes / (4 * compute_time(bench))
    runs = {wire: bench.start(zero2(wire), 2 * turns) for wire in ("int8", "int4")}
    for _ in range(turns):
        for limit in (None, rate):
            network.set_rate(limit)
            for run in runs.values():
                run.measure(1)
    network.set_rate(None)
    lines = []
    for wire, run in runs.items():
        run.advance()
        ratio, sent = (
            sum(run.seconds[1::2]) / sum(run.seconds[::2]),
            statistics.mean(run.bytes[1::2]) / bench.model_bytes,
        )
        bounds = (1.15, 0.14) if wire == "int4" else (None, None)
        lines.append([f'`"{wire}"`', measure.verdict(ratio, bounds[0]), measure.verdict(sent, bounds[1], digits=3)])
    measure.table("int4: a gradient takes 4 steps", ["", "Step / unlimited link", "Link, model sizes"], lines)


def floor(bench):
    """Where the time above the floor goes when nothing crosses the link."""
    turns, group = 2 * bench.arguments.steps, bench.mesh.get_group("shard")
    model = bench.model()
    sizes = [sum(param.numel() for param in block.parameters()) for block in model.blocks]
    wholes = [torch.zeros(size, device=bench.device) for size in (*sizes, bench.model_bytes // 4 - sum(sizes))]

    def with_collectives(after_step):
        def send():
            for whole in wholes:
                part = whole.new_zeros(len(whole) // group.size())
                dist.all_gather_into_tensor(whole, part, group)
                dist.reduce_scatter_tensor(part, whole, group=group)
            after_step()

        bench.train({}, WARM_UP + turns, 1, "32-true", send)

    def in_a_trainer(after_step):
        own = [int(os.environ["LOCAL_RANK"])] if bench.device == "cuda" else 1
        callbacks = [measure.AfterStep(after_step)]
        trainer = L.Trainer(accelerator=bench.device, devices=own, max_epochs=1, callbacks=callbacks, **measure.QUIET)
        trainer.fit(bench.model(), torch.utils.data.DataLoader(bench.batches(WARM_UP + turns, 1), batch_size=None))

    runs = {
        "A plain loop": bench.start({}, turns),
        "The same in Lightning's Trainer": Run(bench.device, in_a_trainer),
        "A plain loop, and the shard group's collectives on spare buffers": Run(bench.device, with_collectives),
        "Hand-written FSDP2 in the shard group": bench.start({"reshard": False, "axis": "shard"}, turns),
        "`HSDPStrategy` between two rounds": bench.start(zero2(DiLoCo(10**6, delay=1)), turns),
    }
    for turn in range(turns):
        for run in list(runs.values())[:: -1 if turn % 2 else 1]:
            run.measure(1)
    for run in runs.values():
        run.advance()
    base = sum(runs["A plain loop"].seconds)
    lines = [[name, f"{sum(run.seconds) / base:.2f}"] for name, run in runs.items()]
    measure.table(f"floor: {base / turns:.2f} s", ["", "Step / floor"], lines)


SUITES = {"messages": messages, "delay": delay, "int4": int4, "floor": floor}
