"""Keeping a parameter's shard and its gathered copy one tensor, as far as user code can tell."""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.aliases import AliasWatch
from lightning_hsdp._torch.autograd import gradient_hooks, in_backward, in_custom_function
from lightning_hsdp._torch.dtensor import Slotless, local, local_and_spec, set_local_shard
from lightning_hsdp._torch.fsdp2.parameter import HSDPParam
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.identity import warn_of_profiler
from lightning_hsdp._torch.tensors import (
    own_data,
    own_version,
    storage_users,
    versions,
    without_overrides,
)
from lightning_hsdp.engine.protocol.gathers import Mode
from lightning_hsdp.engine.proxy.full_tensor import as_full_tensor
from lightning_hsdp.engine.proxy.gathered import proxy_class_for
from lightning_hsdp.engine.proxy.origins import note_origin
from lightning_hsdp.engine.proxy.records import CopyKind, ShardRecord, record_of
from lightning_hsdp.engine.proxy.sharded import adopt, check_assignment
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.visits import Visits
from lightning_hsdp.mesh.placement import box_in_slice, box_shape, slice_box
from lightning_hsdp.parallel import Axis
from lightning_hsdp.sharding.undo import whole_class
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.weights.slots import HOOKS


class ParameterRecord(ShardRecord):
    """What a shard and its gathered copy have in common: values, attributes and gradient hooks."""

    def __init__(
        self,
        inner: HSDPParam,
        unit: Unit,
        name: str,
        tracker: ShardTracker,
        aliases: AliasWatch,
        visits: Visits,
        copied: Callable[..., None],
        data_read: Callable[..., None],
    ) -> None:
        super().__init__(tracker, hash((unit.number, unit.params.index(inner))), inner.shard, f"`{name}`")
        self.fsdp_param, self.unit, self.name, self._visits, self._copied = inner, unit, name, visits, copied
        self._data_read = data_read
        self._aliases = aliases
        self._gradients, self._gradient_label = itertools.count(), f"the gradient of `{name}`"
        # Its gathered copy once it has been linked, and that copy's version when its edits were last written back.
        self.gathered: nn.Parameter | None = None
        self.version = 0
        self.parameter_class = whole_class(inner.shard)
        self.proxy_class = proxy_class_for(self.parameter_class)
        self._attributes, self._is_hooked = vars(inner.shard), False
        # Whether it has gradient hooks, which may read a sharded tensor in the middle of backward.
        self.has_hooks = bool(gradient_hooks(inner.shard)[1] or self._attributes.get(HOOKS))
        # The part of the whole tensor that its gathered copy has, and whether a tensor axis makes that less than all.
        self.box = slice_box(inner.shard)
        self.is_split = box_shape(self.box) != inner.shard.shape
        # Under mixed precision: whether its gathers bring the stored values too, and whether those are still current.
        self.gathers_unrounded = self.has_unrounded = False
        # Whether only its layer's `forward` sees the gathered copy, and whether that is so because it is in half.
        self.is_for_its_layer = self.is_rounded_for_autocast = False
        # Whether the user's object can take the gathered copy's contents in this run, and whether it has them now.
        self._can_trade = self.has_swapped_contents = False
        # Memory that its gathered copy has left to views. The latest is always here, also once it is freed.
        self.left_memory: list[StorageWeakRef] = []
        # What `.data` gives while the copy has its memory, and that tensor's version when its edits were last counted.
        self.data: Tensor | None = None
        self._data_version = 0
        # This rank's rows as flat views, of the gathered copy and of the shard.
        self.rows: tuple[Tensor, Tensor]
        self._users, self._states = 0, itertools.count()
        self.link()

    @property
    def shard(self) -> Any:
        return self.fsdp_param.shard

    @property
    def public(self) -> Any:
        """The object that user code and optimizers hold."""
        return self.gathered if self.has_swapped_contents else self.shard

    @property
    def counters(self) -> list[Tensor]:
        return [each for each in (self.shard, self.gathered) if each is not None]

    def swap_in_gathered(self, may_trade: bool) -> None:
        if self.is_for_its_layer:
            return
        if self._can_trade and may_trade and self.fsdp_param.swap_contents(self.shard):
            self.gathered, self.has_swapped_contents = self.fsdp_param.gathered, True
            return
        if self._can_trade:
            self._can_trade = False
            warn_of_profiler()
        self.fsdp_param.replace_in_modules(self.shard, self.gathered)

    def swap_in_shard(self) -> None:
        if self.is_for_its_layer:
            return
        if not self.has_swapped_contents:
            self.fsdp_param.replace_in_modules(self.gathered, self.shard)
        elif self.fsdp_param.swap_contents(self.gathered):
            self.gathered, self.has_swapped_contents = self.fsdp_param.gathered, False
        else:
            raise RuntimeError(
                f"A profiler that was started outside the training thread has recorded {self.label}, which now cannot turn back into a shard."
                " Take such a trace without `record_shapes` and `with_stack`."
            )

    def link(self) -> None:
        """Again after ``module.to()``, which gives the shard the insides of a new tensor."""
        shard = self.shard
        if record_of(shard) is self:
            set_local_shard(shard, self.local_shard)
        else:
            self.local_shard, self.spec = local_and_spec(shard)
        self._attributes.update(vars(shard))
        shard.__dict__ = self._attributes
        adopt(shard, self)
        self._can_trade = issubclass(type(shard), Slotless)
        if self.gathered is None and self.fsdp_param.gathered is not None:
            self.gathered = self.fsdp_param.gathered
            self.gathered.__dict__, (self.version,) = self._attributes, versions([self.gathered])
            self._follow_memory()
            if self.is_rounded_for_autocast:  # As behind autocast's own cast, its uses add up in full precision.
                self.gathered.grad_dtype = self.local_shard.dtype
            self._hook_gathered()
        elif self.gathered is not None:
            self.rows = self.rows[0], self._flat_part()

    def _follow_memory(self) -> None:
        """The gathered copy has memory that nothing else refers to."""
        with torch.inference_mode(False), without_overrides():
            self.rows = own_data(self.gathered_values()[box_in_slice(self.shard)].view(-1)), self._flat_part()
            self._users = storage_users(self.gathered)  # type: ignore[arg-type]
        if not self.is_rounded_for_autocast:
            self._aliases.watch([self.rows[0], *self.fsdp_param.own_tensors()])

    def _flat_part(self) -> Tensor:
        with torch.inference_mode(False):
            return own_data(self.local_shard).view(-1)

    def round_for_autocast(self, dtype: torch.dtype | None) -> None:
        self.is_rounded_for_autocast = True
        self.fsdp_param.gather_in(dtype)

    def has_views(self) -> bool:
        """Whether anything else refers, or has referred, to the memory of its gathered copy. Call it without overrides."""
        gathered: Any = self.gathered
        return storage_users(gathered) > self._users or not gathered.untyped_storage().resizable()

    def leave_memory(self, follows: bool) -> None:
        """Leave the gathered copy's memory to its views. If it ``follows``, they act as views of the parameter."""
        left = self.gathered_values()
        counters = [each for each in (self.gathered, self.data) if each is not None]
        self.fsdp_param.leave_memory_to_views()
        self.data = None
        self.left_memory = [
            *(each for each in self.left_memory if not each.expired()),
            StorageWeakRef(left.untyped_storage()),
        ]
        self._follow_memory()
        if follows and not self.is_split and left.dtype == self.local_shard.dtype:
            self.follow_in(left, counters)

    def detach_aliases(self) -> None:
        self.link()
        self.keep_values_for_graphs()
        super().detach_aliases()

    def __del__(self) -> None:
        """Nobody asks for the weights of a model that is gone."""

    def adopt_gradient(self, grad: DTensor) -> None:
        record = _Gradient(self.tracker, hash((self.number, next(self._gradients))), grad, self._gradient_label)
        record.gradient_of = ref(self)
        adopt(grad, record)

    def adopt_state(self, state: DTensor, key: object) -> None:
        label = f"the optimizer's `{key}` of {self.label}"
        number = hash((self.number, 0, next(self._states)))
        if (record := record_of(state)) is None:
            adopt(state, ShardRecord(self.tracker, number, state, label))
        else:  # The optimizer may have kept views of it.
            record.give_number(number, label)

    def enter_graph(self, tensor: Tensor) -> None:
        super().enter_graph(tensor)
        if tensor.requires_grad and in_custom_function() and not in_backward():
            self._visits.add_use(self.unit, self._visits.start(), self.public)

    def note_copy(self) -> None:
        self._copied(self)

    # Gradient hooks

    def add_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        hooks = self._attributes.setdefault(HOOKS, OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id], self.has_hooks = hook, True
        self._hook_gathered()
        return handle

    @property
    def needs_full_gradient(self) -> bool:
        return self.is_split and HOOKS in self._attributes

    def hook_for_peers(self) -> None:
        """Another rank of the tensor group has hooks, and needs this one's slice of the gradient for them."""
        self._attributes.setdefault(HOOKS, OrderedDict())
        self._hook_gathered()

    def _hook_gathered(self) -> None:
        """As under DDP, hooks get this rank's whole gradient, in the stored dtype, before it is averaged."""
        if (gathered := self.gathered) is not None and not self._is_hooked and HOOKS in self._attributes:
            with without_overrides():
                self._is_hooked, required = True, gathered.requires_grad
                Tensor.register_hook(Tensor.requires_grad_(gathered), self._run_hooks)
                Tensor.requires_grad_(gathered, required)

    def full_gradient(self, grad: Tensor) -> Tensor:
        """On all ranks of the tensor group: the whole gradient, from one that may be the gathered copy's."""
        for dim, length in enumerate(self.spec.shape) if self.is_split else ():
            grad = grad if grad.shape[dim] == length else Axis.of(self.spec.mesh).join(grad, dim, length)
        return grad

    def _run_hooks(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        wide = self.full_gradient(grad.to(self.local_shard.dtype))
        for hook in list(self._attributes[HOOKS].values()):
            wide = wide if (changed := hook(wide)) is None else changed
        return wide[self.box].to(grad.dtype)

    # Edits

    @property
    def has_values(self) -> bool:
        return self.gathered is not None and self.unit.is_gathered

    @property
    def _is_in_use(self) -> bool:
        """Whether its gathered copy has values that are needed, and not only left over, as under ZERO2."""
        return self.has_values and (self.unit.in_forward or self.unit.stays_gathered or self.coordinator.in_backward)

    @property
    def is_edited(self) -> bool:
        if not self.has_values:
            return False
        self.count_data_edits()
        return versions([self.gathered]) != [self.version]  # type: ignore[list-item]

    def count_data_edits(self) -> None:
        """As under DDP, an edit through ``.data`` leaves the copy's own version alone, which autograd would check."""
        if self.data is not None and (version := own_version(self.data)) != self._data_version:
            self._data_version = version
            self.mark_edited()

    def mark_edited(self) -> None:
        self.version = -1

    def gathered_values(self) -> Tensor:
        """Edits of this tensor are not counted."""
        with without_overrides():
            return own_data(self.gathered)

    def before_use(self) -> None:
        """Write back this rank's rows of an edited copy. Elements that are unchanged keep their full precision."""
        if self.is_edited:
            (self.version,), self.may_differ_across_replicas = versions([self.gathered]), True  # type: ignore[list-item]
            self.has_unrounded = False
            part = local(self.shard)
            edited = self.gathered_values()[box_in_slice(self.shard)].to(part.device)
            part.detach().copy_(torch.where(edited != part.to(edited.dtype), edited.to(part.dtype), part))

    def before_write(self) -> None:
        if self.is_rounded_for_autocast:
            self.keep_values_for_graphs()

    def keep_values_for_graphs(self, value: Tensor | None = None) -> None:
        """Let the forwards that have had no backward yet keep today's ``value``, where backward would gather a later one.

        Under DDP they keep it through ``p.data = ...``, and through any edit if they hold autocast's cast of the weight.
        """
        if self.gathered is None:
            return
        with without_overrides():
            if not self.has_views():
                return self._outdate_compiled_graphs()
        if self.has_values:
            values = self.gathered_values()
            self.leave_memory(follows=False)
            self.gathered_values().copy_(values)
            return
        if self.coordinator.in_backward or (value is None and self.coordinator.mode is not Mode.RUNNING):
            return  # The other ranks are not listening. An optimizer's step has come here beforehand.
        rank_zero_warn(
            "A weight changes between a forward and its backward, so each rank keeps a whole copy of its earlier values."
            " To spare that memory and an all-gather, make the change after the backward."
        )
        self.unit.reshard()
        value = self.fetch() if value is None else value
        self.fsdp_param.allocate()
        self.gathered_values().copy_(value[self.box])
        self.leave_memory(follows=False)
        self.fsdp_param.free()

    def _outdate_compiled_graphs(self) -> None:
        """They save the copy itself and no view, so autograd must refuse them. Views that were left share its version."""
        if self.is_rounded_for_autocast and all(memory.expired() for memory in self.left_memory):
            self.outdate_graphs()

    def outdate_graphs(self) -> None:
        """Let autograd refuse a backward that needs the earlier values. Call it without overrides."""
        if self.gathered is not None:
            torch.autograd.graph.increment_version(self.gathered)
            self.version = own_version(self.gathered)

    def after_write(self, may_differ_across_replicas: bool, value: Tensor | None = None) -> None:
        unit, self.has_unrounded = self.unit, False
        if self._is_in_use:
            value = self.fetch() if value is None else value
            self.gathered_values().copy_(value[self.box])
        elif (self.has_values or unit.is_prefetched) and not self.coordinator.in_backward:
            unit.reshard()
        super().after_write(may_differ_across_replicas, value)

    def gathered_data(self) -> Tensor:
        """``.data`` of the gathered copy, in the stored dtype. A rounded copy follows its edits before it is next used."""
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
            self._data_read(self)
            value = self.fetch()
        self.gathered.__class__ = self.proxy_class
        return as_full_tensor(self.writable_copy(value, CopyKind.DATA).value.detach())

    def assign_data(self, value: Tensor) -> None:
        check_assignment(
            self.label, self.shard, value.to(self.local_shard.dtype) if value.is_floating_point() else value
        )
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
            lent = self.gathered_data()
            # A value in the copy's dtype has come from the copy, and what it has not changed keeps its precision.
            lent.copy_(torch.where(value == lent.to(value), lent, value) if value.dtype != lent.dtype else value)
        self.tracker.write_back()


class _Gradient(ShardRecord):
    """Until backward ends, FSDP2's streams may still be writing it."""

    def before_use(self) -> None:
        if (
            self.coordinator.in_backward
            and self.gradient_of
            and isinstance(parameter := self.gradient_of(), ParameterRecord)
        ):
            parameter.unit.wait_for_reduction()
