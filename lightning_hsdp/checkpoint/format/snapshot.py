"""What one rank writes, fixed at the moment of the save."""

import io
import math
import pickle
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import storage_id
from lightning_hsdp.checkpoint.format.layout import KeyPath, key_of, take_apart
from lightning_hsdp.mesh.flat import is_packed
from lightning_hsdp.mesh.placement import Box, box_shape, is_chosen_copy, own_box


class TensorEntry(NamedTuple):
    """A whole tensor. A tied one names the entry that holds its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    same_as: KeyPath | None


@dataclass
class Manifest:
    """A rank's share of a checkpoint, without the tensors. Rank 0's describes the checkpoint as a whole."""

    # A tensor's description, or the bytes of any other value.
    entries: dict[KeyPath, TensorEntry | bytes] = field(default_factory=dict)
    boxes: dict[KeyPath, Box] = field(default_factory=dict)
    sizes: dict[KeyPath, int] = field(default_factory=dict)


@dataclass
class Snapshot:
    """One rank's tensors to write, with their description and, on rank 0, the rest of the checkpoint."""

    manifest: Manifest
    parts: dict[KeyPath, Tensor]
    meta: bytes
    # The parts that are shards of weights or optimizer state, and so are reached only through their sharded tensors.
    trained: set[KeyPath] = field(default_factory=set)


def to_bytes(value: Any) -> bytes:
    class Guarded(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) is DTensor:  # The model's own shards pickle as whole tensors.
                raise TypeError(
                    "A `DTensor` in a checkpoint must lie in dicts, lists, tuples or dataclasses, but one is inside another object, where only this rank's part would be saved."
                )
            return NotImplemented

    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=type("pickle", (), {"Pickler": Guarded}))
    return buffer.getvalue()


def pack(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)


def from_bytes(data: bytes) -> Any:
    """Only for what `to_bytes` made in this job."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def compact(part: Tensor) -> Tensor:
    """``torch.save`` writes all of the storage behind a view."""
    part = part.cpu()
    return part if part.untyped_storage().nbytes() == part.nbytes else part.clone()


def _writes(tensor: Tensor, path: KeyPath, rank: int, spread: bool) -> bool:
    """One holder writes each part. With ``spread``, replicas take turns, so that all nodes share the work."""
    if not isinstance(tensor, DTensor):
        return rank == 0 or path[0] == "hsdp_ranks"
    return is_chosen_copy(tensor, zlib.crc32(key_of(path).encode()) if spread else 0)


def take_snapshot(checkpoint: dict[str, Any], rank: int, spread: bool) -> Snapshot:
    """The parts are still the live tensors. Everything else is serialized, since callbacks keep changing theirs."""
    items, meta = take_apart(checkpoint, rank)
    snapshot = Snapshot(Manifest(), {}, to_bytes(meta) if rank == 0 else b"")
    seen: dict[Any, KeyPath] = {}
    for path, value in items.items():
        describes = rank == 0 or path[0] == "hsdp_ranks"
        if not isinstance(value, Tensor) or value.layout != torch.strided or is_packed(value):
            if describes:
                snapshot.manifest.entries[path] = to_bytes(value)
            continue
        part, first = local(value), path
        if path[0] == "model":  # Only weights can be tied.
            identity = (storage_id(part), part.storage_offset(), part.stride(), part.dtype, value.shape)
            first = seen.setdefault(identity, path)
        if describes:
            snapshot.manifest.entries[path] = TensorEntry(
                tuple(value.shape), value.dtype, None if first == path else first
            )
        if first == path and (part.numel() or not value.numel()) and _writes(value, path, rank, spread):
            snapshot.manifest.boxes[path], snapshot.parts[path] = own_box(value), part.detach()
            if isinstance(value, DTensor) and path[0].startswith(("model", "optimizer_")):
                snapshot.trained.add(path)
            snapshot.manifest.sizes[path] = part.nbytes
    return snapshot


def merge(manifests: list[Manifest]) -> dict[KeyPath, TensorEntry | bytes]:
    """All ranks' entries, once it is certain that their parts add up to whole tensors."""
    entries = {path: entry for manifest in manifests for path, entry in manifest.entries.items()}
    covered = dict.fromkeys(entries, 0)
    for manifest in manifests:
        for path in manifest.boxes.keys() & covered.keys():
            covered[path] += math.prod(box_shape(manifest.boxes[path]))
    for path, entry in entries.items():
        if isinstance(entry, TensorEntry) and entry.same_as is None and covered[path] != math.prod(entry.shape):
            raise RuntimeError(
                f"Every rank must put a sharded tensor into the checkpoint, but only some have `{key_of(path)}`."
                " Run `on_save_checkpoint` and `state_dict` the same way on all ranks."
            )
    return entries
