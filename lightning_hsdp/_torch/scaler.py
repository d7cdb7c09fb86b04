"""A loss scaler for sharded gradients."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.names import require
from lightning_hsdp.support.patches import Patches


class ShardedScaler(GradScaler):
    """Checks this rank's parts, and agrees on an overflow with the other ranks."""

    share_overflow: Callable[[Tensor], None]

    @classmethod
    def adopt(cls, scaler: GradScaler, share_overflow: Callable[[Tensor], None], patches: Patches) -> None:
        """Change the scaler's class in place, since the user may hold on to it."""
        require("`precision='16-mixed'`")
        patches.undo_with("GradScaler.__class__", setattr, scaler, "__class__", type(scaler))
        scaler.__class__ = type(cls.__name__, (cls, type(scaler)), {"share_overflow": staticmethod(share_overflow)})

    def _unscale_grads_(self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool) -> Any:
        holders = []
        for group in optimizer.param_groups:
            for grad in (local(param.grad) for param in group["params"] if param.grad is not None):
                holders.append(grad.detach())
                holders[-1].grad = grad
        # For offloaded gradients, the scaler would copy these to the host without waiting, and then read them.
        scale, found = (inv_scale.cpu(), found_inf.cpu()) if any(h.is_cpu for h in holders) else (inv_scale, found_inf)
        stand_in: Any = SimpleNamespace(param_groups=[{"params": holders}])
        flags = super()._unscale_grads_(stand_in, scale, found, allow_fp16).values()
        # Not their sum: fused kernels skip a step only if the flag is exactly 1.
        found = functools.reduce(torch.maximum, (flag.to(found_inf.device) for flag in flags), found_inf)
        self.share_overflow(found)
        return {found.device: found}

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """A fused optimizer would copy the overflow flag to offloaded shards without waiting, and then read it."""

        def flag_to_host(fused: Any, *_: Any) -> None:
            offloaded = any(local(param).is_cpu for group in fused.param_groups for param in group["params"])
            if offloaded and getattr(fused, "found_inf", None) is not None:
                fused.found_inf = fused.found_inf.cpu()

        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        has_hooks = hasattr(optimizer, "_optimizer_step_pre_hooks")
        with optimizer.register_step_pre_hook(flag_to_host) if is_fused and has_hooks else nullcontext():
            return super().step(optimizer, *args, **kwargs)


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY
