"""Reading the sharded format. ``dcp.load`` unpickles without limits and cannot read a newer torch's index."""

import io
import math
import resource
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp.checkpoint.format import index
from lightning_hsdp.checkpoint.format.index import Piece
from lightning_hsdp.checkpoint.format.layout import RANK_STATE, Items, KeyPath, key_of, put_together
from lightning_hsdp.checkpoint.format.sharded_writer import staged_meta
from lightning_hsdp.checkpoint.schema import SECTION, Section, format_of
from lightning_hsdp.checkpoint.storage import integrity
from lightning_hsdp.checkpoint.storage.commit import INDEX, META
from lightning_hsdp.checkpoint.storage.fetching import ByteRange, fetch
from lightning_hsdp.checkpoint.storage.integrity import ReportProgress, silently
from lightning_hsdp.checkpoint.storage.location import ABSENT, Location
from lightning_hsdp.mesh.flat import unpacked
from lightning_hsdp.mesh.placement import Box, box_along, box_shape, sharded_along

# Bytes of weights that are read at a time.
_BATCH = 2**26


class FolderHeader(NamedTuple):
    """The two files that describe a folder. Rank 0 reads them for all, so that all ranks load the same save."""

    index_bytes: bytes
    meta: bytes
    footer: integrity.Footer | None

    @classmethod
    def read(cls, location: Location, index_bytes: bytes) -> "FolderHeader":
        footer = integrity.read_footer(location / INDEX, index_bytes, len(index_bytes))
        if footer:
            integrity.check_bytes(index_bytes, integrity.blocks(location / INDEX, footer["self"], has_footer=True))
        names = (staged_meta(footer["id"]), META) if footer else (META,)
        for name in names:
            with suppress(*ABSENT):
                meta = (location / name).read_all()
                if footer:
                    integrity.check_bytes(meta, integrity.blocks(location / name, footer["files"][META]))
                return cls(index_bytes, meta, footer)
        raise integrity.damaged(location / META, "it is missing")


class ShardedReader:
    """A sharded checkpoint, ours or one of ``FSDPStrategy`` or ``ModelParallelStrategy``."""

    def __init__(self, location: Location, header: FolderHeader, weights_only: bool | None) -> None:
        self.location = location
        self.header = header
        self._weights_only = weights_only
        self.footer = header.footer
        self._items = index.parse(header.index_bytes, location / INDEX, weights_only)
        # The length that the index implies for each data file.
        self._ends: dict[str, int] = {}
        for item in self._items.values():
            for piece in item.pieces:
                self._ends[piece.file] = max(self._ends.get(piece.file, 0), piece.offset + piece.length)
        self._files = {name: location / name for name in (self.footer["files"] if self.footer else self._ends)}
        self._files.pop(META, None)
        self.file_count = len(self._files) + 2
        self.size = len(header.index_bytes) + len(header.meta) + sum(self._ends.values())

    def keep_files_open(self, until: ExitStack) -> None:
        """Keep this save readable after the next one has removed its files, if they are few enough."""
        if self.location.is_local and len(self._files) <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            for name, file in self._files.items():
                try:
                    self._files[name] = file.kept_open(until)
                except ABSENT:
                    raise integrity.damaged(file, "it is missing") from None

    def blocks(self) -> list[integrity.Block]:
        """Other tools write no checksums, so their files are only checked for length."""
        if not self.footer:
            return [
                integrity.Block(file, 0, 0, 0, range(self._ends[name], 2**62)) for name, file in self._files.items()
            ]
        return [
            block for name, file in self._files.items() for block in integrity.blocks(file, self.footer["files"][name])
        ]

    def outline(self) -> dict[str, Any]:
        """The checkpoint with meta tensors in place of the real ones, and without the ranks' own state."""
        wanted = {path: item for path, item in self._items.items() if path[0] != RANK_STATE}
        values = self._read({path: None for path, item in wanted.items() if item.dtype is None})
        items = {
            path: torch.empty(item.shape, dtype=item.dtype, device="meta") if item.dtype else values[path]
            for path, item in wanted.items()
        }
        return put_together(items, self._meta())

    @cached_property
    def _weights(self) -> dict[str, KeyPath]:
        return {path[1]: path for path in self._items if path[0] in ("model", "state_dict")}

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        batch: list[str] = []
        size = 0
        for position, name in enumerate(names, start=1):
            batch.append(name)
            size += sum(piece.length for piece in self._items[self._weights[name]].pieces)
            if size >= _BATCH or position == len(names):
                values = self._read(dict.fromkeys(map(self._weights.__getitem__, batch)))
                yield from ((each, values[self._weights[each]]) for each in batch)
                batch = []
                size = 0

    def load(
        self, mesh: DeviceMesh | None, rank: int | None, optimizers: bool, progress: ReportProgress = silently
    ) -> dict[str, Any]:
        """With a mesh, tensors that were sharded come as this rank's shards. With a rank, only its own state comes."""
        meta = self._meta()
        sharded = Section.of(meta).sharded
        if sharded is None:  # Other strategies shard along the first dimension.
            sharded = {key_of(path): 0 for path, item in self._items.items() if item.shape and len(item.pieces) > 1}
        boxes: dict[KeyPath, Box | None] = {}
        for path, item in self._items.items():
            of_other_rank = path[0] == RANK_STATE and rank not in (None, int(path[1]))
            if not of_other_rank and (optimizers or not path[0].startswith("optimizer_")):
                key = key_of(path)
                boxes[path] = box_along(mesh, sharded[key], item.shape) if mesh is not None and key in sharded else None
        items = self._read(boxes, progress)
        for path, box in boxes.items():
            if mesh is not None and box is not None:
                items[path] = sharded_along(mesh, sharded[key_of(path)], self._items[path].shape, items[path])
        return put_together(items, meta)

    def _meta(self) -> dict[str, Any]:
        meta = integrity.load(io.BytesIO(self.header.meta), self.location / META, self._weights_only)
        if SECTION in meta and not self.footer:
            raise integrity.damaged(self.location / INDEX, "its checksums are missing")
        integrity.check_format(format_of(meta), self.location)
        return meta

    def _read(self, boxes: dict[KeyPath, Box | None], progress: ReportProgress = silently) -> Items:
        """Read these boxes of these items. None stands for all of an item."""
        values: Items = dict.fromkeys(boxes)
        uses: dict[ByteRange, list[tuple[KeyPath, Box, Box]]] = {}
        for path, wanted in boxes.items():
            item = self._items[path]
            box = tuple(slice(0, length) for length in item.shape) if wanted is None else wanted
            pieces = self._pieces_for(path, box)
            if [piece.box for piece in pieces] != [box]:
                values[path] = torch.empty(box_shape(box), dtype=item.dtype, device="cpu")
            for piece in pieces:
                byte_range = ByteRange(self._files[piece.file], piece.offset, piece.length)
                uses.setdefault(byte_range, []).append((path, box, piece.box))
        for byte_range, data in fetch(uses):
            for path, box, stored in uses[byte_range]:
                value = integrity.load(io.BytesIO(data), byte_range.file, self._weights_only)
                if stored == box:
                    values[path] = value.detach() if self._items[path].dtype else value
                else:
                    common = _overlap(box, stored)
                    values[path][_within(common, box)] = unpacked(value).detach()[_within(common, stored)]
            progress(len(data))
        return values

    def _pieces_for(self, path: KeyPath, box: Box) -> list[Piece]:
        pieces = self._items[path].pieces
        if exact := next((piece for piece in pieces if piece.box == box), None):
            return [exact]
        shares = [(piece, math.prod(box_shape(_overlap(box, piece.box)))) for piece in pieces]
        if sum(share for _, share in shares) != math.prod(box_shape(box)):
            raise integrity.damaged(self.location / INDEX, f"it lists only a part of `{key_of(path)}`")
        return [piece for piece, share in shares if share]


def _overlap(one: Box, other: Box) -> Box:
    starts = (max(a.start, b.start) for a, b in zip(one, other, strict=True))
    return tuple(slice(at, max(at, min(a.stop, b.stop))) for at, a, b in zip(starts, one, other, strict=True))


def _within(inner: Box, outer: Box) -> Box:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
