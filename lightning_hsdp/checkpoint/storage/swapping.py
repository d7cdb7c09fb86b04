"""Replacing some files of a local folder, so that no loader ever finds a mix of the old and the new ones."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A place to write the new files, from which they can be renamed into the folder."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"The output must be a folder, but {folder} is not one.")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
        yield Path(scratch)


def swap_files(scratch: Path, folder: Path, obsolete: Iterable[str], entrances: Collection[str]) -> None:
    """Move all files of ``scratch`` into ``folder``, in place of their namesakes and of ``obsolete``.

    A loader begins at a file that is named in ``entrances``, so those leave first and arrive last. All old files have
    left before a new one arrives. An error puts them back, and after a kill they are in a folder named `.replaced-*`.
    """
    new = [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
    old = [path for path in dict.fromkeys([*new, *map(Path, obsolete)]) if os.path.lexists(folder / path)]
    if blocked := [path for path in old if not ((folder / path).is_file() or (folder / path).is_symlink())]:
        raise FileExistsError(f"An export replaces only files, but {folder / blocked[0]} is something else.")
    for path in new:
        with open(scratch / path, "rb") as file:
            os.fsync(file.fileno())

    aside = Path(tempfile.mkdtemp(dir=folder, prefix=".replaced-"))
    moves = [(folder / path, aside / path) for path in sorted(old, key=lambda path: path.name not in entrances)]
    # Weights come after configs too, since `pretrained` reads a folder that has no index.
    arriving = sorted(new, key=lambda path: (path.name in entrances, path.suffix != ".json"))
    moves += [(scratch / path, folder / path) for path in arriving]
    begun = []
    try:
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            begun.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.replace(target, source)
        shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)
