"""Every private torch or Lightning name that the package uses, and every version probe.

Checked against the source of torch 2.11, 2.13 and 2.16 and of Lightning 2.6.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import MethodType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.precision.utils import _DtypeContextManager
from lightning.fabric.utilities.data import _auto_add_worker_init_fn, _set_sampler_epoch
from lightning.fabric.utilities.device_dtype_mixin import _DeviceDtypeModuleMixin
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper, _init_dist_connection
from lightning.fabric.utilities.seed import _collect_rng_states, _set_rng_states
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, throughput_monitor
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.amp.grad_scaler import GradScaler, OptState
from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_common, _fsdp_param_group
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, TrainingState
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torchmetrics import Metric

from lightning_hsdp.attributes import temporarily

__all__ = ["FakeTensorMode", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

RunningStatsNorm = _NormBase
StorageInfo = _StorageInfo
default_dtype: Callable[[torch.dtype], AbstractContextManager[None]] = _DtypeContextManager
init_process_group = _init_dist_connection
random_state = _collect_rng_states
set_random_state = _set_rng_states
add_worker_seeding = _auto_add_worker_init_fn
set_sampler_epoch = _set_sampler_epoch
instantiate_from_checkpoint = _load_state
without_dispatch_modes = _disable_current_modes
foreach_copy = torch._foreach_copy_
foreach_lerp = torch._foreach_lerp_
foreach_mul = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of one object's method through ``wrapper(original, ...)``, in place of any earlier wrapper."""
    current = getattr(owner, name)
    original = current.args[0] if isinstance(current, _Wrapped) else current
    setattr(owner, name, _Wrapped(wrapper, original))


class _Wrapped(functools.partial):
    pass


def also_around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Like `around`, but outside any earlier wrapper and not in its place."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


# Tensors and modules

_part_slot: Any = vars(DTensor)["_local_tensor"]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor, outside autograd and without the cost of ``to_local``."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def watch_parts(callback: Callable[[], None]) -> None:
    """From now on, call ``callback`` before any ``DTensor`` gives up its part, as it does for every operation.

    Version counters would not do: they miss edits through ``.data`` and by foreach operators.
    """
    if vars(DTensor)["_local_tensor"] is _part_slot:

        def get(tensor: DTensor, read: Callable[[DTensor], Tensor] = _part_slot.__get__) -> Tensor:
            callback()
            return read(tensor)

        DTensor._local_tensor = property(get, _part_slot.__set__)  # type: ignore[assignment]


def distributed(part: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Like ``DTensor.from_local``, which would move an offloaded part to the GPU."""
    meta = TensorMeta(torch.Size(shape), torch.empty(tuple(shape), device="meta").stride(), part.dtype)
    return DTensor(part, DTensorSpec(mesh, tuple(placements), tensor_meta=meta), requires_grad=False)


# Their `step` gathers lists of tensors in `_init_group`, and then only updates those, element by element.
_LISTING_OPTIMIZERS = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
}


@contextmanager
def update_on_parts(optimizer: Optimizer) -> Iterator[None]:
    """Let torch's own optimizers work on this rank's parts, since DTensor's dispatch doubles the time of a step.

    Their state is still made, and kept, as sharded tensors.
    """

    def list_parts(original: Callable[..., Any], group: dict[str, Any], *lists: list[Tensor]) -> Any:
        result = original(group, *lists)
        # The compiler would keep the first step's parts for good. The first two lists are parameters and gradients.
        if not torch.compiler.is_compiling() and all(map(_laid_out_alike, *lists[:2])):
            for tensors in lists:
                tensors[:] = map(local, tensors)
        return result

    with _fused_kernels_on_parts():
        if type(optimizer) not in _LISTING_OPTIMIZERS or "_init_group" in vars(optimizer):
            yield
            return
        around(optimizer, "_init_group", list_parts)
        try:
            yield
        finally:
            del vars(optimizer)["_init_group"]


def _laid_out_alike(one: Tensor, other: Tensor) -> bool:
    if isinstance(one, DTensor) and isinstance(other, DTensor):
        return one._spec.placements == other._spec.placements
    return not isinstance(one, DTensor) and not isinstance(other, DTensor)


@contextmanager
def _fused_kernels_on_parts() -> Iterator[None]:
    """Hand this rank's parts straight to the fused kernels, which are elementwise.

    DTensor has no rule for fused SGD, and applying its rule for fused Adam takes longer than the kernel.
    """

    def on_parts(operator: Any, args: Any, kwargs: Any) -> None:
        operator(*([local(tensor) for tensor in arg] if isinstance(arg, list) else arg for arg in args), **kwargs)

    dispatcher: Any = DTensor._op_dispatcher
    packets = (getattr(torch.ops.aten, f"_fused_{name}_") for name in ("sgd", "adam", "adamw", "adagrad"))
    added = {op for packet in packets for op in (packet.default, packet.tensor_lr)} - set(
        dispatcher._custom_op_handlers
    )
    dispatcher._custom_op_handlers.update(dict.fromkeys(added, on_parts))
    try:
        yield
    finally:
        for operator in added:
            del dispatcher._custom_op_handlers[operator]


def refuse_partial_item(message: str) -> None:
    """``item`` on a sum of shards gives one rank's share. Finishing the sum would hang a ``print`` on rank 0."""

    def item(operator: Any, args: Any, kwargs: Any) -> Any:
        axes = zip(args[0].device_mesh.shape, args[0].placements, strict=True)
        if any(size > 1 and placement.is_partial() for size, placement in axes):
            raise RuntimeError(message)
        return operator(local(args[0]))

    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    handlers.setdefault(torch.ops.aten._local_scalar_dense.default, item)


def revision(tensor: Tensor) -> tuple[int, int]:
    """A value that changes when the tensor is replaced or edited in place, except through ``.data``."""
    return tensor._version, tensor.data_ptr()


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: Tensor) -> int:
    """Tells meta tensors apart too, whose data pointers are all zero."""
    return tensor.untyped_storage()._cdata


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    return [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


@contextmanager
def around_inits_that_skip_meta(wrapper: Callable[..., Tensor]) -> Iterator[None]:
    originals = {
        name: getattr(nn.init, name) for name in ("_no_grad_trunc_normal_", "orthogonal_", "dirac_", "sparse_")
    }
    for name in originals:
        around(nn.init, name, wrapper)
    try:
        yield
    finally:
        for name, original in originals.items():
            setattr(nn.init, name, original)


def metric_defaults(module: nn.Module) -> list[dict[str, Any]]:
    return [module._defaults] if isinstance(module, Metric) else []


def place_modules(root: nn.Module, device: torch.device) -> None:
    """Do what ``root.to(device)`` would, apart from parameters and buffers: set ``device``, and move metrics' state."""
    for module in root.modules():
        if isinstance(module, _DeviceDtypeModuleMixin):
            module._device = device
    # A network inside a metric is placed with the other parameters.
    for metric in [module for module in root.modules() if isinstance(module, Metric)]:
        modules, metric._modules = metric._modules, {}
        metric._device = device  # It may still say meta.
        metric.to(device)
        metric._modules = modules


def own_modules(module: nn.Module) -> dict[str, Any]:
    """The live table of children. Unlike ``named_children``, it lists a module again under its second name."""
    return module._modules


def plain_class(module: nn.Module) -> type:
    """The class that the module had before ``fully_shard`` replaced it."""
    return type(module).__mro__[2] if isinstance(module, FSDPModule) else type(module)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters. Unlike ``named_parameters``, it can be written to."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def persistent_buffer_names(module: nn.Module) -> list[str]:
    skipped = module._non_persistent_buffers_set
    return [name for name, buffer in module._buffers.items() if buffer is not None and name not in skipped]


def run_policy_object(policy: Any, root: nn.Module) -> dict[nn.Module, dict[str, Any]] | None:
    """What a ``ModuleWrapPolicy`` or ``CustomPolicy`` selects, or None for any other object."""
    return policy._run_policy(root, set(), {}) if hasattr(policy, "_run_policy") else None


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collectives_begun(group: Any, device: torch.device) -> int | None:
    """How many collectives this rank has begun on the group, if its backend counts them."""
    try:
        return group._get_backend(device)._get_sequence_number_for_group()
    except RuntimeError:
        return None


def set_timeout(group: dist.ProcessGroup, timeout: Any) -> None:
    dist.distributed_c10d._set_pg_timeout(timeout, group)


# FSDP2


class ShardedParameter:
    """One parameter of a unit: the shard that the optimizer sees and the gathered copy that autograd sees."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        # Up to 2.13, a gradient in another dtype than its parameter has a slot of its own.
        self._has_slot = "unsharded_accumulated_grad" in vars(inner)

    @property
    def shard(self) -> nn.Parameter:
        return self._inner.sharded_param

    @property
    def gathered(self) -> nn.Parameter | None:
        """None until the unit is first gathered. Its storage is empty while the unit is sharded."""
        return getattr(self._inner, "_unsharded_param", None)

    def has_gathered_grad(self) -> bool:
        if (gathered := getattr(self._inner, "_unsharded_param", None)) is not None and gathered.grad is not None:
            return True
        return self._has_slot and self._inner.unsharded_accumulated_grad is not None

    def take_gathered_grad(self) -> Tensor | None:
        if (gathered := self.gathered) is None:
            return None
        grad, gathered.grad = gathered.grad, None
        if self._has_slot and (earlier := self._inner.unsharded_accumulated_grad) is not None:
            self._inner.unsharded_accumulated_grad = None
            return earlier if grad is None else earlier.add_(grad)
        return grad

    def put_gathered_grad(self, grad: Tensor) -> None:
        if self._has_slot:
            self._inner.unsharded_accumulated_grad = grad
        else:
            self._inner.unsharded_param.grad_dtype = grad.dtype
            self._inner.unsharded_param.grad = grad


class Unit:
    """A module that ``fully_shard`` was applied to. Only the root may be without parameters of its own."""

    def __init__(self, module: Any, name: str) -> None:
        assert isinstance(module, FSDPModule)
        self.module: Any = module
        self.name = name
        self._state: Any = module._get_fsdp_state()
        self._group: Any = self._state._fsdp_param_group
        self.params = [ShardedParameter(inner) for inner in self._group.fsdp_params] if self._group else []
        self._mesh_info: Any = self._group.mesh_info if self._group else None
        self._timed = False
        _hide_from_compiler_once(self._state, "_pre_backward")
        _hide_from_compiler_once(self._group, "pre_backward", "post_backward")

    @property
    def mesh(self) -> DeviceMesh | None:
        return self._mesh_info.mesh if self._mesh_info else None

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
    def in_backward(self) -> bool:
        """Whether the running backward has entered this unit and not yet left it."""
        return self._group._training_state == TrainingState.PRE_BACKWARD

    @property
    def in_forward(self) -> bool:
        return self._state._training_state == TrainingState.FORWARD

    @property
    def is_idle(self) -> bool:
        return self._state._training_state == TrainingState.IDLE

    def become_root(self) -> None:
        """Initialize the tree and take the root's hooks off its ``forward``: `enter` and `leave` replace them."""
        self._state._lazy_init()
        self._state._pre_forward_hook_handle.remove()
        self._state._post_forward_hook_handle.remove()

    def enter(self) -> None:
        # On an accelerator, torch 2.11 moves the arguments there, and fails if there are none.
        self._state._pre_forward(self.module, (None,), {})

    def leave(self, output: Any) -> Any:
        return self._state._post_forward(self.module, (), output)

    def gather_before_backward_of(self, tensors: list[Tensor]) -> None:
        self._state._register_pre_backward_hook(tensors)

    def reshard(self) -> None:
        """Free the gathered weights, and those of a prefetch that nothing used, which would go stale."""
        if self._group:
            self._group.wait_for_unshard()
            self._group._to_sharded()

    def before_gather(self, callback: Callable[[], None]) -> None:
        def unshard(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._needs_gather:
                callback()
            original(*args, **kwargs)

        if self._group:
            also_around(self._group, "unshard", unshard)

    def around_gather(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Call ``wrapper(work)`` for both halves of each gather: its start, and the copy out of its buffer."""

        def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._needs_gather:
                wrapper(functools.partial(original, *args, **kwargs))

        def finish(original: Callable[[], None]) -> None:
            if self._group._all_gather_result is not None:
                wrapper(original)

        if self._group:
            also_around(self._group, "unshard", start)
            also_around(self._group, "wait_for_unshard", finish)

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

    def before_backward(self, callback: Callable[[], None]) -> None:
        def pre_backward(original: Callable[..., None], *args: Any) -> None:
            callback()
            original(*args)

        also_around(self._group, "pre_backward", pre_backward)

    def join_gather(self) -> None:
        """Take part in an all-gather that another rank needs, and end up as before."""
        group = self._group
        group.wait_for_unshard()
        was_gathered = group.is_unsharded
        group._to_sharded()
        # An idle group gathers on the current stream, behind any kernel that still reads the old copy.
        with group.use_training_state(TrainingState.IDLE):
            type(group).unshard(group)
            group.wait_for_unshard()
        if not was_gathered:
            group._to_sharded()

    def around_reduce(self, wrapper: Callable[[Callable[[], None]], None]) -> None:
        """Call ``wrapper(reduce)`` wherever FSDP2 would reduce this unit's gradients."""
        if self._group:
            around(self._group, "post_backward", lambda original, *_: wrapper(original))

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
            also_around(self._state, "_root_post_backward_final_callback", timed)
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

        also_around(group, "unshard", timed)
        also_around(group, "wait_for_unshard", timed)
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
        group, first = self._group, local(params[0].shard.grad)  # type: ignore[arg-type]
        averaged = first.dtype in (torch.float32, torch.bfloat16) and first.dtype == self.reduce_dtype
        has_hooks = any(param.shard._post_accumulate_grad_hooks for param in params)
        if not (group._is_hsdp and averaged and self.averages and first.device.type == group.device.type) or has_hooks:
            return None
        flat, (*starts, end) = first.new_empty(0).set_(first.untyped_storage()), _starts(params)
        found = [local(param.shard.grad).storage_offset() for param in params]  # type: ignore[arg-type]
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

    def refresh_dtypes(self) -> None:
        """FSDP2 notes the dtypes of the trainable parameters once, so it misses those that thaw later."""
        self._group._init_mp_dtypes()

    def forget_pass(self) -> None:
        """On the root: drop what an unfinished forward or backward left, as ``reset_iter_state`` does from 2.13."""
        if hasattr(self.module, "reset_iter_state"):
            self.module.reset_iter_state()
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


def _hide_from_compiler_once(owner: Any, *names: str) -> None:
    """From 2.13, FSDP2 applies ``torch.compiler.disable`` anew in every call of a hook, for 3% of the host time."""
    if decorator := getattr(_fsdp_common, "_dynamo_disable", None):
        for name in names:
            method: Any = getattr(type(owner), name, None)
            if getattr(method, "__code__", None) is decorator(_no_hook).__code__:
                setattr(owner, name, MethodType(torch.compiler.disable(method.__wrapped__), owner))


def without_profiler_labels() -> AbstractContextManager[None]:
    """FSDP2 labels a dozen stretches of each unit's step for the profiler, and pays for that even when none runs."""
    if torch.autograd._profiler_enabled():
        return nullcontext()
    return temporarily(_fsdp_param_group, "record_function", nullcontext)


def _starts(params: list[ShardedParameter]) -> list[int]:
    """Where each parameter's shard begins in a flat buffer of them all, and then where that ends."""
    return list(itertools.accumulate((p._inner.padded_sharded_param_size.numel() for p in params), initial=0))


def _is_fsdp_hook(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")


def detach_fsdp_hooks(root: nn.Module) -> Callable[[], None]:
    """Let the tree run as a plain module. Returns the function that puts FSDP2's hooks back, in their order."""
    saved = []
    for module in root.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks, module._load_state_dict_post_hooks):
            for key, hook in list(hooks.items()):
                if _is_fsdp_hook(hook):
                    saved.append((hooks, key, hook))
                    hooks[key] = _no_hook

    def restore() -> None:
        for hooks, key, hook in saved:
            hooks[key] = hook

    return restore


def _no_hook(*_: Any) -> None:
    return None


def remove_fsdp(root: nn.Module) -> None:
    """Undo ``fully_shard``, apart from the parameters, which the caller replaces."""
    detach_fsdp_hooks(root)
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.__class__ = plain_class(module)
            _module_state_mapping.pop(module, None)
            for key in (STATE_KEY, REGISTRY_KEY):
                vars(module).pop(key, None)


# Loss scaling


def share_overflow(scaler: GradScaler, combine: Callable[[Tensor], None]) -> None:
    """Make the scaler check local shards, then pass its overflow flag through ``combine``."""

    def unscale(original: Callable[..., Any], optimizer: Optimizer, scale: Tensor, found: Tensor, half: bool) -> Any:
        holders = []
        for group in optimizer.param_groups:
            for grad in (local(param.grad) for param in group["params"] if param.grad is not None):
                holders.append(grad.detach())
                holders[-1].grad = grad
        # For offloaded gradients, the scaler would copy these to the host without waiting, and then read them.
        inputs = (scale.cpu(), found.cpu()) if any(holder.is_cpu for holder in holders) else (scale, found)
        flags = original(SimpleNamespace(param_groups=[{"params": holders}]), *inputs, half)
        # Not their sum: fused kernels skip a step only if the flag is exactly 1.
        found = functools.reduce(torch.maximum, (flag.to(found.device) for flag in flags.values()), found)
        combine(found)
        return {found.device: found}

    around(scaler, "_unscale_grads_", unscale)


def step_with_scaler(scaler: GradScaler, optimizer: Optimizer, **kwargs: Any) -> Any:
    """A fused optimizer would copy the overflow flag to offloaded shards without waiting, and then read it."""

    def flag_to_host(fused: Any, *_: Any) -> None:
        offloaded = any(local(param).is_cpu for group in fused.param_groups for param in group["params"])
        if offloaded and getattr(fused, "found_inf", None) is not None:
            fused.found_inf = fused.found_inf.cpu()

    takes_flag = getattr(optimizer, "_step_supports_amp_scaling", False) and hasattr(
        optimizer, "_optimizer_step_pre_hooks"
    )
    with optimizer.register_step_pre_hook(flag_to_host) if takes_flag else nullcontext():
        return scaler.step(optimizer, **kwargs)


def run_closure(precision: Any, module: nn.Module, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
    """The closure, then the ``on_before_optimizer_step`` hooks and clipping."""
    return precision._wrap_closure(module, optimizer, closure)


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY


# Lightning


def extend_trainer(strategy_class: type, precision_class: type, searching: Any) -> None:
    """Change three decisions of Lightning's for which it has no hook. Other strategies are not affected.

    It builds ``FSDPPrecision``, which has no ``64-true``. Its searches for a checkpoint take an error for an absence
    and an unfinished checkpoint for a finished one, and run before the ranks can agree. And ``ThroughputMonitor``
    takes unknown plugins for float32.
    """
    compute_dtype = throughput_monitor._plugin_to_compute_dtype
    choose_precision = _AcceleratorConnector._check_and_init_precision
    parse_path, start_resume = _CheckpointConnector._parse_ckpt_path, _CheckpointConnector.resume_start
    requeue_path: Any = _CheckpointConnector._hpc_resume_path

    def precision(connector: Any) -> Any:
        if isinstance(connector.strategy, strategy_class) and connector._precision_plugin_flag is None:
            return precision_class(connector._precision_flag)
        return choose_precision(connector)

    def path(connector: Any, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of a path that takes a search, the search itself. It runs once the ranks have connected."""
        by_lightning = functools.partial(parse_path, connector, state_fn, ckpt_path, *args, **kwargs)
        if isinstance(connector.trainer.strategy, strategy_class) and searching.needs_search(
            connector.trainer, ckpt_path
        ):
            return functools.partial(searching.search, connector.trainer, ckpt_path, by_lightning)
        return by_lightning()

    def resume(connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        is_search = isinstance(checkpoint_path, functools.partial)
        start_resume(connector, checkpoint_path() if is_search else checkpoint_path, *args, **kwargs)

    def requeue(connector: Any) -> str | None:
        return None if isinstance(connector.trainer.strategy, strategy_class) else requeue_path.fget(connector)

    def dtype(plugin: Any) -> torch.dtype:
        return plugin.compute_dtype if isinstance(plugin, precision_class) else compute_dtype(plugin)  # type: ignore[attr-defined]

    throughput_monitor._plugin_to_compute_dtype = dtype
    _AcceleratorConnector._check_and_init_precision = precision  # type: ignore[assignment, method-assign]
    _CheckpointConnector._parse_ckpt_path = path  # type: ignore[assignment, method-assign]
    _CheckpointConnector.resume_start = resume  # type: ignore[assignment, method-assign]
    _CheckpointConnector._hpc_resume_path = property(requeue)  # type: ignore[assignment, method-assign]


def instantiate(parser: Any, config: Any) -> Any:
    """jsonargparse 4.49 renamed the method."""
    return (parser.instantiate if hasattr(parser, "instantiate") else parser.instantiate_classes)(config)


def checkpoint_folder(callback: ModelCheckpoint, trainer: Trainer) -> str:
    return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))  # type: ignore[attr-defined]


def replace_linking(callback: ModelCheckpoint, link: Callable[[str, str], None]) -> None:
    around(callback, "_link_checkpoint", lambda _, trainer, target, path: link(target, path))


def mark_step_saved(trainer: Trainer) -> None:
    """After a resume, ``ModelCheckpoint`` would save the same step again, in the middle of the next accumulation."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, ModelCheckpoint) and callback._every_n_train_steps:
            callback._last_global_step_saved = trainer.global_step


def has_been_run_by(module: LightningModule, strategy: object) -> bool:
    trainer = module._trainer
    return trainer is not None and trainer.strategy is strategy and trainer.state.fn is not None


def uploads_checkpoints(logger: object) -> bool:
    return bool(getattr(logger, "_log_model", False))


def replace_signal_handlers(trainer: Trainer, on_sigterm: Callable[[], None], on_requeue: Callable[[], None]) -> None:
    """Lightning's handlers run collectives at whatever point the signal arrives."""
    around(trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: on_sigterm())
    around(trainer._signal_connector, "_slurm_sigusr_handler_fn", lambda *_: on_requeue())


def after_teardown(trainer: Trainer, callback: Callable[[], None]) -> None:
    """The last act of the Trainer's teardown is to put the earlier signal handlers back."""

    def teardown(original: Callable[[], None]) -> None:
        original()
        callback()

    around(trainer._signal_connector, "teardown", teardown)


def mark_sigterm(trainer: Trainer) -> None:
    trainer._signal_connector.received_sigterm = True


def replace_sigterm_broadcast(trainer: Trainer, before_fetch: Callable[[], None]) -> None:
    """Lightning broadcasts a device tensor before each batch and reads it back, which stalls the host."""
    around(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda _: before_fetch())


def around_end_of_batches(loop: Any, wrapper: Callable[..., Any]) -> None:
    """The first thing that an evaluation loop does after a loader's last batch, before it computes any metric."""
    around(loop, "_store_dataloader_outputs" if hasattr(loop, "_store_dataloader_outputs") else "on_run_end", wrapper)


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.lightning_module.automatic_optimization and trainer.fit_loop._should_accumulate()


def epoch_data_is_used_up(trainer: Trainer) -> bool:
    """A stream may end before ``limit_train_batches``, which only the fetcher notices."""
    loop = trainer.fit_loop
    return loop.epoch_loop._num_ready_batches_reached() or getattr(loop._data_fetcher, "done", False)


def validation_follows(trainer: Trainer) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return fetcher is not None and trainer.fit_loop.epoch_loop._should_check_val_fx(fetcher)


def train_loaders(trainer: Trainer) -> list[Any]:
    loader = trainer.fit_loop._combined_loader
    return loader.flattened if loader is not None else []


def samplers(loader: Any) -> list[Any]:
    """A loader's samplers, including one that Lightning has wrapped to split it between ranks."""
    found = [getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)]
    return found + [
        vars(sampler.dataset)["_sampler"] for sampler in found if isinstance(sampler, DistributedSamplerWrapper)
    ]


def around_wrapped_sampler(loader: Any, wrapper: Callable[[Callable[[], None]], None]) -> None:
    """Lightning's wrapper lists the whole order of the sampler inside, anew for every iterator."""
    for sampler in samplers(loader):
        if isinstance(sampler, DistributedSamplerWrapper):
            around(sampler.dataset, "reset", wrapper)


def around_first_iterator(trainer: Trainer, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Enter a context once Lightning has built the training loaders, and leave it once it has started them."""
    loop, entered = trainer.fit_loop, ExitStack()

    def load_states(original: Callable[[], None]) -> None:
        original()
        entered.enter_context(context())

    def set_up(original: Callable[[], None]) -> None:
        with entered:
            original()

    around(loop, "_load_combined_loader_states", load_states)
    around(loop, "setup_data", set_up)


def with_train_loaders(trainer: Trainer, loaders: list[Any]) -> AbstractContextManager[None]:
    return temporarily(trainer.fit_loop._combined_loader, "_flattened", loaders)


def iterator_has_ended(state: Any) -> bool | None:
    """What the state of torchdata's loader says, or None for any other."""
    return state.get("_iterator_finished") if isinstance(state, dict) else None


def loaders_made_in(trainer: Trainer) -> float:
    """The epoch from which ``reload_dataloaders_every_n_epochs`` counts."""
    return trainer.fit_loop._last_train_dl_reload_epoch


def set_loaders_made_in(trainer: Trainer, epoch: float) -> None:
    trainer.fit_loop._last_train_dl_reload_epoch = epoch


def reads_ahead(trainer: Trainer) -> bool:
    """Lightning fetches one batch early from a loader without a length, to know which batch is the last."""
    return bool(getattr(trainer.fit_loop._data_fetcher, "batches", None))


def validation_loaders(trainer: Trainer) -> list[Any]:
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating = True
    loop.setup_data()
    trainer.training = True
    return loop._combined_loader.flattened if loop._combined_loader is not None else []
