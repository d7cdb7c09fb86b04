"""Opening any checkpoint, in one process or on every rank. Nothing here writes beside it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from lightning_hsdp.checkpoint.format.fabric import as_fabric_state
from lightning_hsdp.checkpoint.format.full_reader import FullReader, download
from lightning_hsdp.checkpoint.format.sharded_reader import FolderHeader, ShardedReader
from lightning_hsdp.checkpoint.plugin import NO_PLUGIN, CheckpointPlugin
from lightning_hsdp.checkpoint.storage import commit, integrity
from lightning_hsdp.checkpoint.storage.fetching import becomes_visible
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup

CheckpointReader = FullReader | ShardedReader
# How often opening starts over, because a save came in between.
_ATTEMPTS = 5


class ReplacedCheckpointError(OSError):
    """Another save has taken the place of the one that was being read."""


class _Found(NamedTuple):
    """What the first rank finds at a checkpoint's path, and tells the others."""

    path: str
    # The file whose presence shows that the checkpoint is complete.
    marker: str
    # None for a full checkpoint.
    header: FolderHeader | None


@contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], weights_only: bool | None, ranks: HostGroup, plugin: CheckpointPlugin = NO_PLUGIN
) -> Iterator[CheckpointReader]:
    """Open a checkpoint on all ``ranks``. All that is read in the block comes from one save, whatever a job does."""
    with ExitStack() as cleanup:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                reader = _open(Location.of(path), weights_only, ranks, cleanup, plugin)
                break
            except ReplacedCheckpointError:
                cleanup.close()
                if attempt == _ATTEMPTS:
                    raise
        if isinstance(reader, ShardedReader):
            with _detecting_replacement(reader.location, reader.header.index_bytes):
                yield reader
        else:
            yield reader


@contextmanager
def _detecting_replacement(folder: Location, index: bytes) -> Iterator[None]:
    """A folder's files are also missing or differ from the index if the next save has taken their place."""
    try:
        yield
    except (FileNotFoundError, integrity.DamagedCheckpointError) as error:
        found = commit.index_of(folder)
        if found is None or found.read_all() != index:
            raise ReplacedCheckpointError(
                f"The checkpoint {folder} was replaced or removed while it was being read. Try again, or read one that training keeps."
            ) from error
        raise


def _find(location: Location) -> _Found:
    if not (found := commit.find(location)):
        if location.is_dir():
            raise FileNotFoundError(
                f"The folder {location} is not a checkpoint, or an incomplete one: it has no {commit.INDEX}."
            )
        cause = " It is a link to nothing." if location.is_link() else " Check the path."
        raise FileNotFoundError(f"There is no checkpoint at {location}.{cause}")
    place, marker = found
    if place == marker:
        return _Found(str(place), str(marker), None)
    index = marker.read_all()
    with _detecting_replacement(place, index):
        return _Found(str(place), str(marker), FolderHeader.read(place, index))


def _open(
    location: Location, weights_only: bool | None, ranks: HostGroup, cleanup: ExitStack, plugin: CheckpointPlugin
) -> CheckpointReader:
    path, marker, header = ranks.on_first(lambda: _find(location))
    place = Location.of(path)

    def check_visible() -> None:
        if ranks.rank > 0 and place.is_local and not becomes_visible(Location.of(marker), ranks.rank):
            raise FileNotFoundError(
                f"There is no checkpoint at {location} on rank {ranks.rank}. Keep it on storage that all nodes share."
            )

    ranks.together(check_visible)
    if header is not None:
        folder = ranks.together(lambda: ShardedReader(place, header, weights_only))
        if ranks.size == 1:
            with _detecting_replacement(place, header.index_bytes):
                folder.keep_files_open(cleanup)
        return folder
    copy = place if place.is_local else download(place, ranks, cleanup)
    file = ranks.together(lambda: FullReader(location, copy, weights_only, cleanup, plugin))
    _check_same_file(file, ranks)
    return file


def _check_same_file(file: FullReader, ranks: HostGroup) -> None:
    mine = hash((file.size, *(block.crc32 for block in file.blocks()))) >> 1
    if not ranks.all_equal(mine):
        raise ReplacedCheckpointError(
            f"Every rank must read the same checkpoint, but they find different files at {file.location}."
            " Keep it on storage that all nodes share, or copy the same file to each."
        )


def verify(reader: CheckpointReader, ranks: HostGroup, progress: integrity.ReportProgress = integrity.silently) -> None:
    """Check all checksums. Each rank takes a range of the blocks, so it opens few files, and each byte is read once."""

    def check() -> None:
        blocks = reader.blocks()
        start = len(blocks) * ranks.rank // ranks.size
        end = len(blocks) * (ranks.rank + 1) // ranks.size
        integrity.check_blocks(blocks[start:end], progress)

    ranks.together(check)


def require_lightning_checkpoint(checkpoint: dict[str, Any], where: object) -> dict[str, Any]:
    """Refuse a file of another Fabric strategy, in which only the user knows the model's key."""
    if "state_dict" not in checkpoint:
        raise ValueError(f"The file {where} is not a Lightning checkpoint: it has no `state_dict`.")
    return checkpoint


def read_checkpoint(path: str | os.PathLike[str], weights_only: bool | None = None) -> dict[str, Any]:
    """Any checkpoint, full or sharded, as an ordinary Lightning checkpoint dict on the host. Needs no GPU or group.

    One that Fabric has saved comes with the keys that it was given.
    ``weights_only`` is as in ``torch.load``: by default, no file of the checkpoint can run code.
    """
    return read_in_one_process(path, weights_only, NO_PLUGIN)


def read_in_one_process(
    path: str | os.PathLike[str], weights_only: bool | None, plugin: CheckpointPlugin
) -> dict[str, Any]:
    with open_checkpoint(path, weights_only, HostGroup(), plugin) as reader:
        verify(reader, HostGroup())
        return as_fabric_state(require_lightning_checkpoint(reader.load(None, None, optimizers=True), reader.location))
