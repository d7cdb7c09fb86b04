"""The class of the parameters and gradients that user code sees outside their unit's forward."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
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
)
from lightning_hsdp._torch.tensors import (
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
from lightning_hsdp.engine.proxy.full_tensor import call_last
from lightning_hsdp.engine.proxy.origins import note_origin
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.mesh.placement import awaits_sum, conform, is_split, whole, with_part
from lightning_hsdp.parallel import unsplit
from lightning_hsdp.sharding.undo import plain_parameter
from lightning_hsdp.support.messages import WHOLE_MODEL
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.slots import RECORD

# The attribute of a tensor that looks plain to an optimizer.
FACADE = "_hsdp_disguise"


class ShardedTensor(DTensor):
    """A ``DTensor`` that gives the results of the whole tensor, on every rank or on one alone."""

    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return operators.run(func, args, kwargs or {}, adopt)

    if SubclassDispatch.IS_NEEDED:
        __torch_function__ = staticmethod(call_last)

    @property
    def _record(self) -> Any:
        return record_of(self)

    @property
    def data(self) -> Tensor:
        self._record.tracker.write_back()
        self._record.before_use()
        alias = self._record.alias()
        return adopt(from_local_and_spec(alias.local_shard, alias.spec), alias)

    @data.setter
    def data(self, value: Tensor) -> None:
        value = _to_assign(value)
        check_assignment(self._record.label, self, value)
        if (assigned := record_of(value) if isinstance(value, DTensor) else None) is not self._record:
            self._record.detach_aliases()
            with torch.no_grad():
                self.data.copy_(value)
            if assigned:
                self._record.take_back(assigned)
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
            return set_own_grad(self, value)
        value = _to_assign(value)
        if not isinstance(value, DTensor):
            if value.shape != self.shape:
                raise ValueError(f"The gradient of {self._record.label} must have its shape, but has {value.shape}.")
            self._record.coordinator.request_write(self._record.number, f"assigns the gradient of {self._record.label}")
            written, self._record.may_differ_across_replicas = value, True
            value = with_part(self, local(conform(value.detach(), self)).to(self.device, copy=True))
            self._record.adopt_gradient(value)
            if adopted := record_of(value):
                adopted.note_written(written)
                note_origin(adopted, written)
        elif type(value) is ShardedTensor:
            given: Any = record_of(value)
            given.gradient_of = ref(self._record)
            self._record.may_differ_across_replicas |= given.may_differ_across_replicas
        return set_own_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        set_own_grad(self, None)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> RemovableHandle:
        is_parameter = self.is_leaf and self.requires_grad and hasattr(self._record, "add_hook")
        return self._record.add_hook(hook) if is_parameter else super().register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> RemovableHandle:
        self._record.has_hooks = True
        with without_overrides():
            return super().register_post_accumulate_grad_hook(hook)

    def full_tensor(self, **_: Any) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            self._record.enter_graph(self)
            return _Gathered.apply(self)
        return self._record.fetch()

    def to_local(self, **options: Any) -> Tensor:
        self._record.tracker.write_back()
        self._record.before_use()
        return super().to_local(**options)

    def data_ptr(self) -> int:
        """Unless a library is reading memory, it only tells tensors apart, and a kernel that reads there fails."""
        record, asked = self._record, self._record.tracker.with_memory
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
        """For libraries that read a ``state_dict``'s memory, as safetensors does: a whole copy's, until training goes on."""
        if not self._can_have_memory:
            return super().untyped_storage()
        record, asked = self._record, self._record.tracker.with_memory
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

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """A parameter's copy is plain and whole, since no unit will gather it."""
        if not isinstance(self, nn.Parameter):
            return self.detach().clone().requires_grad_(self.requires_grad)
        self._record.note_copy()
        return plain_parameter(self, self._record.fetch()).__deepcopy__({})

    def __reduce_ex__(self, protocol: Any) -> Any:
        record = self._record
        record.coordinator.refuse_other_threads(f"pickles {record.label}")
        if record.coordinator.mode is Mode.SPMD or (
            record.coordinator.mode is Mode.RUNNING and record.number != UNNAMED
        ):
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


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: ShardedTensor) -> Tensor:
        context.device = tensor.device
        return record_of(tensor).fetch()  # type: ignore[union-attr]

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        return grads[0].to(context.device)


class _CopiedSlice(DTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(type(each) is cls for each in tree_leaves(written_arguments(func, args, kwargs or {}))):
            raise RuntimeError(
                "Inside an optimizer's `step`, rows that are taken from a sharded tensor are a copy, so this edit would be lost."
                " Use a mask, or make the edit in a hook after the step."
            )
        args, kwargs = tree_map_only(cls, lambda each: from_local_and_spec(*local_and_spec(each)), (args, kwargs or {}))
        return func(*args, **kwargs)

    if SubclassDispatch.IS_NEEDED:
        __torch_function__ = staticmethod(call_last)


def refusing_edits(viewed: DTensor, view: DTensor) -> DTensor:
    """For a view that torch's own class has made, which is a copy if it had to gather."""
    return from_local_and_spec(*local_and_spec(view), _CopiedSlice) if is_split(viewed) and not is_split(view) else view


def _to_assign(value: Tensor) -> Tensor:
    """A plain tensor or a ``DTensor``, in place of a split activation or of a tensor in facade."""
    record = vars(value)[RECORD] if FACADE in vars(value) else None
    return adopt(from_local_and_spec(record.local_shard, record.spec), record) if record else unsplit(value)


def adopt(tensor: DTensor, record: ShardRecord) -> DTensor:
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
    """For an optimizer, which all ranks run alike: its tensors are torch's own class meanwhile."""
    ours: list[Any] = [each for each in tensors if each.__class__ is ShardedTensor]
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
