"""What ``ckpt_path="last"`` means: the most recently committed of a run's last checkpoints."""

import itertools
import re
import uuid

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint import commit
from lightning_hsdp.checkpoint.location import Location

# Requeue checkpoints lie in `default_root_dir`, which other runs may share. Each has a ticket in this folder there,
# with its name and a random ID. The run keeps a copy of its latest ticket in a file beside its own checkpoints.
_TICKETS, _REQUEUED = ".hsdp-requeues", ".hsdp-requeued"


def _folders(trainer: Trainer) -> dict[ModelCheckpoint, Location]:
    callbacks = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    return {callback: Location.of(_compat.checkpoint_folder(callback, trainer)) for callback in callbacks}


def _requeue_note(trainer: Trainer) -> Location:
    return next(iter(_folders(trainer).values()), Location.of(trainer.default_root_dir)) / _REQUEUED


def _ticket(checkpoint: Location) -> Location:
    return checkpoint.parent / _TICKETS / re.sub(r"\D", "", checkpoint.name)


def _text(location: Location) -> str:
    if not location.is_file():
        return ""
    with location.open() as file:
        return file.read().decode()


def reserve_requeue(trainer: Trainer) -> str:
    """A path that no other job takes, also if it is signalled at the same moment."""
    root = Location.of(trainer.default_root_dir)
    (root / _TICKETS).make_dir()
    paths = (root / f"hpc_ckpt_{number}.ckpt" for number in itertools.count(_compat.next_requeue_number(trainer)))
    return str(next(path for path in paths if _ticket(path).claim(f"{path.name} {uuid.uuid4().hex}".encode())))


def note_requeue(trainer: Trainer, path: str) -> None:
    with commit.replacing(_requeue_note(trainer), sharded=False) as new, new.create() as file:
        file.write(_text(_ticket(Location.of(path))).encode())


def find_last(trainer: Trainer) -> str | None:
    on_exception = [c for c in trainer.checkpoint_callbacks if isinstance(c, OnExceptionCheckpoint)]
    candidates = [Location.of(callback.ckpt_path) for callback in on_exception]
    for callback, folder in _folders(trainer).items():
        pattern = f"{re.escape(callback.CHECKPOINT_NAME_LAST)}.*{re.escape(callback.FILE_EXTENSION)}"
        candidates += [folder / name for name in commit.names_in(folder) if re.fullmatch(pattern, name)]
    if note := _text(_requeue_note(trainer)):
        requeued = Location.of(trainer.default_root_dir) / note.split()[0]
        if _text(_ticket(requeued)) == note:
            candidates.append(requeued)
    times = {location: time for location in candidates if (time := commit.committed_at(location)) is not None}
    if times:
        return str(max(times, key=times.__getitem__))
    rank_zero_warn(
        '`ckpt_path="last"` is set, but there is no last checkpoint, so none is loaded.'
        " `ModelCheckpoint(save_last=True)` writes one."
    )
    return None
