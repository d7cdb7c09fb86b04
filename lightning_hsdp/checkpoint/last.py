"""What ``ckpt_path="last"`` means: the most recently committed of a run's last checkpoints."""

import re

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.utilities import rank_zero_warn

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint import commit
from lightning_hsdp.checkpoint.location import Location

# Holds the name of the run's latest requeue checkpoint. That lies in `default_root_dir`, which other runs may share.
_REQUEUED = ".hsdp-requeued"


def _folders(trainer: Trainer) -> dict[ModelCheckpoint, Location]:
    callbacks = [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]
    return {callback: Location.of(_compat.checkpoint_folder(callback, trainer)) for callback in callbacks}


def _requeue_note(trainer: Trainer) -> Location:
    return next(iter(_folders(trainer).values()), Location.of(trainer.default_root_dir)) / _REQUEUED


def note_requeue(trainer: Trainer, path: str) -> None:
    with commit.replacing(_requeue_note(trainer), sharded=False) as new, new.create() as file:
        file.write(Location.of(path).name.encode())


def find_last(trainer: Trainer) -> str | None:
    on_exception = [c for c in trainer.checkpoint_callbacks if isinstance(c, OnExceptionCheckpoint)]
    candidates = [Location.of(callback.ckpt_path) for callback in on_exception]
    for callback, folder in _folders(trainer).items():
        pattern = f"{re.escape(callback.CHECKPOINT_NAME_LAST)}.*{re.escape(callback.FILE_EXTENSION)}"
        candidates += [folder / name for name in commit.names_in(folder) if re.fullmatch(pattern, name)]
    if (note := _requeue_note(trainer)).is_file():
        with note.open() as file:
            candidates.append(Location.of(trainer.default_root_dir) / file.read().decode())
    times = {location: time for location in candidates if (time := commit.committed_at(location)) is not None}
    if times:
        return str(max(times, key=times.__getitem__))
    rank_zero_warn(
        '`ckpt_path="last"` is set, but there is no last checkpoint, so none is loaded.'
        " `ModelCheckpoint(save_last=True)` writes one."
    )
    return None
