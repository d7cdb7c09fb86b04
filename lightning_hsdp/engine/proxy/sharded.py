"""`ShardedTensor`, the class of the parameters and gradients that user code sees outside their unit's forward."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsIndex
from weakref import ref

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import (
    SubclassDispatch,
    check_before_item,
    from_local_and_spec,
    local,
    local_and_spec,
    stage_as_dtensors,
)
from lightning_hsdp._torch.tensors import (
    OpOverload,
    compiled_only_inline,
    own_grad,
    set_own_grad,
    tree_leaves,
    tree_map_only,
    without_overrides,
    written_arguments,
)
from lightning_hsdp.engine.protocol.gathers import UNNAMED, Mode
from lightning_hsdp.engine.proxy import operators
from lightning_hsdp.engine.proxy.full_tensor import call_after_proxies
from lightning_hsdp.engine.proxy.gradient_hooks import GradientHook
from lightning_hsdp.engine.proxy.origins import note_origin
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of, required_record
from lightning_hsdp.engine.proxy.torch_checkpoints import SavedShard
from lightning_hsdp.mesh.placement import awaits_sum, conform, is_split, whole, with_part
from lightning_hsdp.parallel import unsplit
from lightning_hsdp.sharding.undo import plain_parameter
from lightning_hsdp.support.messages import WHOLE_MODEL
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.slots import RECORD

# The attribute under which a `FacadeTensor`, which looks plain to an optimizer, has its `Facade`.
FACADE = "_hsdp_facade"


class ShardedTensor(DTensor):
    """A ``DTensor`` that gives the results of the full tensor, whether every rank uses it or only one."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return operators.run(func, args, kwargs or {}, adopt)

    if SubclassDispatch.IS_NEEDED:
        __torch_function__ = staticmethod(call_after_proxies)

    __create_write_items__ = SavedShard.__create_write_items__
    __create_chunk_list__ = SavedShard.__create_chunk_list__

    @property
    def _record(self) -> ShardRecord:
        return required_record(self)

    @property
    def data(self) -> Tensor:
        return operators.new_alias(self._record, adopt)

    @data.setter
    def data(self, value: Tensor) -> None:
        """The value is copied into the shard, since FSDP2 keeps referring to the shard's memory."""
        value = _to_assign(value)
        check_assignment(self._record.label, self, value)
        assigned = record_of(value) if isinstance(value, DTensor) else None
        if assigned is self._record:
            return
        self._record.detach_aliases()
        with torch.no_grad():
            self.data.copy_(value)
        if assigned is not None:
            self._record.reattach_aliases(assigned)
        note_origin(self._record, value)

    @property
    @compiled_only_inline
    def grad(self) -> Tensor | None:
        if torch.compiler.is_compiling():
            return super().grad
        if type(grad := own_grad(self)) is DTensor:
            _number_eagerly([self])
        return grad

    @grad.setter
    @compiled_only_inline
    def grad(self, value: Tensor | None) -> None:
        if value is None or type(value) is DTensor:  # From `zero_grad` and from FSDP2.
            set_own_grad(self, value)
            return
        value = _to_assign(value)
        if not isinstance(value, DTensor):
            if value.shape != self.shape:
                raise ValueError(f"The gradient of {self._record.label} must have its shape, but has {value.shape}.")
            self._record.coordinator.request_write(self._record.number, f"assigns the gradient of {self._record.label}")
            self._record.may_differ_across_replicas = True
            full = value
            value = with_part(self, local(conform(full.detach(), self)).to(self.device, copy=True))
            assert isinstance(value, DTensor)
            self._record.adopt_gradient(value)
            if adopted := record_of(value):
                adopted.note_written(full)
                note_origin(adopted, full)
        elif type(value) is ShardedTensor:
            given = required_record(value)
            given.gradient_of = ref(self._record)
            self._record.may_differ_across_replicas |= given.may_differ_across_replicas
        set_own_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        set_own_grad(self, None)

    def register_hook(self, hook: GradientHook) -> RemovableHandle:
        if self.is_leaf and self.requires_grad and self._record.hooks is not None:
            return self._record.hooks.add(hook)
        return super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        if self._record.hooks is not None:
            self._record.hooks.exist = True
        with without_overrides():
            return super().register_post_accumulate_grad_hook(hook)

    def full_tensor(self, **_: object) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            self._record.enter_graph(self)
            return _FullTensorFunction.apply(self)
        return self._record.fetch()

    def to_local(self, **options: Any) -> Tensor:
        self._record.flush_edits()
        return super().to_local(**options)

    def data_ptr(self) -> int:
        """A number that only tells tensors apart, unless a library has asked for `untyped_storage`. Reading there fails."""
        record = self._record
        asked = record.tracker.with_memory
        if record.coordinator.mode is Mode.SPMD and record.tracker.is_updating:
            raise RuntimeError(
                f"The optimizer asks for the memory of {record.label}, which is sharded. Keep such a tensor in its `state` or make it in its first step, and hold no other optimizer inside this one."
            )
        if record.tracker.is_before_closure:
            raise RuntimeError(
                f"The optimizer asks for the memory of {record.label} before it has called its closure. Take pointers after that call."
            )
        if self._can_have_memory and (record in asked or (record.is_snapshot and asked)):
            return self.untyped_storage().data_ptr()
        record.has_false_pointer = True
        return 2**62 + id(record)

    def untyped_storage(self) -> torch.UntypedStorage:
        """A full copy's storage, for libraries such as safetensors that read memory. It lasts until training goes on."""
        if not self._can_have_memory:
            return super().untyped_storage()
        record = self._record
        asked = record.tracker.with_memory
        if record not in asked:
            asked[record] = self.detach().view_as(self)
        return asked[record].untyped_storage()

    @property
    def _can_have_memory(self) -> bool:
        return self._record.coordinator.mode is Mode.RUNNING and not isinstance(self, nn.Parameter)

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.numpy().__array__(*args, **kwargs)

    def tolist(self) -> Any:
        return self._record.fetch().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        """A traceback or a debugger must not wait for other ranks."""
        if RECORD not in vars(self) or self._record.coordinator.mode is not Mode.RUNNING or sys.exc_info()[1]:
            return super().__repr__()
        value = self._record.fetch()
        return repr(nn.Parameter(value, self.requires_grad) if isinstance(self, nn.Parameter) else value)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        """A parameter's copy is a plain, full tensor, since no unit will gather it."""
        if not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        self._record.note_copy()
        return plain_parameter(self, self._record.fetch()).__deepcopy__({})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        record = self._record
        record.coordinator.refuse_other_threads(f"pickles {record.label}")
        mode = record.coordinator.mode
        if mode is Mode.SPMD or (mode is Mode.RUNNING and record.number != UNNAMED):
            value = record.fetch().cpu()
        elif is_split(self):
            cure = "An optimizer's state stays sharded after a run." if "optimizer's" in record.label else WHOLE_MODEL
            raise RuntimeError(
                f"This rank holds only a part of {record.label}, so it cannot be pickled or saved here. {cure}"
                " `trainer.save_checkpoint` on every rank works in any case."
            )
        else:
            value = whole(self).to("cpu", copy=True)
        return (plain_parameter(self, value) if isinstance(self, nn.Parameter) else value).__reduce_ex__(protocol)


class _FullTensorFunction(torch.autograd.Function):
    """``full_tensor()`` inside a graph."""

    @staticmethod
    def forward(context: Any, tensor: ShardedTensor) -> Tensor:
        context.device = tensor.device
        return required_record(tensor).fetch()

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        return grads[0].to(context.device)


class _CopiedSlice(DTensor):
    """A slice that ``DTensor`` has made by an all-gather, and that is therefore no view."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(type(each) is cls for each in tree_leaves(written_arguments(func, args, kwargs or {}))):
            raise RuntimeError(
                "Inside an optimizer's `step`, rows that are taken from a sharded tensor are a copy, so this edit would be lost."
                " Use a mask, or make the edit in a hook after the step."
            )
        args, kwargs = tree_map_only(cls, lambda each: from_local_and_spec(*local_and_spec(each)), (args, kwargs or {}))
        return func(*args, **kwargs)

    if SubclassDispatch.IS_NEEDED:
        __torch_function__ = staticmethod(call_after_proxies)


def refusing_edits(viewed: DTensor, view: DTensor) -> DTensor:
    """Make ``view`` refuse edits if torch's own class had to all-gather for it, since it is then a copy."""
    return from_local_and_spec(*local_and_spec(view), _CopiedSlice) if is_split(viewed) and not is_split(view) else view


def _to_assign(value: Tensor) -> Tensor:
    """A plain tensor or a ``DTensor``, in place of a split activation or of a `FacadeTensor`."""
    record = vars(value)[RECORD] if FACADE in vars(value) else None
    return adopt(from_local_and_spec(record.local_shard, record.spec), record) if record else unsplit(value)


def adopt(tensor: DTensor, record: ShardRecord) -> DTensor:
    """Turn it into a `ShardedTensor`, in place."""
    tensor.__class__ = ShardedTensor
    vars(tensor)[RECORD] = record
    return tensor


def number_gradients(params: Sequence[Tensor]) -> None:
    """Give each new gradient our class, and the number by which another rank may ask for it."""
    for param in params:
        if type(grad := own_grad(param)) is DTensor and RECORD not in vars(grad) and (record := record_of(param)):
            record.adopt_gradient(grad)


_number_eagerly = torch.compiler.disable(number_gradients)


def check_assignment(label: str, old: Tensor, new: Tensor) -> None:
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        raise ValueError(
            f"What is assigned to {label} must keep its shape and dtype, {tuple(old.shape)} and {old.dtype}, since it is sharded, but has {tuple(new.shape)} and {new.dtype}."
            " Make such a change before the run, in `configure_model`, or after a run with `unshard_after_run=True`."
        )


@contextmanager
def as_dtensors(tensors: Sequence[object]) -> Iterator[None]:
    """Give these tensors torch's own class meanwhile, for an optimizer that all ranks run alike."""
    ours: list[object] = [each for each in tensors if each.__class__ is ShardedTensor]
    for tensor in ours:
        tensor.__class__ = DTensor
    try:
        yield
    finally:
        for tensor in ours:
            tensor.__class__ = ShardedTensor


def _refuse_partial_item(tensor: DTensor) -> None:
    """Finishing the sum instead would hang a ``print`` on rank 0."""
    if awaits_sum(tensor):
        raise RuntimeError(
            "`item()` on a sum or norm of a plain DTensor, as inside an optimizer's step, would give only this rank's share."
            " Call `.full_tensor().item()` on every rank."
        )


@runtime.shared
def refused_partial_items(patches: Patches) -> None:
    check_before_item(_refuse_partial_item, patches)


@runtime.shared
def staged_shards(patches: Patches) -> None:
    stage_as_dtensors(ShardedTensor, SavedShard, patches)
