"""A rank that trains by a random script. It has the real protocol, and an engine without tensors that keeps its rule."""

import random
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

from lightning_hsdp.engine.protocol import labels
from lightning_hsdp.engine.protocol.backward import BackwardNeeds, agree_on_backward
from lightning_hsdp.engine.protocol.barriers import Barriers, Progress
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.protocol.heartbeat import Heartbeat
from lightning_hsdp.runtime import PendingSignals
from tests.protocol.simulation import Lock, MemoryGroup, Simulation

HEALTHY = SimpleNamespace(is_interrupted=False, save_has_failed=False, waiting_at=lambda _: nullcontext())


@dataclass(frozen=True)
class Script:
    seed: int
    replicas: int = 1
    replica_size: int = 2
    ranks_per_batch: int = 1
    # "exact", "local" or "async".
    mode: str = "exact"
    units: int = 3
    steps: int = 2
    micro_batches: int = 1
    # How likely a rank is to do something by itself, wherever user code runs.
    disorder: float = 0.15
    # The first step in which it may. Plans are followed from the third.
    disorder_from: int = 0
    # The rank and the step in which it gets a signal.
    signal: tuple[int, int] | None = None


class Unit:
    def __init__(self, rank, number):
        self.rank = rank
        self.number = number
        self.name = f"unit {number}"
        self.is_unsharded = self.is_in_use = False

    def unshard(self, is_training=False):
        if not self.is_unsharded:
            self.rank.coordinator.request_unshard(self, is_training)
            self.join_all_gather()
        self.is_unsharded = self.is_in_use = True

    def join_all_gather(self):
        self.rank.collective(self.rank.replica, ("all-gather", self.name))

    def reshard(self):
        self.is_unsharded = self.is_in_use = False

    def reshard_if_unused(self):
        self.is_unsharded = self.is_in_use


class Weight:
    def __init__(self, rank, number):
        self.rank = rank
        self.number = number

    def read(self):
        self.rank.coordinator.request_read(self.number, f"reads {self.number}", [self.number])
        self.join_all_gather()

    def join_all_gather(self):
        self.rank.collective(self.rank.replica, ("all-gather", self.number))


class Rank:
    def __init__(self, simulation, script, rank):
        self.simulation = simulation
        self.script = script
        self.rank = rank
        self.step = 0
        # The collectives that it has run, by the ranks that take part.
        self.log = {}
        self.world = tuple(range(script.replicas * script.replica_size))
        self.replica = self._block(script.replica_size)
        self.same_batch = self._block(script.ranks_per_batch)
        self.same_shard = self.world[rank % script.replica_size :: script.replica_size]
        # What all ranks do, what those with one batch do, and what this one does.
        self.common = random.Random(script.seed)
        self.by_batch = random.Random(f"{script.seed} batch {self.same_batch}")
        self.own = random.Random(f"{script.seed} rank {rank}")

        world = MemoryGroup(simulation, "world", self.world, rank)
        replica = MemoryGroup(simulation, "replica", self.replica, rank)
        self.coordinator = GatherCoordinator(replica)
        self.coordinator._explaining_wait = lambda _: nullcontext()  # It would start a thread for each rank.
        self.coordinator.start_run(world, script.ranks_per_batch)
        self.root, *self.units = [Unit(self, number) for number in range(script.units + 1)]
        self.coordinator.units.update({unit.number: unit for unit in (self.root, *self.units)})
        self.weights = [Weight(self, number) for number in (1, 2, 3)]
        self.coordinator.tensors.update({weight.number: weight for weight in self.weights})

        self.heartbeat = None
        if script.mode == "async":
            self.heartbeat = Heartbeat(MemoryGroup(simulation, "heartbeat", self.same_shard, rank), list(self.replica))
            self.heartbeat._lock = Lock(simulation)
        self.signals = PendingSignals()
        mode = SimpleNamespace(local_sgd=script.mode != "exact", repeats_closure=False)
        parts = mode, self.heartbeat, HEALTHY, Progress(), self.signals
        self.barriers = Barriers(self.coordinator, world, replica, *parts)
        self.barriers._has_warned = True
        self.has_ended = False

    def _block(self, size):
        return tuple(range(self.rank // size * size, self.rank // size * size + size))

    def collective(self, members, what):
        self.log.setdefault(members, []).append(what)
        self.simulation.collective(members, what)

    def chance(self, source):
        return source.random() < self.script.disorder and self.step >= self.script.disorder_from

    def serve(self):
        self.coordinator.serve_until_all_arrive()

    def user_code(self):
        while self.chance(self.own):
            self.own.choice(self.weights).read()

    def hook(self):
        """User code outside a forward, in which all ranks may also write, read or reduce."""
        self.user_code()
        if self.chance(self.common):
            self.coordinator.request_write(self.common.randrange(3), "clamps a weight")
        if self.chance(self.common):
            self.common.choice(self.weights).read()
        if self.chance(self.common):
            self.barriers.before_collective_of_all()
            self.collective(self.world, "the user's all-reduce")

    def forward(self, is_training):
        """Returns the units that it has called. Some are skipped, repeated or swapped."""
        called = [unit for unit in self.units if not self.chance(self.by_batch)]
        if self.chance(self.by_batch):
            called.insert(self.by_batch.randrange(len(called) + 1), self.by_batch.choice(self.units))
        if self.chance(self.by_batch):
            called.reverse()
        self.root.unshard(is_training)
        for unit in called:
            self.user_code()
            unit.unshard(is_training)
            if len(self.same_batch) > 1:
                self.coordinator.request_batch_collective(f"sums in {unit.name}", is_compared=True)
                self.collective(self.same_batch, ("all-reduce", unit.name))
            unit.reshard()
        return called

    def backward(self, called, averages):
        has_hook = self.chance(self.own)
        order = tuple((unit.number, enters) for unit in reversed(called) for enters in (True, False))
        self.serve()
        agreed = agree_on_backward(self.barriers, BackwardNeeds(order, may_gather_in_backward=has_hook), averages)
        pinned = [unit for unit in self.units if unit.number in agreed.pinned]
        for unit in pinned:
            unit.unshard()
        if pinned:
            self.serve()

        def reduce(unit):
            if agreed.may_gather_in_backward:
                self.serve()
            self.collective(self.replica, ("reduce-scatter", unit.name))
            if averages and self.script.mode == "exact":
                self.collective(self.same_shard, ("all-reduce", unit.name))
            unit.reshard()

        with self.coordinator.running_backward(agreed.may_gather_in_backward):
            for unit in [unit for unit in reversed(called) if unit not in pinned]:
                if agreed.may_gather_in_backward:
                    self.serve()
                unit.unshard()
                if has_hook:
                    self.own.choice(self.weights).read()
                reduce(unit)
            for unit in (*pinned, self.root):
                reduce(unit)

    def train_step(self):
        for index in range(self.script.micro_batches):
            self.barriers.before_training_call(f"batch {self.step}.{index}", starts_step=index == 0)
            self.hook()
            self.backward(self.forward(is_training=True), averages=index == self.script.micro_batches - 1)
        self.user_code()
        self.serve()
        self.collective(self.replica, "the gradient's norm")
        self.coordinator.optimizer_steps += 1

    def evaluate(self):
        self.barriers.wait_for_all(labels.EVALUATING)
        for _ in range(self.by_batch.randrange(3)):
            self.forward(is_training=False)
            self.root.reshard()
        self.barriers.wait_for_all(labels.EVALUATED)

    def fit(self):
        """Returns the number of steps that it has taken."""
        try:
            while self.step < self.script.steps and not self.barriers.agreed_signals:
                if self.script.signal == (self.rank, self.step):
                    self.signals.bits = 1
                self.train_step()
                self.step += 1
                if self.chance(self.common):
                    self.evaluate()
            self.barriers.wait_for_all(labels.ENDING)
            return self.step
        finally:
            self.has_ended = True

    def beat(self):
        """The heartbeat's thread. Its first beat comes at any time, and each other after a turn of the scheduler's."""
        while self.heartbeat.exchange(is_leaving=self.has_ended):
            turns = iter((False, True))
            self.simulation.wait_until(lambda turns=turns: next(turns, True), "the next beat")


def play(script, cls=Rank):
    """The ranks, and what each has returned or raised. A deadlock or two different collectives fail the test."""
    simulation = Simulation(script.seed)
    ranks = [cls(simulation, script, rank) for rank in range(script.replicas * script.replica_size)]
    bodies = {rank.rank: rank.fit for rank in ranks}
    if script.mode == "async":
        bodies |= {f"heartbeat {rank.rank}": rank.beat for rank in ranks[:: script.replica_size]}
    outcomes = simulation.run(bodies)
    return ranks, [outcomes[rank.rank] for rank in ranks]
