"""What FSDP2 keeps about a sharded module, behind the few operations that the engine needs."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState

from lightning_hsdp._torch.autograd import in_transform
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.modules import Methods, state_of
from lightning_hsdp._torch.fsdp2.parameter import ShardedParameter
from lightning_hsdp._torch.tensors import own_grad, set_own_grad
from lightning_hsdp.support.patches import Patches, temporarily


class Unit:
    """A module that ``fully_shard`` was applied to. Only the root may be without parameters of its own."""

    def __init__(self, module: Any, name: str, patches: Patches) -> None:
        self.module, self.name, self._patches = module, name, patches
        self._state: Any = state_of(module)
        self.methods: Any = Methods(self._state)
        # Whether the user has called `fully_shard`, with options that may not be ours.
        self.is_by_hand = isinstance(module, FSDPModule)
        self._group: Any = self._state._fsdp_param_group
        self.params = [ShardedParameter(inner) for inner in self._group.fsdp_params] if self._group else []
        self._mesh_info: Any = self._group.mesh_info if self._group else None
        self._timed = False
        # Set by the shard group: a number that all ranks give it alike.
        self.number = 0
        # Whether it is not freed after a forward.
        self.stays_gathered = False
        # Whether its parameters are gathered in more than one dtype.
        self.has_mixed_dtypes = False
        # Entered around a gather that only another rank needs, and which overwrites this one's gathered copies.
        self.keeping_edits: Callable[[], AbstractContextManager[None]] = nullcontext
        _hide_from_compiler_once(self._state, "FSDPState._pre_backward", patches)
        _hide_from_compiler_once(self._group, "FSDPParamGroup.pre_backward", patches)
        _hide_from_compiler_once(self._group, "FSDPParamGroup.post_backward", patches)
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__self__", None) is self._state:
                    hooks[key] = _hidden_once(hook)

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        return self._state._mp_policy.reduce_dtype or self._state._mp_policy.param_dtype

    @property
    def averages(self) -> bool:
        """Whether its reduction is the plain mean, which the user can change through ``FSDPModule``'s setters."""
        return self._group.gradient_divide_factor is None and not self._group.force_sum_reduction_for_comms

    @property
    def is_gathered(self) -> bool:
        return self._group is None or self._group.is_unsharded

    @property
    def is_prefetched(self) -> bool:
        return self._group is not None and self._group._all_gather_result is not None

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

    def take_over_backward_hooks(self) -> None:
        """FSDP2 would hook the inputs and outputs of each forward. `begin_backward` and `end_backward` replace that."""
        self._patches.replace(self._state, "FSDPState._register_pre_backward_hook", lambda output: output)
        if self._group:
            self._patches.replace(self._group, "FSDPParamGroup._register_post_backward_hook", lambda *given: given)
            self._patches.replace(self._group, "FSDPParamGroup._record_post_forward", _no_hook)
            self._patches.wrap(self._group, "FSDPParamGroup.reshard", lambda free: self.stays_gathered or free())

    def around_forward(self, start: Callable[[], None], end: Callable[[], None]) -> None:
        """Call ``start`` once the weights are gathered, and ``end`` before they are freed."""

        def started(args: Any, kwargs: Any) -> Any:
            start()
            return args, kwargs

        self._patches.replace(self._group, "FSDPParamGroup._register_post_backward_hook", started)
        self._patches.before(self._group, "FSDPParamGroup.post_forward", end)

    def on_swap(self, gathered: Callable[[], None], freeing: Callable[[], object]) -> None:
        """Call one before the modules get the gathered copies, and the other before they get the shards back."""
        if self._group:
            self._patches.before(self._group, "FSDPParamGroup._to_unsharded", gathered)
            self._patches.before(self._group, "FSDPParamGroup._to_sharded", lambda: self.is_gathered and freeing())

    def expect_backward(self) -> None:
        """FSDP2 prefetches in the reverse order of these calls."""
        if self._group:
            type(self._group)._record_post_forward(self._group)

    def begin_backward(self) -> None:
        """Gather, and prefetch the next unit. For the root, FSDP2 also plans to end every unit when autograd ends."""
        self._state._pre_backward(None)

    def end_backward(self, reduce: bool) -> None:
        if reduce:
            self._group.post_backward()
            return
        self._group._training_state = TrainingState.POST_BACKWARD
        if self._group.reshard_after_backward:
            self._group.reshard()

    def gather(self) -> None:
        if self._group:
            self._group.unshard()
            self._group.wait_for_unshard()

    def reshard(self) -> None:
        """Free the gathered weights, and those of a prefetch that nothing used, which would go stale."""
        if self._group:
            self._group.wait_for_unshard()
            self._group._to_sharded()

    def before_gather(self, callback: Callable[[], object]) -> None:
        if self._group:
            self._patches.before(self._group, "FSDPParamGroup.unshard", lambda: self._needs_gather and callback())

    def leave_inference_mode_to_gather(self) -> None:
        """Buffers that are made in inference mode could never train, or be written by gloo's threads.

        Those made inside a transform of ``torch.func`` would be wrappers without memory.
        """

        def outside(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not (torch.is_inference_mode_enabled() or in_transform()):
                return original(*args, **kwargs)
            with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.no_grad():
                return original(*args, **kwargs)

        if self._group:
            self._patches.wrap(self._group, "FSDPParamGroup.unshard", outside)
            self._patches.wrap(self._group, "FSDPParamGroup.wait_for_unshard", outside)

    def around_gather(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Call ``wrapper(work)`` for both halves of each gather: its start, and the copy out of its buffer."""

        def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._needs_gather:
                wrapper(functools.partial(original, *args, **kwargs))

        def finish(original: Callable[[], None]) -> None:
            if self._group._all_gather_result is not None:
                wrapper(original)

        if self._group:
            self._patches.wrap(self._group, "FSDPParamGroup.unshard", start)
            self._patches.wrap(self._group, "FSDPParamGroup.wait_for_unshard", finish)

    @property
    def _needs_gather(self) -> bool:
        return self._group._all_gather_result is None and not self._group.is_unsharded

    def wait_for_prefetch(self) -> bool:
        """If a gather of this unit has begun and not been used yet, make the current stream wait for it."""
        result = self._group._all_gather_result if self._group else None
        if result is not None and result.all_gather_event is not None:
            self._state._device_handle.current_stream().wait_event(result.all_gather_event)
        return result is not None and result.all_gather_output.numel() > 0  # With one shard, nothing is read early.

    def gather_after_current_stream(self) -> None:
        """Make all units' gathers wait for what is queued, as FSDP2 does only once, at the start of a forward."""
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(self._state._device_handle.current_stream())

    def join_gather(self) -> None:
        """Take part in an all-gather that another rank needs, and end up as before."""
        group = self._group
        group.wait_for_unshard()
        was_gathered, stays = group.is_unsharded, self.stays_gathered
        with self.keeping_edits():
            group._to_sharded()
            # An idle group gathers on the current stream, behind any kernel that still reads the old copy.
            with group.use_training_state(TrainingState.IDLE), torch.inference_mode(False), torch.no_grad():
                type(group).unshard(group)
                group.wait_for_unshard()
        self.stays_gathered = stays
        if not was_gathered:
            group._to_sharded()

    def around_reduce(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Call ``wrapper(reduce)`` wherever FSDP2 would reduce this unit's gradients."""
        if self._group:
            self._patches.wrap(self._group, "FSDPParamGroup.post_backward", lambda original, *_: wrapper(original))

    def reduce_early(self) -> None:
        """Reduce in the middle of this unit's backward, and leave it as it was for the rest."""
        group = self._group
        with temporarily(group, "reshard_after_backward", False), group.use_training_state(group._training_state):
            group.post_backward()

    def drop_download_waits(self) -> None:
        """FSDP2 would hold up the host at the end of backward, until each offloaded gradient has arrived."""
        for inner in self._group.fsdp_params:
            inner.grad_offload_event = None

    def time_waits(self, peers: Any, replicas: Any) -> None:
        """Run two stopwatches: one while the unit waits for other ranks, one from reduce-scatter to all-reduce's end."""
        if self._timed:
            return
        self._timed, group = True, self._group

        def timed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            with peers.running():
                original(*args, **kwargs)

        if self._state._is_root:  # At the end of backward, it waits for every reduction that is still under way.
            self._patches.wrap(self._state, "FSDPState._root_post_backward_final_callback", timed)
        if group is None:
            return
        comm = group._reduce_scatter_comm

        class Marked:
            allocate = comm.allocate

            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                work = comm(*args, **kwargs)
                if group._is_hsdp and group.all_reduce_grads:
                    replicas.start()
                return work

        self._patches.wrap(group, "FSDPParamGroup.unshard", timed)
        self._patches.wrap(group, "FSDPParamGroup.wait_for_unshard", timed)
        if group._is_hsdp and group._all_reduce_hook is None:
            self.methods.set_custom_reduce_scatter(Marked())
            self.methods.set_all_reduce_hook(lambda _: replicas.stop())

    @contextmanager
    def within_replica(self) -> Iterator[None]:
        """Reduce over the shard axis alone, into ``.grad``.

        ``set_requires_all_reduce(False)`` hides the sum in a flat buffer instead, which ``zero_grad`` does not clear
        and whose layout, up to torch 2.13, breaks when micro-batches use different parameters.
        """
        group, hook = self._group, self._group._all_reduce_hook
        # With a hook but no all-reduce, FSDP2 frees the result while its all-reduce stream still reads it.
        group._all_reduce_hook = None if group._is_hsdp else hook
        group.mesh_info = self._shard_axis
        try:
            yield
        finally:
            group.mesh_info, group._all_reduce_hook = self._mesh_info, hook

    @functools.cached_property
    def _shard_axis(self) -> FSDPMeshInfo:
        return FSDPMeshInfo(self._mesh_info.mesh, shard_mesh_dim=self._mesh_info.mesh.ndim - 1)

    def buffer_behind_grads(self, params: list[ShardedParameter]) -> Tensor | None:
        """After a reduction of ``params`` that found no earlier gradients: the flat tensor that theirs are views of.

        None unless it is what `adding_to` needs: FSDP2's own sum for a window, in its dtype and divided alike.
        """
        group, first = self._group, local(params[0].shard.grad)
        averaged = first.dtype in (torch.float32, torch.bfloat16) and first.dtype == self.reduce_dtype
        has_hooks = any(param.shard._post_accumulate_grad_hooks for param in params)
        if not (group._is_hsdp and averaged and self.averages and first.device.type == group.device.type) or has_hooks:
            return None
        flat, (*starts, end) = first.new_empty(0).set_(first.untyped_storage()), _starts(params)
        found = [local(param.shard.grad).storage_offset() for param in params]
        return flat if (found, len(flat)) == (starts, end) and group.mesh_info.shard_mesh_size > 1 else None

    @contextmanager
    def adding_to(self, flat: Tensor, params: list[ShardedParameter], crosses: bool) -> Iterator[None]:
        """Add the reduce-scatter's result to ``flat`` with one kernel. If it ``crosses``, all-reduce the sum instead."""
        group = self._group
        group._partial_reduce_output, group.all_reduce_grads = flat, crosses
        layout = getattr(group, "_partial_reduce_output_layout", None)  # Torch 2.13 has none.
        if layout is not None:
            layout.clear()
            for param, (start, end) in zip(params, itertools.pairwise(_starts(params)), strict=True):
                layout[param._inner] = start, end - start
        try:
            yield
        finally:
            group._partial_reduce_output, group.all_reduce_grads = None, True
            if layout is not None:
                layout.clear()

    @property
    def reduced_event(self) -> Any:
        """The event, on FSDP2's own stream, after which the last reduce's gradients may be read."""
        return self._group._post_reduce_event

    def wait_for_reduction(self) -> None:
        if self.reduced_event is not None:
            self._state._device_handle.current_stream().wait_event(self.reduced_event)

    def keep_gradient_dtypes(self) -> None:
        """The newest torch would leave a half copy's gradient in half until it is reduced, and add its uses up so."""
        if hasattr(self._group, "_set_unsharded_grad_dtypes"):
            self._patches.replace(self._group, "FSDPParamGroup._set_unsharded_grad_dtypes", _no_hook)

    def refresh_dtypes(self) -> None:
        """FSDP2 notes the dtypes of the trainable parameters once, so it misses those that thaw later."""
        self._group._init_mp_dtypes()

    def forget_pass(self) -> None:
        """On the root: drop what an unfinished forward or backward left, as ``reset_iter_state`` does from 2.13."""
        if hasattr(self.methods, "reset_iter_state"):
            groups = [state._fsdp_param_group for state in self._state._state_ctx.all_states]
            shards = [inner.sharded_param for group in groups if group for inner in group.fsdp_params]
            grads = list(map(own_grad, shards))
            self.methods.reset_iter_state()
            for shard, grad in zip(shards, grads, strict=True):  # From 2.15 it clears them, and DDP leaves them.
                set_own_grad(shard, grad)
            return
        context = self._state._state_ctx
        context.iter_forward_root, context.post_backward_final_callback_queued = None, False
        self._state._comm_ctx.post_forward_order.clear()
        for state in context.all_states:
            state._training_state = TrainingState.IDLE
            if group := state._fsdp_param_group:
                group._training_state = TrainingState.IDLE
                group.finalize_backward()
                group._to_sharded()


def units_in(root: nn.Module, patches: Patches) -> list[Unit]:
    """Modules that were given to ``fully_shard`` in one list are one unit, which the first of them stands for."""
    found: dict[int, tuple[Any, str]] = {}
    for name, module in root.named_modules():
        if (state := state_of(module)) is not None:
            found.setdefault(id(state), (module, name))
    return [Unit(module, name, patches) for module, name in found.values()]


def _hidden_once(method: Any) -> Any:
    """From 2.13, FSDP2 applies ``torch.compiler.disable`` anew in every call of a hook, which is slow."""
    decorator = getattr(_fsdp_common, "_dynamo_disable", None)
    if decorator and getattr(method, "__code__", None) is decorator(_no_hook).__code__:
        return MethodType(torch.compiler.disable(method.__wrapped__), method.__self__)
    return method


def _hide_from_compiler_once(owner: Any, target: str, patches: Patches) -> None:
    method = getattr(owner, target.partition(".")[2], None)
    if (hidden := _hidden_once(method)) is not method:
        patches.replace(owner, target, hidden)


def without_profiler_labels() -> Patches:
    """FSDP2 labels a dozen stretches of each unit's step for the profiler, and pays for that even when none runs."""
    patches = Patches()
    if not torch.autograd._profiler_enabled():
        patches.replace(_fsdp_param_group, "_fsdp_param_group.record_function", nullcontext)
    return patches


def _starts(params: list[ShardedParameter]) -> list[int]:
    """Where each parameter's shard begins in a flat buffer of them all, and then where that ends."""
    return list(itertools.accumulate((p._inner.padded_sharded_param_size.numel() for p in params), initial=0))


def _no_hook(*_: Any) -> None:
    return None
