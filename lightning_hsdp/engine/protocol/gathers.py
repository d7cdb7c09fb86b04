"""How the ranks of a replica agree on the next all-gather.

User code does not keep them in step: one rank has fewer batches, another drops a layer, a callback prints a weight on
rank 0 alone. So each rank sends a `Request`, and all hear the highest and the lowest. If those are equal, all go on.
Otherwise all carry out the highest, and the ranks that wanted something else ask again.

Training would pay a message for each unit, so the ranks follow `GatherPlans` once the order has repeated. There are no
plans if ranks share a batch, since a rank that waits inside a split layer cannot join an all-gather.
"""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

import torch

from lightning_hsdp._torch.autograd import in_backward
from lightning_hsdp.engine.protocol.gather_plans import GatherPlans
from lightning_hsdp.engine.protocol.requests import Kind, OutOfStepError, Request, unit_key, unit_number
from lightning_hsdp.mesh.host import Bounds, HostGroup
from lightning_hsdp.mesh.store import is_from_a_collective
from lightning_hsdp.support.background import Alarm
from lightning_hsdp.support.messages import WHOLE_MODEL, say, who_says_what
from lightning_hsdp.support.patches import temporarily

# Seconds that a read waits for the other ranks before it says so.
_EXPLAIN_AFTER = 10.0
# The number of a tensor that the ranks have made without a message, and so cannot ask each other for.
UNNAMED = 0


class Mode(Enum):
    """What a rank may assume about the others, when its code touches a sharded tensor."""

    RUNNING = auto()  # They keep the protocol's rule, and so will soon serve a request.
    SPMD = auto()  # They run the same code, since it is ours, so no request is needed.
    AFTER_RUN = auto()  # They may have left, so it turns to them only if it cannot do without.


class GatherableUnit(Protocol):
    name: str
    # All ranks give a unit the same.
    number: int

    def join_all_gather(self) -> None: ...

    def reshard_if_unused(self) -> None: ...


class GatherableTensor(Protocol):
    def join_all_gather(self) -> None: ...


class FullCopies(Protocol):
    """The full copies of sharded tensors that user code has views of, and may have edited."""

    @property
    def has_full_copies(self) -> bool: ...

    def write_back(self) -> None: ...


class _Thread(NamedTuple):
    process: int
    identity: int

    @classmethod
    def current(cls) -> "_Thread":
        return cls(os.getpid(), threading.get_ident())


class _Reply(NamedTuple):
    """What all ranks hear in one exchange."""

    key: Bounds
    has_left_plan: Bounds
    has_full_copies: Bounds
    work_digest: Bounds
    # These two are the caller's to choose.
    flag: Bounds
    label: Bounds


class GatherCoordinator:
    """The host-side protocol by which a replica's ranks agree on the next all-gather.

    It serves all of the replica's models, since a rank may wait in one while another runs.
    """

    def __init__(self, replica: HostGroup) -> None:
        self._replica = replica
        self._world = replica
        self._ranks_per_batch = 1
        self._plans = GatherPlans()
        self._alarm = Alarm()
        self._mode = Mode.AFTER_RUN
        self._thread = _Thread.current()
        # Those that have started a run. Several may take turns.
        self._starters: set[_Thread] = set()
        # Whether this rank has joined a planned all-gather that it did not need, and has not told the others yet.
        self._has_left_plan = False
        # Whether the ranks may have different units unsharded.
        self._has_diverged = False

        self.units: WeakValueDictionary[int, GatherableUnit] = WeakValueDictionary()
        self.tensors: WeakValueDictionary[int, GatherableTensor] = WeakValueDictionary()
        # Tensors that this rank has dropped, and that a rank which is behind may still ask for.
        self.dropped: dict[int, GatherableTensor] = {}
        # The edits of its full copies are written back before each request, so that all ranks write in the order of the user's code.
        self.tracker: FullCopies | None = None
        self.any_rank_has_full_copies = False
        # Whether a backward is running, whose all-gathers the ranks have agreed on, and whether they serve in it even so.
        self.in_backward = False
        self.serves_in_backward = False
        # How often all ranks have wanted the same. Tensors that they make together are numbered by it.
        self.unanimous_replies = 0
        # The optimizer steps of this run, over all of its models.
        self.optimizer_steps = 0
        # While an unknown optimizer runs on shards, each read is a request, although that is an SPMD region.
        self.compares_reads = False
        # A digest of what such optimizers have done with sharded tensors, which every message compares.
        self.work_digest = 0
        # A digest of their edits through views, which may round differently, and so counts only once they run a collective.
        self.edits_digest = 0

    # Runs and regions

    def start_run(self, world: HostGroup, ranks_per_batch: int) -> None:
        self._world = world
        self._ranks_per_batch = ranks_per_batch
        self._mode = Mode.RUNNING
        self._thread = _Thread.current()
        self._starters.add(self._thread)
        self._plans = GatherPlans()
        self._has_left_plan = False
        self._has_diverged = False
        self.optimizer_steps = 0
        self.work_digest = 0

    def end_run(self) -> None:
        self._mode = Mode.AFTER_RUN
        self._plans = GatherPlans()
        self._starters.discard(_Thread.current())
        self.dropped.clear()

    @contextmanager
    def spmd_region(self) -> Iterator[None]:
        """Around code of ours that all ranks run alike, so that its all-gathers need no requests."""
        self._write_back()
        with temporarily(self, "_mode", Mode.SPMD), temporarily(self, "_thread", _Thread.current()):
            yield

    @contextmanager
    def serving(self) -> Iterator[None]:
        """On all ranks, around code in which any of them may read a tensor by itself."""
        with temporarily(self, "_mode", Mode.RUNNING), temporarily(self, "_thread", _Thread.current()):
            try:
                yield
            except OutOfStepError:  # The others have raised it too, and serve no more.
                raise
            except BaseException:
                self.serve_until_all_arrive()
                raise
            self.serve_until_all_arrive()

    @contextmanager
    def running_backward(self, may_gather: bool) -> Iterator[None]:
        with temporarily(self, "in_backward", True), temporarily(self, "serves_in_backward", may_gather):
            yield

    @property
    def mode(self) -> Mode:
        return self._mode if (os.getpid(), threading.get_ident()) == self._thread else Mode.AFTER_RUN

    @property
    def may_be_needed(self) -> bool:
        """Whether another rank may be waiting for this one to join an all-gather."""
        return self.mode is Mode.RUNNING and not self.in_backward

    @property
    def is_other_thread(self) -> bool:
        """Whether this code runs beside the thread that runs the models, or in a process that was forked from it."""
        if (os.getpid(), threading.get_ident()) == self._thread:
            return False
        if in_backward():  # Autograd has a thread for each device, and the one that has started it waits.
            return False
        thread = _Thread.current()
        is_in_use = self._mode is not Mode.AFTER_RUN or thread.process != self._thread.process
        return is_in_use and thread not in self._starters and self._replica.size > 1

    def refuse_other_threads(self, action: str) -> None:
        if not self.is_other_thread:
            return
        is_forked = os.getpid() != self._thread.process
        who = "A data loader's worker, or another child process," if is_forked else "Another thread"
        raise RuntimeError(
            f"{who} {action}, but only the thread that runs the model can gather its sharded weights."
            " Give it a `copy.deepcopy` that the main thread has made, or name those modules in `ignored_modules`."
        )

    # Requests

    def request_unshard(self, unit: GatherableUnit, is_training: bool) -> None:
        """Return when all ranks are about to all-gather this unit."""
        self._write_back()
        if self.in_backward or self._replica.size == 1:
            return
        key = unit_key(unit.number, is_training)
        if key in self._plans.ahead:
            self._join_planned(until=key)
        else:
            self._wait_for_turn(Request(key, f"calls `{unit.name or 'the model'}`"))

    def request_read(self, digest: int, action: str, tensors: Sequence[int]) -> bool:
        """Whether all ranks make this read. If not, the caller must now all-gather those tensors, in that order."""
        self.refuse_other_threads(action)
        self._write_back()
        if self.mode is not Mode.SPMD:
            with self._explaining_wait(action):
                return self._wait_for_turn(Request.read(digest, action, tensors)).key.is_equal
        if self.compares_reads:
            return self._wait_for_turn(Request.read(digest, action, [UNNAMED])).key.is_equal
        return True

    def request_write(self, digest: int, action: str) -> None:
        """Return when all ranks are about to make this change."""
        self.refuse_other_threads(action)
        self._write_back()
        if self.mode is Mode.RUNNING:
            self._wait_for_turn(Request.write(digest, action))

    def values_differ(self, digest: Callable[[], int]) -> bool:
        """Right after a write: whether the ranks have used different values. A digest makes the host wait."""
        return self.mode is Mode.RUNNING and self._replica.size > 1 and not self._replica.all_equal(digest())

    def request_batch_collective(self, action: str, is_compared: bool = False, flag: bool = False) -> bool:
        """Return when the ranks that share this one's batch are about to run a collective with it.

        If the action ``is_compared``, another one there is an error. Returns whether any rank has raised its ``flag``.
        """
        self.refuse_other_threads(action)
        self._write_back()
        if self.in_backward and not self.serves_in_backward:
            return False
        with self._explaining_wait(action) if self.mode is Mode.AFTER_RUN else nullcontext():
            reply = self._wait_for_turn(Request.batch_collective(action, is_compared), flag=flag)
        return bool(reply.flag.highest)

    @torch.compiler.disable
    def serve_until_all_arrive(self, label: int = 0) -> bool:
        """Join the others' all-gathers until all ranks have made this call. Returns whether all gave the same label."""
        self._write_back()
        self._world.mark_progress()
        reply = self._wait_for_turn(Request.arrive(), label=label)
        if self._has_diverged:  # A plan relies on every rank having the same units unsharded.
            for unit in self.units.values():
                unit.reshard_if_unused()
        self._has_diverged = False
        return reply.label.is_equal

    def compare_optimizer_edits(self) -> None:
        """Before an unknown optimizer's own collective, by which the ranks may have shared out its work."""
        self._write_back()
        self.work_digest = (self.work_digest + self.edits_digest) % 2**61
        self.serve_until_all_arrive()

    def serve_until_all_have_ended(self) -> None:
        """At the end of a script. Another rank may still be generating, or saving a ``state_dict``."""
        if self.may_be_needed:
            with suppress(RuntimeError):  # A rank that has left needs nothing.
                self.serve_until_all_arrive()

    # The exchange

    def _write_back(self) -> None:
        if self.tracker is not None:
            self.tracker.write_back()

    def _join_planned(self, until: int | None = None) -> None:
        """The other ranks follow the plan without a message, so this one joins the all-gathers that it does not need."""
        while self._plans.ahead:
            key = self._plans.take_next()
            if key == until:
                return
            self._has_left_plan = True
            self.units[unit_number(key)].join_all_gather()

    def _wait_for_turn(self, mine: Request, flag: bool = False, label: int = 0) -> _Reply:
        """Serve the requests that go first, and return the reply on which this rank's own is carried out."""
        self._join_planned()
        while True:
            reply = self._exchange(mine, flag, label)
            if reply.key.is_equal:
                self.unanimous_replies += 1
                self.dropped.clear()
                return reply
            if self._serve(reply.key.highest, mine):
                return reply

    def _serve(self, first: int, mine: Request) -> bool:
        """Take part in the request with the key ``first``. Returns whether that is this rank's own."""
        kind = Kind.of(first)
        if kind is Kind.READ:
            return self._serve_read(mine)
        if kind is Kind.BATCH_COLLECTIVE:  # Each group that shares a batch runs its own.
            return Kind.of(mine.key) is Kind.BATCH_COLLECTIVE
        if kind is Kind.UNSHARD:
            # The latest unit goes first, so that a rank that is behind catches up with those in a new forward.
            self._has_diverged = True
            if first != mine.key:
                self.units[unit_number(first)].join_all_gather()
            return first == mine.key
        raise OutOfStepError(
            f"Every rank must make the same changes to weights and gradients ({self._who_does_what(mine)})."
            " To use a value that one rank has, broadcast it first. The order counts too, and a set's differs between ranks."
        )

    def _serve_read(self, mine: Request) -> bool:
        """The rarest read goes first, since the rest may yet be wanted by all."""
        reads = [request for request in self._replica.gather(mine) if Kind.of(request.key) is Kind.READ]
        counts = Counter(request.key for request in reads)
        chosen = min(reads, key=lambda request: counts[request.key])
        is_mine = chosen.key == mine.key
        numbers = () if is_mine else chosen.tensors
        tensors = [self.tensors.get(number) or self.dropped.get(number) for number in numbers]
        if self._replica.anywhere([any(tensor is None for tensor in tensors)])[0]:
            raise OutOfStepError(
                f"One rank {chosen.action} by itself, but the others no longer hold their parts, or never did. Do that on every rank."
            )
        for tensor in filter(None, tensors):
            tensor.join_all_gather()
        return is_mine

    def _exchange(self, mine: Request, flag: bool, label: int) -> _Reply:
        """The one message behind every request."""
        has_full_copies = self.tracker is not None and self.tracker.has_full_copies
        values = [mine.key, self._has_left_plan, has_full_copies, self.work_digest, flag, label]
        if self._replica.size == 1:
            return _Reply(*(Bounds(value, value) for value in values))
        try:
            found = self._replica.bounds([*values, *self._key_by_batch(mine)])
        except RuntimeError as error:
            if Kind.of(mine.key) is Kind.ARRIVE or self.mode is Mode.RUNNING or not is_from_a_collective(error):
                raise
            raise RuntimeError(
                f"Using a sharded model takes every rank of its shard group, but one has left or does not answer. This rank {mine.action}."
                f" Do that on every rank. {WHOLE_MODEL}"
            ) from error
        reply = _Reply(*found[: len(values)])
        self._check(reply, found[len(values) :], mine)
        has_left_plan = bool(reply.has_left_plan.highest)
        self.any_rank_has_full_copies = bool(reply.has_full_copies.highest)
        self._has_left_plan = False
        self._has_diverged |= has_left_plan
        if self._ranks_per_batch == 1:
            self._plans.observe(mine.key if reply.key.is_equal else None, has_left_plan)
        return reply

    def _key_by_batch(self, mine: Request) -> list[int | None]:
        """A place for each group of ranks that share a batch, in which they compare their requests."""
        if self._ranks_per_batch == 1:
            return []
        own = self._replica.rank // self._ranks_per_batch
        return [mine.key if batch == own else None for batch in range(self._replica.size // self._ranks_per_batch)]

    def _check(self, reply: _Reply, keys_by_batch: list[Bounds], mine: Request) -> None:
        if not reply.work_digest.is_equal:
            raise OutOfStepError(
                "An optimizer has done different things to its tensors on different ranks, of which each has only a part. Those weights are wrong, and are not saved."
                " Pass `optimizer_layout='whole'`, which gives every rank all of them, as DDP does."
            )
        if all(keys.is_equal for keys in keys_by_batch):
            return
        if Kind.of(reply.key.highest) in (Kind.UNSHARD, Kind.BATCH_COLLECTIVE):
            raise OutOfStepError(
                f"The ranks of a tensor group must get the same batches and run the same layers, but in this replica they differ ({self._who_does_what(mine)})."
                " Split the data by `strategy.distributed_sampler_kwargs`, and call the model on every rank."
                " Compute with a split activation on every rank too, also if only one logs the result."
            )

    def _who_does_what(self, mine: Request) -> str:
        return who_says_what(self._replica.gather(mine.action))

    def _explaining_wait(self, action: str) -> AbstractContextManager[None]:
        return self._alarm.if_longer_than(_EXPLAIN_AFTER, partial(self._explain_wait, action))

    def _explain_wait(self, action: str) -> None:
        """The others may be only slow, or may be waiting for this rank where they cannot serve it."""
        say(
            f"Rank {self._world.rank} {action}, and has waited {_EXPLAIN_AFTER:.0f} seconds for the rest of its shard group to send their parts."
            " They cannot while they are in a collective on a smaller group, inside a backward, or after a run."
            " If so, this lasts until `timeout`. Do it on every rank."
        )
