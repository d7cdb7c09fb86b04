"""A gathered weight that only its layer sees, because it is a slice or is rounded for autocast."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_hsdp._torch.autograd import in_transform


@dataclass(eq=False, kw_only=True)
class LayerCopy:
    """A gathered copy that only its layer's ``forward`` sees."""

    # Set once the model is sharded: the parameter's shard, and its gathered copy while the unit is gathered.
    shard: Tensor | None = None
    gathered: Tensor | None = None
    # The dtype of the autocast that would round the weight in the same way, if the copy is only fit for that.
    rounded_for: torch.dtype | None = None

    def gathered_for(self, param: Tensor) -> Tensor | None:
        """The copy to use for the module's ``param``. There is none outside the unit's forward, or under ``functional_call``."""
        gathered = self.gathered
        if param is not self.shard or gathered is None or hasattr(type(gathered), "IS_PROXY"):
            return None
        if not torch.compiler.is_compiling() and gathered.requires_grad != param.requires_grad:
            gathered.requires_grad_(param.requires_grad)
        return gathered

    def is_too_coarse(self, gathered: Tensor) -> bool:
        """Whether the layer runs with autocast turned off, or set to another dtype, or may be split into other operators."""
        if self.rounded_for is None:
            return False
        if not torch.compiler.is_compiling() and in_transform():
            return True
        device = gathered.device.type
        return not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) != self.rounded_for
