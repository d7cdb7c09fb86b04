"""Writing the full format: an ordinary Lightning checkpoint file, with a footer at its end."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.fabric import as_fabric_state
from lightning_hsdp.checkpoint.format.layout import SECTION, Items, own_states, put_together
from lightning_hsdp.checkpoint.format.relay import relay_to_first
from lightning_hsdp.checkpoint.format.snapshot import Manifest, Snapshot, TensorEntry, compact, from_bytes, merge, pack
from lightning_hsdp.checkpoint.plugin import NO_PLUGIN, CheckpointPlugin
from lightning_hsdp.checkpoint.storage import commit, integrity
from lightning_hsdp.checkpoint.storage.integrity import FORMAT, ReportProgress, silently
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup

# Under this key, the section holds each rank's own state as a stretch of bytes, so that a rank can read just its own.
PACKED = "packed_ranks"


def save(snapshot: Snapshot, target: Location, ranks: HostGroup, plugin: CheckpointPlugin = NO_PLUGIN) -> None:
    own = ranks.together(lambda: _take_own_state(snapshot))
    described = ranks.gather_on_first((snapshot.manifest, len(own)))
    manifests, lengths = [manifest for manifest, _ in described], [length for _, length in described]
    items, packed = ranks.together(lambda: (_allocate(manifests), _room_for(lengths)))

    def places() -> Iterator[Tensor]:
        """Where each rank's parts go, and then its own state."""
        for manifest, own_place in zip(manifests, packed["bytes"].split(lengths), strict=True):
            for path, box in manifest.boxes.items():
                # A hook on rank 0 alone may have dropped the item.
                yield items[path][box] if path in items else torch.empty(manifest.sizes[path], dtype=torch.uint8)
            yield own_place

    def finish() -> None:
        checkpoint = put_together(items, from_bytes(snapshot.meta))
        checkpoint[SECTION][PACKED] = packed
        if plugin.save is None:
            _write(checkpoint, target, silently)
        else:
            _write_with(plugin, checkpoint, target)

    relay_to_first([*snapshot.parts.values(), own], places(), ranks)
    ranks.on_first(finish)


def _take_own_state(snapshot: Snapshot) -> Tensor:
    manifest, items = snapshot.manifest, {}
    for path in [path for path in manifest.entries if path[0] == "hsdp_ranks"]:
        entry = manifest.entries.pop(path)
        if isinstance(entry, bytes):
            items[path] = from_bytes(entry)
        else:
            items[path] = compact(snapshot.parts.pop(path))
            del manifest.boxes[path], manifest.sizes[path]
    (state,) = own_states(items).values()
    return pack(state)


def _room_for(lengths: list[int]) -> dict[str, Tensor]:
    return {
        "bytes": torch.empty(sum(lengths), dtype=torch.uint8, device="cpu"),
        "starts": torch.tensor([0, *itertools.accumulate(lengths)], device="cpu"),
    }


def _allocate(manifests: list[Manifest]) -> Items:
    items: Items = {}
    for path, entry in merge(manifests).items():
        if not isinstance(entry, TensorEntry):
            items[path] = from_bytes(entry)
        else:
            items[path] = (
                items[entry.same_as] if entry.same_as else torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
            )
    return items


def write(checkpoint: dict[str, Any], target: Location, progress: ReportProgress = silently) -> None:
    """From one process, a checkpoint that it has read."""
    section = checkpoint.get(SECTION, {})
    if states := section.get("ranks"):
        parts = [pack(states[rank]) for rank in range(len(states))]
        packed = _room_for(list(map(len, parts)))
        torch.cat(parts, out=packed["bytes"])
        checkpoint = {**checkpoint, SECTION: {**section, "format": FORMAT, "ranks": {}, PACKED: packed}}
    commit.drop_unfinished_uploads(target)
    _write(checkpoint, target, progress)


def _write(checkpoint: dict[str, Any], target: Location, progress: ReportProgress) -> None:
    size = sum(leaf.numel() * leaf.itemsize for leaf in tree_leaves(checkpoint) if isinstance(leaf, Tensor))
    with commit.replacing(target, sharded=False) as new, new.create(size) as file:
        stream = integrity.ChecksumWriter(file, size, progress)
        stream.save(as_fabric_state(checkpoint))
        stream.write_footer()


def _write_with(plugin: CheckpointPlugin, checkpoint: dict[str, Any], target: Location) -> None:
    """The file gets no footer, since its format is the plugin's."""
    assert plugin.save is not None
    with commit.replacing_under_own_name(target) as new:
        plugin.save(as_fabric_state(checkpoint), str(new))
        if not new.is_file():
            raise FileNotFoundError(
                f"`{plugin.name}.save_checkpoint` must write a file at the path that it is given, but there is none at {new} when it returns."
                f" The strategy would then have moved that file to {target} in one step."
            )
