"""Fabric's precision plugin."""

from typing import Any

import torch
from lightning.fabric.plugins import DoublePrecision, FSDPPrecision, HalfPrecision, MixedPrecision, Precision
from torch import nn
from typing_extensions import override

from lightning_hsdp.engine.precision import ShardedPrecision, cast_floats


class HSDPPrecision(ShardedPrecision, Precision):
    """The strategy's precision plugin. ``Fabric(precision=...)`` makes one; build your own to pass a scaler."""

    # The module that `fabric.setup` is about to move to the device, which sharding does a unit at a time instead.
    setting_up: nn.Module | None = None

    @classmethod
    def replacing(cls, plugin: Precision) -> "HSDPPrecision":
        if isinstance(plugin, HSDPPrecision):
            return plugin
        if type(plugin) not in (Precision, FSDPPrecision, MixedPrecision, HalfPrecision, DoublePrecision):
            raise TypeError(
                f"The precision plugin must be one of Fabric's plain ones or derive from `lightning_hsdp.fabric.HSDPPrecision`, but is {plugin!r}."
            )
        # Fabric makes a scaler for CUDA whatever the accelerator is.
        has_scaler = isinstance(plugin, MixedPrecision) and (plugin.device != "cuda" or torch.cuda.is_available())
        return cls(plugin.precision, plugin.scaler if has_scaler else None)  # type: ignore[attr-defined]

    @override
    def convert_module(self, module: nn.Module) -> nn.Module:
        self.setting_up = module
        return module

    @override
    def convert_input(self, data: Any) -> Any:
        """As under Fabric's DDP, and unlike under the Trainer, mixed precision casts a model's inputs too."""
        return cast_floats(data, self.dtypes.stored or self.dtypes.autocast)

    @override
    def convert_output(self, data: Any) -> Any:
        return cast_floats(data, None if self.dtypes.compute == torch.float32 else torch.get_default_dtype())

    @override
    def optimizer_step(self, optimizer: Any, **kwargs: Any) -> Any:
        return self.update(optimizer, **kwargs)

    @override
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.scaler and state_dict:
            self.scaler.load_state_dict(state_dict)
