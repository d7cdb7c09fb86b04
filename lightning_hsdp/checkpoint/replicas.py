"""The state of a ``replica_sync`` mode in a checkpoint, and under DiLoCo that of the replicas after the first."""

from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._compat import local
from lightning_hsdp.checkpoint.layout import SECTION, Path, key_of, rewrite
from lightning_hsdp.checkpoint.optimizers import parameters
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.sharding.slots import plain_name
from lightning_hsdp.tensors import with_part

# What a replica has of its own in any case. The other tensors of a checkpoint come from callbacks and hooks.
_CORE = ("state_dict", "optimizer_states")


def _others(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key not in (*_CORE, SECTION, "loops")}


def add_state(section: dict[str, Any], checkpoint: dict[str, Any], model: ShardedModel) -> None:
    if model.sync is not None:
        section["replica_sync"] = {"kind": model.sync.saved_as, **model.sync.shared_state()}
        section["own"]["replica_sync"] = model.sync.own_state()
    if model.replicas_differ and model.topology.mesh.get_local_rank(0) > 0:
        others: dict[str, Tensor] = {}

        def note(path: Path, value: Any) -> Any:
            if isinstance(value, Tensor):
                others[key_of(path)] = value
            return value

        rewrite(_others(checkpoint), note)
        section["own"]["replica"] = {**{key: checkpoint[key] for key in _CORE}, "others": others}


def with_own_tensors(checkpoint: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """What a callback derives from the weights, as ``EMA`` does, differs between replicas when they do."""
    others = own.get("replica", {}).get("others", {})

    def substitute(path: Path, value: Any) -> Any:
        part = others.get(key_of(path)) if isinstance(value, Tensor) else None
        return with_part(value, part) if part is not None and part.shape == local(value).shape else value

    return {**checkpoint, **rewrite(_others(checkpoint), substitute)} if others else checkpoint


def load_state(
    section: dict[str, Any], own: dict[str, Any] | None, live: list[Optimizer], model: ShardedModel
) -> list[dict[str, Any]] | None:
    """``own`` is None on another mesh. Returns this replica's optimizer states, if it has its own."""
    shared = section.get("replica_sync")
    if model.sync is not None:  # The model may have trained before.
        model.sync.load_state({}, None)
    if shared is None:
        return None
    if model.sync is None or model.sync.saved_as != shared["kind"]:
        rank_zero_warn(
            "The checkpoint's `replica_sync` state does not apply to this run and was reset."
            " Every replica starts from replica 0's weights and optimizer state."
        )
        return None
    if reset := model.sync.load_state(shared, own["replica_sync"] if own else None):
        rank_zero_warn(f"The checkpoint was saved on a {' x '.join(map(str, section['mesh']))} mesh. {reset}")
    return _load_own_replica(own["replica"], live, model) if own and "replica" in own else None


def _load_own_replica(replica: dict[str, Any], live: list[Optimizer], model: ShardedModel) -> list[dict[str, Any]]:
    """Under DiLoCo the checkpoint proper is replica 0's. The others saved their parts as they held them."""
    with torch.no_grad():
        for key, tensor in model.module.state_dict().items():
            if isinstance(part := replica["state_dict"].get(plain_name(key)), Tensor):
                local(tensor).copy_(part)

    def as_shards(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        params = parameters(optimizer)

        def lay_out(path: Any, value: Any) -> Any:
            is_part = isinstance(value, Tensor) and value.shape == local(params[path[0]]).shape
            return with_part(params[path[0]], value) if is_part else value

        return {**saved, "state": rewrite(saved["state"], lay_out)}

    return list(map(as_shards, live, replica["optimizer_states"]))
