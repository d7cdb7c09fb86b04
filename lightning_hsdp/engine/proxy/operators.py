"""Runs an operator on sharded tensors, with the result that it has on full ones.

An elementwise operator that all ranks run works on the local shards, and its result is sharded. A norm of all elements
needs one number from each rank. Any other operator runs on all-gathered tensors, one entry of a ``foreach`` list at a
time, and what it writes goes back into the shards.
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
from lightning_hsdp._torch.tensors import OpOverload, operator_name, tree_leaves, tree_map_only, written_arguments
from lightning_hsdp.engine.protocol.gathers import UNNAMED, Mode
from lightning_hsdp.engine.proxy.full_tensor import as_full_tensor, is_plain
from lightning_hsdp.engine.proxy.records import ShardRecord, number_of, record_of
from lightning_hsdp.engine.proxy.writable_copy import CopyKind
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.mesh.placement import (
    conform,
    counts_once,
    one_row_a_peer,
    own_box,
    owner_of,
    split_of,
    whole,
)

_ALSO_ELEMENTWISE = {"copy_", "fill_", "zero_", "clone", "_to_copy", "_pin_memory", "masked_fill_"}
_WITHOUT_VALUES = {"new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "is_pinned", "record_stream"}
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum"}

# Makes a ``DTensor`` a `ShardedTensor` with this record. It is passed in, since that class calls this module.
Adopt = Callable[[DTensor, ShardRecord], DTensor]


@torch.compiler.disable
def run(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], adopt: Adopt) -> Any:
    """The body of ``ShardedTensor.__torch_dispatch__``."""
    name = operator_name(operator)
    if name in _WITHOUT_VALUES:
        return as_full_tensor(operator(local_and_spec(args[0])[0], *args[1:], **kwargs))
    if name in ("detach", "alias") and (record := record_of(args[0])):
        return new_alias(record, adopt)
    return _OperatorCall(operator, args, kwargs, adopt).run()


def new_alias(record: ShardRecord, adopt: Adopt) -> DTensor:
    """What ``detach()`` and ``.data`` give."""
    record.flush_edits()
    alias = record.alias()
    return adopt(from_local_and_spec(alias.local_shard, alias.spec), alias)


class _OperatorCall:
    """One operator with its arguments. `run` chooses among the ways to run it."""

    def __init__(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], adopt: Adopt) -> None:
        self._operator = operator
        self._name = operator_name(operator)
        self._adopt = adopt
        self._is_collective = operator.namespace == "c10d"
        self._is_foreach = self._name.startswith(("_foreach_", "_fused_"))
        self._written = _tensors_in(args if self._is_collective else written_arguments(operator, args, kwargs))
        self._written_ids = set(map(id, self._written))
        self._written_shards = [tensor for tensor in self._written if isinstance(tensor, DTensor)]
        if self._written_shards:
            args, kwargs = tree_map_only(Tensor, _shard_for_gathered, (args, kwargs))
        self._args = args
        self._kwargs = kwargs
        self._tensors = _tensors_in((args, kwargs))
        self._sharded = list({id(each): each for each in self._tensors if isinstance(each, DTensor)}.values())
        self._records = [record for tensor in self._sharded if (record := record_of(tensor))]

    def run(self) -> Any:
        if not self._records or not all(map(self._is_like_a_parameter, self._sharded)):
            return by_dtensors_rules(self._operator, self._args, self._kwargs)
        if any(record.redirected_to is not None for record in self._records):
            args, kwargs = tree_map_only(DTensor, _redirected, (self._args, self._kwargs))
            return self._operator(*args, **kwargs)
        self._tracker = self._records[0].tracker
        self._coordinator = self._records[0].coordinator
        self._label = self._records[0].label
        if torch.Tag.inplace_view in self._operator.tags and self._name != "detach_":
            raise RuntimeError(f"`{self._name}` would change the shape or memory of {self._label}, which is sharded.")

        # Choose the way, from what this rank knows.
        in_graph = self._enter_graph()
        self._tracker.write_back()
        shards_are_current = not any(record in self._tracker.own_values for record in self._records)
        on_shards = shards_are_current and is_elementwise(self._operator) and not in_graph
        on_shards = on_shards and all(map(self._can_run_on_shards, self._columns()))
        norm_order = self._norm_order() if shards_are_current else None
        is_list = self._is_foreach and len(self._args[0]) > 1
        if is_list and not on_shards and norm_order is None:
            return self._one_by_one()

        # Agree with the peers.
        for record in self._written_records():
            record.before_write()
        on_all_ranks = self._request(on_shards)
        for record in self._records:
            record.before_use()

        if on_shards and self._written_shards:
            if self._coordinator.mode is Mode.AFTER_RUN:
                self._note_edit_after_run()
            if self._tracker.values_differ(list(filter(_may_differ, self._tensors))):
                return self._one_by_one() if is_list else self._on_full_tensors(on_all_ranks)
        if on_all_ranks and on_shards:
            return self._on_local_shards()
        if on_all_ranks and norm_order is not None:
            return self._norms(norm_order)
        return self._on_full_tensors(on_all_ranks)

    # Choosing the way

    def _written_records(self) -> list[ShardRecord]:
        return [record for tensor in self._written_shards if (record := record_of(tensor))]

    def _is_like_a_parameter(self, tensor: DTensor) -> bool:
        if type(local_and_spec(tensor)[0]) is not Tensor:
            return False
        return record_of(tensor) is not None or tensor.placements == self._records[0].spec.placements

    def _enter_graph(self) -> bool:
        """Tell the records if autograd records this call. Returns whether it must then run on full tensors."""
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self._tensors)
        if self._name.endswith("_like") or not (is_recorded or (in_custom_function() and not in_backward())):
            return False
        for tensor in self._sharded:
            if record := record_of(tensor):
                record.enter_graph(tensor)
        return self._coordinator.mode is Mode.RUNNING

    def _columns(self) -> list[list[Tensor]]:
        """The groups of tensors that are combined element by element. A ``foreach`` call has one for each index."""
        if not self._is_foreach:
            return [self._tensors]
        return [list(column) for column in zip(*filter(_is_tensor_list, self._args), strict=False)]

    def _can_run_on_shards(self, column: list[Tensor]) -> bool:
        shardings = {(tensor.shape, str(split_of(tensor))) for tensor in column if isinstance(tensor, DTensor)}
        if not shardings:
            return True
        if len(shardings) > 1:
            return False
        others = [tensor for tensor in column if not isinstance(tensor, DTensor)]
        if self._written:  # Plain operands are sliced, unless they are what is written.
            return not any(id(each) in self._written_ids for each in others if each.ndim or not self._written_shards)
        if any(not tensor.ndim and owner_of(tensor) is not None for tensor in column):
            return False  # A number from an optimizer's state may end up anywhere, as a learning rate does.
        return not any(tensor.ndim or is_plain(tensor) for tensor in others)  # A user's value may differ by rank.

    def _norm_order(self) -> float | None:
        """The order of the norm if this call is a norm of all elements, and otherwise None."""
        if self._name not in ("linalg_vector_norm", "_foreach_norm") or self._written:
            return None
        order = self._args[1] if len(self._args) > 1 else 2
        has_options = any(self._args[2:]) or any(self._kwargs.values())
        if has_options or len(self._sharded) != len(self._tensors) or not order > 0:
            return None
        return order if all(each.is_floating_point() and each.ndim for each in self._tensors) else None

    def _request(self, on_shards: bool) -> bool:
        """Returns whether all ranks of the replica run this call. If not, they only join its all-gathers."""
        described = [_described(leaf) for leaf in tree_leaves((self._args, self._kwargs))]
        self._key = zlib.crc32(repr((str(self._operator), on_shards, described)).encode())
        coordinator = self._coordinator
        if self._written_shards and (on_shards or coordinator.mode is Mode.RUNNING):
            scalars = [str(leaf) for leaf in described if isinstance(leaf, float)][:3]
            record = record_of(self._written_shards[0])
            target = self._label if record is None else record.label
            coordinator.request_write(self._key, f"runs `{self._name}({', '.join(scalars)})` on {target}")
            return True
        if on_shards and coordinator.mode is not Mode.RUNNING:
            self._tracker.write_back()
            return True
        numbers = [number_of(tensor) for tensor in self._sharded]
        return coordinator.request_read(self._key, f"runs `{self._name}` on {self._label}", numbers)

    # The ways to run it

    def _one_by_one(self) -> list[Tensor] | None:
        """Split a ``foreach`` call, so that only one of its entries is all-gathered at a time."""
        count = len(self._args[0])

        def entry(value: Any, index: int) -> object:
            is_list = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.ndim == 1)
            return value[index : index + 1] if is_list and len(value) == count else value

        results: list[Tensor] = []
        for index in range(count):
            args = tuple(entry(arg, index) for arg in self._args)
            results += run(self._operator, args, self._kwargs, self._adopt) or ()
        return results or None

    def _on_local_shards(self) -> Any:
        # For each column, a tensor that says how it is sharded.
        likes = [next((each for each in column if isinstance(each, DTensor)), None) for column in self._columns()]

        def to_local(value: Any) -> object:
            if self._is_foreach and _is_tensor_list(value):
                return list(map(_local_operand, value, likes))
            is_operand = isinstance(value, Tensor) and not (self._is_foreach and value.ndim)
            return _local_operand(value, likes[0]) if is_operand else value

        kwargs = {key: to_local(value) for key, value in self._kwargs.items()}
        result = self._operator(*map(to_local, self._args), **kwargs)
        if self._written_shards:
            self._after_writes({})
            return None if result is None else self._written[0]
        if isinstance(result, Tensor):
            return self._sharded_like(likes[0], result, 0)
        if not self._is_foreach:
            likes *= len(result)
        return type(result)(map(self._sharded_like, likes, result, range(len(result))))

    def _norms(self, order: float) -> Tensor | list[Tensor]:
        mesh = self._sharded[0].device_mesh
        local_shards = list(map(local, self._sharded))
        local_norms = [_local_norm(tensor, order) for tensor in self._sharded]
        from_all_ranks = whole(one_row_a_peer(mesh, torch.stack(local_norms)))
        norms = torch.linalg.vector_norm(from_all_ranks, order, dim=0).to(local_shards[0].device)
        pairs = zip(norms, local_shards, strict=True)
        results = as_full_tensor([norm.to(local_shard.dtype, copy=True) for norm, local_shard in pairs])
        return results if self._is_foreach else results[0]

    def _on_full_tensors(self, on_all_ranks: bool) -> Any:
        others = [tensor for tensor in self._tensors if not isinstance(tensor, DTensor) and tensor.ndim]
        full = self._all_gather(others)
        self._note_plain_copies(others)
        args, kwargs = tree_map_only(DTensor, lambda tensor: full[id(tensor)], (self._args, self._kwargs))
        result = self._operator(*args, **kwargs)
        if self._is_collective:
            _wait_for(result)
        for tensor in self._written_shards:
            local(tensor).copy_(full[id(tensor)][own_box(tensor)])
            if record := record_of(tensor):
                record.note_written(full[id(tensor)])
        self._after_writes(full)

        if self._written:
            return result if self._is_collective or not isinstance(result, Tensor) else self._written[0]
        if on_all_ranks and self._name.endswith("_like"):
            like = self._sharded[0]
            return self._sharded_like(like, local(conform(result, like)).clone(), 0)
        if any(map(is_plain, others)) and not self._operator.is_view:
            return result
        return as_full_tensor(result)

    def _all_gather(self, others: list[Tensor]) -> dict[int, Tensor]:
        """The full tensor for each sharded one, by its identity, on the device of the ``others``."""
        device = next((tensor.device for tensor in others if tensor.is_floating_point()), self._sharded[0].device)
        full = {id(tensor): whole(tensor).to(device) for tensor in self._sharded}
        for tensor in self._sharded:
            if record := record_of(tensor):
                full[id(tensor)] = record.as_written_here(full[id(tensor)])
        if self._operator.is_view and (record := record_of(viewed := self._args[0])):
            full_copy = record.writable_copy(full[id(viewed)].clone(), CopyKind.VIEWS)
            full_copy.watch(viewed)
            full[id(viewed)] = full_copy.value
        return full

    # After the call

    def _note_plain_copies(self, others: list[Tensor]) -> None:
        """Outside any forward and any graph, a plain operand of a weight's shape is likely a copy that user code keeps."""
        is_in_graph = torch.is_grad_enabled() and self._sharded[0].requires_grad
        if is_in_graph or self._tracker.open_calls or self._written_shards:
            return
        for record in self._records:
            if any(tensor.shape == record.spec.shape for tensor in others):
                record.note_copy()

    def _note_edit_after_run(self) -> None:
        """The next run compares these digests. A copy from a plain tensor leaves nothing of the edits before it."""
        plain = list(filter(_may_differ, self._tensors))
        edit = hash((self._key, *map(fingerprint, plain)))
        overwrites = self._name == "copy_" and bool(plain)
        for record in self._written_records():
            record.edits_after_run = edit if overwrites else hash((record.edits_after_run, edit))

    def _after_writes(self, full: dict[int, Tensor]) -> None:
        may_differ_across_replicas = self._may_differ_across_replicas()
        for tensor in self._written_shards:
            if record := record_of(tensor):
                record.after_write(may_differ_across_replicas, full.get(id(tensor)))

    def _sharded_like(self, like: DTensor | None, local_shard: Tensor, index: int) -> Tensor:
        """The call's result number ``index``, as a new `ShardedTensor`."""
        if like is None:
            return local_shard
        tensor = from_local_and_spec(local_shard, local_and_spec(like)[1])
        coordinator = self._coordinator
        number = (
            hash((self._key, coordinator.unanimous_replies, index)) if coordinator.mode is Mode.RUNNING else UNNAMED
        )
        label = self._label if self._label.startswith("a tensor") else f"a tensor made from {self._label}"
        record = ShardRecord(self._tracker, number, tensor, label)
        record.may_differ_across_replicas = self._may_differ_across_replicas()
        record.is_snapshot = True
        return self._adopt(tensor, record)

    def _may_differ_across_replicas(self) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in self._operator.tags
        kinds = [{isinstance(tensor, DTensor) for tensor in column if tensor.ndim} for column in self._columns()]
        mixes_plain_and_sharded = {True, False} in kinds
        return is_random or mixes_plain_and_sharded or any(each.may_differ_across_replicas for each in self._records)


def run_random_operator(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Draws the full tensor for plain ``DTensor``s, whose own rule gives every shard the same numbers on a CPU."""
    like = next(tensor for tensor in _tensors_in((args, kwargs)) if isinstance(tensor, DTensor))
    written = _tensors_in(written_arguments(operator, args, kwargs))
    args, kwargs = tree_map_only(DTensor, lambda tensor: whole(tensor).to(tensor.device), (args, kwargs))
    drawn = conform(operator(*args, **kwargs), like)
    if not written:
        return from_local_and_spec(local(drawn).clone(), local_and_spec(like)[1])
    local(written[0]).copy_(local(drawn))
    return written[0]


@functools.cache
def is_elementwise(operator: OpOverload) -> bool:
    name = operator_name(operator)
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return False
    if name.startswith(("_foreach_", "_fused_")):
        return name not in _FOREACH_REDUCTIONS
    return torch.Tag.pointwise in operator.tags or name in _ALSO_ELEMENTWISE or name.endswith("_like")


def _is_tensor_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Tensor)


def _tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _described(value: object) -> object:
    """What the ranks compare of an argument, to tell whether they run the same call."""
    if isinstance(value, DTensor):
        return number_of(value), tuple(value.shape)
    return value if isinstance(value, int | float | complex | str | torch.dtype) else None


def _may_differ(tensor: Tensor) -> bool:
    """Whether ranks may differ in it. A number that was computed from sharded tensors, as a clipping factor is, does not."""
    return is_plain(tensor) or (not isinstance(tensor, DTensor) and tensor.ndim > 0)


def _shard_for_gathered(tensor: Tensor) -> Tensor:
    """A gathered copy may be in half precision, so a write to a shard reads the parameter's shard instead."""
    return tensor if isinstance(tensor, DTensor) else getattr(record_of(tensor), "shard", tensor)


def _redirected(tensor: Tensor) -> Tensor:
    record = record_of(tensor)
    return tensor if record is None or record.redirected_to is None else record.redirected_to


def _local_operand(tensor: Tensor, like: DTensor | None) -> Tensor:
    """The local shard, or of a plain tensor the region that matches the local shard of ``like``."""
    if isinstance(tensor, DTensor) or like is None:
        return local(tensor)
    region = tensor.expand(like.shape)[own_box(like)] if tensor.ndim else tensor
    return region if region.is_cpu and not region.ndim else region.to(like.device)


def _local_norm(tensor: DTensor, order: float) -> Tensor:
    """This rank's term. It is zero for an empty shard, and for one that another rank has too and counts."""
    values = local(tensor)
    if not (counts_once(tensor) and values.numel()):
        values = values.new_zeros(1)
    dtype = torch.promote_types(values.dtype, torch.float32)
    return torch.linalg.vector_norm(values, order, dtype=dtype).double()


def _wait_for(result: object) -> None:
    """NCCL runs a blocking collective on the current stream, and returns nothing to wait for."""
    for boxed in tree_leaves(result):
        if isinstance(boxed, torch.ScriptObject) and (work := dist.Work.unbox(boxed)) is not None:
            work.wait()
