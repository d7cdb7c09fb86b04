"""The record that each sharded tensor has, which all of its aliases share."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import DTensorSpec, from_local_and_spec, local, local_and_spec, subclass_tables
from lightning_hsdp._torch.tensors import own_data, versions
from lightning_hsdp.engine.protocol.gathers import UNNAMED, Mode
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.proxy.writable_copy import CopyKind, WritableFullCopy, full_copies_by_address
from lightning_hsdp.mesh.placement import first_peers_value, own_box, whole
from lightning_hsdp.weights.slots import RECORD

if TYPE_CHECKING:
    from lightning_hsdp.engine.proxy.gradient_hooks import GradientHooks


class _DroppedShard(NamedTuple):
    """The shard of a tensor that this rank has freed. A peer that still has the tensor may ask to all-gather it."""

    local_shard: Tensor
    spec: DTensorSpec

    def join_all_gather(self) -> None:
        whole(from_local_and_spec(self.local_shard, self.spec))


def _dead_reference() -> None:
    """Acts as a weak reference whose object is gone."""


class ShardRecord:
    """This rank's shard of a parameter, a gradient, or a tensor that was computed elementwise from those."""

    # Only a parameter's record has them.
    hooks: "GradientHooks | None" = None

    def __init__(self, tracker: ShardTracker, number: int, tensor: DTensor, label: str) -> None:
        """``number`` names the tensor to the peers, unless it is `UNNAMED`. ``label`` names it in messages."""
        self.tracker = tracker
        self.coordinator = tracker.coordinator
        # A sharded tensor may outlive its model, as an optimizer's state does.
        self._leases = subclass_tables.lease(), full_copies_by_address.lease()
        self.local_shard, self.spec = local_and_spec(tensor)
        # Whether random or plain values have gone into it.
        self.may_differ_across_replicas = False
        # For a gradient, a weak reference to its parameter's record.
        self.gradient_of: Callable[[], ShardRecord | None] | None = None
        # Whether user code has computed it, and after how many optimizer steps.
        self.is_snapshot = False
        self.step = self.coordinator.optimizer_steps
        # A digest of the edits since the run ended, which each rank has made without a message to its peers.
        self.edits_after_run = 0
        # A weak reference to the one record that all of its aliases, such as `p.data`, share.
        self.live_alias: Callable[[], ShardRecord | None] = _dead_reference
        # For such a record, the original's.
        self.alias_of: ShardRecord | None = None
        # For a former alias, the number of the parameter that was given other data.
        self.detached_by: int | None = None
        # How often it has been given other data.
        self.assignments = 0
        self._full_copies: dict[Hashable, WritableFullCopy] = {}
        # The full tensor that an optimizer is updating in its place, and that its aliases must reach.
        self.redirected_to: Tensor | None = None
        # Whether user code has called `data_ptr()`, and got a number that only tells it from other tensors.
        self.has_false_pointer = False
        self.give_number(number, label)

    def give_number(self, number: int, label: str) -> None:
        self.number = number
        self.label = label
        if number != UNNAMED:
            self.coordinator.tensors[number] = self

    def __del__(self) -> None:
        coordinator = self.coordinator
        if self.number == UNNAMED or coordinator.mode is not Mode.RUNNING:
            return
        if not (coordinator.in_backward and self.gradient_of):
            coordinator.dropped[self.number] = _DroppedShard(self.local_shard, self.spec)

    # Subclasses override these.

    @property
    def counters(self) -> list[Tensor]:
        """The objects among which the version counter of this tensor may move when their contents are swapped."""
        return []

    def before_use(self) -> None:
        """Called before the local shard is read or written."""

    def before_write(self) -> None:
        """Called before this rank requests a write, so it may still request an all-gather."""

    def enter_graph(self, tensor: Tensor) -> None:
        """Called when autograd records an operation on ``tensor``, which has this record."""
        self.tracker.reads_in_backward = True

    def adopt_gradient(self, grad: DTensor) -> None:
        """Called when FSDP2 has made a gradient for this tensor."""

    def note_copy(self) -> None:
        """Called when user code keeps a plain tensor of this size."""

    # Reading and writing

    def flush_edits(self) -> None:
        """Bring the local shard up to date with the edits of all views and of a gathered copy."""
        self.tracker.write_back()
        self.before_use()

    def to_gather(self) -> DTensor:
        """A ``DTensor`` of torch's own class over the local shard."""
        self.before_use()
        return from_local_and_spec(self.local_shard, self.spec)

    def join_all_gather(self) -> None:
        """Take part in the all-gather that a peer has requested."""
        whole(self.to_gather())

    def fetch(self) -> Tensor:
        """A new full tensor. One rank may call this alone, and its peers then join the all-gather."""
        if self.redirected_to is not None:
            return self.redirected_to.clone()
        self.coordinator.request_read(self.number, f"reads {self.label}", [self.number])
        return self.as_written_here(whole(self.to_gather())).clone()

    def as_written_here(self, gathered: Tensor) -> Tensor:
        """The value that this rank has written if its peers have written another, and otherwise ``gathered``.

        Under DDP each rank would have its own value, and a collective of the user's may yet make them agree.
        """
        own = self.tracker.own_values.get(self)
        return gathered if own is None else own.to(gathered.device, copy=True)

    def note_written(self, value: Tensor) -> None:
        """All ranks call this, each with the full tensor whose rows it has just written to its shard.

        If those differ, the shards take the first rank's, so that they never add up to a tensor that no rank has had.
        """
        if self.tracker.values_differ([value]):
            self.tracker.own_values[self] = value.detach().to("cpu", copy=True)
            shard = from_local_and_spec(self.local_shard, self.spec)
            first = first_peers_value(value, shard.device_mesh)
            local(shard).detach().copy_(first[own_box(shard)])
        else:
            self.tracker.own_values.pop(self, None)

    def after_write(self, may_differ_across_replicas: bool, value: Tensor | None = None) -> None:
        """Bring the full copies up to date. ``value`` is the new full tensor, if the caller has it."""
        self.may_differ_across_replicas |= may_differ_across_replicas
        parameter = self.gradient_of() if self.gradient_of else None
        if parameter is not None:
            parameter.may_differ_across_replicas |= may_differ_across_replicas
        if value is None and self.coordinator.mode is Mode.AFTER_RUN:
            self.drop_full_copies()
        self.refresh_full_copies(value)

    # Aliases

    def alias(self) -> "ShardRecord":
        """The record for a new alias. All aliases share one, so that `detach_aliases` can give them other memory."""
        alias = self.live_alias()
        if alias is None:
            with torch.inference_mode(False):
                detached = from_local_and_spec(self.local_shard.detach(), self.spec)
                alias = ShardRecord(self.tracker, UNNAMED, detached, self.label)
            alias.alias_of = self
            self.live_alias = ref(alias)
        return alias

    def detach_aliases(self) -> None:
        """Called before ``p.data = ...``, after which earlier aliases and views must keep the old values."""
        self.tracker.write_back()
        self.tracker.origins.pop(self, None)
        self.assignments += 1
        alias = self.live_alias()
        if alias is not None:
            alias.local_shard.data = local(self.to_gather()).clone()
            alias.alias_of = None
            alias.detached_by = self.number
            self.live_alias = _dead_reference
            alias.number = hash((self.number, self.coordinator.unanimous_replies))
            self.coordinator.tensors[alias.number] = alias
            self.move_views_to(alias)
        self.drop_full_copies()

    def reattach_aliases(self, assigned: "ShardRecord") -> None:
        """Called after ``p.data = old``. The aliases and views that were detached with ``old`` follow ``p`` again."""
        if assigned.detached_by == self.number and assigned.live_alias() is None and self.live_alias() is None:
            assigned.local_shard.data = self.local_shard.detach()
            assigned.alias_of = self
            self.live_alias = ref(assigned)
            assigned.move_views_to(self)

    def move_views_to(self, other: "ShardRecord") -> None:
        for key in [key for key in self._full_copies if key is not CopyKind.DATA]:
            other.add_full_copy(key, self._full_copies.pop(key))

    # The full copies behind views

    @property
    def has_full_copies(self) -> bool:
        return bool(self._full_copies)

    def add_full_copy(self, key: Hashable, full_copy: WritableFullCopy) -> None:
        self._full_copies[key] = full_copy
        full_copy.record = self

    def writable_copy(self, value: Tensor, kind: CopyKind) -> WritableFullCopy:
        """The full copy of this kind, made or refreshed with ``value``."""
        if kind in self._full_copies:
            self._full_copies[kind].refresh(value)
        else:
            with torch.inference_mode(False):
                self._full_copies[kind] = WritableFullCopy(self, kind, value.detach().clone(), value.detach())
        return self._full_copies[kind]

    def memory_of_views(self) -> Tensor:
        """All ranks call this. The result is the memory behind user code's views, and stays current while it is kept."""
        full = whole(self.to_gather()).to(self.local_shard.device)
        return own_data(self.writable_copy(full, CopyKind.VIEWS).value)

    def take_full_tensor(self) -> Tensor:
        """All ranks call this. The result lies on the shard's device, and user code's views are now plain views of it."""
        value = self.memory_of_views()
        self.drop_full_copy(CopyKind.VIEWS)
        return value

    def keep_current(self, memory: Tensor, counters: list[Tensor]) -> None:
        """Treat ``memory`` as a full copy for as long as it has views. The versions of ``counters`` count their edits."""
        key = object()
        with torch.inference_mode(False):
            full_copy = WritableFullCopy(self, key, memory, memory.clone())
        self._full_copies[key] = full_copy
        full_copy.is_untraced = not memory.untyped_storage().resizable()  # Numpy has seen it.
        for counter in counters:
            full_copy.watch(counter)

    def refresh_full_copies(self, value: Tensor | None = None) -> None:
        """Without ``value``, this is an all-gather if there are any."""
        if not self._full_copies:
            return
        if value is None:
            value = self.fetch()
        for full_copy in self._full_copies.values():
            full_copy.refresh(value)

    def drop_full_copy(self, key: Hashable) -> None:
        del self.tracker.full_copies[self._full_copies.pop(key)]

    def drop_full_copies(self) -> None:
        for key in list(self._full_copies):
            self.drop_full_copy(key)

    @staticmethod
    def versions_behind(tensors: list[Tensor]) -> list[int]:
        """The versions of these tensors, and of each object to which a swap may have moved their counters."""
        records = filter(None, map(record_of, tensors))
        return versions([*tensors, *(counter for record in records for counter in record.counters)])


def record_of(tensor: object) -> ShardRecord | None:
    """The record of a sharded tensor or of a gathered copy. For an alias, it is the original's."""
    record: ShardRecord | None = vars(tensor).get(RECORD)
    if record is None:
        return None
    return record.alias_of or record


def required_record(tensor: object) -> ShardRecord:
    """`record_of`, for a tensor whose class says that it has one."""
    record: ShardRecord = vars(tensor)[RECORD]
    return record.alias_of or record


def number_of(tensor: object) -> int:
    """The number by which the peers know it, or `UNNAMED`."""
    record = record_of(tensor)
    return UNNAMED if record is None else record.number
