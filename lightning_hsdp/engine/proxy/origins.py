"""Refuses code that relies on ``p.data = x`` or ``p.grad = x`` to share the memory of ``x``, since here they copy it."""

from collections import defaultdict
from collections.abc import Sequence
from weakref import ref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import from_local_and_spec, local_and_spec
from lightning_hsdp._torch.tensors import is_in_no_tensor, own_data, without_overrides
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.mesh.placement import own_box
from lightning_hsdp.sharding.aliased import byte_span
from lightning_hsdp.support.messages import rank_zero_warn


class AssignmentOrigin:
    """This rank's rows of a tensor that was assigned. They are kept until no other code refers to their memory."""

    def __init__(self, rows: Tensor, value: Tensor, owner: ShardRecord | None, is_from_an_optimizer: bool) -> None:
        self.storage = rows.untyped_storage()
        self._start, self._end = byte_span(value)
        self._view = rows.storage_offset(), rows.shape, rows.stride()
        self._dtype = rows.dtype
        self._fingerprint = fingerprint(rows)
        # The sharded tensor whose memory it is, and how often that had been given other data.
        self._owner = ref(owner) if owner else None
        self._assignments = owner.assignments if owner else None
        self.is_from_an_optimizer = is_from_an_optimizer

    @property
    def is_abandoned(self) -> bool:
        """Whether its owner has been given other data since, so that the memory now has other values."""
        owner = self._owner() if self._owner else None
        return owner is not None and owner.assignments != self._assignments

    def was_edited_apart_from(self, local_shard: Tensor) -> bool:
        """Whether it has been edited in a way that ``local_shard`` has not."""
        before = self._fingerprint
        self._fingerprint = fingerprint(self._rows())
        return before != self._fingerprint and self.differs_from(local_shard)

    def differs_from(self, local_shard: Tensor) -> bool:
        return fingerprint(self._rows().to(local_shard)) != fingerprint(local_shard)

    def overlaps(self, tensor: Tensor) -> bool:
        """Whether a tensor over the same storage has any bytes of the one that was assigned."""
        start, end = byte_span(tensor)
        return start < self._end and self._start < end

    def _rows(self) -> Tensor:
        return torch.empty(0, dtype=self._dtype, device=self.storage.device).set_(self.storage, *self._view)


def note_origin(record: ShardRecord, value: Tensor) -> None:
    """``value`` has just been copied into the tensor of ``record``."""
    origins = record.tracker.origins
    for earlier in list(origins)[-2:]:  # A loop must not pile up its temporaries.
        if is_in_no_tensor(origins[earlier].storage):
            _check(earlier)
    with without_overrides():
        memory = local_and_spec(value)[0] if isinstance(value, DTensor) else value
        if memory.layout != torch.strided:
            return
        if isinstance(value, DTensor):
            rows = own_data(memory)
            owner = record_of(value)
        else:
            rows = own_data(memory)[own_box(from_local_and_spec(record.local_shard, record.spec))]
            owner = None
        if rows.shape == record.local_shard.shape:
            is_from_an_optimizer = record.coordinator.compares_reads
            origins[record] = AssignmentOrigin(rows, memory, owner, is_from_an_optimizer)


def check_data_origins(tracker: ShardTracker) -> None:
    """Called before a forward. It skips gradients, which may yet be cleared before anything uses them."""
    if not tracker.origins:
        return
    for record in list(tracker.origins):
        if record.gradient_of is None:
            _check(record)


def check_origins_before_update(tracker: ShardTracker, trained: Sequence[Tensor]) -> None:
    """Under DDP the update would change both sides of an assignment whose value user code still has."""
    for record in list(tracker.origins):
        _check(record)
    if not tracker.origins:
        return
    plain = defaultdict(list)
    for param in trained:
        if not isinstance(param, DTensor):
            plain[id(param.untyped_storage())].append(param)
    for record, origin in tracker.origins.items():
        if any(map(origin.overlaps, plain[id(origin.storage)])):
            raise _shared_memory_error(record)
        if origin.differs_from(record.local_shard):
            if origin.is_from_an_optimizer:
                raise RuntimeError(
                    f"An optimizer has assigned a tensor to {record.label} and has kept it. Under DDP that would follow the later changes, but a sharded tensor has only taken a copy of it."
                    " Assign a `clone()`, or to share the memory pass `optimizer_layout='whole'`."
                )
            rank_zero_warn(
                "Your code still holds a tensor that it has assigned to a parameter's `data` or `grad`. Under DDP that would follow their changes, and here it stays as it is."
                " If that is what you want, assign a `clone()`. To share the memory, name the parameter in `ignored_states`."
            )


def _check(record: ShardRecord) -> None:
    """Raise if the assigned tensor has changed, and forget it once nothing else can change it."""
    origin = record.tracker.origins[record]
    if not origin.is_abandoned and origin.was_edited_apart_from(record.local_shard):
        raise _shared_memory_error(record)
    if origin.is_abandoned or is_in_no_tensor(origin.storage):
        del record.tracker.origins[record]


def _shared_memory_error(record: ShardRecord) -> RuntimeError:
    return RuntimeError(
        f"A tensor that was assigned to {record.label} is changed afterwards, which under DDP would change both. A sharded tensor has only taken a copy of it."
        " Make the change before the assignment, or assign a `clone()`. To share the memory, name the parameter in `ignored_states`, or for an optimizer pass `optimizer_layout='whole'`."
    )
