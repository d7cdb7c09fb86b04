"""When gradients are reduced and over which ranks.

A backward inside an accumulation window reduces over the shard axis only, into ``.grad``. The last one adds that sum
to its own gradients, so torch's all-reduce carries both across the link at once. While a unit's gradients are still the
views of one buffer that its first reduction made, adding takes one kernel; otherwise it goes parameter by parameter.

Every unit that a backward enters reduces all its trainable parameters, with zeros for those that this rank did not
use, so ranks never disagree on a collective's size. A gradient that no rank contributed to is dropped afterwards.
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.parameter import HSDPParam
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.tensors import own_grad, set_own_grad, without_overrides
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine.backward.early_reduction import EarlyReduction
from lightning_hsdp.engine.backward.planning import BackwardPlan
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.sharded import number_gradients
from lightning_hsdp.engine.schedule import GatherSchedule
from lightning_hsdp.mesh.placement import box_in_slice, box_shape, is_copied, slice_box, with_part
from lightning_hsdp.parallel import SameBatchChecks
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import temporarily
from lightning_hsdp.support.stopwatch import Stopwatch


class _Sum(NamedTuple):
    """A unit's gradients so far in this window, and the flat tensor that they are views of."""

    params: list[HSDPParam]
    grads: list[Tensor | None]
    flat: Tensor

    def is_current(self, params: list[HSDPParam]) -> bool:
        return params == self.params and all(
            own_grad(p.shard) is grad for p, grad in zip(params, self.grads, strict=True)
        )


class Gradients:
    """Takes over one model's reductions from FSDP2, and keeps track of its accumulation window."""

    def __init__(
        self,
        schedule: GatherSchedule,
        params: dict[str, Tensor],
        link: Link,
        sync: ReplicaSync,
        same_batch: SameBatchChecks,
        options: ShardingOptions,
    ) -> None:
        self._schedule = schedule
        self._link = link
        self._sync = sync
        self._options = options
        self._topology = link.topology
        self._names = {id(param): name for name, param in params.items()}
        self.replicated = [param for param in params.values() if not isinstance(param, DTensor)]
        self._params = [param.shard for unit in schedule.units for param in unit.params] + self.replicated
        self._same_batch = same_batch
        self._copied = list(filter(is_copied, self._params))
        # Whether more backwards will follow before the gradients are averaged over the replicas.
        self.deferred = False
        # Time spent on other replicas, and on any other rank.
        self.replica_wait = Stopwatch(link.topology.device)
        self.peer_wait = Stopwatch(link.topology.device)
        # Whether there are gradients that have not been averaged over all ranks yet.
        self.in_window = False
        self._warned = options.find_unused_parameters
        # By id: gradients that have not been averaged over the replicas yet, and those that hold only zeros that we filled in.
        self._local: set[int] = set()
        self._only_zeros: set[int] = set()
        self._trainable: dict[Unit, list[bool]] = {}
        self._sums: dict[Unit, _Sum] = {}
        self.early = EarlyReduction(schedule.root, link.topology.device)
        self._may_gather_in_backward = False
        self.has_late_gradients = False
        # The units that the running backward has yet to reduce.
        self._due: set[Unit] = set()

    def reset(self) -> None:
        """Forget a window that will never end."""
        self.discard()
        if self.in_window:
            for param in self._params:
                param.grad = None
        self._end_window()
        self.deferred = False

    def _end_window(self) -> None:
        self._local.clear()
        self._only_zeros.clear()
        self._sums.clear()
        self.in_window = False

    @property
    def keeps_whole_gradients(self) -> bool:
        return self.deferred and self._options.accumulate_unsharded

    def expecting_unused(self) -> AbstractContextManager[None]:
        return temporarily(self, "_warned", True)

    def are_all_filled_by(self, leaves: Container[int], used: set[Unit]) -> bool:
        """Whether a backward that ends in ``leaves`` leaves just the trainable parameters with a gradient."""
        with without_overrides():
            pairs = [
                (parameter.shard, parameter.gathered if unit in used else None)
                for unit, parameters in self._schedule.parameters.of.items()
                for parameter in parameters
            ]
            return all(
                id(leaf) in leaves if param.requires_grad else own_grad(param) is None and id(leaf) not in leaves
                for param, leaf in (*pairs, *zip(self.replicated, self.replicated, strict=True))
            )

    def unsent(self) -> list[ParameterRecord]:
        """Those whose gradients have not been averaged over the replicas yet."""
        parameters = self._schedule.parameters.all if self._local else ()
        return [each for each in parameters if id(each.public) in self._local and own_grad(each.shard) is not None]

    def send_too(self, unsent: list[ParameterRecord]) -> None:
        """Another replica has such gradients. This one may have used other units, and then sends zeros."""
        for parameter in unsent:
            self._local.add(id(parameter.public))
            if own_grad(shard := parameter.shard) is None:
                self._only_zeros.add(id(parameter.public))
                set_own_grad(shard, with_part(shard, torch.zeros_like(local(shard))))
                number_gradients([shard])

    @contextmanager
    def backward(self, due: set[Unit], plan: BackwardPlan) -> Iterator[None]:
        """All ranks reduce the units that are ``due``. Afterwards their gradients are final, unless deferred."""
        if self._options.accumulate_unsharded:
            reshard = self._options.reshard_after_forward or not self.deferred
            for unit in self._schedule.units:  # Recursing from the root would walk every module, for each micro-batch.
                unit.methods.set_requires_gradient_sync(not self.deferred, recurse=False)
                unit.methods.set_reshard_after_backward(reshard, recurse=False)
        self._due = due
        self._may_gather_in_backward = plan.may_gather_in_backward
        self.has_late_gradients = False
        with self._schedule.backward():
            with (
                self._forgetting_on_error(),
                self.early.expecting(plan.early if self._link.averaging_ranks.size > 1 else []),
            ):
                yield
            self._schedule.swapper.swap_in_all_shards()
            self.in_window = True
            if not self.deferred:
                self._finish(plan.fills_all_gradients)

    @contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """All ranks may catch it, as after running out of memory, and go on with the next batch."""
        try:
            yield
        except Exception:
            self._schedule.root.forget_pass()
            if not self._options.accumulate_unsharded:
                self.discard()
            raise

    def discard(self, shards: Iterable[Tensor] | None = None) -> None:
        """Drop sums that ``accumulate_unsharded`` keeps where ``zero_grad`` does not look."""
        ids = None if shards is None else set(map(id, shards))
        for parameter in self._schedule.parameters.all:
            if ids is None or id(parameter.shard) in ids:
                parameter.fsdp_param.take_gathered_grad()

    def reduce(self, unit: Unit) -> None:
        """Where FSDP2 would reduce a unit. The root may come twice: first for its early parameters, then for the rest."""
        if unit not in self._due:
            unit.end_backward(reduce=False)
            return
        if self._may_gather_in_backward:
            self._schedule.coordinator.serve_until_all_arrive()
        if not self.early.is_reducing:
            self._due.remove(unit)
        self._schedule.swapper.swap_in_shards(unit)
        with torch.no_grad(), self._schedule.ordering.reducing(unit):
            if unit is self._schedule.root and self.early.params:
                self._reduce_part_of_root(unit)
            else:
                self._reduce(unit, unit.params)

    def _reduce_part_of_root(self, root: Unit) -> None:
        """FSDP2 reduces every parameter that has a gradient, so those of the other part are put aside meanwhile."""
        early = set(self.early.params)
        aside = {p: p.take_gathered_grad() for p in root.params if (p in early) != self.early.is_reducing}
        self._reduce(root, [param for param in root.params if param not in aside])
        for param, grad in aside.items():
            if grad is not None:
                param.put_gathered_grad(grad)
        if self.early.is_reducing:
            self._schedule.swapper.swap_in_gathered(root)

    def _reduce(self, unit: Unit, params: list[HSDPParam]) -> None:
        trainable = [param.shard.requires_grad for param in params]
        if self._trainable.get(unit) != trainable:
            self._trainable[unit] = trainable
            unit.refresh_dtypes()
        if self.keeps_whole_gradients:
            if unit.params[0].gathered is not None:
                unit.reduce_scatter()
            return
        used = [param.has_gathered_grad() for param in params]
        if not (any(used) or any(trainable)):
            unit.reduce_scatter()
            return

        self.in_window = True
        self._topology.world.mark_progress()
        if not all(used):
            params = [param for param, use, trains in zip(params, used, trainable, strict=True) if use or trains]
            used = [use for use, trains in zip(used, trainable, strict=True) if use or trains]
        shards = [param.shard for param in params]
        self._sync.wait_for(shards)
        if self._only_zeros or not all(used):
            for shard, use in zip(shards, used, strict=True):
                self._note_use(shard, use)
        self._add_up(unit, params, all(used))
        number_gradients(shards)
        if self.deferred and self._topology.replicas > 1:
            self._local.update(map(id, shards))
        else:
            self._local.difference_update(map(id, shards))
            self._sync.start(shards, unit.reduced_event)

    def _add_up(self, unit: Unit, params: list[HSDPParam], all_used: bool) -> None:
        """Reduce the gathered gradients of ``params``, and add the result to those that their shards have."""
        all_reduces = not self.deferred and self._sync.runs_in_fsdp
        so_far = self._sums.pop(unit, None)
        so_far = so_far if so_far is not None and so_far.is_current(params) else None
        earlier = [] if so_far else [param for param in params if own_grad(param.shard) is not None]
        carried = {param for param in earlier if self._is_carried(unit, param.shard, all_reduces)}
        # What `accumulate_unsharded` has kept may have another dtype than this backward's gradients.
        mixed = self._options.accumulate_unsharded and unit.reduce_dtype != (
            self._options.dtypes.param or params[0].shard.dtype
        )
        if carried or not all_used or mixed or unit.has_mixed_dtypes:
            for param in params:
                self._fill(unit, param, param in carried)

        if so_far is None:
            route = nullcontext() if all_reduces else unit.within_replica()
        else:
            route = unit.adding_to(so_far.flat, params, all_reduces)
            if all_reduces:
                for param in params:
                    set_own_grad(param.shard, None)
        if all_reduces and self._topology.replicas > 1:
            self.replica_wait.start()  # Started again after the reduce-scatter, if there is one.
        with self.peer_wait.running(), route:
            unit.reduce_scatter()

        if self.deferred and not so_far and not earlier and (flat := unit.buffer_behind_grads(params)) is not None:
            so_far = _Sum(params, [param.shard.grad for param in params], flat)
        if self.deferred and so_far:
            self._sums[unit] = so_far

    def _is_carried(self, unit: Unit, shard: Tensor, all_reduces: bool) -> bool:
        """Whether the shard's gradient goes into the reduce-scatter, or else has its result added afterwards."""
        if all_reduces and id(shard) in self._local:
            return True
        # FSDP2 adds to an offloaded gradient on the host, which has to wait for it. A narrower dtype would round it.
        exact = unit.averages and (unit.reduce_dtype or shard.dtype).itemsize >= shard.itemsize
        return exact and unit in self._schedule.ordering.offloaded

    def _note_use(self, param: Tensor, used: bool) -> None:
        if used:
            self._only_zeros.discard(id(param))
        elif param.grad is None:
            self._only_zeros.add(id(param))

    def _fill(self, unit: Unit, param: HSDPParam, carry: bool) -> None:
        """Give it a gathered gradient in the unit's dtype. With ``carry``, that includes the shard's gradient so far."""
        dtype = unit.reduce_dtype or param.shard.dtype
        shard = param.shard
        grad = param.take_gathered_grad()
        device = self._topology.device
        grad = torch.zeros(box_shape(slice_box(shard)), dtype=dtype, device=device) if grad is None else grad.to(dtype)
        if carry:
            # The reduce-scatter will divide by the shard size. Freeing the old sum is safe on a GPU: its memory goes
            # back to a stream of FSDP2's that waits for this one before it next writes.
            assert shard.grad is not None
            grad[box_in_slice(shard)].add_(local(shard.grad).to(grad.device, non_blocking=True), alpha=unit.shard_size)
            shard.grad = None
        param.put_gathered_grad(grad)

    @torch.no_grad()
    def _finish(self, fills_all_gradients: bool) -> None:
        if left := [param for param in self._params if id(param) in self._local and param.grad is not None]:
            with nullcontext() if self._sync.runs_in_fsdp else self._schedule.ordering.reducing(self._schedule.root):
                self._sync.start_late(left)
        with self.peer_wait.running(), self.replica_wait.running():
            self._sync.finish()

        with without_overrides():
            late = [p.shard for unit in self._schedule.units for p in unit.params if p.has_gathered_grad()]
        if fills_all_gradients and late:
            raise RuntimeError(
                f"A backward inside a hook has added to the gradient of `{self._names[id(late[0])]}` after that was averaged."
                " If that is intended, pass `find_unused_parameters=True`."
            )
        if fills_all_gradients:
            whole = [param for param in self.replicated if param.requires_grad]
        else:
            whole = self._drop_unused(bool(late))
        grads = list(map(_plain_gradient, whole))
        self._same_batch.average_unsplit_gradients([*self._copied, *whole])
        self._link.average_over_ranks(grads)
        self._sync.after_backward()
        self._end_window()

    def _drop_unused(self, has_late_gradients: bool) -> list[Tensor]:
        """Ask all ranks which parameters have got a gradient. Returns those of them that are whole on every rank."""
        real = [own_grad(param) is not None and id(param) not in self._only_zeros for param in self._params]
        real_anywhere, self.has_late_gradients = agreements.used_parameters(
            self._link.averaging_ranks, real, has_late_gradients
        )
        needed = {id(param) for param, is_real in zip(self._params, real_anywhere, strict=True) if is_real}
        unused = [param for param in self._params if id(param) not in needed and param.grad is not None]
        for param in unused:
            param.grad = None
        if unused and not (self._warned or self.has_late_gradients):
            self._warned = True
            rank_zero_warn(
                f"These parameters got no gradient on any rank, and still cost traffic: {listed([self._names[id(param)] for param in unused])}."
                " If that is intended, freeze them or pass `find_unused_parameters=True`."
            )
        return [param for param in self.replicated if id(param) in needed]


def _plain_gradient(param: Tensor) -> Tensor:
    """Give a parameter that is not sharded a plain gradient, with zeros if this rank has not used it."""
    grad = torch.zeros_like(param) if param.grad is None else param.grad
    if isinstance(grad, DTensor):  # A scalar has been combined with the output of one of torch's styles.
        grad = grad.full_tensor()
    param.grad = grad
    return grad
