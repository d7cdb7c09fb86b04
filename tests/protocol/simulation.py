"""Ranks as coroutines in one process, with a transport in memory and a seeded order of their turns."""

import random
from collections import defaultdict, deque
from types import SimpleNamespace

from greenlet import greenlet

from lightning_hsdp.mesh.host import HostGroup


class Deadlock(AssertionError):
    pass


class Simulation:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._scheduler = greenlet.getcurrent()
        # For each coroutine: what it waits for, and a description of that.
        self._waiting = {}
        self._queues = defaultdict(deque)
        self._collectives = {}
        self.messages = 0

    def wait_until(self, condition, what):
        """Others may run first, also if the condition already holds."""
        if not condition() or self._random.random() < 0.2:
            self._waiting[greenlet.getcurrent()] = condition, what
            self._scheduler.switch()

    def run(self, bodies):
        """What each has returned or raised. Some are much slower than others, as ranks are."""
        outcomes = {}

        def coroutine(name, body):
            def run():
                try:
                    outcomes[name] = body()
                except RuntimeError as error:
                    outcomes[name] = error

            return greenlet(run)

        names = {coroutine(name, body): name for name, body in bodies.items()}
        speeds = {each: self._random.choice((1, 1, 30)) for each in names}
        self._waiting = {each: (lambda: True, "its start") for each in names}
        while self._waiting:
            ready = [each for each, (condition, _) in self._waiting.items() if condition()]
            if not ready:
                waits = {names[each]: what for each, (_, what) in self._waiting.items()}
                raise Deadlock(f"These wait for ever: {waits}. These have ended: {outcomes}.")
            (chosen,) = self._random.choices(ready, [speeds[each] for each in ready])
            del self._waiting[chosen]
            chosen.switch()
        return outcomes

    def post(self, route, is_send, tensor):
        """As with gloo, a send ends only once its receive has been posted."""
        mine = SimpleNamespace(tensor=tensor, is_done=False, route=route)
        if not self._queues[route, not is_send]:
            self._queues[route, is_send].append(mine)
            return mine
        other = self._queues[route, not is_send].popleft()
        source, target = (mine, other) if is_send else (other, mine)
        assert source.tensor.nbytes == target.tensor.nbytes, f"Gloo would abort on {route}."
        target.tensor.copy_(source.tensor)
        mine.is_done = other.is_done = True
        self.messages += 1
        return mine

    def collective(self, members, what):
        """One on the device. It blocks, and all members must have come for the same."""
        if len(members) == 1:
            return
        arrived = self._collectives.setdefault(members, [])
        arrived.append(what)
        assert what == arrived[0], f"Ranks {members} run different collectives: {arrived}."
        if len(arrived) == len(members):
            del self._collectives[members]
        self.wait_until(lambda: len(arrived) == len(members), what)


class MemoryGroup(HostGroup):
    """The real algorithms of a `HostGroup`, over the simulation's queues."""

    def __init__(self, simulation, purpose, members, rank):
        super().__init__(SimpleNamespace(rank=lambda: members.index(rank), size=lambda: len(members)))
        self._simulation = simulation
        self._name = purpose, members

    def send(self, tensor, rank, tag=0):
        return self._simulation.post((self._name, self.rank, rank, tag), True, tensor)

    def receive(self, tensor, rank, tag=0):
        return self._simulation.post((self._name, rank, self.rank, tag), False, tensor)

    def wait(self, work):
        self._simulation.wait_until(lambda: work.is_done, work.route)


class Lock:
    """A real one would block the only thread."""

    def __init__(self, simulation):
        self._simulation = simulation
        self._is_taken = False

    def __enter__(self):
        self._simulation.wait_until(lambda: not self._is_taken, "a lock")
        self._is_taken = True

    def __exit__(self, *_):
        self._is_taken = False
