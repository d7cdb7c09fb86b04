"""Keeps a parameter's shard and its gathered copy one tensor, as far as user code can tell."""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef

from lightning_hsdp._torch.aliases import AliasWatch
from lightning_hsdp._torch.autograd import in_backward, in_custom_function
from lightning_hsdp._torch.dtensor import Slotless, local, local_and_spec, set_local_shard
from lightning_hsdp._torch.fsdp2.parameter import HSDPParam
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.tensors import (
    own_data,
    own_version,
    storage_users,
    versions,
    without_overrides,
    without_overrides_or_modes,
)
from lightning_hsdp.engine.protocol.gathers import Mode
from lightning_hsdp.engine.proxy.full_tensor import as_full_tensor
from lightning_hsdp.engine.proxy.gathered import proxy_class_for
from lightning_hsdp.engine.proxy.gradient_hooks import GradientHooks
from lightning_hsdp.engine.proxy.origins import note_origin
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.engine.proxy.sharded import adopt, check_assignment
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.proxy.writable_copy import CopyKind
from lightning_hsdp.engine.unit_uses import UnitUses
from lightning_hsdp.mesh.placement import box_in_slice, box_shape, slice_box
from lightning_hsdp.parallel import join_slices
from lightning_hsdp.sharding.undo import whole_class
from lightning_hsdp.support.messages import rank_zero_warn


class ParameterRecord(ShardRecord):
    """The record that a parameter's shard and its gathered copy share. An edit of either reaches the other."""

    hooks: GradientHooks
    # This rank's rows as flat views: of the gathered copy, and of the shard. They exist once `gathered` does.
    gathered_rows: Tensor
    shard_rows: Tensor

    def __init__(
        self,
        fsdp_param: HSDPParam,
        unit: Unit,
        name: str,
        tracker: ShardTracker,
        aliases: AliasWatch,
        uses: UnitUses,
        on_copy: Callable[["ParameterRecord"], None],
        on_data_read: Callable[["ParameterRecord"], None],
    ) -> None:
        """``on_copy`` hears of a plain copy that user code keeps, and ``on_data_read`` of an all-gather for ``.data``."""
        number = hash((unit.number, unit.params.index(fsdp_param)))
        super().__init__(tracker, number, fsdp_param.shard, f"`{name}`")
        self.fsdp_param = fsdp_param
        self.unit = unit
        self.name = name
        self._aliases = aliases
        self._uses = uses
        self._on_copy = on_copy
        self._on_data_read = on_data_read
        self._gradient_label = f"the gradient of `{name}`"
        self._gradient_count = itertools.count()
        self._state_count = itertools.count()
        # The `__dict__` that the shard and the gathered copy share.
        self.attributes = vars(fsdp_param.shard)
        self.hooks = GradientHooks(self)

        # The gathered copy, from the first all-gather on, and its version when its edits were last written back.
        self.gathered: nn.Parameter | None = None
        self.version = 0
        # The copy's class inside its module's forward, and its class elsewhere.
        self.parameter_class = whole_class(fsdp_param.shard)
        self.proxy_class = proxy_class_for(self.parameter_class)
        # The region of the full tensor that the copy has, and whether a tensor axis makes that less than all of it.
        self.box = slice_box(fsdp_param.shard)
        self.is_split = box_shape(self.box) != fsdp_param.shard.shape
        # Whether the user's object can take the copy's contents in this run, and whether it has them now.
        self.can_swap_contents = False
        self.has_swapped_contents = False

        # Under mixed precision: whether its all-gathers bring the stored dtype too, and whether those values are current.
        self.gathers_unrounded = False
        self.has_unrounded = False
        # Whether only its layer's `forward` sees the copy, and whether that is so because the copy is in half precision.
        self.is_for_its_layer = False
        self.is_rounded_for_autocast = False

        # The use count of the copy's storage while it has no views but ours.
        self._own_storage_users = 0
        # Memory that the copy has left to views. The latest is always here, also once it is freed.
        self.left_memory: list[StorageWeakRef] = []
        # What `.data` gives while the copy has its memory, and that tensor's version when its edits were last counted.
        self.data: Tensor | None = None
        self._data_version = 0
        self.link()

    def __del__(self) -> None:
        """No peer asks for the weights of a model that is gone."""

    @property
    def shard(self) -> Any:
        """The object that has the shard's contents now. It is both a `ShardedTensor` and an ``nn.Parameter``."""
        return self.fsdp_param.shard

    @property
    def public(self) -> nn.Parameter:
        """The object that user code and optimizers have."""
        if self.has_swapped_contents and self.gathered is not None:
            return self.gathered
        return self.shard

    @property
    def counters(self) -> list[Tensor]:
        return [each for each in (self.shard, self.gathered) if each is not None]

    def link(self) -> None:
        """Give this record to the shard, and to the gathered copy if there is one.

        It is called again after the first all-gather, and after ``module.to()``, which replaces the shard's contents.
        """
        shard = self.shard
        if record_of(shard) is self:
            set_local_shard(shard, self.local_shard)
        else:
            self.local_shard, self.spec = local_and_spec(shard)
        self.attributes.update(vars(shard))
        shard.__dict__ = self.attributes
        adopt(shard, self)
        self.can_swap_contents = issubclass(type(shard), Slotless)
        if self.gathered is not None:
            self.shard_rows = self._flat_local_shard()
        elif self.fsdp_param.gathered is not None:
            self._link_gathered(self.fsdp_param.gathered)

    def _link_gathered(self, gathered: nn.Parameter) -> None:
        self.gathered = gathered
        self.mark_unedited()
        gathered.__dict__ = self.attributes
        self._watch_memory()
        if self.is_rounded_for_autocast:  # As behind autocast's own cast, its uses add up in full precision.
            gathered.grad_dtype = self.local_shard.dtype
        self.hooks.attach()

    def round_for_autocast(self, dtype: torch.dtype | None) -> None:
        self.is_rounded_for_autocast = True
        self.fsdp_param.gather_in(dtype)

    def note_copy(self) -> None:
        self._on_copy(self)

    # Gradients and optimizer state

    def adopt_gradient(self, grad: DTensor) -> None:
        number = hash((self.number, next(self._gradient_count)))
        record = _GradientRecord(self.tracker, number, grad, self._gradient_label)
        record.gradient_of = ref(self)
        adopt(grad, record)

    def adopt_state(self, state: DTensor, key: object) -> None:
        """Make an entry of the optimizer's state a `ShardedTensor` that one rank can read alone."""
        label = f"the optimizer's `{key}` of {self.label}"
        number = hash((self.number, 0, next(self._state_count)))
        record = record_of(state)
        if record is None:
            adopt(state, ShardRecord(self.tracker, number, state, label))
        else:  # The optimizer may have kept views of it.
            record.give_number(number, label)

    def enter_graph(self, tensor: Tensor) -> None:
        super().enter_graph(tensor)
        if tensor.requires_grad and in_custom_function() and not in_backward():
            self._uses.add_use(self.unit, self._uses.start(), self.public)

    def full_gradient(self, grad: Tensor) -> Tensor:
        """All ranks of the tensor group call this. ``grad`` may be the gathered copy's, which is only a slice."""
        if self.is_split:
            for dim, length in enumerate(self.spec.shape):
                if grad.shape[dim] != length:
                    grad = join_slices(grad, self.spec.mesh, dim, length)
        return grad

    # Views of the gathered copy

    def _watch_memory(self) -> None:
        """Called while nothing else refers to the gathered copy's memory. No variable here may keep a view of it."""
        assert self.gathered is not None
        with torch.inference_mode(False), without_overrides():
            self.gathered_rows = own_data(self.gathered_values()[box_in_slice(self.shard)].view(-1))
            self.shard_rows = self._flat_local_shard()
            self._own_storage_users = storage_users(self.gathered)
        if not self.is_rounded_for_autocast:
            self._aliases.watch([self.gathered_rows, *self.fsdp_param.own_tensors()])

    def _flat_local_shard(self) -> Tensor:
        with torch.inference_mode(False):
            return own_data(self.local_shard).view(-1)

    def has_views(self) -> bool:
        """Whether anything else refers to the gathered copy's memory, or numpy ever has. Call it without overrides."""
        gathered = self.gathered
        assert gathered is not None
        return storage_users(gathered) > self._own_storage_users or not gathered.untyped_storage().resizable()

    def leave_memory(self, follows: bool) -> None:
        """Leave the gathered copy's memory to its views. If it ``follows``, they go on acting as views of the parameter."""
        left = self.gathered_values()
        counters = [each for each in (self.gathered, self.data) if each is not None]
        self.fsdp_param.leave_memory_to_views()
        self.data = None
        self.left_memory = [each for each in self.left_memory if not each.expired()]
        self.left_memory.append(StorageWeakRef(left.untyped_storage()))
        self._watch_memory()
        if follows and not self.is_split and left.dtype == self.local_shard.dtype:
            self.keep_current(left, counters)

    def detach_aliases(self) -> None:
        self.link()
        self.keep_values_for_graphs()
        super().detach_aliases()

    def keep_values_for_graphs(self, value: Tensor | None = None) -> None:
        """Let forwards that have had no backward yet keep the present ``value``. Backward would gather a later one.

        Under DDP they keep it through ``p.data = ...``, and through any edit if they have saved autocast's cast of it.
        """
        if self.gathered is None:
            return
        with without_overrides():
            if not self.has_views():
                self._outdate_compiled_graphs()
                return
        if self.has_values:
            values = self.gathered_values()
            self.leave_memory(follows=False)
            self.gathered_values().copy_(values)
            return
        if self.coordinator.in_backward or (value is None and self.coordinator.mode is not Mode.RUNNING):
            return  # The peers would not join an all-gather now. An optimizer's step has come here beforehand.
        rank_zero_warn(
            "A weight changes between a forward and its backward, so each rank keeps a whole copy of its earlier values."
            " To spare that memory and an all-gather, make the change after the backward."
        )
        self.unit.reshard()
        if value is None:
            value = self.fetch()
        self.fsdp_param.allocate()
        self.gathered_values().copy_(value[self.box])
        self.leave_memory(follows=False)
        self.fsdp_param.free()

    def _outdate_compiled_graphs(self) -> None:
        """Compiled graphs save the copy itself and no view of it, so autograd must refuse their backward.

        That is left out while earlier memory still has views, since those share the copy's version.
        """
        if self.is_rounded_for_autocast and all(memory.expired() for memory in self.left_memory):
            self.outdate_graphs()

    def outdate_graphs(self) -> None:
        """Let autograd refuse a backward that needs the earlier values. Call it without overrides."""
        if self.gathered is not None:
            torch.autograd.graph.increment_version(self.gathered)
            self.version = own_version(self.gathered)

    # Edits of the gathered copy, and of the shard

    @property
    def has_values(self) -> bool:
        """Whether the gathered copy is allocated and filled."""
        return self.gathered is not None and self.unit.is_gathered

    @property
    def _is_in_use(self) -> bool:
        """Whether the gathered copy has values that are needed, and not only left over, as under ZERO2."""
        return self.has_values and (self.unit.in_forward or self.unit.stays_gathered or self.coordinator.in_backward)

    @property
    def is_edited(self) -> bool:
        if not self.has_values:
            return False
        self.count_data_edits()
        return self._gathered_version() != self.version

    def _gathered_version(self) -> int:
        assert self.gathered is not None
        return versions([self.gathered])[0]

    def count_data_edits(self) -> None:
        """As under DDP, an edit through ``.data`` leaves the copy's own version alone, which autograd would check."""
        if self.data is not None and (version := own_version(self.data)) != self._data_version:
            self._data_version = version
            self.mark_edited()

    def mark_edited(self) -> None:
        self.version = -1

    def mark_unedited(self) -> None:
        self.version = self._gathered_version()

    def gathered_values(self) -> Tensor:
        """A plain tensor over the gathered copy's memory, whose edits are not counted."""
        with without_overrides_or_modes():
            return own_data(self.gathered)

    def before_use(self) -> None:
        """Write back this rank's rows of an edited copy. Elements that are unchanged keep their full precision."""
        if not self.is_edited:
            return
        self.mark_unedited()
        self.may_differ_across_replicas = True
        self.has_unrounded = False
        stored = local(self.shard)
        edited = self.gathered_values()[box_in_slice(self.shard)].to(stored.device)
        stored.detach().copy_(torch.where(edited != stored.to(edited.dtype), edited.to(stored.dtype), stored))

    def before_write(self) -> None:
        if self.is_rounded_for_autocast:
            self.keep_values_for_graphs()

    def after_write(self, may_differ_across_replicas: bool, value: Tensor | None = None) -> None:
        """A gathered copy that is in use takes the new value, and one that is left over or prefetched is freed."""
        self.has_unrounded = False
        if self._is_in_use:
            if value is None:
                value = self.fetch()
            self.gathered_values().copy_(value[self.box])
        elif (self.has_values or self.unit.is_prefetched) and not self.coordinator.in_backward:
            self.unit.reshard()
        super().after_write(may_differ_across_replicas, value)

    def gathered_data(self) -> Tensor:
        """``.data`` of the gathered copy, in the stored dtype. A rounded copy takes its edits before its next use."""
        self.coordinator.refuse_other_threads(f"reads {self.label}")
        if not self._is_in_use or self.is_split:
            return self.shard.data
        self.tracker.write_back()
        if self.gathered_values().dtype == self.local_shard.dtype:
            if self.data is None:
                with torch.inference_mode(False):
                    self.data = self.gathered_values()
                self._data_version = own_version(self.data)
            return self.data.detach()
        self.before_use()
        if self.has_unrounded:
            value = self.fsdp_param.unrounded().clone()
        else:
            self._on_data_read(self)
            value = self.fetch()
        self.gathered.__class__ = self.proxy_class  # A proxy calls `write_back` before each use.
        return as_full_tensor(self.writable_copy(value, CopyKind.DATA).value.detach())

    def assign_data(self, value: Tensor) -> None:
        """``p.data = value`` on the gathered copy."""
        stored_dtype = self.local_shard.dtype
        check_assignment(self.label, self.shard, value.to(stored_dtype) if value.is_floating_point() else value)
        if not self._is_in_use or isinstance(value, DTensor):
            self.shard.data = value
            return
        self.detach_aliases()
        note_origin(self, value)
        if self.gathered_values().dtype == self.local_shard.dtype:
            self.gathered_values().copy_(value.detach())
            self.mark_edited()
            return
        with torch.no_grad():
            data = self.gathered_data()
            if value.dtype == data.dtype:
                data.copy_(value)
            else:  # It has come from the rounded copy, so the elements that it has not changed keep their precision.
                data.copy_(torch.where(value == data.to(value), data, value))
        self.tracker.write_back()


class _GradientRecord(ShardRecord):
    """Until backward ends, FSDP2's streams may still be writing a gradient."""

    def before_use(self) -> None:
        if self.coordinator.in_backward and self.gradient_of:
            parameter = self.gradient_of()
            if isinstance(parameter, ParameterRecord):
                parameter.unit.wait_for_reduction()
