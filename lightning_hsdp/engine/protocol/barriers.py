"""Labelled barriers: ranks wait for each other on the host, and raise if they are not all at the same one.

All ranks pass two in a step: before its first forward, and before the backward that averages its gradients. Before the
other forwards and backwards, each replica has a barrier of its own, and the next one of all ranks compares their number.
Once a forward has edited weights, all of them are barriers of all ranks.

With asynchronous rounds, as under `DiLoCo(delay=...)`, every barrier in a step is the replica's own, and the `Heartbeat`
calls all ranks together when there is news.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from lightning_hsdp.engine.protocol import labels
from lightning_hsdp.engine.protocol.agreements import on_every_rank
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.protocol.heartbeat import Heartbeat
from lightning_hsdp.engine.protocol.labels import Label, mismatch_error
from lightning_hsdp.mesh.host import Bounds, HostGroup
from lightning_hsdp.mesh.store import is_from_a_collective
from lightning_hsdp.runtime import PendingSignals
from lightning_hsdp.support.messages import name_ranks, rank_zero_warn

_USERS_OWN = {labels.REDUCING, labels.GATHERING, labels.BROADCASTING, labels.BARRIER}


class Model(Protocol):
    """What a barrier needs of a sharded model."""

    @property
    def has_unshared_edits(self) -> bool: ...

    @property
    def has_unshared_buffers(self) -> bool: ...

    @property
    def is_warming_up(self) -> bool: ...

    def share_edits(self) -> None: ...

    def finish_device_checks(self) -> None: ...


class SyncMode(Protocol):
    """What a barrier needs of the `replica_sync` mode."""

    local_sgd: bool
    repeats_closure: bool


class Waiting(NamedTuple):
    """A barrier of all ranks that this one is in."""

    number: int
    # How many barriers of its own its replica has passed since the one before.
    replica_barriers: int
    name: str
    advice: str


class Health(Protocol):
    """What a barrier needs to know of failures and of background saves."""

    @property
    def is_interrupted(self) -> bool:
        """Whether this rank is handling an exception."""

    @property
    def save_has_failed(self) -> bool: ...

    def have_all_failed_here(self) -> bool:
        """While interrupted: whether the others are too, at the same point, so that a barrier can still work."""

    def raise_failed_save(self) -> None: ...

    def absent_ranks(self) -> list[int]:
        """Wait for all ranks, and return those that have gone past this point or have died."""

    def waiting_at(self, barrier: Waiting) -> AbstractContextManager[None]: ...


@dataclass
class Progress:
    """How far this rank has got."""

    # The barriers of all ranks so far, and those of its replica alone since the last of them.
    world_barriers: int = 0
    replica_barriers: int = 0


class _News(NamedTuple):
    """What a rank brings to a barrier of all. Each gets back the maximum of every field."""

    signals: int = 0
    save_has_failed: int = False
    # The key of a model whose weights may differ between the replicas.
    edited_model: int = -1
    buffers_differ: int = False
    forward_edits_weights: int = False


class Barriers:
    """One rank's side of a job's barriers."""

    def __init__(
        self,
        coordinator: GatherCoordinator,
        world: HostGroup,
        replica: HostGroup,
        sync_mode: SyncMode,
        heartbeat: Heartbeat | None,
        health: Health,
        progress: Progress,
        signals: PendingSignals,
    ) -> None:
        self._coordinator = coordinator
        self._world = world
        self._replica = replica
        self._sync_mode = sync_mode
        self._heartbeat = heartbeat
        self._health = health
        self._progress = progress
        self._signals = signals
        # The job's models, by the order of their set-up.
        self._models: WeakValueDictionary[int, Model] = WeakValueDictionary()
        self._models_added = 0
        # Whether, at the last barrier, any rank had changed a buffer since they were last broadcast.
        self.buffers_differ = False
        # The signals that all ranks knew of at the last barrier.
        self.agreed_signals = 0
        # What `progress.replica_barriers` was when this rank last arrived at a barrier of all.
        self._replica_barriers_on_arrival = 0
        # The latest training call, and what had been signalled when it began.
        self._call = Label("set-up")
        self._signals_at_call = 0
        self._has_run_backward = False
        # Whether all ranks have heard that a forward edits weights, which the next must see in every replica.
        self._forward_edits_weights = False
        # What has made all ranks wait since the last training call, and whether the user has been told of the cost.
        self._waited_at: set[str] = set()
        self._has_warned = False

    def add_model(self, model: Model) -> None:
        if model not in self._models.values():
            self._models[self._models_added] = model
            self._models_added += 1

    def wait_for_all(self, name: str, advice: str = labels.SAME_BATCHES) -> bool:
        """Returns False, without waiting, if this rank is handling an exception that has left the others out of reach."""
        is_interrupted = self._health.is_interrupted
        if is_interrupted and not self._health.have_all_failed_here():
            return False
        self._count_world_barrier()
        self._coordinator.serve_until_all_arrive()
        models = {} if is_interrupted else dict(self._models)
        if name in (labels.SAVING, labels.EVALUATED, labels.ENDING):
            for each in models.values():
                each.finish_device_checks()
        edited = max((key for key, model in models.items() if model.has_unshared_edits), default=-1)
        label = Label(name, advice)
        with ExitStack() as waiting:
            if self._heartbeat is not None:
                self._replica_barrier(label)  # That is where a rank which has gone on training waits.
                self._waited_at.add(name)
                label = Label(name, advice, self._heartbeat.calls, self._coordinator.optimizer_steps)
                waiting.enter_context(self._heartbeat.waiting(label))
            mine = _News(self._signals.bits, self._health.save_has_failed, edited, _buffers_differ(models.values()))
            news, _ = self._world_barrier(label, mine)
        self.agreed_signals = news.signals
        self.buffers_differ = bool(news.buffers_differ)
        if news.save_has_failed:
            self._health.raise_failed_save()
        if news.edited_model >= 0:
            # The garbage collector may have freed a dropped model on some ranks only.
            model = self._models.get(news.edited_model)
            if on_every_rank(self._world, model is not None) and model is not None:
                model.share_edits()
            else:
                self._models.pop(news.edited_model, None)
            return self.wait_for_all(name, advice)  # Another model may have edits too.
        return True

    def before_training_call(self, name: str, advice: str = labels.SAME_BATCHES, starts_step: bool = False) -> None:
        """Before a batch, or under Fabric a forward or backward. Only the ranks that it depends on wait for each other."""
        label = Label(name, advice)
        self._call = label
        self._signals_at_call = self._signals.bits
        if self._sync_mode.local_sgd and self._sync_mode.repeats_closure:
            # Each replica's line search takes its own course.
            self._coordinator.serve_until_all_arrive()
            self._replica_barrier(label)
        elif self._heartbeat is not None and not self._health.is_interrupted:
            self._before_asynchronous_call(self._heartbeat, label)
        elif starts_step or self._forward_edits_weights or self._health.is_interrupted:
            self.wait_for_all(name, advice)
        elif self._coordinator.serve_until_all_arrive(label.code):
            self.buffers_differ = False
            self._count_replica_barrier()
        else:  # All ranks raise there, once the other replicas have come to their next barrier of all.
            self._count_world_barrier()
            self._world_barrier(label, _News())

    def before_backward(self, digest: int, averages: bool, has_edits: bool) -> tuple[HostGroup, bool]:
        """In lock step. Returns the ranks that have taken part, and whether all of them have the same ``digest``.

        A replica whose forward has edited weights always waits for all ranks. If another has gone on without such an edit,
        it has already missed this barrier, and all raise at its next one.
        """
        is_first = not self._has_run_backward
        self._has_run_backward = True
        if self._sync_mode.local_sgd:
            if averages:
                self._compare_replica_barriers()
            return self._replica, self._replica.all_equal(digest)
        doing = f"about to {'average' if averages else 'accumulate'} its gradients"
        advice = self._call.advice
        if not (averages or is_first or self._forward_edits_weights):
            digests, edits = self._replica.bounds([digest, has_edits])
            if not edits.highest:
                self._count_replica_barrier()
                return self._replica, digests.is_equal
            doing = "whose forward is the first to edit weights"
            advice = labels.SAME_EDITS
        self._count_world_barrier()
        mine = _News(self._signals_at_call, forward_edits_weights=has_edits)
        news, digests = self._world_barrier(Label(f"{self._call.name}, {doing}", advice), mine, digest)
        self.agreed_signals |= news.signals
        if news.forward_edits_weights and self._replica.size < self._world.size:
            self._forward_edits_weights = True
        return self._world, digests.is_equal

    def before_save(self, is_in_training_batch: bool) -> bool:
        """Inside a training batch, the ranks that do not save may be stuck in a collective, and would never arrive."""
        try:
            if is_in_training_batch:
                if self._coordinator.may_be_needed:
                    self._coordinator.serve_until_all_arrive()
                if absent := self._health.absent_ranks():
                    raise RuntimeError(
                        f"{labels.SAVING} was called in a training step, but not by {name_ranks(absent)}. {labels.SAVE_ON_ALL}"
                    )
            return self.wait_for_all(labels.SAVING)
        except RuntimeError as error:
            if not is_from_a_collective(error):
                raise
            raise RuntimeError(f"Other ranks have left or do not answer. {labels.SAVE_ON_ALL}") from error

    def before_collective_of_all(self) -> None:
        """Before a collective on the default group, which may be the user's, or on the data-parallel one."""
        self._waited_at.add(labels.REDUCING)
        if self._coordinator.compares_reads:
            self._coordinator.compare_optimizer_edits()
        if self._coordinator.may_be_needed:
            self._coordinator.serve_until_all_arrive()
            self._compare_replica_barriers()

    def check_other_replicas(self) -> None:
        """With asynchronous rounds: raise if another replica has died, or waits at a barrier that this one has passed."""
        if self._heartbeat is not None:
            self._heartbeat.check()

    def _compare_replica_barriers(self) -> None:
        """A replica with fewer batches waits at a barrier of all ranks, and would never join a collective."""
        if self._progress.replica_barriers:
            self._count_world_barrier()
            self._world_barrier(self._call, _News())

    def _before_asynchronous_call(self, heartbeat: Heartbeat, label: Label) -> None:
        self._warn_of_waiting(heartbeat.calls)
        is_due = heartbeat.begin_call(label) or any(model.is_warming_up for model in self._models.values())
        self._count_world_barrier()
        self._coordinator.serve_until_all_arrive()
        has_news = self._signals.bits > self.agreed_signals or self._health.save_has_failed
        buffers_differ = _buffers_differ(self._models.values())
        is_due, has_news, self.buffers_differ = self._replica_barrier(label, is_due, has_news, buffers_differ)
        if is_due:
            self.wait_for_all(label.name, label.advice)
        elif has_news:
            heartbeat.announce()

    def _count_world_barrier(self) -> None:
        self._replica_barriers_on_arrival = self._progress.replica_barriers
        self._progress.replica_barriers = 0
        self._world.collectives = 0
        self._progress.world_barriers += 1

    def _count_replica_barrier(self) -> None:
        self._world.collectives = 0
        self._progress.replica_barriers += 1

    def _replica_barrier(
        self, label: Label, is_due: bool = False, has_news: bool = False, buffers_differ: bool = False
    ) -> list[bool]:
        """For each flag, whether any rank of the replica has set it."""
        return [bool(each.highest) for each in self._exchange(self._replica, label, [is_due, has_news, buffers_differ])]

    def _world_barrier(self, label: Label, mine: _News, digest: int = 0) -> tuple[_News, Bounds]:
        """Every barrier of all ranks is this one message, so ranks at different ones still hear each other."""
        self._world.collectives = 0
        passed = self._replica_barriers_on_arrival
        if passed:
            label = label._replace(
                way=f"after {self._call.name}, {passed} forwards and backwards since the last barrier of all ranks"
            )
        with self._health.waiting_at(Waiting(self._progress.world_barriers, passed, label.name, label.advice)):
            digests, *fields = self._exchange(self._world, label, [digest, *mine])
        news = _News(*(field.highest for field in fields))
        self._signals.bits |= news.signals
        return news, digests

    def _exchange(self, ranks: HostGroup, label: Label, values: list[int]) -> list[Bounds]:
        codes, *found = ranks.bounds([label.code, *values])
        if not codes.is_equal:
            raise mismatch_error(dict(ranks.gather((self._world.rank, label))))
        return found

    def _warn_of_waiting(self, calls: int) -> None:
        """Collectives that come with an evaluation, a save or the end of an epoch cost no more than that does."""
        waited_at = self._waited_at
        self._waited_at = set()
        if calls and waited_at and waited_at <= _USERS_OWN and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                "A collective over all ranks has run between two training steps. It makes the replicas wait for each other and for the link, which `DiLoCo(delay=...)` is there to avoid."
                " Log in `training_step` without `sync_dist`, or with `on_step=False`. `max_time`, `train_time_interval`, `sync_batchnorm` and a metric's `compute()` make them wait too."
            )


def _buffers_differ(models: Iterable[Model]) -> bool:
    return any(model.has_unshared_buffers for model in models)
