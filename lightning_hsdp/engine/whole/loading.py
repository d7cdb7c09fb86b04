"""``load_state_dict`` on a sharded module."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.modules import own_buffers, own_parameters
from lightning_hsdp.engine.gathering import Mode, ShardGroup
from lightning_hsdp.engine.whole.sources import source_of
from lightning_hsdp.mesh.flat import is_packed
from lightning_hsdp.mesh.placement import conform


def accept_any_layout(module: nn.Module, group: ShardGroup) -> RemovableHandle:
    """Let it take whole tensors, and shards for tensors that are whole here."""
    return module.register_load_state_dict_pre_hook(functools.partial(_before_load, group))


def _before_load(
    group: ShardGroup, module: nn.Module, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: Any
) -> None:
    for name, own in (*own_parameters(module).items(), *own_buffers(module).items()):
        if isinstance(own, DTensor):
            options["assign_to_params_buffers"] = False  # Units and optimizers would go on with the old shards.
        value = state.get(key := prefix + name)
        if own is None or not isinstance(value, Tensor) or value.shape != own.shape:
            continue
        if isinstance(own, DTensor) and group.mode is not Mode.IN_STEP:
            source = source_of(value) if isinstance(value, DTensor) else None
            what = f"the shards that it copied after step {source.step}" if source and source.is_snapshot else "values"
            group.write(source.number if source else 0, f"loads {what} into `{key}`")
            if not (isinstance(value, DTensor) or is_packed(value)):
                continue  # The ranks compare plain values as they copy them.
        state[key] = conform(value, own)
