"""Each rank's own buffers, where the next step will use them. The checkpoint proper has rank 0's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hsdp.checkpoint.format.layout import SECTION
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.unsharding import FormerModel
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.weights.slots import plain_name


def _by_name(module: nn.Module) -> dict[str, Tensor]:
    named = ((plain_name(name), buffer) for name, buffer in module.named_buffers())
    return {name: buffer for name, buffer in named if type(buffer) is Tensor and buffer.layout == torch.strided}


def add_own(checkpoint: dict[str, Any], models: Mapping[str, ShardedModel | FormerModel], world: HostGroup) -> None:
    for prefix, model in models.items():
        if model.keeps_own_buffers:
            saved = {
                k: buffer for k, buffer in _by_name(model.module).items() if prefix + k in checkpoint["state_dict"]
            }
            mine = {name: fingerprint(buffer) for name, buffer in saved.items()}
            first = world.first(mine)
            own = {name: [buffer, first.get(name)] for name, buffer in saved.items() if mine[name] != first.get(name)}
            checkpoint[SECTION]["own"][f"{prefix}buffers"] = own


def load_own(own: dict[str, Any] | None, models: Mapping[str, ShardedModel]) -> None:
    """``own`` is None on another mesh. A buffer that no longer has rank 0's value was edited by a hook, and stays so."""
    for prefix, model in models.items():
        if own is not None and (saved := own.get(f"{prefix}buffers")) is not None:
            model.buffers.is_due = False
            for name, buffer in _by_name(model.module).items():
                value, first = saved.get(name, (None, None))
                if value is not None and value.shape == buffer.shape and fingerprint(buffer) == first:
                    buffer.copy_(value)
