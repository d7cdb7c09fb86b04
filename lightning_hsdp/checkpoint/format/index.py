"""The ``.metadata`` file of ``torch.distributed.checkpoint``: where each piece of each item lies.

It is a pickle of torch's classes, which differ between versions and could be any class at all. So it is read into
inert objects, and no code of any class runs.
"""

import io
import pickle
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from lightning_hsdp._torch.distributed import storage_info
from lightning_hsdp.checkpoint.format.layout import KeyPath, key_of
from lightning_hsdp.checkpoint.storage import integrity
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.placement import Box, box_shape


class Piece(NamedTuple):
    """The output of one ``torch.save``, inside a data file."""

    file: str
    offset: int
    length: int
    box: Box = ()


@dataclass
class IndexEntry:
    """An item and its pieces. It is a tensor if it has a dtype, and any other value if not."""

    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    pieces: list[Piece] = field(default_factory=list)


def dump(items: dict[KeyPath, IndexEntry]) -> bytes:
    described: dict[str, dcp.STORAGE_TYPES] = {}
    stored = {}
    for path, item in items.items():
        key = key_of(path)
        chunks = []
        for number, piece in enumerate(item.pieces):
            offsets = torch.Size(side.start for side in piece.box)
            chunks.append(dcp.ChunkStorageMetadata(offsets, torch.Size(box_shape(piece.box))))
            place = dcp.MetadataIndex(key, offsets, number) if item.dtype else dcp.MetadataIndex(key)
            stored[place] = storage_info(piece.file, piece.offset, piece.length)
        if item.dtype:
            described[key] = dcp.TensorStorageMetadata(dcp.TensorProperties(item.dtype), torch.Size(item.shape), chunks)
        else:
            described[key] = dcp.BytesStorageMetadata()
    return pickle.dumps(dcp.Metadata(described, {key_of(path): path for path in items}, stored, version="1.0.0"))


class _InertObject:
    """What the index's objects are unpickled as. It keeps their state, and does nothing with it."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, file: Location, weights_only: bool | None) -> None:
        super().__init__(io.BytesIO(data))
        self._file = file
        self._weights_only = weights_only

    def find_class(self, module: str, name: str) -> object:
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return getattr(torch, name)
        expected = module.startswith(("torch.distributed.checkpoint.", "pathlib")) or name == "_get_layout"
        allowed = {f"{c.__module__}.{c.__qualname__}" for c in torch.serialization.get_safe_globals() if callable(c)}
        if not (expected or self._weights_only is False or f"{module}.{name}" in allowed):
            raise integrity.refusal(self._file, f"{module}.{name}")
        return _InertObject


def parse(data: bytes, file: Location, weights_only: bool | None) -> dict[KeyPath, IndexEntry]:
    try:
        return _items(_Unpickler(data, file, weights_only).load().state)
    except integrity.UnsafeCheckpointError:
        raise
    except Exception as error:
        raise integrity.damaged(file, f"it is not a readable index ({error})") from error


def _items(metadata: dict[str, Any]) -> dict[KeyPath, IndexEntry]:
    stored = {}
    for place, info in metadata["storage_data"].items():
        where = info.state
        if "/" in where["relative_path"] or where.get("transform_descriptors"):
            raise ValueError("it points outside its folder, or at compressed data")
        offset = tuple(place.state.get("offset") or ())
        stored[place.state["fqn"], offset] = where["relative_path"], where["offset"], where["length"]
    items = {}
    for key, described in metadata["state_dict_metadata"].items():
        path = tuple((metadata.get("planner_data") or {}).get(key, (key,)))
        if not (state := getattr(described, "state", None)):
            items[path] = IndexEntry(pieces=[Piece(*stored[key, ()])])
            continue
        item = IndexEntry(tuple(state["size"]), state["properties"].state[0])
        items[path] = item
        for chunk in (chunk.state for chunk in state["chunks"]):
            box = tuple(
                slice(start, start + size) for start, size in zip(chunk["offsets"], chunk["sizes"], strict=True)
            )
            item.pieces.append(Piece(*stored[key, tuple(chunk["offsets"])], box))
    return items
