"""The all-gathered memory behind a view of a sharded tensor, and how its edits reach the shards."""

from collections.abc import Hashable, MutableMapping
from enum import Enum, auto
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import has_one_user, own_data, without_overrides
from lightning_hsdp.mesh.flat import as_bytes, fingerprint
from lightning_hsdp.mesh.placement import own_box
from lightning_hsdp.support.patches import Patches

if TYPE_CHECKING:
    from lightning_hsdp.engine.proxy.records import ShardRecord


class CopyKind(Enum):
    """The key of a full copy in its record. Memory that a gathered copy has left to views has a unique key instead."""

    # Behind the views of the sharded tensor, which every rank must edit alike.
    VIEWS = auto()
    # Behind the `.data` of a gathered copy in half precision.
    DATA = auto()


class WritableFullCopy:
    """A full tensor that user code has views of, as after ``p[:2]``. It lasts as long as they do."""

    def __init__(self, record: "ShardRecord", key: Hashable, value: Tensor, baseline: Tensor) -> None:
        self.record = record
        self._key = key
        self.value = value
        # The values when the copy last agreed with the shards. An element that differs from them has been edited.
        self._baseline = baseline
        # The tensors whose versions count edits of the views, and those versions at the last write-back.
        self._counters = [self.value]
        self._seen_versions = self._versions()
        # Whether edits may leave the versions alone, as those of numpy or of an optimizer's own kernel do.
        self.is_untraced = record.coordinator.compares_reads
        record.tracker.full_copies[self] = None
        _by_address()[self.value.data_ptr()] = self

    def watch(self, viewed: Tensor) -> None:
        """Follow the version of ``viewed`` too, since autograd gives its counter to its views."""
        if any(viewed is each for each in self._counters):
            return
        with without_overrides():
            is_inference = viewed.is_inference()
        is_current = self._versions() == self._seen_versions
        if is_inference:
            self.is_untraced = True
        else:
            self._counters.append(viewed)
        self._seen_versions = self._versions() if is_current else []

    def _versions(self) -> list[int]:
        return self.record.versions_behind(self._counters)

    @torch.no_grad()
    def refresh(self, value: Tensor) -> None:
        """Take the sharded tensor's new value. Edits that have not been written back stay."""
        value = value.to(self.value.device, copy=True)
        if self._is_edited():
            own_data(self.value).copy_(torch.where(self.value != self._baseline, self.value, value))
        else:
            own_data(self.value).copy_(value)
        self._baseline = value

    def _is_edited(self) -> bool:
        may_differ = self.is_untraced or self._versions() != self._seen_versions
        return may_differ and not as_bytes(self.value).equal(as_bytes(self._baseline))

    @torch.no_grad()
    def write_back(self) -> None:
        """Put the edited elements into the local shard, and drop this copy if its last view is gone."""
        record = self.record
        is_edited = self._is_edited()
        has_no_views = has_one_user(self.value)  # This comes before we make any views of our own.
        if is_edited:
            self._write_to_shard(record)
        self._seen_versions = self._versions()
        if has_no_views:
            record.drop_full_copy(self._key)
        if is_edited:
            record.after_write(True, self.value)

    def _write_to_shard(self, record: "ShardRecord") -> None:
        record.before_write()
        if self._key is CopyKind.VIEWS:
            record.coordinator.request_write(record.number, f"changes a slice of {record.label}")
            record.note_written(self.value)
        if record.coordinator.compares_reads:
            record.coordinator.edits_digest += fingerprint(self.value)
        shard = record.to_gather()
        local_shard = local(shard)
        box = own_box(shard)
        changed = (self.value[box] != self._baseline[box]).to(local_shard.device)
        local_shard.copy_(torch.where(changed, self.value[box].to(local_shard.device), local_shard))
        self._baseline = self.value.clone()


@runtime.shared
def full_copies_by_address(patches: Patches) -> MutableMapping[int, WritableFullCopy]:
    """All full copies by the address of their memory, since a plain view does not know what it is a view of."""
    return WeakValueDictionary()


def _by_address() -> MutableMapping[int, WritableFullCopy]:
    found = full_copies_by_address.current
    return {} if found is None else found


def write_back_everywhere() -> None:
    """`ShardTracker.write_back`, for a caller that has only plain tensors and so no tracker."""
    for tracker in {full_copy.record.tracker for full_copy in _by_address().values()}:
        tracker.write_back()


def note_raw_access(tensor: Tensor) -> None:
    """User code has taken this tensor's pointer. If it is a view of a full copy, versions no longer show all edits."""
    if full_copy := _by_address().get(tensor.untyped_storage().data_ptr()):
        full_copy.is_untraced = True
        full_copy.record.tracker.before_memory_use()


def is_view_of_full_copy(tensor: Tensor) -> bool:
    with without_overrides():
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in _by_address()
