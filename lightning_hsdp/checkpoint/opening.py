"""Opening any checkpoint, in one process or on every rank. Nothing here writes beside it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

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
    pass


@contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], weights_only: bool | None, ranks: HostGroup, plugin: CheckpointPlugin = NO_PLUGIN
) -> Iterator[CheckpointReader]:
    """All that is read inside comes from one save, whatever a running job does meanwhile."""
    with ExitStack() as cleanup:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                stored = _open(Location.of(path), weights_only, ranks, cleanup, plugin)
                break
            except ReplacedCheckpointError:
                cleanup.close()
                if attempt == _ATTEMPTS:
                    raise
        with (
            _blaming_a_newer_save(stored.location, stored.head.index_bytes)
            if isinstance(stored, ShardedReader)
            else nullcontext()
        ):
            yield stored


@contextmanager
def _blaming_a_newer_save(folder: Location, index: bytes) -> Iterator[None]:
    """Its files are missing or differ from the index if the next save has taken their place."""
    try:
        yield
    except (FileNotFoundError, integrity.DamagedCheckpointError) as error:
        found = commit.index_of(folder)
        if found is None or found.read_all() != index:
            raise ReplacedCheckpointError(
                f"The checkpoint {folder} was replaced or removed while it was being read. Try again, or read one that training keeps."
            ) from error
        raise


def _look(location: Location) -> tuple[str, str, FolderHeader | None]:
    """Where the checkpoint lies, the file that makes it whole, and for a folder its head."""
    if not (found := commit.find(location)):
        if location.is_dir():
            raise FileNotFoundError(
                f"The folder {location} is not a checkpoint, or an incomplete one: it has no {commit.INDEX}."
            )
        cause = " It is a link to nothing." if location.is_link() else " Check the path."
        raise FileNotFoundError(f"There is no checkpoint at {location}.{cause}")
    place, proof = found
    if place == proof:
        return str(place), str(proof), None
    index = proof.read_all()
    with _blaming_a_newer_save(place, index):
        return str(place), str(proof), FolderHeader.read(place, index)


def _open(
    location: Location, weights_only: bool | None, ranks: HostGroup, cleanup: ExitStack, plugin: CheckpointPlugin
) -> CheckpointReader:
    path, proof, head = ranks.on_first(lambda: _look(location))
    place = Location.of(path)

    def check_visible() -> None:
        if ranks.rank > 0 and place.is_local and not becomes_visible(Location.of(proof), ranks.rank):
            raise FileNotFoundError(
                f"There is no checkpoint at {location} on rank {ranks.rank}. Keep it on storage that all nodes share."
            )

    ranks.together(check_visible)
    if head is not None:
        folder = ranks.together(lambda: ShardedReader(place, head, weights_only))
        if ranks.size == 1:
            with _blaming_a_newer_save(place, head.index_bytes):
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


def verify(stored: CheckpointReader, ranks: HostGroup, progress: integrity.ReportProgress = integrity.silently) -> None:
    """Each rank checks a run of the blocks, so the checkpoint is read once in all, and a rank opens few files."""

    def check() -> None:
        blocks = stored.blocks()
        start, end = (len(blocks) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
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
    with open_checkpoint(path, weights_only, HostGroup(), plugin) as stored:
        verify(stored, HostGroup())
        return as_fabric_state(require_lightning_checkpoint(stored.load(None, None, optimizers=True), stored.location))
