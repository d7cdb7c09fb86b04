"""Writing the sharded format: a ``torch.distributed.checkpoint`` folder whose index ends in all checksums.

``dcp.save`` overwrites in place and can lose a writer's error, so we write it ourselves.
"""

import uuid
from contextlib import ExitStack, suppress
from typing import NamedTuple

from lightning_hsdp.checkpoint.format import index
from lightning_hsdp.checkpoint.format.index import IndexEntry, Piece
from lightning_hsdp.checkpoint.format.layout import RANK_STATE, KeyPath
from lightning_hsdp.checkpoint.format.snapshot import Manifest, Snapshot, TensorEntry, compact, merge
from lightning_hsdp.checkpoint.storage import commit, integrity
from lightning_hsdp.checkpoint.storage.commit import INDEX, META
from lightning_hsdp.checkpoint.storage.fetching import becomes_visible
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup


class _DataFile(NamedTuple):
    """What one rank has written."""

    name: str
    manifest: Manifest
    pieces: dict[KeyPath, Piece]
    digest: integrity.Digest


def staged_meta(save_id: str) -> str:
    """``meta.pt`` cannot change together with the index, so it has this name until the index has changed."""
    return f"meta.{save_id}.pt"


def save(snapshot: Snapshot, target: Location, ranks: HostGroup) -> None:
    """The first rank writes meta.pt, each rank writes a data file, and the first commits them with the index."""
    with ExitStack() as stack, ExitStack() as undo:
        digests: dict[str, integrity.Digest] = {}

        def begin() -> tuple[str, str, int]:
            folder = stack.enter_context(commit.replacing(target, sharded=True))
            save_id = uuid.uuid4().hex[:12]
            undo.callback(_drop, folder, save_id)
            folder.make_dir()
            with (folder / staged_meta(save_id)).create(len(snapshot.meta)) as file:
                stream = integrity.ChecksumWriter(file)
                stream.write(snapshot.meta)
            digests[META] = stream.digest()
            return str(folder), save_id, snapshot.manifest.rank

        def write_own_file() -> _DataFile:
            rank = snapshot.manifest.rank
            if not becomes_visible(folder / staged_meta(save_id), rank, first_rank):
                raise FileNotFoundError(
                    f"A sharded checkpoint needs a folder that all nodes share, but rank {rank} does not see what rank {first_rank} wrote for {target}."
                    " Save to shared storage or a URL, or use `state_dict_type='full'`."
                )
            return _write_data_file(snapshot, folder / f"__{rank}_{save_id}.distcp")

        def end() -> None:
            items = _index_entries(written)
            digests.update({file.name: file.digest for file in written})
            # A request that fails may have taken effect, or may yet. So from here on, this save's files stay.
            undo.pop_all()
            _commit(folder, save_id, items, digests)
            stack.close()

        path, save_id, first_rank = ranks.on_first(begin)
        folder = Location.of(path)
        written = ranks.gather_on_first(ranks.together(write_own_file))
        ranks.on_first(end)


def _write_data_file(snapshot: Snapshot, location: Location) -> _DataFile:
    manifest = snapshot.manifest
    pickled = {path: entry for path, entry in manifest.entries.items() if isinstance(entry, bytes)}
    contents = pickled | snapshot.parts

    def order(path: KeyPath) -> int:
        """What every rank reads comes first, then shards, then this rank's own state. So each reads one range."""
        if path[0] == RANK_STATE:
            return 2
        entry = manifest.entries.get(path)
        is_full_tensor = isinstance(entry, TensorEntry) and entry.shape == snapshot.parts[path].shape
        return 0 if path in pickled or is_full_tensor else 1

    pieces = {}
    with location.create(sum(manifest.sizes.values())) as file:
        stream = integrity.ChecksumWriter(file)
        for path in sorted(contents, key=order):
            start = stream.size
            value = contents[path]
            if isinstance(value, bytes):
                stream.write(value)
            else:
                stream.save(compact(value))
            pieces[path] = Piece(location.name, start, stream.size - start, manifest.boxes.get(path, ()))
    return _DataFile(location.name, manifest, pieces, stream.digest())


def _index_entries(written: list[_DataFile]) -> dict[KeyPath, IndexEntry]:
    entries = merge([file.manifest for file in written])
    items = {
        path: IndexEntry(entry.shape, entry.dtype) if isinstance(entry, TensorEntry) else IndexEntry()
        for path, entry in entries.items()
    }
    for file in written:
        for path, piece in file.pieces.items():
            if path in items:
                items[path].pieces.append(piece)
    for path, entry in entries.items():
        if isinstance(entry, TensorEntry) and entry.same_as:
            items[path] = items[entry.same_as]
    return items


def _commit(
    folder: Location, save_id: str, items: dict[KeyPath, IndexEntry], digests: dict[str, integrity.Digest]
) -> None:
    folder.sync()
    with commit.replacing(folder / INDEX, sharded=False) as new, new.create() as file:
        stream = integrity.ChecksumWriter(file)
        stream.write(index.dump(items))
        stream.write_footer(id=save_id, files=digests)
    if not (folder.is_local or folder.is_object_store):
        (folder / META).unlink()
    (folder / staged_meta(save_id)).move_to(folder / META)
    commit.sweep(folder, {INDEX, *digests})


def _drop(folder: Location, save_id: str) -> None:
    with suppress(OSError):  # The save's own error is on its way, and the next save clears up.
        folder.remove_inside(lambda name: save_id in name)
