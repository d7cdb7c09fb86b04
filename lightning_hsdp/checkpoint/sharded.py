"""The sharded format: a ``torch.distributed.checkpoint`` folder whose index is sealed with every file's checksums.

We write and read it ourselves. ``dcp.save`` overwrites in place and can lose a writer's error, and ``dcp.load``
unpickles without limits and cannot read a newer torch's index.
"""

import io
import math
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.checkpoint import commit, index, integrity
from lightning_hsdp.checkpoint.commit import INDEX, META
from lightning_hsdp.checkpoint.index import Item, Piece
from lightning_hsdp.checkpoint.integrity import Progress, silently
from lightning_hsdp.checkpoint.layout import SECTION, Path, key_of, put_together
from lightning_hsdp.checkpoint.location import Location
from lightning_hsdp.checkpoint.snapshot import Entry, Manifest, Snapshot, merge
from lightning_hsdp.ranks import Ranks
from lightning_hsdp.tensors import Box, box_shape, sharded_along

# A network file system may take a moment to show one node what another has written.
_VISIBLE_WITHIN = 5.0

Written = tuple[Manifest, dict[Path, Piece], dict[str, integrity.Digest]]


def _staged_meta(save_id: str) -> str:
    """``meta.pt`` cannot change together with the index, so it has this name until the index has changed."""
    return f"meta.{save_id}.pt"


def save(snapshot: Snapshot, target: Location, ranks: Ranks) -> None:
    with ExitStack() as stack:
        digests: dict[str, integrity.Digest] = {}

        def begin() -> tuple[str, str]:
            folder, save_id = stack.enter_context(commit.replacing(target, sharded=True)), uuid.uuid4().hex[:12]
            stack.callback(_drop_uncommitted, folder, save_id)
            folder.make_dir()
            with (folder / _staged_meta(save_id)).create() as file:
                stream = integrity.Summing(file)
                stream.write(snapshot.meta)
            digests[META] = stream.digest()
            return folder.path, save_id

        def end() -> None:
            _commit(folder, save_id, written, digests)
            stack.close()

        path, save_id = ranks.on_first(begin)
        folder = Location(path, target.fs)
        written = ranks.gather_on_first(
            ranks.together(lambda: _write_share(snapshot, folder, save_id, ranks.rank, target))
        )
        ranks.on_first(end)


def _write_share(snapshot: Snapshot, folder: Location, save_id: str, rank: int, target: Location) -> Written:
    deadline = time.monotonic() + _VISIBLE_WITHIN
    while not (folder / _staged_meta(save_id)).is_file():
        if time.monotonic() > deadline:
            raise FileNotFoundError(
                f"A sharded checkpoint needs a folder that all nodes share, but rank {rank} does not see what rank 0 wrote for {target}."
                " Save to shared storage or a URL, or use `state_dict_type='full'`."
            )
        time.sleep(0.1)
        folder.parent.names()  # Listing makes NFS look again.
    name, pieces = f"__{rank}_{save_id}.distcp", {}
    values = {path: entry for path, entry in snapshot.manifest.entries.items() if isinstance(entry, bytes)}
    with (folder / name).create() as file:
        stream = integrity.Summing(file)
        for path, value in (values | snapshot.parts).items():
            start = stream.size
            stream.write(value) if isinstance(value, bytes) else stream.save(_compact(value))
            pieces[path] = Piece(name, start, stream.size - start, snapshot.manifest.boxes.get(path, ()))
    return snapshot.manifest, pieces, {name: stream.digest()}


def _compact(part: Tensor) -> Tensor:
    """``torch.save`` writes all of the storage behind a view."""
    part = part.cpu()
    return part if part.untyped_storage().nbytes() == part.nbytes else part.clone()


def _commit(folder: Location, save_id: str, written: list[Written], digests: dict[str, integrity.Digest]) -> None:
    entries = merge([manifest for manifest, _, _ in written])
    items = {path: Item(e.shape, e.dtype) if isinstance(e, Entry) else Item() for path, e in entries.items()}
    for _, pieces, digest in written:
        digests.update(digest)
        for path in pieces.keys() & items.keys():
            items[path].pieces.append(pieces[path])
    for path, entry in entries.items():
        if isinstance(entry, Entry) and entry.same_as:
            items[path] = items[entry.same_as]

    new_index = folder / (f"{INDEX}.{save_id}" if folder.is_local else INDEX)
    folder.sync_dir()
    with new_index.create() as file:
        stream = integrity.Summing(file)
        stream.write(index.dump(items))
        stream.seal(id=save_id, files=digests)
    if folder.is_local:
        new_index.move_to(folder / INDEX)
    (folder / _staged_meta(save_id)).move_to(folder / META)
    commit.sweep(folder, {INDEX, *digests})


def _drop_uncommitted(folder: Location, save_id: str) -> None:
    with suppress(OSError, ValueError):
        seal = integrity.read_seal(folder / INDEX, 2**40) if (folder / INDEX).is_file() else None
        if not seal or seal["id"] != save_id:
            for name in folder.names():
                if save_id in name:
                    (folder / name).remove()


class Folder:
    """A sharded checkpoint, ours or one of ``FSDPStrategy`` or ``ModelParallelStrategy``."""

    def __init__(self, location: Location, weights_only: bool | None) -> None:
        self.location, self._weights_only = location, weights_only
        file = location / INDEX
        if not file.is_file():
            raise FileNotFoundError(
                f"The folder {location} is not a checkpoint, or an incomplete one: it has no {INDEX}."
            )
        self.seal = integrity.read_seal(file, 2**40)
        if self.seal:
            for block in integrity.blocks(file, self.seal["self"]):
                block.verify(silently)
        with file.open() as stream:
            self._items = index.parse(stream.read(), file, weights_only)
        staged = location / _staged_meta(self.seal["id"]) if self.seal else None
        self._meta = staged if staged and staged.is_file() else location / META
        self._ends: dict[str, int] = {}
        for piece in (piece for item in self._items.values() for piece in item.pieces):
            self._ends[piece.file] = max(self._ends.get(piece.file, 0), piece.offset + piece.length)
        self.files = [file, self._meta, *(location / name for name in self._ends)]

    def blocks(self) -> list[integrity.Block]:
        found = []
        for name, digest in (self.seal["files"] if self.seal else dict.fromkeys([META, *self._ends])).items():
            file = self._meta if name == META else self.location / name
            if not file.is_file():
                raise integrity.damaged(file, "it is missing")
            if file.size() != digest["size"] if digest else file.size() < self._ends.get(name, 0):
                raise integrity.damaged(file, f"its length of {file.size()} bytes is not the one that was written")
            found += integrity.blocks(file, digest) if digest else []
        return found

    def outline(self) -> dict[str, Any]:
        """The checkpoint with meta tensors in place of the real ones."""
        wanted = {path: item for path, item in self._items.items() if path[0] != "hsdp_ranks"}
        empty = {
            p: torch.empty(i.shape, dtype=i.dtype, device="meta") if i.dtype else self._read(p)
            for p, i in wanted.items()
        }
        return put_together(empty, self._read_meta())

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        paths = {path[1]: path for path in self._items if path[0] in ("model", "state_dict")}
        return ((name, self._read(paths[name])) for name in names)

    def load(
        self, mesh: DeviceMesh | None, rank: int | None, optimizers: bool, progress: Progress = silently
    ) -> dict[str, Any]:
        """With a mesh, tensors that were sharded come as this rank's shards."""
        meta = self._read_meta()
        sharded = meta.get(SECTION, {}).get("sharded")
        if sharded is None:
            sharded = {key_of(path): 0 for path, item in self._items.items() if item.shape and len(item.pieces) > 1}
        items = {}
        for path, item in self._items.items():
            of_other_rank = path[0] == "hsdp_ranks" and rank not in (None, int(path[1]))
            if of_other_rank or (path[0].startswith("optimizer_") and not optimizers):
                continue
            if mesh is not None and key_of(path) in sharded:
                items[path] = sharded_along(mesh, sharded[key_of(path)], item.shape, partial(self._read, path))
            else:
                items[path] = self._read(path)
            progress(sum(piece.length for piece in item.pieces))
        return put_together(items, meta)

    def _read_meta(self) -> dict[str, Any]:
        with self._meta.open() as stream:
            meta = integrity.load(io.BytesIO(stream.read()), self._meta, self._weights_only)
        if SECTION in meta and not self.seal:
            raise integrity.damaged(self.location / INDEX, "its checksums are missing")
        return meta

    def _read_piece(self, piece: Piece) -> Any:
        file = self.location / piece.file
        with file.open() as stream:
            stream.seek(piece.offset)
            return integrity.load(io.BytesIO(stream.read(piece.length)), file, self._weights_only)

    def _read(self, path: Path, box: Box | None = None) -> Any:
        item = self._items[path]
        if item.dtype is None:
            return self._read_piece(item.pieces[0])
        box = tuple(slice(0, length) for length in item.shape) if box is None else box
        if exact := next((piece for piece in item.pieces if piece.box == box), None):
            return self._read_piece(exact).detach()
        result, covered = torch.empty(box_shape(box), dtype=item.dtype, device="cpu"), 0
        for piece in item.pieces:
            common = tuple(
                slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, piece.box, strict=True)
            )
            if all(side.stop > side.start for side in common):
                result[_within(common, box)] = self._read_piece(piece).detach()[_within(common, piece.box)]
                covered += math.prod(box_shape(common))
        if covered != result.numel():
            raise integrity.damaged(self.location / INDEX, f"it lists only a part of `{key_of(path)}`")
        return result


def _within(inner: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
