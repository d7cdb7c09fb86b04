"""Dtypes, loss scaling and gradient clipping on shards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.scaler import ShardedScaler, is_unscaled
from lightning_hsdp._torch.tensors import foreach_mul
from lightning_hsdp.config.options import HALF, Dtypes, dtypes_for
from lightning_hsdp.engine.norm import Norm, gradient_norm
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.optim.state import gradients
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import RIGHT_IMPORTS
from lightning_hsdp.support.patches import Patches, temporarily

T = TypeVar("T")


class ShardedPrecision:
    """The part of a precision plugin that needs no Lightning. Each adapter's ``HSDPPrecision`` adds its base class."""

    _link: Link

    def __init__(self, precision: str = "32-true", scaler: GradScaler | None = None) -> None:
        self.dtypes = dtypes_for(precision)
        if scaler is not None and precision != "16-mixed":
            raise ValueError(f"`scaler` needs `precision='16-mixed'`, but the precision is {precision!r}.")
        self.precision: Any = precision
        self.scaler = scaler
        self.grad_norm: Tensor | None = None
        self._device = torch.device("cpu")
        # By id: optimizers that were clipped before their step. The norm from before that is the one to keep.
        self._clipped: set[int] = set()
        # What was just measured, while no code of the user's can have changed the gradients since.
        self._fresh: Norm | None = None

    def __repr__(self) -> str:
        """Lightning shows this when it is given the plugin of another of its packages."""
        return f"<{type(self).__module__}.{type(self).__name__}({self.precision!r}). {RIGHT_IMPORTS}>"

    def __getstate__(self) -> dict[str, object]:
        """A copy is attached to no job."""
        return {name: value for name, value in vars(self).items() if name not in ("_link", "_coordinator")} | {
            "_fresh": None
        }

    def attach(
        self, link: Link, coordinator: GatherCoordinator, mixed_precision: Dtypes | None, patches: Patches
    ) -> None:
        self._link = link
        self._coordinator = coordinator
        self._device = link.topology.device
        self.dtypes = dtypes_for(self.precision, mixed_precision)
        if self.precision == "16-mixed":
            self.scaler = self.scaler or GradScaler(self._device.type)
            ShardedScaler.adopt(self.scaler, link.share_overflow, patches)

    @contextmanager
    def tensor_init_context(self) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.dtypes.stored or before)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    def module_init_context(self) -> AbstractContextManager[None]:
        return self.tensor_init_context()

    def forward_context(self) -> AbstractContextManager[object]:
        if (dtype := self.dtypes.compute) not in HALF or dtype == self.dtypes.stored:
            return self.tensor_init_context()
        # The cache would keep casts of weights that FSDP2 has since freed or the optimizer has changed.
        return torch.autocast(self._device.type, dtype, cache_enabled=False)

    def convert_input(self, data: T) -> T:
        return cast_floats(data, self.dtypes.stored)

    def scale(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scaler else loss

    def loss_scale(self) -> Tensor | None:
        """As a device tensor: ``get_scale`` would make the host wait."""
        return self.scaler.scale(torch.ones((), device=self._device)) if self.scaler else None

    def _pending_scale(self, optimizer: Optimizer) -> Tensor | None:
        return self.loss_scale() if self.scaler and not is_unscaled(self.scaler, optimizer) else None

    def unscale_gradients(self, optimizer: Optimizer) -> None:
        """Also for fused optimizers, which could unscale by themselves, so that hooks and clipping see true values."""
        if self.scaler and self._pending_scale(optimizer) is not None:
            self.scaler.unscale_(optimizer)

    def measure(self, optimizer: Optimizer, order: float = 2.0) -> Norm:
        norm = gradient_norm(optimizer, self._link.topology, order)
        if (scale := self._pending_scale(optimizer)) is not None:
            norm.value.div_(scale)
        if not self._link.local_sgd or self._link.async_rounds:
            self.grad_norm = norm.value
        elif not self._link.repeats_closure:
            self.grad_norm = norm.value.clone()
            self._link.average_over_replicas([self.grad_norm])
        return norm

    def measure_and_clip(self, optimizer: Optimizer, clip: Callable[[], object], may_edit: bool) -> None:
        """``clip`` takes the norm that was just measured, unless it ``may_edit`` the gradients first."""
        norm = None if id(optimizer) in self._clipped else self.measure(optimizer)
        with temporarily(self, "_fresh", None if may_edit else norm):
            clip()
        self._clipped.discard(id(optimizer))

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float, order: float = 2.0) -> Any:
        optimizer = getattr(optimizer, "optimizer", optimizer)
        self._clipped.add(id(optimizer))
        if self._fresh is None:
            self._coordinator.serve_until_all_arrive()
        norm = self._fresh or self.measure(optimizer, order)
        factor = (clip_val / (norm.value + 1e-6)).clamp(max=1.0)
        for grads in norm.parts:
            foreach_mul(grads, factor.to(grads[0].device))
        return norm.value

    def clip_grad_by_value(self, optimizer: Optimizer, clip_val: float) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)
        scale = self._pending_scale(optimizer)
        self._coordinator.serve_until_all_arrive()
        for grad in map(local, gradients(optimizer)):
            if scale is None:
                grad.clamp_(-clip_val, clip_val)
            else:  # An overflow must stay one, or the scaler would not see it.
                bound = clip_val * scale.to(grad.device)
                grad.copy_(torch.where(grad.isfinite(), grad.clamp(-bound, bound), grad))

    def update(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """The optimizer's own step, which a scaler skips after an overflow."""
        if self.scaler is None:
            return optimizer.step(closure=closure, **kwargs) if closure else optimizer.step(**kwargs)
        if closure is not None:
            closure()
        result = self.scaler.step(optimizer, **kwargs)
        self.scaler.update()
        return result

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}


def cast_floats(data: T, dtype: torch.dtype | None) -> T:
    return apply_to_collection(data, Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t) if dtype else data
