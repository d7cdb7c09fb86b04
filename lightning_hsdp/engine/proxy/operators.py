"""Running an operator on sharded tensors, with the result that it has on whole ones.

An elementwise operator that all ranks run works part by part, and its result is sharded. Any other runs on gathered
copies, one tensor of a ``foreach`` list at a time, and what it writes goes back into the parts.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.autograd import in_backward, in_custom_function
from lightning_hsdp._torch.dtensor import by_dtensors_rules, from_local_and_spec, local, local_and_spec
from lightning_hsdp._torch.tensors import operator_name, tree_leaves, tree_map_only, written_arguments
from lightning_hsdp.engine.protocol.gathers import UNNAMED, Mode
from lightning_hsdp.engine.proxy.full_tensor import as_full_tensor, is_plain
from lightning_hsdp.engine.proxy.records import CopyKind, ShardRecord, record_of
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.mesh.placement import (
    conform,
    counts_once,
    laid_out_alike,
    one_row_a_peer,
    own_box,
    owner_of,
    split_of,
    whole,
)

_ALSO_ELEMENTWISE = {"copy_", "fill_", "zero_", "clone", "_to_copy", "_pin_memory", "masked_fill_"}
_WITHOUT_VALUES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_pinned", "record_stream"}
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}

Adopt = Callable[[DTensor, ShardRecord], DTensor]


@functools.cache
def is_elementwise(operator: Any) -> bool:
    name = operator_name(operator)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    if name.startswith(("_foreach_", "_fused_")):
        return name not in _FOREACH_REDUCTIONS
    return torch.Tag.pointwise in operator.tags or name in _ALSO_ELEMENTWISE or name.endswith("_like")


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


@torch.compiler.disable
def run(operator: Any, args: Any, kwargs: dict[str, Any], adopt: Adopt) -> Any:
    """``adopt`` makes a sharded result one of ours."""
    name, first = operator_name(operator), args[0] if args else None
    if name in _WITHOUT_VALUES:
        return as_full_tensor(operator(local_and_spec(first)[0], *args[1:], **kwargs))  # type: ignore[arg-type]
    if name in ("detach", "alias") and (record := record_of(first)):
        record.tracker.write_back()
        record.before_use()
        alias = record.alias()
        return adopt(from_local_and_spec(alias.local_shard, alias.spec), alias)
    return _OperatorCall(operator, args, kwargs, adopt).run()


def _may_differ(tensor: Tensor) -> bool:
    """Between the ranks. A number that was computed from sharded tensors, such as a clipping factor, does not."""
    return is_plain(tensor) or (not isinstance(tensor, DTensor) and tensor.ndim > 0)


def _unrounded(tensor: Tensor) -> Tensor:
    """In place of a gathered copy, which may be in half precision, its shard."""
    return tensor if isinstance(tensor, DTensor) else getattr(record_of(tensor), "shard", tensor)


def _opened(tensor: Tensor) -> Tensor:
    record = record_of(tensor)
    return tensor if record is None or record.opened is None else record.opened


class _OperatorCall:
    """One operator with its arguments."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any], adopt: Adopt) -> None:
        self._operator, self._name, self._adopt = operator, operator_name(operator), adopt
        self._is_collective = operator.namespace == "c10d"
        self._written = _tensors_in(args if self._is_collective else written_arguments(operator, args, kwargs))
        self._written_ids = set(map(id, self._written))
        self._changed = [tensor for tensor in self._written if isinstance(tensor, DTensor)]
        if self._changed:
            args, kwargs = tree_map_only(Tensor, _unrounded, (args, kwargs))
        self._args, self._kwargs, self._tensors = args, kwargs, _tensors_in((args, kwargs))
        self._sharded = list({id(t): t for t in self._tensors if isinstance(t, DTensor)}.values())
        self._records = [record for tensor in self._sharded if (record := record_of(tensor))]
        self._is_foreach = self._name.startswith(("_foreach_", "_fused_"))

    def run(self) -> Any:
        if not self._records or not all(map(self._is_like_a_parameter, self._sharded)):
            return by_dtensors_rules(self._operator, self._args, self._kwargs)
        if any(record.opened is not None for record in self._records):
            args, kwargs = tree_map_only(DTensor, _opened, (self._args, self._kwargs))
            return self._operator(*args, **kwargs)
        self._tracker = self._records[0].tracker
        self._coordinator = self._records[0].coordinator
        self._label = self._records[0].label
        if torch.Tag.inplace_view in self._operator.tags and self._name != "detach_":
            raise RuntimeError(f"`{self._name}` would change the shape or memory of {self._label}, which is sharded.")
        in_graph = self._enter_graph()
        self._tracker.write_back()
        has_parts = not any(record in self._tracker.own_values for record in self._records)
        by_parts = has_parts and is_elementwise(self._operator) and not in_graph
        by_parts = by_parts and all(map(self._fits, self._columns()))
        order, is_list = self._norm_order() if has_parts else None, self._is_foreach and len(self._args[0]) > 1
        if is_list and not by_parts and order is None:
            return self._one_by_one()
        for record in filter(None, map(record_of, self._changed)):
            record.before_write()
        together = self._meet(by_parts)
        for record in self._records:
            record.before_use()
        if self._changed and self._coordinator.mode is Mode.AFTER_RUN and by_parts:
            self._note_edit_alone()
        if by_parts and self._changed and self._tracker.values_differ(list(filter(_may_differ, self._tensors))):
            return self._one_by_one() if is_list else self._on_wholes(together)
        if together and by_parts:
            return self._on_parts()
        return self._norms(order) if together and order is not None else self._on_wholes(together)

    def _note_edit_alone(self) -> None:
        """The next run compares these notes. A copy from a plain tensor leaves nothing of the edits before it."""
        plain = list(filter(_may_differ, self._tensors))
        edit = hash((self._key, *map(fingerprint, plain)))
        for record in filter(None, map(record_of, self._changed)):
            record.edits_alone = edit if self._name == "copy_" and plain else hash((record.edits_alone, edit))

    def _is_like_a_parameter(self, tensor: DTensor) -> bool:
        part, first = local_and_spec(tensor)[0], self._records[0].spec
        return type(part) is Tensor and (record_of(tensor) is not None or laid_out_alike(tensor, first))

    def _enter_graph(self) -> bool:
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._tensors)
        if self._name.endswith("_like") or not (is_recorded or (in_custom_function() and not in_backward())):
            return False
        for tensor in self._sharded:
            if record := record_of(tensor):
                record.enter_graph(tensor)
        return self._coordinator.mode is Mode.RUNNING

    def _columns(self) -> list[list[Tensor]]:
        """The tensors that meet element by element."""
        if not self._is_foreach:
            return [self._tensors]
        return [list(column) for column in zip(*filter(_is_tensor_list, self._args), strict=False)]

    def _fits(self, column: list[Tensor]) -> bool:
        shapes = {(tensor.shape, str(split_of(tensor))) for tensor in column if isinstance(tensor, DTensor)}
        others = [tensor for tensor in column if not isinstance(tensor, DTensor)]
        if not shapes or len(shapes) > 1:
            return not shapes
        if self._written:  # Plain operands are sliced, unless they are what is written.
            return not any(id(tensor) in self._written_ids for tensor in others if tensor.ndim or not self._changed)
        if any(not tensor.ndim and owner_of(tensor) is not None for tensor in column):
            return False  # A number from an optimizer's state may end up anywhere, as a learning rate does.
        return not any(tensor.ndim or is_plain(tensor) for tensor in others)  # A user's value may differ by rank.

    def _meet(self, by_parts: bool) -> bool:
        """Whether all ranks of the group run this call. If not, they are about to gather its tensors for this one."""

        def described(value: object) -> object:
            if isinstance(value, DTensor):
                return getattr(record_of(value), "number", UNNAMED), tuple(value.shape)
            return value if isinstance(value, int | float | complex | str | torch.dtype) else None

        leaves = [described(leaf) for leaf in tree_leaves((self._args, self._kwargs))]
        self._key = zlib.crc32(repr((str(self._operator), by_parts, leaves)).encode())
        coordinator = self._coordinator
        if self._changed and (by_parts or coordinator.mode is Mode.RUNNING):
            numbers = [str(leaf) for leaf in leaves if isinstance(leaf, float)][:3]
            target = getattr(record_of(self._changed[0]), "label", self._label)
            coordinator.request_write(self._key, f"runs `{self._name}({', '.join(numbers)})` on {target}")
        elif by_parts and coordinator.mode is not Mode.RUNNING:
            self._tracker.write_back()
        else:
            names = [getattr(record_of(tensor), "number", UNNAMED) for tensor in self._sharded]
            return coordinator.request_read(self._key, f"runs `{self._name}` on {self._label}", names)
        return True

    def _one_by_one(self) -> Any:
        count, results = len(self._args[0]), list[Tensor]()

        def pick(value: Any, index: int) -> Any:
            is_list = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim == 1)
            return value[index : index + 1] if is_list and len(value) == count else value

        for index in range(count):
            args = [pick(arg, index) for arg in self._args]
            results += run(self._operator, args, self._kwargs, self._adopt) or ()
        return results or None

    def _on_parts(self) -> Any:
        likes = [next((t for t in column if isinstance(t, DTensor)), None) for column in self._columns()]

        def own(tensor: Tensor, like: DTensor | None) -> Tensor:
            if isinstance(tensor, DTensor) or like is None:
                return local(tensor)
            piece = tensor.expand(like.shape)[own_box(like)] if tensor.ndim else tensor
            return piece if piece.is_cpu and not piece.ndim else piece.to(like.device)

        def convert(value: Any) -> Any:
            if self._is_foreach and _is_tensor_list(value):
                return list(map(own, value, likes))
            is_operand = isinstance(value, Tensor) and not (self._is_foreach and value.ndim)
            return own(value, likes[0]) if is_operand else value

        kwargs = {key: convert(value) for key, value in self._kwargs.items()}
        result = self._operator(*map(convert, self._args), **kwargs)
        if self._changed:
            self._after_writes({})
            return None if result is None else self._written[0]
        if isinstance(result, Tensor):
            return self._sharded_like(likes[0], result, 0)
        likes = likes if self._is_foreach else likes * len(result)
        return type(result)(map(self._sharded_like, likes, result, range(len(result))))

    def _sharded_like(self, like: DTensor | None, part: Tensor, index: int) -> Tensor:
        if like is None:
            return part
        tensor = from_local_and_spec(part, local_and_spec(like)[1])
        coordinator = self._coordinator
        number = hash((self._key, coordinator.agreements, index)) if coordinator.mode is Mode.RUNNING else UNNAMED
        label = self._label if self._label.startswith("a tensor") else f"a tensor made from {self._label}"
        record = ShardRecord(self._tracker, number, tensor, label)
        record.may_differ_across_replicas, record.is_snapshot = self._may_differ_across_replicas(), True
        return self._adopt(tensor, record)

    def _may_differ_across_replicas(self) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in self._operator.tags
        kinds = [{isinstance(tensor, DTensor) for tensor in column if tensor.ndim} for column in self._columns()]
        return is_random or {True, False} in kinds or any(record.may_differ_across_replicas for record in self._records)

    def _after_writes(self, wholes: dict[int, Tensor]) -> None:
        may_differ_across_replicas = self._may_differ_across_replicas()
        for tensor in self._changed:
            if record := record_of(tensor):
                record.after_write(may_differ_across_replicas, wholes.get(id(tensor)))

    def _norm_order(self) -> float | None:
        """If this is the norm of all elements, which needs only a number from each rank."""
        if self._name not in ("linalg_vector_norm", "_foreach_norm") or self._written:
            return None
        _, order, *rest = (*self._args, 2) if len(self._args) == 1 else self._args
        is_simple = not any(rest) and not any(self._kwargs.values()) and len(self._sharded) == len(self._tensors)
        return (
            order if is_simple and order > 0 and all(t.is_floating_point() and t.ndim for t in self._tensors) else None
        )

    def _norms(self, order: float) -> Any:
        mesh, parts = self._sharded[0].device_mesh, list(map(local, self._sharded))
        wide = [torch.promote_types(part.dtype, torch.float32) for part in parts]
        counted = [local(t) if counts_once(t) and local(t).numel() else local(t).new_zeros(1) for t in self._sharded]
        mine = [
            torch.linalg.vector_norm(p, order, dtype=dtype).double() for p, dtype in zip(counted, wide, strict=True)
        ]
        terms = whole(one_row_a_peer(mesh, torch.stack(mine)))
        norms = torch.linalg.vector_norm(terms, order, dim=0).to(parts[0].device)
        results = as_full_tensor([norm.to(part.dtype, copy=True) for norm, part in zip(norms, parts, strict=True)])
        return results if self._is_foreach else results[0]

    def _on_wholes(self, together: bool) -> Any:
        others = [tensor for tensor in self._tensors if not isinstance(tensor, DTensor) and tensor.ndim]
        device = next((tensor.device for tensor in others if tensor.is_floating_point()), self._sharded[0].device)
        wholes = {id(tensor): whole(tensor).to(device) for tensor in self._sharded}
        wholes |= {id(t): record.as_here(wholes[id(t)]) for t in self._sharded if (record := record_of(t))}
        if self._operator.is_view and (record := record_of(viewed := self._args[0])):
            full_copy = record.writable_copy(wholes[id(viewed)].clone(), CopyKind.VIEWS)
            full_copy.watch(viewed)
            wholes[id(viewed)] = full_copy.value
        is_kept = not (torch.is_grad_enabled() and self._sharded[0].requires_grad) and not self._tracker.open_calls
        for record in self._records if is_kept and not self._changed else ():
            if any(tensor.shape == record.spec.shape for tensor in others):
                record.note_copy()

        args, kwargs = tree_map_only(DTensor, lambda tensor: wholes[id(tensor)], (self._args, self._kwargs))
        result = self._operator(*args, **kwargs)
        for boxed in tree_leaves(result) if self._is_collective else ():
            # NCCL runs a blocking collective on the current stream, and returns nothing to wait for.
            if isinstance(boxed, torch.ScriptObject) and (work := dist.Work.unbox(boxed)) is not None:
                work.wait()
        for tensor in self._changed:
            local(tensor).copy_(wholes[id(tensor)][own_box(tensor)])
            if record := record_of(tensor):
                record.note_written(wholes[id(tensor)])
        self._after_writes(wholes)
        if self._written:
            return result if self._is_collective or not isinstance(result, Tensor) else self._written[0]
        if together and self._name.endswith("_like"):
            like = self._sharded[0]
            return self._sharded_like(like, local(conform(result, like)).clone(), 0)
        return result if any(map(is_plain, others)) and not self._operator.is_view else as_full_tensor(result)


def draw_whole(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A random operator on plain ``DTensor``s, whose own rule gives every shard the same numbers on a CPU."""
    like = next(tensor for tensor in _tensors_in((args, kwargs)) if isinstance(tensor, DTensor))
    written = _tensors_in(written_arguments(operator, args, kwargs))
    args, kwargs = tree_map_only(DTensor, lambda tensor: whole(tensor).to(tensor.device), (args, kwargs))
    drawn = conform(operator(*args, **kwargs), like)
    if not written:
        return from_local_and_spec(local(drawn).clone(), local_and_spec(like)[1])
    local(written[0]).copy_(local(drawn))
    return written[0]
