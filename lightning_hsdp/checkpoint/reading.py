"""Opening any checkpoint, in one process or on every rank."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning_hsdp.checkpoint import commit, integrity
from lightning_hsdp.checkpoint.full import File
from lightning_hsdp.checkpoint.layout import SECTION
from lightning_hsdp.checkpoint.location import Location
from lightning_hsdp.checkpoint.sharded import Folder
from lightning_hsdp.ranks import Ranks

Stored = File | Folder


@contextmanager
def opened(path: str | os.PathLike[str], weights_only: bool | None, ranks: Ranks) -> Iterator[Stored]:
    location = Location.of(path)

    def is_folder() -> bool:
        if not location.exists():
            where = f" on rank {ranks.rank}" if ranks.size > 1 else ""
            raise FileNotFoundError(
                f"There is no checkpoint at {location}{where}. Check the path, and that every node sees it."
            )
        return (location / commit.INDEX).is_file() or not location.is_file()

    ranks.on_first(lambda: commit.recover(location.parent))
    with ExitStack() as cleanup:
        if ranks.first(ranks.together(is_folder)):
            yield ranks.together(lambda: Folder(location, weights_only))
        else:
            yield File(location, weights_only, ranks, cleanup)


def verify(stored: Stored, ranks: Ranks, progress: integrity.Progress = integrity.silently) -> None:
    """The ranks take turns with the blocks, so the checkpoint is read once in all."""

    def check() -> None:
        for block in stored.blocks()[ranks.rank :: ranks.size]:
            block.verify(progress)

    ranks.together(check)


def checked(checkpoint: dict[str, Any], location: Location) -> dict[str, Any]:
    integrity.check_format(checkpoint.get(SECTION, {}).get("format", 0), location)
    return checkpoint


def read_checkpoint(path: str | os.PathLike[str], weights_only: bool | None = None) -> dict[str, Any]:
    """Any checkpoint, full or sharded, as an ordinary Lightning checkpoint dict on the host. Needs no GPU or group.

    ``weights_only`` is as in ``torch.load``: by default, no file of the checkpoint can run code.
    """
    with opened(path, weights_only, Ranks()) as stored:
        verify(stored, Ranks())
        return checked(stored.load(None, None, optimizers=True), stored.location)
