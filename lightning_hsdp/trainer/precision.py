"""The Trainer's precision plugin."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from torch import Tensor
from typing_extensions import override

from lightning_hsdp.engine.precision import ShardedPrecision


class HSDPPrecision(ShardedPrecision, Precision):
    """The strategy's precision plugin. ``Trainer(precision=...)`` makes one; build your own to pass a scaler."""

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

    @override
    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        return super().pre_backward(self.scale(tensor), module)

    @override
    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:  # type: ignore[override]
        """The closure already ends with Lightning's hooks and clipping."""
        return self.update(optimizer, closure, **kwargs)

    def has_backward_hook(self, model: LightningModule) -> bool:
        is_overridden = getattr(model.backward, "__func__", None) is not LightningModule.backward
        return is_overridden or type(self) is not HSDPPrecision

    def has_hooks_before_clipping(self, model: LightningModule) -> bool:
        hooks = [
            (model.clip_gradients, LightningModule.clip_gradients),
            (model.configure_gradient_clipping, LightningModule.configure_gradient_clipping),
            (model.on_before_optimizer_step, LightningModule.on_before_optimizer_step),
            *((each.on_before_optimizer_step, Callback.on_before_optimizer_step) for each in model.trainer.callbacks),  # type: ignore[attr-defined]
        ]
        overridden = any(getattr(hook, "__func__", None) is not default for hook, default in hooks)
        return overridden or type(self) is not HSDPPrecision

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler:  # Under the name that DDP looks for.
            checkpoint["MixedPrecision"] = checkpoint.pop(type(self).__qualname__)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.scaler and (state := checkpoint.get("MixedPrecision") or checkpoint.get("FSDPPrecision")):
            self.scaler.load_state_dict(state)
