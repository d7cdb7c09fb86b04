"""The full format: an ordinary Lightning checkpoint file, with a seal at its end."""

import os
import shutil
import socket
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp._compat import tree_leaves
from lightning_hsdp.checkpoint import commit, integrity
from lightning_hsdp.checkpoint.integrity import Progress, silently
from lightning_hsdp.checkpoint.layout import SECTION, Items, Path, item_key, put_together, rewrite
from lightning_hsdp.checkpoint.location import Location
from lightning_hsdp.checkpoint.snapshot import Entry, Manifest, Snapshot, from_bytes, merge
from lightning_hsdp.ranks import Ranks
from lightning_hsdp.tensors import as_bytes, sharded_along


def save(snapshot: Snapshot, target: Location, ranks: Ranks) -> None:
    manifests = ranks.gather_on_first(snapshot.manifest)
    items = ranks.together(lambda: _allocate(manifests))
    if ranks.rank == 0:
        _receive(snapshot, manifests, items, ranks)
    else:
        for part in snapshot.parts.values():
            if part.numel():
                ranks.send(as_bytes(part.cpu()), 0).wait()
    ranks.on_first(lambda: write(put_together(items, from_bytes(snapshot.meta)), target))


def _allocate(manifests: list[Manifest]) -> Items:
    items: Items = {}
    for path, entry in merge(manifests).items():
        if not isinstance(entry, Entry):
            items[path] = from_bytes(entry)
        else:
            items[path] = (
                items[entry.same_as] if entry.same_as else torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            )
    return items


def _receive(snapshot: Snapshot, manifests: list[Manifest], items: Items, ranks: Ranks) -> None:
    for path, part in snapshot.parts.items():
        items[path][snapshot.manifest.boxes[path]] = part
    for rank, manifest in enumerate(manifests[1:], start=1):
        for path, box in manifest.boxes.items():
            # A hook on rank 0 alone may have dropped the item.
            place = items[path][box] if path in items else torch.empty(manifest.sizes[path], dtype=torch.uint8)
            if place.numel():
                buffer = place.contiguous()
                ranks.receive(as_bytes(buffer), rank).wait()
                place.copy_(buffer)


def write(checkpoint: dict[str, Any], target: Location, progress: Progress = silently) -> None:
    size = sum(leaf.numel() * leaf.itemsize for leaf in tree_leaves(checkpoint) if isinstance(leaf, Tensor))
    with commit.replacing(target, sharded=False) as new, new.create() as file:
        stream = integrity.Summing(file, size, progress)
        stream.save(checkpoint)
        stream.seal()


class File:
    """A checkpoint file, ours or anyone's. It is mapped, so a rank reads only the rows that it takes."""

    def __init__(self, location: Location, weights_only: bool | None, ranks: Ranks, cleanup: ExitStack) -> None:
        self.location, self._weights_only = location, weights_only
        self._copy = location if location.is_local else _download(location, ranks, cleanup)
        self.seal = ranks.together(lambda: integrity.read_seal(location, 2**16))
        self.files = [location]

    def blocks(self) -> list[integrity.Block]:
        if self.seal:
            found = integrity.blocks(self._copy, self.seal["self"])
        else:
            found = _zip_records(self._copy) if zipfile.is_zipfile(self._copy.path) else []
        for block in found:
            block.shown_as = self.location
        return found

    def outline(self) -> dict[str, Any]:
        with self._copy.open() as stream:
            is_zip = stream.read(4) == b"PK\x03\x04"
        checkpoint = integrity.load(self._copy.path, self.location, self._weights_only, mmap=is_zip)
        if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
            raise ValueError(f"The file {self.location} is not a Lightning checkpoint: it has no `state_dict`.")
        return checkpoint

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        state = self.outline()["state_dict"]
        return ((name, state[name]) for name in names)

    def load(
        self, mesh: DeviceMesh | None, rank: int | None, optimizers: bool, progress: Progress = silently
    ) -> dict[str, Any]:
        """Weights stay whole. Other tensors that were sharded, such as a callback's, become shards again."""
        checkpoint = self.outline()
        section = checkpoint.get(SECTION, {})
        if mesh is None or not section.get("sharded"):
            return checkpoint

        def reshard(path: Path, value: Any) -> Any:
            if isinstance(value, Tensor) and (key := item_key(path, section)) in section["sharded"]:
                # Lightning deep-copies callback state, and a copy of a view takes all of the storage behind it.
                copy = path[0] != "optimizer_states"
                return sharded_along(
                    mesh, section["sharded"][key], value.shape, lambda box: value[box].to("cpu", copy=copy)
                )
            return value

        return rewrite(checkpoint, reshard)


def _zip_records(file: Location) -> list[integrity.Block]:
    """``torch.save`` writes a checksum for each record, which ``torch.load`` never reads."""
    found = []
    try:
        with zipfile.ZipFile(file.path) as archive, file.open() as stream:
            for record in archive.infolist():
                if record.CRC and record.compress_type == zipfile.ZIP_STORED:
                    stream.seek(record.header_offset + 26)
                    start = record.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                    found.append(integrity.Block(file, start, record.file_size, record.CRC))
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError) as error:
        raise integrity.damaged(file, "its table of contents cannot be read") from error
    return found


def _download(location: Location, ranks: Ranks, cleanup: ExitStack) -> Location:
    """One temporary copy for each host. A mapping of it outlives its removal."""
    hosts = ranks.gather(socket.gethostname())
    leader = hosts.index(hosts[ranks.rank])

    def fetch() -> str:
        path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
        with location.open() as source, open(path, "wb") as copy:
            shutil.copyfileobj(source, copy, 2**25)
        return path

    shared = ranks.gather(ranks.together(lambda: fetch() if ranks.rank == leader else ""))[leader]
    return Location(ranks.together(lambda: shared if os.path.exists(shared) else fetch()))
