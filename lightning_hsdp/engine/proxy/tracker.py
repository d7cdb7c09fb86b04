"""What user code has done with the sharded tensors of one replica, over all of its models."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from torch import Tensor

from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import temporarily

if TYPE_CHECKING:
    from lightning_hsdp.engine.proxy.origins import AssignmentOrigin
    from lightning_hsdp.engine.proxy.records import ShardRecord
    from lightning_hsdp.engine.proxy.writable_copy import WritableFullCopy


class ShardTracker:
    """There is one for each `GatherCoordinator`, and it lasts as long."""

    def __init__(self, coordinator: GatherCoordinator) -> None:
        self.coordinator = coordinator
        coordinator.tracker = self
        # An ordered set of the full copies that user code has views of.
        self.full_copies: dict[WritableFullCopy, None] = {}
        self._is_writing_back = False
        # Full values that a write has left different between the ranks.
        self.own_values: WeakKeyDictionary[ShardRecord, Tensor] = WeakKeyDictionary()
        # Full copies whose memory user code has asked for.
        self.with_memory: WeakKeyDictionary[ShardRecord, Tensor] = WeakKeyDictionary()
        # What has been assigned to a tensor's `data`, or as a gradient.
        self.origins: WeakKeyDictionary[ShardRecord, AssignmentOrigin] = WeakKeyDictionary()
        # How many calls of modules and evaluation steps this rank is inside.
        self.open_calls = 0
        # Whether this rank has had code in this run that may read a sharded tensor in the middle of a backward.
        self.reads_in_backward = False
        # Where an optimizer is in its step.
        self.is_updating = False
        self.is_before_closure = False
        # What to call before an optimizer takes a tensor's pointer, which may change its layout.
        self.before_memory_use: Callable[[], None] = lambda: None

    @property
    def has_full_copies(self) -> bool:
        return bool(self.full_copies)

    def write_back(self) -> None:
        """Put the edits of all full copies into the shards. This folder's `__init__.py` says when to call it."""
        if self.full_copies and not self._is_writing_back and not self.coordinator.is_other_thread:
            with temporarily(self, "_is_writing_back", True):
                for copy in list(self.full_copies):
                    copy.write_back()

    def values_differ(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the ranks have different values in these plain tensors. All ranks call it, right after a write."""
        return bool(tensors) and self.coordinator.values_differ(lambda: hash(tuple(map(fingerprint, tensors))))

    def forget_own_values(self) -> None:
        """Called before training goes on, since it uses only the shards."""
        if self.with_memory:
            self.with_memory.clear()
        if self.own_values:
            labels = [record.label for record in self.own_values]
            self.own_values.clear()
            rank_zero_warn(
                f"The ranks wrote different values to {listed(labels, 3)}, so all take the first rank's."
                " Under DDP they would go on differing. To make them agree, broadcast or all-reduce right after the edit."
            )

    def start_run(self) -> None:
        self.reads_in_backward = False

    def end_run(self) -> None:
        self.own_values.clear()
        self.origins.clear()
        self.with_memory.clear()
