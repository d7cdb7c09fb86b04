"""Keeping a parameter's shard and its gathered copy one tensor, as far as user code can tell."""

import functools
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

from lightning_hsdp._torch import aliases
from lightning_hsdp._torch.autograd import gradient_hooks, in_backward, in_custom_function
from lightning_hsdp._torch.dtensor import layout_of, local, set_part
from lightning_hsdp._torch.fsdp2.parameter import ShardedParameter
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.tensors import (
    compiled_only_inline,
    own_data,
    own_grad,
    own_version,
    set_own_grad,
    storage_users,
    tree_leaves,
    tree_map_only,
    versions,
    without_overrides,
)
from lightning_hsdp.engine.gathering import Mode, ShardGroup
from lightning_hsdp.engine.visits import Visits
from lightning_hsdp.engine.whole.plain import call_natively, classes_in, is_in_place, is_lookup, marked_whole
from lightning_hsdp.engine.whole.sharded import adopt, check_assignment
from lightning_hsdp.engine.whole.sources import Lent, Source, source_of
from lightning_hsdp.mesh.placement import box_in_slice, box_shape, slice_box
from lightning_hsdp.sharding.former import Former
from lightning_hsdp.sharding.slots import HOOKS
from lightning_hsdp.sharding.tensor.axis import Axis
from lightning_hsdp.sharding.undo import whole_class
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches


class Parameter(Source):
    """What a shard and its gathered copy have in common: values, attributes and gradient hooks."""

    def __init__(
        self,
        inner: ShardedParameter,
        unit: Unit,
        name: str,
        group: ShardGroup,
        visits: Visits,
        copied: Callable[..., None],
        data_read: Callable[..., None],
    ) -> None:
        super().__init__(group, hash((unit.number, unit.params.index(inner))), inner.shard, f"`{name}`")
        self.inner, self.unit, self.name, self._visits, self._copied = inner, unit, name, visits, copied
        self._data_read = data_read
        self._gradients, self._gradient_label = itertools.count(), f"the gradient of `{name}`"
        # Its gathered copy once it has been linked, and that copy's version when its edits were last written back.
        self.gathered: nn.Parameter | None = None
        self.version = 0
        self.whole_class = whole_class(inner.shard)
        self.stand_in_class = _stand_in_class(self.whole_class)
        self._attributes, self._is_hooked = vars(inner.shard), False
        # Whether it has gradient hooks, which may read a sharded tensor in the middle of backward.
        self.has_hooks = bool(gradient_hooks(inner.shard)[1] or self._attributes.get(HOOKS))
        # The part of the whole tensor that its gathered copy has, and whether a tensor axis makes that less than all.
        self.box = slice_box(inner.shard)
        self.is_split = box_shape(self.box) != inner.shard.shape
        # Under mixed precision: whether its gathers bring the stored values too, and whether those are still current.
        self.gathers_unrounded = self.has_unrounded = False
        # Whether it is gathered in half for its layer alone.
        self.is_rounded_for_autocast = False
        # Whether it has ever left its memory to views, and such memory.
        self.has_left_memory = False
        self._left: list[StorageWeakRef] = []
        # What `.data` gives while the copy has its memory, and that tensor's version when its edits were last counted.
        self.data: Tensor | None = None
        self._data_version = 0
        # This rank's rows as flat views, of the gathered copy and of the shard.
        self.rows: tuple[Tensor, Tensor]
        self._users, self._states = 0, itertools.count()
        self.link()

    @property
    def shard(self) -> Any:
        return self.inner.shard

    def link(self) -> None:
        """Again after ``module.to()``, which gives the shard the insides of a new tensor."""
        shard = self.shard
        if source_of(shard) is self:
            set_part(shard, self.part)
        else:
            self.part, self.spec = layout_of(shard)
        self._attributes.update(vars(shard))
        shard.__dict__ = self._attributes
        adopt(shard, self)
        if self.gathered is None and self.inner.gathered is not None:
            self.gathered = self.inner.gathered
            self.gathered.__dict__, (self.version,) = self._attributes, versions([self.gathered])
            self._follow_memory()
            if self.is_rounded_for_autocast:  # As behind autocast's own cast, its uses add up in full precision.
                self.gathered.grad_dtype = self.part.dtype
            self._hook_gathered()
        elif self.gathered is not None:
            self.rows = self.rows[0], self._flat_part()

    def _follow_memory(self) -> None:
        """The gathered copy has memory that nothing else refers to."""
        with torch.inference_mode(False), without_overrides():
            self.rows = own_data(self.gathered_values()[box_in_slice(self.shard)].view(-1)), self._flat_part()
            self._users = storage_users(self.gathered)  # type: ignore[arg-type]
        if not self.is_rounded_for_autocast:
            aliases.watch([self.rows[0], *self.inner.own_tensors()])

    def _flat_part(self) -> Tensor:
        with torch.inference_mode(False):
            return own_data(self.part).view(-1)

    def round_for_autocast(self, dtype: torch.dtype | None, patches: Patches) -> None:
        self.is_rounded_for_autocast = True
        self.inner.gather_in(dtype, patches)

    def has_views(self) -> bool:
        """Whether anything else refers, or has referred, to the memory of its gathered copy. Call it without overrides."""
        gathered: Any = self.gathered
        return storage_users(gathered) > self._users or not gathered.untyped_storage().resizable()

    def leave_memory(self, follows: bool) -> None:
        """Leave the gathered copy's memory to its views. If it ``follows``, they act as views of the parameter."""
        left = self.gathered_values()
        counters = [each for each in (self.gathered, self.data) if each is not None]
        self.inner.leave_memory_to_views()
        self.data = None
        self.has_left_memory = True
        self._left = [*(each for each in self._left if not each.expired()), StorageWeakRef(left.untyped_storage())]
        self._follow_memory()
        if follows and not self.is_split and left.dtype == self.part.dtype:
            self.follow_in(left, counters)

    def let_go(self) -> None:
        self.link()
        self.keep_values_for_graphs()
        super().let_go()

    def __del__(self) -> None:
        """Nobody asks for the weights of a model that is gone."""

    def adopt_gradient(self, grad: DTensor) -> None:
        source = _Gradient(self.group, hash((self.number, next(self._gradients))), grad, self._gradient_label)
        source.gradient_of = ref(self)
        adopt(grad, source)

    def adopt_state(self, state: DTensor, key: object) -> None:
        label = f"the optimizer's `{key}` of {self.label}"
        adopt(state, Source(self.group, hash((self.number, 0, next(self._states))), state, label))

    def enter_graph(self, tensor: Tensor) -> None:
        super().enter_graph(tensor)
        if tensor.requires_grad and in_custom_function() and not in_backward():
            self._visits.add_use(self.unit, self._visits.start(), self.shard)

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
    def needs_whole_gradient(self) -> bool:
        return self.is_split and HOOKS in self._attributes

    def serve_hooks(self) -> None:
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

    def joined(self, grad: Tensor) -> Tensor:
        """On all ranks of the tensor group: the whole gradient, from one that may be the gathered copy's."""
        for dim, length in enumerate(self.spec.shape) if self.is_split else ():
            grad = grad if grad.shape[dim] == length else Axis.of(self.spec.mesh).join(grad, dim, length)
        return grad

    def _run_hooks(self, grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return None
        wide = self.joined(grad.to(self.part.dtype))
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
        return self.has_values and (self.unit.in_forward or self.unit.stays_gathered or self.group.in_backward)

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
            (self.version,), self.is_suspect = versions([self.gathered]), True  # type: ignore[list-item]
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
        if self.group.in_backward or (value is None and self.group.mode is not Mode.RUNNING):
            return  # The other ranks are not listening. An optimizer's step has come here beforehand.
        rank_zero_warn(
            "A weight changes between a forward and its backward, so each rank keeps a whole copy of its earlier values."
            " To spare that memory and an all-gather, make the change after the backward."
        )
        self.unit.reshard()
        value = self.fetch() if value is None else value
        self.inner.allocate()
        self.gathered_values().copy_(value[self.box])
        self.leave_memory(follows=False)
        self.inner.free()

    def _outdate_compiled_graphs(self) -> None:
        """They save the copy itself and no view, so autograd must refuse them. Views that were left share its version."""
        gathered: Any = self.gathered
        if self.is_rounded_for_autocast and all(memory.expired() for memory in self._left):
            torch.autograd.graph.increment_version(gathered)
            self.version = own_version(gathered)

    def after_write(self, is_suspect: bool, value: Tensor | None = None) -> None:
        unit, self.has_unrounded = self.unit, False
        if self._is_in_use:
            value = self.fetch() if value is None else value
            self.gathered_values().copy_(value[self.box])
        elif (self.has_values or unit.is_prefetched) and not self.group.in_backward:
            unit.reshard()
        super().after_write(is_suspect, value)

    def lend_data(self) -> Tensor:
        """``.data`` of the gathered copy, in the stored dtype. A rounded copy follows its edits before it is next used."""
        self.group.refuse_other_threads(f"reads {self.label}")
        if not self._is_in_use or self.is_split:
            return self.shard.data
        self.group.write_back()
        if self.gathered_values().dtype == self.part.dtype:
            if self.data is None:
                with torch.inference_mode(False):
                    self.data = self.gathered_values()
                self._data_version = own_version(self.data)
            return self.data.detach()
        self.before_use()
        if self.has_unrounded:
            value = self.inner.unrounded().clone()
        else:
            self._data_read(self)
            value = self.fetch()
        self.gathered.__class__ = self.stand_in_class
        return marked_whole(self.lend(value, Lent.DATA).value.detach())

    def assign_data(self, value: Tensor) -> None:
        check_assignment(self.label, self.shard, value.to(self.part.dtype) if value.is_floating_point() else value)
        if not self._is_in_use or isinstance(value, DTensor):
            self.shard.data = value
            return
        self.let_go()
        if self.gathered_values().dtype == self.part.dtype:
            self.gathered_values().copy_(value.detach())
            self.mark_edited()
            return
        with torch.no_grad():
            lent = self.lend_data()
            # A value in the copy's dtype has come from the copy, and what it has not changed keeps its precision.
            lent.copy_(torch.where(value == lent.to(value), lent, value) if value.dtype != lent.dtype else value)
        self.group.write_back()


class _Gradient(Source):
    """Until backward ends, FSDP2's streams may still be writing it."""

    def before_use(self) -> None:
        if self.group.in_backward and self.gradient_of and isinstance(parameter := self.gradient_of(), Parameter):
            parameter.unit.wait_for_reduction()


def _parameter(copy: Tensor) -> Parameter:
    return source_of(copy)  # type: ignore[return-value]


class StandIn(nn.Parameter):
    """A gathered copy, outside its module's own forward. What the copy cannot do right, it leaves to the shard."""

    STANDS_IN = True

    @property
    def grad(self) -> Tensor | None:
        parameter = _parameter(self)
        return own_grad(self) if parameter.group.in_backward else parameter.shard.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if (parameter := _parameter(self)).group.in_backward:
            set_own_grad(self, value)
        else:
            parameter.shard.grad = value

    def __setattr__(self, name: str, value: Any) -> None:
        self.requires_grad_(value) if name == "requires_grad" else super().__setattr__(name, value)

    def __hash__(self) -> int:
        """In a dict or a set, it is the same key as its shard."""
        return id(_parameter(self).shard)

    def requires_grad_(self, mode: bool = True) -> "StandIn":
        _parameter(self).shard.requires_grad_(mode)
        with without_overrides():
            return super().requires_grad_(mode)  # type: ignore[return-value]

    def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        return _parameter(self).shard.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        return _parameter(self).shard.register_post_accumulate_grad_hook(hook)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _parameter(self).shard.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _parameter(self).shard.__reduce_ex__(protocol)

    @classmethod
    @compiled_only_inline
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            with without_overrides():
                return func(*args, **(kwargs or {}))
        return _call(func, types, args, kwargs or {})


@functools.cache
def _stand_in_class(whole: type[nn.Parameter]) -> type[StandIn]:
    """A subclass of ``nn.Parameter`` is still one."""
    return StandIn if whole is nn.Parameter else type(whole.__name__, (StandIn, whole), {})


@torch.compiler.disable
def _call(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if any(issubclass(cls, Former) for cls in classes_in(types, args)):
        return Former.__torch_function__(function, types, args, kwargs)
    if is_lookup(function) or (name := getattr(function, "__name__", "")) == "__set__":
        return call_natively(function, (), args, kwargs)
    copies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StandIn)]
    for copy in copies[:1]:
        _parameter(copy).group.refuse_other_threads(f"uses {_parameter(copy).label}")
        _parameter(copy).group.write_back()
    if name in ("__eq__", "eq") and any(_parameter(copy).shard is other for copy in copies for other in args):
        return torch.tensor(True)
    if function is Tensor.detach:  # It must have the stored values.
        return _parameter(args[0]).lend_data()
    targets = tree_leaves(kwargs.get("out", (*args, *kwargs.values())[0] if is_in_place(function) else ()))
    if any(isinstance(each, StandIn) for each in targets) or any(map(_needs_shard, copies)):
        args, kwargs = tree_map_only(StandIn, lambda copy: _parameter(copy).shard, (args, kwargs))
    elif any(map(_would_round, copies)):
        args, kwargs = tree_map_only(StandIn, _stored_weights, (args, kwargs))
    else:
        return call_natively(function, types, args, kwargs)
    is_method = bool(args) and isinstance(args[0], DTensor) and getattr(Tensor, name, None) is function
    result = (getattr(type(args[0]), name) if is_method else function)(*args, **kwargs)  # It overrides some.
    return targets[0] if targets and isinstance(result, Tensor) else result


def _needs_shard(copy: StandIn) -> bool:
    """Backward would not know that a graph reads a unit's copy outside the unit's own forward."""
    parameter = _parameter(copy)
    is_covered = parameter.unit.in_forward or parameter.group.in_backward or not torch.is_grad_enabled()
    return not (parameter.has_values and is_covered)


def _would_round(copy: StandIn) -> bool:
    """Code that reads a weight outside any module and any graph may write it back, or keep an average of it."""
    parameter = _parameter(copy)
    if torch.is_grad_enabled() or parameter.group.open_calls or in_custom_function() or in_backward():
        return False
    return parameter.gathered_values().dtype != parameter.part.dtype


def _stored_weights(copy: StandIn) -> Tensor:
    """On the copy's device, which an offloaded shard is not."""
    parameter = _parameter(copy)
    return parameter.shard if parameter.gathered_values().device == parameter.part.device else parameter.lend_data()
