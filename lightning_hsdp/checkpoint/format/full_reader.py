"""Reading the full format, and anyone's checkpoint file."""

import io
import itertools
import os
import shutil
import socket
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.fabric import from_fabric_state
from lightning_hsdp.checkpoint.format.layout import KeyPath, item_key, rewrite
from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.checkpoint.schema import PackedRanks, Section, format_of
from lightning_hsdp.checkpoint.storage import integrity
from lightning_hsdp.checkpoint.storage.integrity import ReportProgress, silently
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.placement import ONE_RANKS_PART, box_along, is_split, sharded_along

# Zip readers look this far from the end, so the footer lies there too.
_TAIL = 2**16
# The file is mapped anew once this many bytes of weights were handed out, which frees their pages.
_REMAP_AFTER = 2**28


class FullReader:
    """A checkpoint file.

    The file is mapped, so a rank reads only the rows that it takes. It is kept open, so a later save changes nothing.
    """

    file_count = 1

    def __init__(
        self, location: Location, copy: Location, weights_only: bool | None, until: ExitStack, plugin: CheckpointPlugin
    ) -> None:
        """``copy`` is the file on a local disk, which for a URL is a download."""
        self.location = location
        self._weights_only = weights_only
        self._plugin = plugin
        self._file = replace(copy.kept_open(until), text=str(location))
        self.size = self._file.size()
        self.footer = integrity.read_footer(location, self._file.read(max(self.size - _TAIL, 0), _TAIL), self.size)
        self._is_zip = self._file.read(0, 4) == b"PK\x03\x04"
        if self.footer:
            self._blocks = integrity.blocks(self._file, self.footer["self"], has_footer=True)
        else:
            self._blocks = _zip_records(self._file) if self._is_zip else []
        self._state: dict[str, Any] | None = None
        self._handed_out = 0

    def blocks(self) -> list[integrity.Block]:
        return self._blocks

    def outline(self) -> dict[str, Any]:
        """The checkpoint, of which only what is touched gets read."""
        checkpoint = self._read()
        if not isinstance(checkpoint, dict):
            raise ValueError(f"The file {self.location} is not a Lightning checkpoint: it holds no dict.")
        integrity.check_format(format_of(checkpoint), self.location)
        return from_fabric_state(checkpoint)

    def _read(self) -> object:
        if self._plugin.load is not None:
            return self._plugin.load(str(self.location), weights_only=self._weights_only)
        with self._file.open() as stream:
            os.lseek(stream.fileno(), 0, os.SEEK_SET)  # On macOS, all who open /dev/fd/N share one position.
        return integrity.load(self._file.path, self.location, self._weights_only, mmap=self._is_zip)

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        if self._state is None or self._handed_out > _REMAP_AFTER:
            self._state = self.outline()["state_dict"]
            self._handed_out = 0
        found = [(name, self._state[name]) for name in names]
        self._handed_out += sum(tensor.numel() * tensor.itemsize for _, tensor in found if isinstance(tensor, Tensor))
        return iter(found)

    def load(
        self, mesh: DeviceMesh | None, rank: int | None, optimizers: bool, progress: ReportProgress = silently
    ) -> dict[str, Any]:
        """Weights stay full tensors. Others that were sharded, such as a callback's, become shards again."""
        checkpoint = self.outline()
        if any(map(is_split, tree_leaves(checkpoint.get("state_dict", checkpoint)))):
            raise ValueError(f"The file {self.location} cannot be loaded. {ONE_RANKS_PART}")
        section = Section.of(checkpoint)
        if section.packed_ranks is not None:
            section.ranks = self._unpack(section.packed_ranks, rank)
            section.packed_ranks = None
            section.store_in(checkpoint)
        splits = section.sharded
        if mesh is None or not splits:
            return checkpoint

        def reshard(path: KeyPath, value: object) -> object:
            if not isinstance(value, Tensor) or (key := item_key(path, section)) not in splits:
                return value
            # Lightning deep-copies callback state, and a copy of a view takes all of the storage behind it.
            part = value[box_along(mesh, splits[key], value.shape)].to("cpu", copy=path[0] != "optimizer_states")
            return sharded_along(mesh, splits[key], value.shape, part)

        return rewrite(checkpoint, reshard)

    def _unpack(self, packed: PackedRanks, only: int | None) -> dict[int, dict[str, Any]]:
        states = {}
        for rank, (start, end) in enumerate(itertools.pairwise(packed.starts.tolist())):
            if only in (None, rank) and end > start:
                data = io.BytesIO(packed.bytes[start:end].numpy().data)
                states[rank] = integrity.load(data, self.location, self._weights_only)
        return states


def _zip_records(file: Location) -> list[integrity.Block]:
    """``torch.save`` writes a checksum for each record, which ``torch.load`` never reads."""
    found = []
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            for record in archive.infolist():
                if record.CRC and record.compress_type == zipfile.ZIP_STORED:
                    stream.seek(record.header_offset + 26)
                    start = record.header_offset + 30 + sum(struct.unpack("<HH", stream.read(4)))
                    found.append(integrity.Block(file, start, record.file_size, record.CRC))
    except (zipfile.BadZipFile, struct.error, ValueError, NotImplementedError) as error:
        raise integrity.damaged(file, "its table of contents cannot be read") from error
    return found


def download(location: Location, ranks: HostGroup, cleanup: ExitStack) -> Location:
    """Make one temporary copy for each host. A mapping of it outlives its removal."""
    hosts = ranks.gather(socket.gethostname())
    leader = hosts.index(hosts[ranks.rank])

    def fetch() -> str:
        path = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory()), "checkpoint")
        with location.open() as source, open(path, "wb") as copy:
            shutil.copyfileobj(source, copy, 2**25)
        return path

    shared = ranks.gather(ranks.together(lambda: fetch() if ranks.rank == leader else ""))[leader]
    return Location(ranks.together(lambda: shared if Location(shared).is_file() else fetch()))
