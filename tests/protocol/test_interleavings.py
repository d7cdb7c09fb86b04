"""The protocol by itself, through thousands of seeded scripts and orders of the ranks' turns."""

import os
import random
from dataclasses import replace
from functools import partial

import pytest

from lightning_hsdp.engine.protocol.requests import OutOfStepError
from tests.protocol.scripted import Rank, Script, play
from tests.protocol.simulation import Deadlock, MemoryGroup, Simulation

# For a longer search.
TIMES = int(os.environ.get("TEST_INTERLEAVINGS", 1))

SCRIPTS = {
    "two ranks": (1000, Script(0, steps=1, disorder=0.3)),
    "three ranks": (300, Script(0, replica_size=3, steps=1, disorder=0.3)),
    "leaving a plan": (250, Script(0, steps=5, disorder_from=3)),
    "two replicas that accumulate": (150, Script(0, replicas=2, steps=1, micro_batches=2)),
    "replicas of one rank": (200, Script(0, replicas=3, replica_size=1, steps=1, micro_batches=2)),
    "shared batches": (100, Script(0, replica_size=4, ranks_per_batch=2, steps=1)),
    "local steps": (50, Script(0, replicas=2, mode="local", steps=1, micro_batches=2)),
    "asynchronous rounds": (50, Script(0, replicas=2, mode="async")),
}


def seeded(script, count):
    return (replace(script, seed=seed) for seed in range(count * TIMES))


@pytest.mark.parametrize("name", SCRIPTS)
def test_all_ranks_finish_and_run_the_same_collectives_in_the_same_order(name):
    count, script = SCRIPTS[name]
    orders = set()
    for each in seeded(script, count):
        ranks, outcomes = play(each)
        assert outcomes == [each.steps] * len(ranks), each
        for rank in ranks:
            assert all(ranks[members[0]].log[members] == log for members, log in rank.log.items()), each
        orders.add(str(ranks[0].log))
    assert len(orders) > count / 5


@pytest.mark.parametrize("mode", ["exact", "local", "async"])
def test_a_signal_to_one_rank_stops_all_after_the_same_step(mode):
    stopped_early = 0
    for script in seeded(Script(0, replicas=2, mode=mode, units=1, steps=4, disorder=0), 30):
        _, outcomes = play(replace(script, signal=(script.seed % 4, 0)))
        assert len(set(outcomes)) == 1 and outcomes[0] >= 1, script
        stopped_early += outcomes[0] < script.steps
    assert stopped_early >= (1 if mode == "async" else 30)


def test_a_steady_step_takes_the_same_messages_however_many_units_it_has():
    def messages(units, steps):
        ranks, _ = play(Script(0, units=units, steps=steps, disorder=0))
        return ranks[0].simulation.messages

    # Four in the replica and two barriers, and each is one hop in both directions.
    assert [messages(units, 6) - messages(units, 5) for units in (1, 20)] == [12, 12]


@pytest.mark.parametrize("mode", ["exact", "local"])
@pytest.mark.parametrize("short", [(1,), (2, 3)], ids=["a rank", "a replica"])
def test_all_ranks_raise_if_some_have_fewer_batches(mode, short):
    class Short(Rank):
        def fit(self):
            self.script = replace(self.script, steps=1 if self.rank in short else 2)
            return super().fit()

    for script in seeded(Script(0, replicas=2, mode=mode, units=1, disorder=0), 15):
        _, outcomes = play(script, Short)
        assert all("The ranks are at different points" in str(outcome) for outcome in outcomes), script


def test_all_ranks_raise_if_one_writes_by_itself():
    class Writer(Rank):
        def hook(self):
            self.user_code()
            if self.rank == 1:
                self.coordinator.request_write(0, "clamps a weight")

    for script in seeded(Script(0, replica_size=3), 50):
        _, outcomes = play(script, Writer)
        assert all(isinstance(each, OutOfStepError) and "rank 1: clamps" in str(each) for each in outcomes), script


def test_a_collective_without_serving_first_is_caught():
    class Impatient(Rank):
        def hook(self):
            if self.rank == 0:
                self.weights[0].read()
            self.collective(self.world, "an all-reduce that breaks the rule")

    with pytest.raises(Deadlock):
        play(Script(0), Impatient)


@pytest.mark.parametrize("freed_on", [None, 0, 1])
def test_the_edits_of_a_model_are_shared_only_if_no_rank_has_freed_it(freed_on):
    class Edited:
        has_unshared_buffers = False

        def __init__(self, owner):
            self.owner = owner
            self.has_unshared_edits = True

        def share_edits(self):
            self.owner.collective(self.owner.world, "edits")
            self.has_unshared_edits = False

    def wait(owner):
        owner.barriers.add_model(model := Edited(owner))
        if owner.rank == freed_on:
            del model
        owner.barriers.wait_for_all("a hook")
        return owner.log

    for script in seeded(Script(0, replicas=2, replica_size=1), 10):
        simulation = Simulation(script.seed)
        logs = simulation.run({rank: partial(wait, Rank(simulation, script, rank)) for rank in (0, 1)})
        assert list(logs.values()) == [{(0, 1): ["edits"]} if freed_on is None else {}] * 2


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_bounds_are_those_of_the_ranks_that_give_a_number(size):
    draw = random.Random(size)
    rows = [[draw.choice([None, 7, draw.randrange(-(2**62), 2**62)]) for _ in range(20)] for _ in range(size)]
    rows[0] = [7 if value is None else value for value in rows[0]]
    simulation = Simulation(size)
    groups = [MemoryGroup(simulation, "all", tuple(range(size)), rank) for rank in range(size)]
    found = simulation.run({each.rank: lambda each=each: each.bounds(rows[each.rank]) for each in groups})
    given = [[value for value in column if value is not None] for column in zip(*rows, strict=True)]
    assert list(found.values()) == [[(min(column), max(column)) for column in given]] * size
