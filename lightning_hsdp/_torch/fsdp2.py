"""What FSDP2 keeps about a sharded module, behind the few operations that the engine needs."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_param_group, _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState

from lightning_hsdp._torch.autograd import in_transform
from lightning_hsdp._torch.dtensor import layout_of, local
from lightning_hsdp._torch.modules import hook_tables, plain_class
from lightning_hsdp._torch.tensors import own_data, own_grad, set_own_data, set_own_grad, without_overrides
from lightning_hsdp.support.patches import Patches, temporarily


class ShardedParameter:
    """One parameter of a unit: the shard that the optimizer sees and the gathered copy that autograd sees."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        # Up to 2.13, a gradient in another dtype than its parameter has a slot of its own.
        self._has_slot = "unsharded_accumulated_grad" in vars(inner)

    @property
    def shard(self) -> Any:
        """A parameter that is a ``DTensor``."""
        return self._inner.sharded_param

    @property
    def gathered(self) -> nn.Parameter | None:
        """None until the unit is first gathered. Its storage is empty while the unit is sharded."""
        return getattr(self._inner, "_unsharded_param", None)

    def has_gathered_grad(self) -> bool:
        if (gathered := getattr(self._inner, "_unsharded_param", None)) is not None and own_grad(gathered) is not None:
            return True
        return self._has_slot and self._inner.unsharded_accumulated_grad is not None

    def take_gathered_grad(self) -> Tensor | None:
        if (gathered := self.gathered) is None:
            return None
        grad = own_grad(gathered)
        set_own_grad(gathered, None)
        if self._has_slot and (earlier := self._inner.unsharded_accumulated_grad) is not None:
            self._inner.unsharded_accumulated_grad = None
            return earlier if grad is None else earlier.add_(grad)
        return grad

    def put_gathered_grad(self, grad: Tensor) -> None:
        if self._has_slot:
            self._inner.unsharded_accumulated_grad = grad
        else:
            self._inner.unsharded_param.grad_dtype = grad.dtype
            set_own_grad(self._inner.unsharded_param, grad)

    def after_conversion(self, callback: Callable[[], None], patches: Patches) -> None:
        """Call ``callback`` after each ``to()`` and ``load_state_dict`` of its unit."""
        patches.after(self._inner, "FSDPParam.reset_sharded_param", callback)

    def follow_shard(self) -> None:
        """If its module holds the shard, gather from the memory that the shard has now."""
        info = self._inner._module_info
        if info.module._parameters.get(info.param_name) is self.shard:
            with torch.no_grad():
                self._inner.reset_sharded_param()

    def spare_substitutes(self, patches: Patches) -> None:
        """Swap shard and copy only where a module holds one of them, and not a tensor of ``functional_call``'s."""
        inner, info = self._inner, self._inner._module_info
        places = [(info.module, info.param_name), *zip(info.shared_modules, info.shared_param_names, strict=True)]
        state = vars(inner)
        # A class such as an RNN's keeps a list of its weights, and must hear of the swap.
        listening = {module for module, _ in places if type(module).__setattr__ is not nn.Module.__setattr__}

        def put(param: nn.Parameter) -> None:
            for module, name in places:
                if (held := module._parameters.get(name)) is not None and (
                    held is state["sharded_param"]
                    or held is state.get("_unsharded_param")
                    or held is state.get("_sharded_post_forward_param")
                ):
                    if listening and module in listening:
                        setattr(module, name, param)
                    else:
                        module._parameters[name] = param

        patches.replace(inner, "FSDPParam._setattr_on_modules", put)

    def gather_into(self, receive: Callable[[Tensor | None], None], patches: Patches) -> None:
        """Its modules keep the shard. ``receive`` gets the gathered copy, and None when that is freed."""
        inner = self._inner
        patches.replace(inner, "FSDPParam._setattr_on_modules", lambda p: receive(None if p is self.shard else p))

    def describe_as(self, shard: Any) -> None:
        """Replace the shard by one with the same memory, which may belong to a larger tensor on more axes."""
        inner = self._inner
        inner.sharded_param = nn.Parameter(shard, inner.sharded_param.requires_grad)
        inner._sharding_spec = layout_of(shard)[1]
        inner._setattr_on_modules(inner.sharded_param)

    def leave_memory_to_views(self) -> None:
        """Give the gathered copy other memory, without values, for FSDP2 to free."""
        gathered = self._inner._unsharded_param
        outputs = self._inner._unsharded_inner_tensors or self._inner.all_gather_outputs
        with torch.inference_mode(False), without_overrides():
            outputs[0] = torch.empty_like(outputs[0])
            set_own_data(gathered, outputs[0].as_strided(gathered.shape, gathered.stride()))

    def keep_dtype(self, patches: Patches) -> None:
        """Gather it as it is stored, whatever its unit's policy is."""
        inner = self._inner
        inner.param_dtype = None
        patches.after(inner, "FSDPParam.init_dtype_attrs", lambda: setattr(inner, "param_dtype", None))

    def round_after_gather(self, patches: Patches) -> None:
        """While it is sharded: from now on, gather it as it is stored, and round that into the gathered copy."""
        inner = self._inner
        inner._unsharded_inner_tensors, inner.all_gather_outputs = inner.all_gather_outputs, []  # Both are freed.

        def fill() -> None:
            rounded = inner._unsharded_inner_tensors[0]
            rounded.untyped_storage().resize_(rounded.nbytes)
            own_data(rounded).copy_(inner.all_gather_outputs[0])

        self.keep_dtype(patches)
        patches.after(inner, "FSDPParam.init_unsharded_param", fill)

    def unrounded(self) -> Tensor:
        """After `round_after_gather`, the values that the latest gather has brought."""
        shape = self._inner._unsharded_param.shape
        return self._inner.all_gather_outputs[0][: shape.numel()].view(shape)


class Unit:
    """A module that ``fully_shard`` was applied to. Only the root may be without parameters of its own."""

    def __init__(self, module: Any, name: str, patches: Patches) -> None:
        self.module, self.name, self._patches = module, name, patches
        self._state: Any = module._get_fsdp_state()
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

    def around_forward(self, start: Callable[[Any, Any], None], end: Callable[[Any], None]) -> None:
        """``start`` gets the arguments once the weights are gathered, and ``end`` the output before they are freed."""

        def started(args: Any, kwargs: Any) -> Any:
            start(args, kwargs)
            return args, kwargs

        def ended(original: Callable[..., Any], module: Any, args: Any, output: Any) -> Any:
            end(output)
            return original(module, args, output)

        self._patches.replace(self._group, "FSDPParamGroup._register_post_backward_hook", started)
        self._patches.wrap(self._group, "FSDPParamGroup.post_forward", ended)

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
        classes = [(param.gathered, type(param.gathered)) for param in self.params if was_gathered]
        group._to_sharded()
        # An idle group gathers on the current stream, behind any kernel that still reads the old copy.
        with group.use_training_state(TrainingState.IDLE), torch.inference_mode(False), torch.no_grad():
            type(group).unshard(group)
            group.wait_for_unshard()
        self.stays_gathered = stays
        for gathered, cls in classes:
            gathered.__class__ = cls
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
            self.module.set_custom_reduce_scatter(Marked())
            self.module.set_all_reduce_hook(lambda _: replicas.stop())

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

    def refresh_dtypes(self) -> None:
        """FSDP2 notes the dtypes of the trainable parameters once, so it misses those that thaw later."""
        self._group._init_mp_dtypes()

    def forget_pass(self) -> None:
        """On the root: drop what an unfinished forward or backward left, as ``reset_iter_state`` does from 2.13."""
        if hasattr(self.module, "reset_iter_state"):
            groups = [state._fsdp_param_group for state in self._state._state_ctx.all_states]
            shards = [inner.sharded_param for group in groups if group for inner in group.fsdp_params]
            grads = list(map(own_grad, shards))
            self.module.reset_iter_state()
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


def allow_as_unit(cls: type) -> None:
    """Make the subclass that ``fully_shard`` will give such modules. Its own would have "FSDP" before its name.

    Python would also refuse that one for a module whose first base has no ``__dict__``, as ``Generic`` and ``ABC``.
    """
    if cls not in _fully_shard.cls_to_fsdp_cls:
        base: Any = cls
        while base.__dictoffset__:
            base = base.__base__
        front = FSDPModule if base is object else type("FSDPModule", (base, FSDPModule), {"__orig_bases__": ()})
        _fully_shard.cls_to_fsdp_cls[cls] = type(cls.__name__, (front, cls), {})


def parameters_of(module: Any) -> list[ShardedParameter]:
    """Of a unit."""
    group = module._get_fsdp_state()._fsdp_param_group
    return [ShardedParameter(inner) for inner in group.fsdp_params] if group else []


def units_in(root: nn.Module, patches: Patches) -> list[Unit]:
    """Modules that were given to ``fully_shard`` in one list are one unit, which the first of them stands for."""
    found: dict[int, tuple[Any, str]] = {}
    for name, module in root.named_modules():
        if isinstance(module, FSDPModule):
            found.setdefault(id(module._get_fsdp_state()), (module, name))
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


def without_fsdp_hooks(root: nn.Module) -> Patches:
    """Let the tree run as a plain module, and as fast. FSDP2's hooks and ours come back to their places in the order."""
    patches = Patches()
    for module in root.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks):
            if added := {key: hook for key, hook in hooks.items() if _is_added(hook)}:
                patches.undo_with("Module._forward_hooks", _put_back, hooks, added, list(hooks))
                for key in added:
                    del hooks[key]
        if "_is_fsdp_managed_module" in vars(module):
            patches.undo_with("Module._is_fsdp_managed_module", vars(module).update, {"_is_fsdp_managed_module": True})
            hide_from_transformers(module)
    return patches


def _put_back(hooks: Any, added: dict[int, Any], order: list[int]) -> None:
    hooks.update(added)
    for key in reversed(order):
        if key in hooks:
            hooks.move_to_end(key, last=False)


def _no_hook(*_: Any) -> None:
    return None


def remove_fsdp(root: nn.Module) -> None:
    """Undo ``fully_shard``, apart from the parameters, which the caller replaces."""
    for module in root.modules():
        _module_state_mapping.pop(module, None)
        strip(module)


def strip(module: nn.Module) -> None:
    """Take FSDP2's class, state and hooks off one module, and our hooks too."""
    if isinstance(module, FSDPModule):
        module.__class__ = plain_class(module)
    for key in (STATE_KEY, REGISTRY_KEY, "_is_fsdp_managed_module", "_fsdp_use_orig_params"):
        vars(module).pop(key, None)
    tables = hook_tables(module).values()
    added = {key for table in tables for key, hook in table.items() if _is_added(hook)}
    for table, key in itertools.product(tables, added):
        table.pop(key, None)


def _is_added(hook: Any) -> bool:
    hook = inspect.unwrap(getattr(hook, "hook", hook))  # `load_state_dict` and the compiler each wrap theirs.
    origin = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return origin.startswith(("torch.distributed.fsdp", "lightning_hsdp."))


def hide_from_transformers(module: nn.Module) -> None:
    """Transformers looks for this mark, and then runs every layer that LayerDrop would skip.

    Its ``generate`` then also asks all ranks after each token whether they have finished.
    """
    vars(module).pop("_is_fsdp_managed_module", None)
