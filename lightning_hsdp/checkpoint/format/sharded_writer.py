"""Writing the sharded format: a ``torch.distributed.checkpoint`` folder whose index is sealed with all checksums.

``dcp.save`` overwrites in place and can lose a writer's error, so we write it ourselves.
"""

import uuid
from contextlib import ExitStack, suppress

from lightning_hsdp.checkpoint.format import index
from lightning_hsdp.checkpoint.format.index import IndexEntry, Piece
from lightning_hsdp.checkpoint.format.layout import KeyPath
from lightning_hsdp.checkpoint.format.snapshot import Manifest, Snapshot, TensorEntry, compact, merge
from lightning_hsdp.checkpoint.storage import commit, integrity
from lightning_hsdp.checkpoint.storage.commit import INDEX, META
from lightning_hsdp.checkpoint.storage.fetching import becomes_visible
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup

Written = tuple[Manifest, dict[KeyPath, Piece], dict[str, integrity.Digest]]


def staged_meta(save_id: str) -> str:
    """``meta.pt`` cannot change together with the index, so it has this name until the index has changed."""
    return f"meta.{save_id}.pt"


def save(snapshot: Snapshot, target: Location, ranks: HostGroup) -> None:
    with ExitStack() as stack, ExitStack() as undo:
        digests: dict[str, integrity.Digest] = {}

        def begin() -> tuple[str, str]:
            folder, save_id = stack.enter_context(commit.replacing(target, sharded=True)), uuid.uuid4().hex[:12]
            undo.callback(_drop, folder, save_id)
            folder.make_dir()
            with (folder / staged_meta(save_id)).create(len(snapshot.meta)) as file:
                stream = integrity.ChecksumWriter(file)
                stream.write(snapshot.meta)
            digests[META] = stream.digest()
            return str(folder), save_id

        def end() -> None:
            items = _index_items(written)
            digests.update(digest for _, _, digests_of_rank in written for digest in digests_of_rank.items())
            # A request that fails may have taken effect, or may yet. So from here on, this save's files stay.
            undo.pop_all()
            _commit(folder, save_id, items, digests)
            stack.close()

        path, save_id = ranks.on_first(begin)
        folder = Location.of(path)
        written = ranks.gather_on_first(
            ranks.together(lambda: _write_share(snapshot, folder, save_id, ranks.rank, target))
        )
        ranks.on_first(end)


def _write_share(snapshot: Snapshot, folder: Location, save_id: str, rank: int, target: Location) -> Written:
    if not becomes_visible(folder / staged_meta(save_id), rank):
        raise FileNotFoundError(
            f"A sharded checkpoint needs a folder that all nodes share, but rank {rank} does not see what rank 0 wrote for {target}."
            " Save to shared storage or a URL, or use `state_dict_type='full'`."
        )
    name, pieces = f"__{rank}_{save_id}.distcp", {}
    values = {path: entry for path, entry in snapshot.manifest.entries.items() if isinstance(entry, bytes)}
    contents, entries = values | snapshot.parts, snapshot.manifest.entries

    def readers(path: KeyPath) -> int:
        """What every rank reads comes first, then shards, then this rank's own state. So each reads one stretch."""
        entry = entries.get(path)
        is_shard = path not in values and not (
            isinstance(entry, TensorEntry) and entry.shape == snapshot.parts[path].shape
        )
        return 2 if path[0] == "hsdp_ranks" else int(is_shard)

    with (folder / name).create(sum(snapshot.manifest.sizes.values())) as file:
        stream = integrity.ChecksumWriter(file)
        for path in sorted(contents, key=readers):
            start, value = stream.size, contents[path]
            stream.write(value) if isinstance(value, bytes) else stream.save(compact(value))
            pieces[path] = Piece(name, start, stream.size - start, snapshot.manifest.boxes.get(path, ()))
    return snapshot.manifest, pieces, {name: stream.digest()}


def _index_items(written: list[Written]) -> dict[KeyPath, IndexEntry]:
    entries = merge([manifest for manifest, _, _ in written])
    items = {
        path: IndexEntry(e.shape, e.dtype) if isinstance(e, TensorEntry) else IndexEntry()
        for path, e in entries.items()
    }
    for _, pieces, _ in written:
        for path in filter(items.__contains__, pieces):
            items[path].pieces.append(pieces[path])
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
