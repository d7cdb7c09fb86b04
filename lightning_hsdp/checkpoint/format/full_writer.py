"""Writing the full format: an ordinary Lightning checkpoint file, with a footer at its end."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.fabric import as_fabric_state
from lightning_hsdp.checkpoint.format.layout import RANK_STATE, Items, put_together, rank_states
from lightning_hsdp.checkpoint.format.relay import relay_to_first
from lightning_hsdp.checkpoint.format.snapshot import Manifest, Snapshot, TensorEntry, compact, from_bytes, merge, pack
from lightning_hsdp.checkpoint.plugin import NO_PLUGIN, CheckpointPlugin
from lightning_hsdp.checkpoint.schema import PackedRanks, Section
from lightning_hsdp.checkpoint.storage import commit, integrity
from lightning_hsdp.checkpoint.storage.integrity import FORMAT, ReportProgress, silently
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup


def save(snapshot: Snapshot, target: Location, ranks: HostGroup, plugin: CheckpointPlugin = NO_PLUGIN) -> None:
    """All ranks send their parts to the first, which puts the checkpoint together and writes it."""
    own = ranks.together(lambda: _take_own_state(snapshot))
    described = ranks.gather_on_first((snapshot.manifest, len(own)))
    manifests = [manifest for manifest, _ in described]
    lengths = {manifest.rank: length for manifest, length in described}
    items, (packed, ranges) = ranks.together(lambda: (_allocate(manifests), _allocate_rank_states(lengths)))

    def destinations() -> Iterator[Tensor]:
        """Where each rank's parts go, and then its own state."""
        for manifest in manifests:
            for path, box in manifest.boxes.items():
                # A hook on rank 0 alone may have dropped the item.
                yield items[path][box] if path in items else torch.empty(manifest.sizes[path], dtype=torch.uint8)
            yield ranges[manifest.rank]

    def finish() -> None:
        checkpoint = put_together(items, from_bytes(snapshot.meta))
        section = Section.of(checkpoint)
        section.packed_ranks = packed
        section.store_in(checkpoint)
        if plugin.save is None:
            _write(checkpoint, target, silently)
        else:
            _write_with(plugin, checkpoint, target)

    relay_to_first([*snapshot.parts.values(), own], destinations(), ranks)
    ranks.on_first(finish)


def _take_own_state(snapshot: Snapshot) -> Tensor:
    """Remove this rank's own state from the snapshot, and return it pickled."""
    manifest = snapshot.manifest
    items = {}
    for path in [path for path in manifest.entries if path[0] == RANK_STATE]:
        entry = manifest.entries.pop(path)
        if isinstance(entry, bytes):
            items[path] = from_bytes(entry)
        else:
            items[path] = compact(snapshot.parts.pop(path))
            del manifest.boxes[path]
            del manifest.sizes[path]
    return pack(rank_states(items)[manifest.rank])


def _allocate_rank_states(lengths: dict[int, int]) -> tuple[PackedRanks, tuple[Tensor, ...]]:
    """Room for states of these lengths, and the view of it that each global rank's state must fill."""
    of_all = [lengths.get(rank, 0) for rank in range(max(lengths, default=0) + 1)]
    data = torch.empty(sum(of_all), dtype=torch.uint8, device="cpu")
    starts = torch.tensor([0, *itertools.accumulate(of_all)], device="cpu")
    return PackedRanks(data, starts), data.split(of_all)


def _allocate(manifests: list[Manifest]) -> Items:
    """The checkpoint's items, with empty tensors for the ranks' parts to fill."""
    items: Items = {}
    for path, entry in merge(manifests).items():
        if not isinstance(entry, TensorEntry):
            items[path] = from_bytes(entry)
        elif entry.same_as:
            items[path] = items[entry.same_as]
        else:
            items[path] = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    return items


def write(checkpoint: dict[str, Any], target: Location, progress: ReportProgress = silently) -> None:
    """Write a checkpoint that this process has read whole."""
    section = Section.of(checkpoint)
    if section.ranks:
        states = {rank: pack(state) for rank, state in section.ranks.items()}
        section.packed_ranks, ranges = _allocate_rank_states({rank: len(data) for rank, data in states.items()})
        for rank, data in states.items():
            ranges[rank].copy_(data)
        section.ranks = {}
        section.format = FORMAT
        checkpoint = dict(checkpoint)
        section.store_in(checkpoint)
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
