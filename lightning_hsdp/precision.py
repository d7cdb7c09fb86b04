"""Dtypes, loss scaling and gradient clipping on shards."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.utilities import rank_zero_warn
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hsdp import _compat
from lightning_hsdp._compat import local
from lightning_hsdp.attributes import temporarily
from lightning_hsdp.mesh import Topology
from lightning_hsdp.options import Dtypes
from lightning_hsdp.sharding.slots import listed

HALF = (torch.bfloat16, torch.float16)
_STORED = {"32-true": None, "64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
_MIXED = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class _Measured(NamedTuple):
    """A gradient's norm, and this rank's parts of the gradient."""

    norm: Tensor
    parts: list[list[Tensor]]


class HSDPPrecision(Precision):
    """The strategy's precision plugin. ``Trainer(precision=...)`` makes one; build your own to pass a scaler."""

    topology: Topology

    def __init__(self, precision: str = "32-true", scaler: GradScaler | None = None) -> None:
        if precision not in _STORED | _MIXED:
            raise ValueError(f"`precision` must be one of {', '.join(_STORED | _MIXED)}, but is {precision!r}.")
        if scaler is not None and precision != "16-mixed":
            raise ValueError(f"`scaler` needs `precision='16-mixed'`, but the precision is {precision!r}.")
        self.precision = precision  # type: ignore[assignment]
        self.scaler = scaler
        self.stored_dtype = _STORED.get(precision)
        mixed = _MIXED.get(precision)
        self.dtypes = Dtypes(mixed, torch.float32) if mixed else Dtypes(reduce=self.stored_dtype)
        self.grad_norm: Tensor | None = None
        self.replicas_differ = False
        # Called between the last hook and the moment when the optimizer starts to change weights.
        self.before_update: Callable[[], None] = _nothing
        self._device_type = "cpu"
        # Manual clipping comes before the step, and the norm from before it clipped is the one to keep.
        self._clipped: Optimizer | None = None
        # What was just measured, while no code of the user's can have changed the gradients since.
        self._fresh: _Measured | None = None

    @classmethod
    def replacing(cls, plugin: Precision) -> "HSDPPrecision":
        if isinstance(plugin, HSDPPrecision):
            return plugin
        if type(plugin) not in (Precision, FSDPPrecision, MixedPrecision, HalfPrecision, DoublePrecision):
            raise TypeError(
                f"The precision plugin must be one of Lightning's plain ones or derive from `HSDPPrecision`, but is a {type(plugin).__name__}."
            )
        # `FSDPPrecision` makes its own scaler, for FSDP1 on CUDA.
        return cls(plugin.precision, plugin.scaler if isinstance(plugin, MixedPrecision) else None)

    def attach(self, topology: Topology, dtypes: Dtypes | None) -> None:
        self.topology, self._device_type = topology, topology.device.type
        self.dtypes = dtypes or self.dtypes
        if self.precision == "16-mixed":
            self.scaler = self.scaler or GradScaler(self._device_type)
            _compat.share_overflow(self.scaler, lambda found: dist.all_reduce(found, dist.ReduceOp.MAX))

    @override
    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self.stored_dtype is None and self.compute_dtype in HALF:
            _warn_of_half_master_weights(model, optimizers)
        return super().connect(model, optimizers, lr_schedulers)

    @override
    def tensor_init_context(self) -> AbstractContextManager[None]:
        return _compat.default_dtype(self.stored_dtype) if self.stored_dtype else nullcontext()

    @override
    def module_init_context(self) -> AbstractContextManager[None]:
        return self.tensor_init_context()

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of a forward's matrix products."""
        dtype = self.dtypes.param if self.dtypes.param in HALF else _MIXED.get(self.precision)
        return dtype or self.dtypes.param or self.stored_dtype or torch.float32

    @override
    def forward_context(self) -> AbstractContextManager[Any]:
        if (dtype := self.compute_dtype) not in HALF or dtype == self.stored_dtype:
            return self.tensor_init_context()
        # The cache would keep casts of weights that FSDP2 has since freed or the optimizer has changed.
        return torch.autocast(self._device_type, dtype, cache_enabled=False)

    @override
    def convert_input(self, data: Any) -> Any:
        if self.stored_dtype is None:
            return data
        return apply_to_collection(data, Tensor, lambda t: t.to(self.stored_dtype) if t.is_floating_point() else t)

    @override
    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(self.scaler.scale(tensor) if self.scaler else tensor, module)

    def loss_scale(self) -> Tensor | None:
        """As a device tensor: ``get_scale`` would make the host wait."""
        return self.scaler.scale(torch.ones((), device=self.topology.device)) if self.scaler else None

    @override
    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        def measured_closure() -> Any:
            result = closure()
            # Also for fused optimizers, which could unscale by themselves, so that hooks and clipping see true values.
            if self.scaler and not _compat.is_unscaled(self.scaler, optimizer):
                self.scaler.unscale_(optimizer)
            if optimizer is not self._clipped:
                measured = self._measure(optimizer)
                self._fresh = None if self._has_hooks_before_clipping(model) else measured
            return result

        def up_to_update() -> Any:
            with temporarily(self, "_fresh", None):
                result = _compat.run_closure(self, model, optimizer, measured_closure)
            self.before_update()
            return result

        result: Any
        if self.scaler is None:
            result = optimizer.step(closure=up_to_update, **kwargs)
        else:
            self.loss_scale()  # Starts a scaler that has not seen a loss yet.
            up_to_update()
            result = _compat.step_with_scaler(self.scaler, optimizer, **kwargs)
            self.scaler.update()
        self._clipped = None
        return result

    def _has_hooks_before_clipping(self, model: LightningModule) -> bool:
        hooks = [
            (model.clip_gradients, LightningModule.clip_gradients),
            (model.configure_gradient_clipping, LightningModule.configure_gradient_clipping),
            (model.on_before_optimizer_step, LightningModule.on_before_optimizer_step),
            *((each.on_before_optimizer_step, Callback.on_before_optimizer_step) for each in model.trainer.callbacks),  # type: ignore[attr-defined]
        ]
        overridden = any(getattr(hook, "__func__", None) is not default for hook, default in hooks)
        return overridden or type(self) is not HSDPPrecision

    @override
    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: int | float) -> None:
        self._clipped = optimizer = getattr(optimizer, "optimizer", optimizer)
        norm, parts = self._fresh or self._measure(optimizer)
        factor = (clip_val / (norm + 1e-6)).clamp(max=1.0)
        for grads in parts:
            _compat.foreach_mul(grads, factor.to(grads[0].device))

    @override
    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: int | float) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)
        scale = self._pending_scale(optimizer)
        for grad in map(local, _grads(optimizer)):
            if scale is None:
                grad.clamp_(-clip_val, clip_val)
            else:  # An overflow must stay one, or the scaler would not see it.
                bound = clip_val * scale.to(grad.device)
                grad.copy_(torch.where(grad.isfinite(), grad.clamp(-bound, bound), grad))

    def _pending_scale(self, optimizer: Optimizer) -> Tensor | None:
        return self.loss_scale() if self.scaler and not _compat.is_unscaled(self.scaler, optimizer) else None

    def _measure(self, optimizer: Optimizer) -> _Measured:
        """The norm of this replica's whole gradient. Replicas hold the same one, so only the shard axis is summed."""
        (shards, whole), device = _by_kind(_grads(optimizer)), self.topology.device
        squares = _sum_of_squares(shards, device)
        if self.topology.shards > 1:
            dist.all_reduce(squares, group=self.topology.shard_group)
        if whole:
            squares += _sum_of_squares(whole, device)
        norm = squares.sqrt().to(torch.float64 if self.stored_dtype == torch.float64 else torch.float32)
        if (scale := self._pending_scale(optimizer)) is not None:
            norm /= scale
        self.grad_norm = norm
        if self.replicas_differ:
            self.grad_norm = norm / self.topology.replicas
            dist.all_reduce(self.grad_norm, group=self.topology.replicate_group)
        return _Measured(norm, shards + whole)

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler:  # Under the name that DDP looks for.
            checkpoint["MixedPrecision"] = checkpoint.pop(type(self).__qualname__)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler and (state := checkpoint.get("MixedPrecision") or checkpoint.get("FSDPPrecision")):
            self.scaler.load_state_dict(state)


def _warn_of_half_master_weights(model: nn.Module, optimizers: list[Optimizer]) -> None:
    stepped = {id(param) for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]}
    half = {name: p for name, p in model.named_parameters() if p.dtype in HALF and p.requires_grad and id(p) in stepped}
    if half:
        rank_zero_warn(
            f"Mixed precision is meant to update float32 weights, but these are trained in {next(iter(half.values())).dtype}, where small updates are rounded away: {listed(list(half), 3)}."
            " Build the model with `dtype=torch.float32`, since transformers otherwise takes the dtype of its config."
        )


def _nothing() -> None:
    pass


def _grads(optimizer: Optimizer) -> list[Tensor]:
    return [grad for group in optimizer.param_groups for param in group["params"] if (grad := param.grad) is not None]


def _by_kind(grads: list[Tensor]) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
    """Parts of sharded gradients, and whole gradients, in lists that foreach kernels take on their fast path."""
    shards: dict[Any, list[Tensor]] = {}
    whole: dict[Any, list[Tensor]] = {}
    for grad in grads:
        if (part := local(grad)).numel():
            (whole if part is grad else shards).setdefault((part.is_cpu, part.dtype), []).append(part)
    return list(shards.values()), list(whole.values())


def _sum_of_squares(kinds: list[list[Tensor]], device: torch.device) -> Tensor:
    total = torch.zeros((), dtype=torch.float64, device=device)
    for parts in kinds:
        norms = _compat.foreach_norm(parts, 2, torch.promote_types(parts[0].dtype, torch.float32))
        total += torch.stack(norms).double().square().sum().to(device, non_blocking=True)
    return total
