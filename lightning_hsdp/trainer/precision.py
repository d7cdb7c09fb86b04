"""The Trainer's precision plugin."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from typing_extensions import override

from lightning_hsdp.base_strategy import BasePrecision, PrecisionPlugin
from lightning_hsdp.support.libraries import is_original
from lightning_hsdp.trainer import internals


class HSDPPrecision(BasePrecision, Precision):
    """The strategy's precision plugin. ``Trainer(precision=...)`` makes one; build your own to pass a scaler.

    Args:
        precision: "32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed" or "16-true".
        scaler: The ``GradScaler`` for "16-mixed". Defaults to torch's, with its default settings.
    """

    _REPLACEABLE = (Precision, FSDPPrecision, MixedPrecision, HalfPrecision, DoublePrecision)

    @staticmethod
    @override
    def _scaler_of(plugin: PrecisionPlugin) -> GradScaler | None:
        """``FSDPPrecision`` makes its own scaler, which is for FSDP1 on CUDA."""
        return plugin.scaler if isinstance(plugin, MixedPrecision) else None

    @override
    def pre_backward(self, tensor: Tensor, module: LightningModule) -> Tensor:  # type: ignore[override]
        """Scale the loss under "16-mixed", and run the ``on_before_backward`` hooks."""
        return super().pre_backward(self.scale(tensor), module)

    @override
    def optimizer_step(  # type: ignore[override]
        self, optimizer: Optimizer, model: nn.Module, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        """Step the optimizer. The closure already ends with Lightning's hooks and clipping."""
        return self.update(optimizer, closure, **kwargs)

    def has_backward_hook(self, model: LightningModule) -> bool:
        """Whether code of the user's may run in place of the plain backward."""
        return not (
            is_original(self.backward, Precision.__module__) and is_original(model.backward, LightningModule.__module__)
        )

    def has_hooks_before_clipping(self, model: LightningModule) -> bool:
        """Whether code of the user's may read or change gradients between backward and clipping."""
        callbacks = internals.callbacks(model.trainer)
        hooks = model.clip_gradients, model.configure_gradient_clipping
        are_original = (
            all(is_original(hook, LightningModule.__module__) for hook in hooks)
            and is_original(model.on_before_optimizer_step, ModelHooks.__module__)
            and all(is_original(each.on_before_optimizer_step, Callback.__module__) for each in callbacks)
        )
        return not are_original or type(self) is not HSDPPrecision

    @override
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Store the scaler's state under the name that DDP looks for."""
        if self.scaler:
            checkpoint["MixedPrecision"] = checkpoint.pop(type(self).__qualname__)

    @override
    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the scaler from a checkpoint of this strategy, of DDP or of ``FSDPStrategy``."""
        if self.scaler and (state := checkpoint.get("MixedPrecision") or checkpoint.get("FSDPPrecision")):
            self.scaler.load_state_dict(state)
