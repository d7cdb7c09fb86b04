"""The values behind a sharded tensor, and the whole copies of them that user code holds."""

from collections.abc import Callable, Hashable, MutableMapping
from enum import Enum, auto
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import from_local_and_spec, local, local_and_spec, subclass_tables
from lightning_hsdp._torch.tensors import has_one_user, own_data, versions, without_overrides
from lightning_hsdp.engine.protocol.gathers import UNNAMED, Mode
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.mesh.flat import as_bytes, fingerprint
from lightning_hsdp.mesh.placement import first_peers_value, own_box, whole
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.slots import RECORD


class _Remains(NamedTuple):
    local_shard: Tensor
    spec: Any

    def join_all_gather(self) -> None:
        whole(from_local_and_spec(self.local_shard, self.spec))


class CopyKind(Enum):
    """What a whole copy stands behind. One that follows a view from a forward has a key of its own instead."""

    VIEWS = auto()  # Those of the sharded tensor, which every rank must edit alike.
    DATA = auto()  # The `.data` of a rounded copy.


def _nothing() -> None:
    """Like a weak reference that is dead."""


class ShardRecord:
    """This rank's part of a parameter, a gradient, or a tensor that was computed from those part by part."""

    def __init__(self, tracker: ShardTracker, number: int, tensor: DTensor, label: str) -> None:
        self.tracker = tracker
        self.coordinator = tracker.coordinator
        # A sharded tensor may outlive its model, as an optimizer's state does.
        self._leases = subclass_tables.lease(), _full_copies_by_address.lease()
        self.local_shard, self.spec = local_and_spec(tensor)
        # Whether it may differ between replicas, since random or plain values have gone into it.
        self.may_differ_across_replicas = False
        # For a gradient, a weak reference to its parameter's record. For an alias, such as `p.data`, the original's.
        self.gradient_of: Callable[[], ShardRecord | None] | None = None
        self.same_as: ShardRecord | None = None
        # Whether user code has computed it, and after how many optimizer steps.
        self.is_snapshot = False
        self.step = self.coordinator.optimizer_steps
        # A digest of the edits since the run ended, which each rank has made without a word.
        self.edits_alone = 0
        self.live_alias: Callable[[], ShardRecord | None] = _nothing
        # For an alias, the number of the parameter that was given other data.
        self.detached_by: int | None = None
        # How often it has been given other data.
        self.assignments = 0
        self._full_copies: dict[Hashable, WritableFullCopy] = {}
        # The whole tensor that an optimizer is updating in its place, and that its aliases must reach.
        self.opened: Tensor | None = None
        # Whether user code has asked for its pointer, and got a number that only tells it from others.
        self.has_false_pointer = False
        self.give_number(number, label)

    def give_number(self, number: int, label: str) -> None:
        self.number, self.label = number, label
        if number != UNNAMED:
            self.coordinator.tensors[number] = self

    @property
    def has_full_copies(self) -> bool:
        return bool(self._full_copies)

    def __del__(self) -> None:
        coordinator = self.coordinator
        if (
            self.number != UNNAMED
            and coordinator.mode is Mode.RUNNING
            and not (coordinator.in_backward and self.gradient_of)
        ):
            coordinator.dropped[self.number] = _Remains(self.local_shard, self.spec)

    @property
    def counters(self) -> list[Tensor]:
        """The objects among which the version of a tensor with these values may move."""
        return []

    def before_use(self) -> None:
        """The part is about to be read or written."""

    def before_write(self) -> None:
        """This rank is about to change its part, and has not met the others for that yet."""

    def enter_graph(self, tensor: Tensor) -> None:
        """Autograd is recording an operation on ``tensor``, which has these values."""
        self.tracker.reads_in_backward = True

    def adopt_gradient(self, grad: DTensor) -> None:
        """FSDP2 has made a gradient for it."""

    def note_copy(self) -> None:
        """User code keeps a plain tensor of this size."""

    def to_gather(self) -> DTensor:
        self.before_use()
        return from_local_and_spec(self.local_shard, self.spec)

    def join_all_gather(self) -> None:
        whole(self.to_gather())

    def fetch(self) -> Tensor:
        """A whole copy, with the help of the other ranks."""
        if self.opened is not None:
            return self.opened.clone()
        self.coordinator.request_read(self.number, f"reads {self.label}", [self.number])
        return self.as_here(whole(self.to_gather())).clone()

    def as_here(self, gathered: Tensor) -> Tensor:
        """The value that this rank has written, if the others have written another. A collective may yet mend that."""
        own = self.tracker.own_values.get(self)
        return gathered if own is None else own.to(gathered.device, copy=True)

    def note_written(self, value: Tensor) -> None:
        """On all ranks, each with the whole value that it has just kept its rows of.

        If those differ, the parts take the first rank's, so that they never add up to a tensor that no rank has had.
        """
        if self.tracker.values_differ([value]):
            self.tracker.own_values[self] = value.detach().to("cpu", copy=True)
            shard = from_local_and_spec(self.local_shard, self.spec)
            first = first_peers_value(value, shard.device_mesh)
            local(shard).detach().copy_(first[own_box(shard)])
        else:
            self.tracker.own_values.pop(self, None)

    def alias(self) -> "ShardRecord":
        """One for all of its aliases, so that `detach_aliases` can give them other memory."""
        if (alias := self.live_alias()) is None:
            with torch.inference_mode(False):
                alias = ShardRecord(
                    self.tracker, UNNAMED, from_local_and_spec(self.local_shard.detach(), self.spec), self.label
                )
            alias.same_as, self.live_alias = self, ref(alias)
        return alias

    def detach_aliases(self) -> None:
        """Before ``p.data = ...``, after which earlier aliases and views must keep the old values."""
        self.tracker.write_back()
        self.tracker.origins.pop(self, None)
        self.assignments += 1
        if (alias := self.live_alias()) is not None:
            alias.local_shard.data = local(self.to_gather()).clone()
            alias.same_as, alias.detached_by, self.live_alias = None, self.number, _nothing
            alias.number = hash((self.number, self.coordinator.agreements))
            self.coordinator.tensors[alias.number] = alias
            self.hand_views_to(alias)
        self.drop_full_copies()

    def take_back(self, assigned: "ShardRecord") -> None:
        """After ``p.data = old``, which makes the aliases and views that `detach_aliases` has left with ``old`` follow ``p`` again."""
        if assigned.detached_by == self.number and assigned.live_alias() is None and self.live_alias() is None:
            assigned.local_shard.data = self.local_shard.detach()
            assigned.same_as, self.live_alias = self, ref(assigned)
            assigned.hand_views_to(self)

    def hand_views_to(self, other: "ShardRecord") -> None:
        for key in [key for key in self._full_copies if key is not CopyKind.DATA]:
            other.take_views(key, self._full_copies.pop(key))

    def take_views(self, key: Hashable, full_copy: "WritableFullCopy") -> None:
        self._full_copies[key] = full_copy
        full_copy.record = self

    def writable_copy(self, value: Tensor, key: CopyKind) -> "WritableFullCopy":
        """A whole copy with this value, whose edits will be written back."""
        if key in self._full_copies:
            self._full_copies[key].refresh(value)
        else:
            with torch.inference_mode(False):
                self._full_copies[key] = WritableFullCopy(self, key, value.detach().clone(), value.detach())
        return self._full_copies[key]

    def memory_of_views(self) -> Tensor:
        """On all ranks: the whole copy behind the views that user code holds, which follows for as long as it is kept."""
        return own_data(self.writable_copy(whole(self.to_gather()).to(self.local_shard.device), CopyKind.VIEWS).value)

    def take_full_tensor(self) -> Tensor:
        """On all ranks: a whole copy, where the part lies. The views that user code holds become views of it."""
        value = self.memory_of_views()
        self.drop_full_copy(CopyKind.VIEWS)
        return value

    def follow_in(self, memory: Tensor, counters: list[Tensor]) -> None:
        """Keep a whole copy current for as long as it has views. ``counters`` count their edits."""
        key = object()
        with torch.inference_mode(False):
            self._full_copies[key] = WritableFullCopy(self, key, memory, memory.clone())
        self._full_copies[key].is_untraced = not memory.untyped_storage().resizable()  # Numpy has seen it.
        for counter in counters:
            self._full_copies[key].watch(counter)

    def drop_full_copy(self, key: Hashable) -> None:
        del self.tracker.full_copies[self._full_copies.pop(key)]

    def drop_full_copies(self) -> None:
        for key in list(self._full_copies):
            self.drop_full_copy(key)

    def after_write(self, may_differ_across_replicas: bool, value: Tensor | None = None) -> None:
        """Bring the whole copies up to date. ``value`` is the new whole tensor, if the caller has it."""
        self.may_differ_across_replicas |= may_differ_across_replicas
        if parameter := self.gradient_of and self.gradient_of():
            parameter.may_differ_across_replicas |= may_differ_across_replicas
        if value is None and self.coordinator.mode is Mode.AFTER_RUN:
            self.drop_full_copies()
        self.refresh_full_copies(value)

    def refresh_full_copies(self, value: Tensor | None = None) -> None:
        if self._full_copies:
            value = self.fetch() if value is None else value
            for full_copy in self._full_copies.values():
                full_copy.refresh(value)


class WritableFullCopy:
    """A whole copy that user code has views of, as after ``p[:2]``. It lasts as long as they do."""

    def __init__(self, record: ShardRecord, key: Hashable, value: Tensor, as_lent: Tensor) -> None:
        self.record = record
        self._key = key
        self.value = value
        self._baseline = as_lent
        # The tensors whose versions count edits of the views, and those versions when we last looked.
        self._counters = [self.value]
        self._seen = self._versions()
        # Whether edits may leave no trace, as numpy's do.
        self.is_untraced = record.coordinator.compares_reads  # An optimizer may hand it to a kernel.
        record.tracker.full_copies[self] = None
        _by_address()[self.value.data_ptr()] = self

    def watch(self, viewed: Tensor) -> None:
        if all(viewed is not each for each in self._counters):
            with without_overrides():
                is_inference = viewed.is_inference()
            self.is_untraced |= is_inference
            is_current = self._versions() == self._seen
            self._counters += [] if is_inference else [viewed]
            self._seen = self._versions() if is_current else []

    def _versions(self) -> list[int]:
        records = filter(None, map(record_of, self._counters))
        return versions([*self._counters, *(counter for record in records for counter in record.counters)])

    @torch.no_grad()
    def refresh(self, value: Tensor) -> None:
        """Edits that have not been written back stay."""
        value = value.to(self.value.device, copy=True)
        if not self._is_unchanged():
            own_data(self.value).copy_(torch.where(self.value != self._baseline, self.value, value))
        else:
            own_data(self.value).copy_(value)
        self._baseline = value

    def _is_unchanged(self) -> bool:
        may_differ = self.is_untraced or self._versions() != self._seen
        return not may_differ or as_bytes(self.value).equal(as_bytes(self._baseline))

    @torch.no_grad()
    def write_back(self) -> None:
        record, is_unchanged = self.record, self._is_unchanged()
        is_over = has_one_user(self.value)
        if not is_unchanged:
            record.before_write()
            if self._key is CopyKind.VIEWS:
                record.coordinator.request_write(record.number, f"changes a slice of {record.label}")
                record.note_written(self.value)
            if record.coordinator.compares_reads:
                record.coordinator.edits_digest += fingerprint(self.value)
            shard = record.to_gather()
            part, box = local(shard), own_box(shard)
            changed = (self.value[box] != self._baseline[box]).to(part.device)
            part.copy_(torch.where(changed, self.value[box].to(part.device), part))
            self._baseline = self.value.clone()
        self._seen = self._versions()
        if is_over:
            record.drop_full_copy(self._key)
        if not is_unchanged:
            record.after_write(True, self.value)


@runtime.shared
def _full_copies_by_address(patches: Patches) -> MutableMapping[int, WritableFullCopy]:
    """A plain view does not know what it is a view of."""
    return WeakValueDictionary()


def _by_address() -> MutableMapping[int, WritableFullCopy]:
    found = _full_copies_by_address.current
    return {} if found is None else found


def write_back_everywhere() -> None:
    for tracker in {full_copy.record.tracker for full_copy in _by_address().values()}:
        tracker.write_back()


def note_raw_access(tensor: Tensor) -> None:
    """If it is a view of a full_copy, that may from now on be edited without a trace."""
    if full_copy := _by_address().get(tensor.untyped_storage().data_ptr()):
        full_copy.is_untraced = True
        full_copy.record.tracker.before_memory_use()


def is_view_of_full_copy(tensor: Tensor) -> bool:
    with without_overrides():
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in _by_address()


def record_of(tensor: Any) -> ShardRecord | None:
    record = vars(tensor).get(RECORD)
    return record and (record.same_as or record)
