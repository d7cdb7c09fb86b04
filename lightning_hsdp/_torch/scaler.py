"""A loss scaler for sharded gradients."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.names import require
from lightning_hsdp._torch.optim import add_step_pre_hook
from lightning_hsdp.support.patches import Patches


class ShardedScaler(GradScaler):
    """Checks the local shards, and agrees on an overflow with the other ranks."""

    share_overflow: Callable[[Tensor], None]

    @classmethod
    def adopt(cls, scaler: GradScaler, share_overflow: Callable[[Tensor], None], patches: Patches) -> None:
        """Change the scaler's class in place, since the user may hold on to it."""
        require("`precision='16-mixed'`")
        patches.undo_with("GradScaler.__class__", setattr, scaler, "__class__", type(scaler))
        scaler.__class__ = type(cls.__name__, (cls, type(scaler)), {"share_overflow": staticmethod(share_overflow)})

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        # Torch's method reads `param.grad`, so each local shard of a gradient gets a tensor whose gradient it is.
        local_params = []
        for group in optimizer.param_groups:
            for grad in (local(param.grad) for param in group["params"] if param.grad is not None):
                local_params.append(grad.detach())
                local_params[-1].grad = grad
        # For offloaded gradients, the scaler would copy these to the host without waiting, and then read them.
        is_offloaded = any(each.is_cpu for each in local_params)
        scale = inv_scale.cpu() if is_offloaded else inv_scale
        found = found_inf.cpu() if is_offloaded else found_inf
        local_optimizer: Any = SimpleNamespace(param_groups=[{"params": local_params}])
        flags = super()._unscale_grads_(local_optimizer, scale, found, allow_fp16).values()
        # Not their sum: fused kernels skip a step only if the flag is exactly 1.
        found = functools.reduce(torch.maximum, (flag.to(found_inf.device) for flag in flags), found_inf)
        self.share_overflow(found)
        return {found.device: found}

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """A fused optimizer would copy the overflow flag to offloaded shards without waiting, and then read it."""

        def flag_to_host(fused: Any, *_: object) -> None:
            offloaded = any(local(param).is_cpu for group in fused.param_groups for param in group["params"])
            if offloaded and getattr(fused, "found_inf", None) is not None:
                fused.found_inf = fused.found_inf.cpu()

        is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        has_hooks = hasattr(optimizer, "_optimizer_step_pre_hooks")
        with Patches() as patches:
            if is_fused and has_hooks:
                add_step_pre_hook(optimizer, flag_to_host, patches)
            return super().step(optimizer, *args, **kwargs)


def is_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    return scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY
