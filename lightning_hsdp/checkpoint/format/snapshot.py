"""What one rank writes, fixed at the moment of the save."""

import io
import math
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import storage_id
from lightning_hsdp.checkpoint.format.layout import RANK_STATE, KeyPath, key_of, take_apart
from lightning_hsdp.checkpoint.participants import Participants
from lightning_hsdp.mesh.flat import is_packed
from lightning_hsdp.mesh.placement import Box, box_shape, own_box


class TensorEntry(NamedTuple):
    """The description of a full tensor. A tied one names the entry that has its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    same_as: KeyPath | None


@dataclass
class Manifest:
    """A rank's share of a checkpoint, without the tensors. The first participant's describes the whole checkpoint."""

    # The global rank.
    rank: int
    # A tensor's description, or the bytes of any other value.
    entries: dict[KeyPath, TensorEntry | bytes] = field(default_factory=dict)
    # Where each part that this rank writes lies in its full tensor, and its size in bytes.
    boxes: dict[KeyPath, Box] = field(default_factory=dict)
    sizes: dict[KeyPath, int] = field(default_factory=dict)


@dataclass
class Snapshot:
    """One rank's tensors to write, with their description and, on the first participant, the rest of the checkpoint."""

    manifest: Manifest
    parts: dict[KeyPath, Tensor]
    meta: bytes
    # The parts that are shards of weights or optimizer state, and so are reached only through their sharded tensors.
    trained: set[KeyPath] = field(default_factory=set)


class _ShardRefusingPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is DTensor:  # The model's own shards are of a subclass, and pickle as full tensors.
            raise TypeError(
                "A `DTensor` in a checkpoint must lie in dicts, lists, tuples or dataclasses, but one is inside another object, where only this rank's part would be saved."
            )
        return NotImplemented


def to_bytes(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=type("pickle", (), {"Pickler": _ShardRefusingPickler}))
    return buffer.getvalue()


def pack(value: object) -> Tensor:
    return torch.frombuffer(bytearray(to_bytes(value)), dtype=torch.uint8)


def from_bytes(data: bytes) -> Any:
    """This can run any code, so it is only for what `to_bytes` has made in this job."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def compact(part: Tensor) -> Tensor:
    """The part on the host, with a storage of its own. ``torch.save`` writes all of the storage behind a view."""
    part = part.cpu()
    return part if part.untyped_storage().nbytes() == part.nbytes else part.clone()


def take_snapshot(checkpoint: dict[str, Any], participants: Participants, take_turns: bool) -> Snapshot:
    """The parts are still the live tensors. Everything else is serialized, since callbacks keep changing theirs.

    With ``take_turns``, the replicas share the writing of the shards.
    """
    items, meta = take_apart(checkpoint, participants.global_rank)
    manifest = Manifest(participants.global_rank)
    snapshot = Snapshot(manifest, {}, to_bytes(meta) if participants.is_first else b"")
    weights_by_memory: dict[object, KeyPath] = {}
    for path, value in items.items():
        is_responsible = participants.is_first or path[0] == RANK_STATE
        if not isinstance(value, Tensor) or value.layout != torch.strided or is_packed(value):
            if is_responsible:
                manifest.entries[path] = to_bytes(value)
            continue

        part = local(value)
        tied_to = None
        if path[0] == "model":  # Only weights can be tied.
            memory = (storage_id(part), part.storage_offset(), part.stride(), part.dtype, value.shape)
            tied_to = weights_by_memory.get(memory)
            weights_by_memory.setdefault(memory, path)
        if is_responsible:
            manifest.entries[path] = TensorEntry(tuple(value.shape), value.dtype, tied_to)
        is_empty_shard = value.numel() > 0 and part.numel() == 0
        if tied_to is not None or is_empty_shard:
            continue

        if isinstance(value, DTensor):
            writes = participants.writes_shard(value, key_of(path), take_turns)
        else:
            writes = is_responsible
        if writes:
            manifest.boxes[path] = own_box(value)
            manifest.sizes[path] = part.nbytes
            snapshot.parts[path] = part.detach()
            if isinstance(value, DTensor) and path[0].startswith(("model", "optimizer_")):
                snapshot.trained.add(path)
    return snapshot


def merge(manifests: list[Manifest]) -> dict[KeyPath, TensorEntry | bytes]:
    """All ranks' entries, once it is certain that their parts add up to full tensors."""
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
