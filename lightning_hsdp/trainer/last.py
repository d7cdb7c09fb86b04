"""What ``ckpt_path="last"`` and ``"hpc"`` mean. Both pick only complete checkpoints, and say what they pass over."""

import itertools
import re
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn

from lightning_hsdp.checkpoint.storage import commit
from lightning_hsdp.checkpoint.storage.location import Location, side_by_side
from lightning_hsdp.job import Job
from lightning_hsdp.trainer import internals

# Requeue checkpoints lie in `default_root_dir`, which other runs may share. Each has a ticket in this folder there,
# with its name and a random ID. The run keeps a copy of its latest ticket in a file beside its own checkpoints.
_TICKETS = ".hsdp-requeues"
_REQUEUED = ".hsdp-requeued"


def _folders(trainer: Trainer) -> dict[ModelCheckpoint, Location]:
    callbacks = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    return {callback: Location.of(internals.checkpoint_folder(callback, trainer)) for callback in callbacks}


def _on_exception(trainer: Trainer) -> list[Location]:
    return [Location.of(c.ckpt_path) for c in trainer.checkpoint_callbacks if isinstance(c, OnExceptionCheckpoint)]


def _named(folder: Location, pattern: str) -> list[Location]:
    """A slash in the pattern, as from a metric named "val/loss", leads into a subfolder."""
    first, _, rest = pattern.partition("/")
    found = [folder / name for name in sorted(commit.names_in(folder)) if re.fullmatch(first, name)]
    return [each for inner in found if inner.is_dir() for each in _named(inner, rest)] if rest else found


# SLURM's requeue checkpoints


def _requeue_note(trainer: Trainer) -> Location:
    return next(iter(_folders(trainer).values()), Location.of(trainer.default_root_dir)) / _REQUEUED


def _number(checkpoint: Location) -> int:
    return int(re.sub(r"\D", "", checkpoint.name))


def _ticket(checkpoint: Location) -> Location:
    return checkpoint.parent / _TICKETS / str(_number(checkpoint))


def _text(location: Location) -> str:
    return found[0].read_all().decode() if (found := commit.find(location)) else ""


def _requeues(trainer: Trainer) -> list[Location]:
    return _named(Location.of(trainer.default_root_dir), r"hpc_ckpt_\d+\.ckpt")


def reserve_requeue(trainer: Trainer) -> str:
    """A path that no other job takes, also if it is signalled at the same moment."""
    root = Location.of(trainer.default_root_dir)
    first = max(map(_number, _requeues(trainer)), default=0) + 1
    (root / _TICKETS).make_dir()
    paths = (root / f"hpc_ckpt_{number}.ckpt" for number in itertools.count(first))
    return str(next(path for path in paths if _ticket(path).claim(f"{path.name} {uuid.uuid4().hex}".encode())))


def note_requeue(trainer: Trainer, path: str) -> None:
    text = _text(_ticket(Location.of(path)))
    with commit.replacing(_requeue_note(trainer), sharded=False) as new, new.create() as file:
        file.write(text.encode())


def _own_requeue(trainer: Trainer) -> list[Location]:
    if not (note := _text(_requeue_note(trainer))):
        return []
    requeued = Location.of(trainer.default_root_dir) / note.split()[0]
    return [requeued] if _text(_ticket(requeued)) == note else []


# The search


def _complete_and_broken(candidates: list[Location]) -> tuple[dict[Location, float], list[Location]]:
    """The complete checkpoints with their times, and those that are there but incomplete."""
    times = dict(zip(candidates, side_by_side(commit.committed_at, candidates), strict=True))
    broken = [location for location, time in times.items() if time is None and location.exists()]
    return {location: time for location, time in times.items() if time is not None}, broken


def _not_whole(broken: Iterable[Location]) -> str:
    return "".join(
        f"{each} {'links to no whole checkpoint' if each.is_link() else f'has no {commit.INDEX}, so it is not whole'}. "
        for each in broken
    )


def _refuse_if_damaged(wanted: str, broken: list[Location]) -> None:
    if damaged := list(filter(commit.was_whole, broken)):
        raise FileNotFoundError(
            f'{_not_whole(damaged)}There is no other checkpoint for `ckpt_path="{wanted}"`. Restore it, or remove it to start afresh.'
        )


def _other_names(callback: ModelCheckpoint) -> str:
    r"""A pattern for the names that a callback gives. "{epoch}" makes "epoch=.+(-v\d+)?\.ckpt"."""
    texts = re.split(r"\{([^:}]*)[^}]*\}", callback.filename or f"{{epoch}}{callback.CHECKPOINT_JOIN_CHAR}{{step}}")
    parts = list(map(re.escape, texts))
    for index in range(1, len(parts), 2):
        label = parts[index] + re.escape(callback.CHECKPOINT_EQUALS_CHAR) if callback.auto_insert_metric_name else ""
        parts[index] = rf"{label}[-+ .\d]*(e[-+]\d+|nan|inf)?"
    return rf"{''.join(parts)}({re.escape(callback.CHECKPOINT_JOIN_CHAR)}v\d+)?{re.escape(callback.FILE_EXTENSION)}"


def find_last(trainer: Trainer, asked: bool = True) -> str | None:
    """The newest of a run's last checkpoints, or of all its checkpoints if a last one is lacking.

    Where the user has not ``asked`` for "last", only one that is there but not whole counts as lacking.
    """
    folders = _folders(trainer)
    candidates = [*_on_exception(trainer), *_own_requeue(trainer)]
    for callback, folder in folders.items():
        candidates += _named(
            folder, f"{re.escape(callback.CHECKPOINT_NAME_LAST)}.*{re.escape(callback.FILE_EXTENSION)}"
        )
    times, broken = _complete_and_broken(candidates)
    is_lacking = bool(broken) or (asked and not times)
    if is_lacking:
        others = [
            each for c, folder in folders.items() if not c.save_weights_only for each in _named(folder, _other_names(c))
        ]
        other_times, other_broken = _complete_and_broken(others)
        times = other_times | times
        broken = broken or other_broken
    if not times:
        _refuse_if_damaged("last", broken)
        rank_zero_warn(
            f'{_not_whole(broken)}`ckpt_path="last"` applies, but there is no last checkpoint, so none is loaded.'
            " `ModelCheckpoint(save_last=True)` writes one."
        )
        return None
    # An object store gives times in whole seconds, and then the higher number is the later one.
    newest = max(times, key=lambda each: (times[each], list(map(int, re.findall(r"\d+", each.path)))))
    if is_lacking:
        cause = _not_whole(broken) or "There is no last checkpoint. "
        rank_zero_warn(f'{cause}`ckpt_path="last"` takes {newest}, the newest whole checkpoint of this run.')
    return str(newest)


def _find_requeue(trainer: Trainer) -> str | None:
    """As in Lightning, the one with the highest number, whichever run wrote it."""
    broken: list[Location] = []
    for candidate in sorted(_requeues(trainer), key=_number, reverse=True):
        if commit.find(candidate):
            if broken:
                rank_zero_warn(f"{_not_whole(broken)}The run takes {candidate}, the latest whole one.")
            return str(candidate)
        broken.append(candidate)
    _refuse_if_damaged("hpc", broken)
    if broken:
        rank_zero_warn(f"{_not_whole(broken)}There is no whole requeue checkpoint.")
    return None


def needs_search(trainer: Trainer, given: object) -> bool:
    """Whether Lightning would look through folders for this ``ckpt_path``."""
    if given is None:
        return SLURMEnvironment.detect() or bool(_on_exception(trainer))
    return given in ("last", "hpc")


@dataclass
class CheckpointSearch:
    """A ``ckpt_path`` that takes a search, which must wait until the ranks have connected."""

    trainer: Trainer
    # "last", "hpc" or None.
    given: object
    # Lightning's own choice, for where the search does not apply or finds no requeue checkpoint.
    fallback: Callable[[], str | None]

    def run(self, job: Job) -> str | None:
        """Every rank must call it. Rank 0 searches for all."""
        self.trainer.strategy.barrier()
        return job.topology.world.on_first(self._find)

    def _find(self) -> str | None:
        """The candidates come in Lightning's order."""
        if self.given == "last":
            return find_last(self.trainer)
        if (self.given == "hpc" or SLURMEnvironment.detect()) and (requeue := _find_requeue(self.trainer)):
            return requeue
        if self.given is None and _on_exception(self.trainer) and self.trainer.state.fn == TrainerFn.FITTING:
            return find_last(self.trainer, asked=False)
        return self.fallback()


class DefersCheckpointSearch:
    """A strategy that keeps a search from when Lightning parses ``ckpt_path`` until it loads the checkpoint."""

    checkpoint_search: CheckpointSearch | None = None
