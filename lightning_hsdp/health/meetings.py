"""The points at which ranks meet, and find out whether they are all doing the same thing."""

import sys
import zlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from weakref import WeakValueDictionary

import torch.distributed as dist

from lightning_hsdp._torch.distributed import collectives_begun
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.engine.gathering import shard_group
from lightning_hsdp.engine.model import FormerModel, ShardedModel
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.health.failures import Failures
from lightning_hsdp.health.watchdog import Position
from lightning_hsdp.mesh.axes import REPLICATE
from lightning_hsdp.mesh.store import is_from_a_collective
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import name_ranks, who_says_what

SAVING, LOADING = "`save_checkpoint`", "loading a checkpoint"
ENDING = "the end of the run"
EVALUATING, EVALUATED = "the start of evaluation", "the end of an evaluation loader"
_SAVE_ON_ALL = "Each rank holds a part of the model, so call `save_checkpoint` on every rank, not under `is_global_zero`. The same holds for `fabric.save`."
# When ranks are at different places, the advice for the first of these that any is at.
_ADVICE = {
    SAVING: _SAVE_ON_ALL,
    LOADING: "Every rank must find the checkpoint, so keep it on storage that all nodes share.",
    **dict.fromkeys(
        (EVALUATING, EVALUATED),
        "Evaluation may be uneven if each loader gives every rank a batch and no step talks to other ranks. Log with `on_step=False`.",
    ),
}
_SAME_BATCHES = "Every rank must run the same number of training batches and the same collective calls. Even out the data, or set `limit_train_batches` or `max_steps`."
# Seconds between looks for ranks that went past a save inside a training step, and are now stuck in FSDP2.
_SAVE_IN_STEP_WITHIN = 20.0


class Meetings:
    """Ranks meet on the host before each training batch and collective call, and pass on signals and failed saves."""

    # What signal handlers have noted, as bits. It is for the process, so one that is too late for a run stops the next.
    signalled = 0

    def __init__(self, link: Link, saver: Saver, exit_delay: timedelta | None, interrupted: Callable[[], bool]) -> None:
        self._link, self._world, self._saver, self._interrupted = link, link.topology.world, saver, interrupted
        self._group = shard_group(link.topology.shard_peers)
        # The job's models, by the order of their set-up.
        self.models: WeakValueDictionary[int, ShardedModel] = WeakValueDictionary()
        # Whether, at the last meeting, any rank had changed a buffer since they were last shared.
        self.buffers_differ = False
        self._count = self._world.collectives = 0
        # The signals that all ranks knew of at the last meeting.
        self.agreed = 0
        self.failures = Failures(self._world, self._position, self._begun, link.topology.timeout, exit_delay)

    def _position(self) -> Position:
        return [self._count, self._world.collectives]

    def _begun(self) -> dict[str, int | None]:
        """The collectives of each group that carries the model's data, by a name that its members share."""
        topology = self._link.topology
        groups = dict(topology.groups)
        if dist.get_backend() == "gloo":
            del groups["world"]  # Gloo also counts the user's sends and receives, which need not be even.
        if self._link.mode is not None and topology.device.type == "cpu":
            del groups[REPLICATE]  # A thread begins these, in its own time.
        return {
            f"{role} {dist.get_process_group_ranks(group)[0]}": collectives_begun(group, topology.device)
            for role, group in groups.items()
        }

    def meet(self, place: str, advice: str = _SAME_BATCHES) -> bool:
        """Wait for all ranks, and raise on all if they are at different places.

        Returns False, without waiting, if this rank is handling an exception that has left the others out of reach.
        """
        if self._interrupted():
            self._saver.drain()  # A verdict starts the watchdogs' clocks, which a save must not race.
            if not self.failures.failed_together(sys.exc_info()[1]):
                return False
        self._count, self._world.collectives, code = self._count + 1, 0, zlib.crc32(place.encode())
        self._group.settle()
        models = {} if self._interrupted() else dict(self.models)
        for model in models.values() if place in (SAVING, EVALUATED, ENDING) else ():
            model.tensor.finish()
        edited = max((number for number, model in models.items() if model.has_unshared_edits), default=-1)
        buffers = any(model.has_unshared_buffers for model in models.values())
        highest, lowest, self.agreed, save_failed, edited, buffers_differ = self._link.meet(
            [code, -code, self.signalled, self._saver.failed, edited, buffers]
        )
        self.buffers_differ = bool(buffers_differ)
        Meetings.signalled |= self.agreed
        if highest != -lowest:
            places = self._world.gather(place)
            advice = next((text for known, text in _ADVICE.items() if known in places), advice)
            raise RuntimeError(f"The ranks are at different points ({who_says_what(places)}). {advice}")
        if save_failed:
            self._saver.wait()
        if edited in self.models:
            self.models[edited].share_edits()
            return self.meet(place, advice)  # Another model may have edits too.
        return True

    def finish_pending_gathers(self) -> None:
        """Without waiting for other replicas, serve the ranks of this one that are still evaluating."""
        self._group.settle()

    def meet_to_save(self, models: Iterable[ShardedModel | FormerModel]) -> bool:
        """Inside a training batch, the ranks that do not save may be stuck in a collective, and would never meet."""
        in_step = any(model.phase in (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE) for model in models)
        try:
            if in_step:
                self._group.before_users_collective()
            if in_step and (absent := self.failures.roll_call(_SAVE_IN_STEP_WITHIN)):
                raise RuntimeError(
                    f"{SAVING} was called in a training step, but not by {name_ranks(absent)}. {_SAVE_ON_ALL}"
                )
            return self.meet(SAVING)
        except RuntimeError as error:
            if not is_from_a_collective(error):
                raise
            raise RuntimeError(f"Other ranks have left or do not answer. {_SAVE_ON_ALL}") from error
