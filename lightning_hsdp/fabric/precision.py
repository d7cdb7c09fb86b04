"""Fabric's precision plugin."""

from typing import Any

import torch
from lightning.fabric.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from torch import nn
from torch.amp import GradScaler
from typing_extensions import override

from lightning_hsdp.base_strategy import BasePrecision, PrecisionPlugin
from lightning_hsdp.engine.precision import cast_floats


class HSDPPrecision(BasePrecision, Precision):
    """The strategy's precision plugin. ``Fabric(precision=...)`` makes one; build your own to pass a scaler.

    Args:
        precision: "32-true", "64-true", "bf16-mixed", "bf16-true", "16-mixed" or "16-true".
        scaler: The ``GradScaler`` for "16-mixed". Defaults to torch's, with its default settings.
    """

    # The module that `fabric.setup` is about to move to the device, which sharding does a unit at a time instead.
    setting_up: nn.Module | None = None

    _REPLACEABLE = (Precision, FSDPPrecision, MixedPrecision, HalfPrecision, DoublePrecision)

    @staticmethod
    @override
    def _scaler_of(plugin: PrecisionPlugin) -> GradScaler | None:
        """Fabric makes a scaler for CUDA whatever the accelerator is."""
        if isinstance(plugin, MixedPrecision) and (plugin.device != "cuda" or torch.cuda.is_available()):
            return plugin.scaler
        return None

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        """Leave the module as it is, since sharding converts it a unit at a time."""
        self.setting_up = module
        return module

    @override
    def convert_input(self, data: Any) -> Any:
        """As under Fabric's DDP, and unlike under the Trainer, mixed precision casts a model's inputs too."""
        return cast_floats(data, self.dtypes.stored or self.dtypes.autocast)

    @override
    def convert_output(self, data: Any) -> Any:
        """Cast a model's outputs back to the default dtype."""
        return cast_floats(data, None if self.dtypes.compute == torch.float32 else torch.get_default_dtype())

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        """Step the optimizer, through the scaler if there is one."""
        return self.update(optimizer, **kwargs)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scaler, if there is one."""
        if self.scaler and state_dict:
            self.scaler.load_state_dict(state_dict)
