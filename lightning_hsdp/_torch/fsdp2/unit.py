"""A unit of FSDP2, behind the few operations that the engine needs."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_api import ReduceScatter
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.group import HSDPParamGroup, UnitHooks
from lightning_hsdp._torch.fsdp2.modules import FSDPMethods, state_of
from lightning_hsdp._torch.fsdp2.parameter import HSDPParam, parameters_of
from lightning_hsdp._torch.fsdp2.state import HSDPState
from lightning_hsdp.support.patches import Patches, for_good, temporarily
from lightning_hsdp.support.stopwatch import Stopwatch


class Unit:
    """A module that ``fully_shard`` was applied to. Only the root may be without parameters of its own."""

    _group: HSDPParamGroup

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name
        # A number that all ranks give it alike.
        self.number = 0
        # Whether the user has called `fully_shard`, with options that may not be ours.
        self.is_by_hand = isinstance(module, FSDPModule)
        # Whether its parameters are gathered in more than one dtype.
        self.has_mixed_dtypes = False
        self._times_all_reduce = False

        state = state_of(module)
        for_good("FSDPState.__class__")
        state.__class__ = HSDPState
        self._state: HSDPState = state
        self.methods = FSDPMethods(state)
        self.params = parameters_of(module)
        if self.params:
            state._fsdp_param_group.__class__ = HSDPParamGroup
            self._group = state._fsdp_param_group
            self._mesh_info = self._group.mesh_info

    def attach(self, hooks: UnitHooks) -> None:
        self._state.waiting_for_peers = hooks.waiting_for_peers
        if self.params:
            self._group.hooks = hooks

    def detach(self) -> None:
        """Its parameters may outlive the engine, and must not keep that alive."""
        self.attach(UnitHooks())
        for param in self.params:
            param.after_conversion = None
            param.receive_copy = None

    @property
    def stays_gathered(self) -> bool:
        """Whether it is not freed after a forward."""
        return bool(self.params) and self._group.stays_unsharded

    @stays_gathered.setter
    def stays_gathered(self, value: bool) -> None:
        if self.params:
            self._group.stays_unsharded = value

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        return self._state._mp_policy.reduce_dtype or self._state._mp_policy.param_dtype

    @property
    def shard_size(self) -> int:
        """The ranks over which it is reduce-scattered."""
        return self._shard_axis.shard_mesh_size

    @property
    def averages(self) -> bool:
        """Whether its reduction is the plain mean, which the user can change through ``FSDPModule``'s setters."""
        return self._group.gradient_divide_factor is None and not self._group.force_sum_reduction_for_comms

    @property
    def is_gathered(self) -> bool:
        return not self.params or self._group.is_unsharded

    @property
    def is_prefetched(self) -> bool:
        return bool(self.params) and self._group._all_gather_result is not None

    @property
    def in_forward(self) -> bool:
        return self._state._training_state == TrainingState.FORWARD

    @property
    def is_idle(self) -> bool:
        return self._state._training_state == TrainingState.IDLE

    def take_over_root_hooks(self) -> None:
        """Initialize the tree and take the root's hooks off its ``forward``: `enter` and `leave` replace them."""
        self._state._lazy_init()
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()

    def enter(self) -> None:
        # On an accelerator, torch 2.11 moves the arguments there, and fails if there are none.
        self._state._pre_forward(self.module, (None,), {})

    def leave(self) -> None:
        self._state._post_forward(self.module, (), None)

    def expect_backward(self) -> None:
        """FSDP2 prefetches in the reverse order of these calls."""
        if self.params:
            self._group.add_to_prefetch_order()

    def begin_backward(self) -> None:
        """Gather, and prefetch the next unit. For the root, FSDP2 also plans to end every unit when autograd ends."""
        self._state._pre_backward(None)  # type: ignore[arg-type]

    def end_backward(self, reduce: bool) -> None:
        if reduce:
            self._group.post_backward()
            return
        self._group._training_state = TrainingState.POST_BACKWARD
        if self._group.reshard_after_backward:
            self._group.reshard()

    def gather(self) -> None:
        if self.params:
            self._group.unshard()
            self._group.wait_for_unshard()

    def reshard(self) -> None:
        """Free the gathered weights, and those of a prefetch that nothing used, which would go stale."""
        if self.params:
            self._group.wait_for_unshard()
            self._group._to_sharded()

    def reshard_if_unused(self) -> None:
        if self.is_idle and not self.stays_gathered:
            self.reshard()

    def wait_for_prefetch(self) -> bool:
        """If a gather of this unit has begun and not been used yet, make the current stream wait for it."""
        result = self._group._all_gather_result if self.params else None
        if result is not None and result.all_gather_event is not None:
            self._state._device_handle.current_stream().wait_event(result.all_gather_event)
        return result is not None and result.all_gather_output.numel() > 0  # With one shard, nothing is read early.

    def gather_after_current_stream(self) -> None:
        """Make all units' gathers wait for what is queued, as FSDP2 does only once, at the start of a forward."""
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(self._state._device_handle.current_stream())

    def join_all_gather(self) -> None:
        self._group.join_all_gather()

    def reduce_scatter(self) -> None:
        self._group.reduce_scatter()

    def reduce_early(self) -> None:
        """Reduce in the middle of this unit's backward, and leave it as it was for the rest."""
        group = self._group
        with temporarily(group, "reshard_after_backward", False), group.use_training_state(group._training_state):
            group.post_backward()

    def drop_download_waits(self) -> None:
        """FSDP2 would hold up the host at the end of backward, until each offloaded gradient has arrived."""
        for inner in self._group.fsdp_params:
            inner.grad_offload_event = None

    def time_all_reduce(self, stopwatch: Stopwatch) -> None:
        """Run it from the end of each reduce-scatter to the end of the all-reduce that follows."""
        if self._times_all_reduce or not self.params:
            return
        self._times_all_reduce = True
        group = self._group
        reduce_scatter = group._reduce_scatter_comm

        class Timed(ReduceScatter):
            def allocate(self, *args: Any, **kwargs: Any) -> Tensor:
                return reduce_scatter.allocate(*args, **kwargs)

            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                work = reduce_scatter(*args, **kwargs)
                if group._is_hsdp and group.all_reduce_grads:
                    stopwatch.start()
                return work

        if group._is_hsdp and group._all_reduce_hook is None:
            self.methods.set_custom_reduce_scatter(Timed())
            self.methods.set_all_reduce_hook(lambda _: stopwatch.stop())

    @contextmanager
    def within_replica(self) -> Iterator[None]:
        """Reduce over the shard axis alone, into ``.grad``.

        ``set_requires_all_reduce(False)`` hides the sum in a flat buffer instead, which ``zero_grad`` does not clear
        and whose layout, up to torch 2.13, breaks when micro-batches use different parameters.
        """
        group = self._group
        hook = self._group._all_reduce_hook
        # With a hook but no all-reduce, FSDP2 frees the result while its all-reduce stream still reads it.
        group._all_reduce_hook = None if group._is_hsdp else hook
        group.mesh_info = self._shard_axis
        try:
            yield
        finally:
            group.mesh_info = self._mesh_info
            group._all_reduce_hook = hook

    @functools.cached_property
    def _shard_axis(self) -> FSDPMeshInfo:
        return FSDPMeshInfo(self._mesh_info.mesh, shard_mesh_dim=self._mesh_info.mesh.ndim - 1)

    def buffer_behind_grads(self, params: list[HSDPParam]) -> Tensor | None:
        """After a reduction of ``params`` that found no earlier gradients: the flat tensor that theirs are views of.

        None unless it is what `adding_to` needs: FSDP2's own sum for a window, in its dtype and divided alike.
        """
        group = self._group
        first = local(params[0].shard.grad)
        averaged = first.dtype in (torch.float32, torch.bfloat16) and first.dtype == self.reduce_dtype
        has_hooks = any(param.shard._post_accumulate_grad_hooks for param in params)
        if not (group._is_hsdp and averaged and self.averages and first.device.type == group.device.type) or has_hooks:
            return None
        flat = first.new_empty(0).set_(first.untyped_storage())
        (*starts, end) = _starts(params)
        found = [local(param.shard.grad).storage_offset() for param in params]
        return flat if (found, len(flat)) == (starts, end) and self._shard_axis.shard_mesh_size > 1 else None

    @contextmanager
    def adding_to(self, flat: Tensor, params: list[HSDPParam], all_reduces: bool) -> Iterator[None]:
        """Add the reduce-scatter's result to ``flat`` with one kernel. If it ``all_reduces``, all-reduce the sum instead."""
        group = self._group
        group._partial_reduce_output = flat
        group.all_reduce_grads = all_reduces
        layout = getattr(group, "_partial_reduce_output_layout", None)  # Torch 2.13 has none.
        if layout is not None:
            layout.clear()
            for param, (start, end) in zip(params, itertools.pairwise(_starts(params)), strict=True):
                layout[param] = start, end - start
        try:
            yield
        finally:
            group._partial_reduce_output = None
            group.all_reduce_grads = True
            if layout is not None:
                layout.clear()

    @property
    def reduced_event(self) -> torch.Event | None:
        """The event, on FSDP2's own stream, after which the last reduce's gradients may be read."""
        return self._group._post_reduce_event

    def wait_for_reduction(self) -> None:
        if self.reduced_event is not None:
            self._state._device_handle.current_stream().wait_event(self.reduced_event)

    def keep_gradient_dtypes(self) -> None:
        self._group.keeps_gradient_dtypes = True

    def refresh_dtypes(self) -> None:
        """FSDP2 notes the dtypes of the trainable parameters once, so it misses those that thaw later."""
        self._group._init_mp_dtypes()

    def forget_pass(self) -> None:
        """On the root: drop what an unfinished forward or backward has left."""
        self._state.forget_pass(getattr(self.methods, "reset_iter_state", None))


def units_in(root: nn.Module) -> list[Unit]:
    """Modules that were given to ``fully_shard`` in one list are one unit, which the first of them stands for."""
    found: dict[int, Unit] = {}
    for name, module in root.named_modules():
        state = state_of(module)
        if state is not None and id(state) not in found:
            found[id(state)] = Unit(module, name)
    return list(found.values())


def without_profiler_labels() -> Patches:
    """FSDP2 labels a dozen stretches of each unit's step for the profiler, and pays for that even when none runs."""
    patches = Patches()
    if not torch.autograd._profiler_enabled():
        patches.replace(_fsdp_param_group, "_fsdp_param_group.record_function", nullcontext)
    return patches


def _starts(params: list[HSDPParam]) -> list[int]:
    """Where each parameter's shard begins in a flat buffer of them all, and then where that ends."""
    return list(itertools.accumulate((p.padded_sharded_param_size.numel() for p in params), initial=0))
