"""Lets ``load_state_dict`` on a sharded module take full tensors as well as shards."""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.modules import own_buffers, own_parameters
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator, Mode
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.mesh.flat import is_packed
from lightning_hsdp.mesh.placement import conform


def accept_any_layout(module: nn.Module, coordinator: GatherCoordinator) -> RemovableHandle:
    """Let the module load full tensors into shards, and shards into tensors that are not sharded here."""
    return module.register_load_state_dict_pre_hook(functools.partial(_before_load, coordinator))


def _before_load(
    coordinator: GatherCoordinator,
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    options: dict[str, Any],
    *_: object,
) -> None:
    """Replace each entry of ``state`` by one that is sharded as the module's own tensor is."""
    for name, own in (*own_parameters(module).items(), *own_buffers(module).items()):
        if isinstance(own, DTensor):
            options["assign_to_params_buffers"] = False  # Units and optimizers would go on with the old shards.
        key = prefix + name
        value = state.get(key)
        if own is None or not isinstance(value, Tensor) or value.shape != own.shape:
            continue
        if isinstance(own, DTensor) and coordinator.mode is not Mode.SPMD:
            record = record_of(value) if isinstance(value, DTensor) else None
            what = f"the shards that it copied after step {record.step}" if record and record.is_snapshot else "values"
            coordinator.request_write(record.number if record else 0, f"loads {what} into `{key}`")
            if not (isinstance(value, DTensor) or is_packed(value)):
                continue  # The ranks compare plain values as they copy them.
        state[key] = conform(value, own)
