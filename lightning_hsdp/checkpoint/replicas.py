"""The state of a ``replica_sync`` mode in a checkpoint, and under DiLoCo that of the replicas after the first."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.checkpoint.format.layout import SECTION, KeyPath, key_of, rewrite
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.unsharding import FormerModel
from lightning_hsdp.mesh.placement import own_box, sharded_along, split_of, with_part
from lightning_hsdp.optim.state import leaves, mapped, parameters
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.weights.slots import plain_name

# What a replica has of its own in any case. The other tensors of a checkpoint come from callbacks and hooks.
_CORE = ("state_dict", "optimizer_states")
# Where Lightning's `WeightAveraging` keeps the trained weights, and loads them from. Its average is the "state_dict".
_TRAINED = "current_model_state"


def _others(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in checkpoint.items() if key not in (*_CORE, SECTION, "loops")}


def add_state(
    checkpoint: dict[str, Any], models: Mapping[str, ShardedModel | FormerModel], link: Link, scaler: GradScaler | None
) -> None:
    section = checkpoint[SECTION]
    for prefix, sync in ((prefix, model.sync) for prefix, model in models.items() if model.sync.saved_as):
        section[f"{prefix}replica_sync"] = {"kind": sync.saved_as, **sync.shared_state()}
        section["own"][f"{prefix}replica_sync"] = sync.own_state()
    if link.local_sgd and link.topology.same_shard.rank > 0:
        others: dict[str, Tensor] = {}

        def note(path: KeyPath, value: Any) -> Any:
            if isinstance(value, Tensor):
                others[key_of(path)] = value
            return value

        rewrite(_others(checkpoint), note)
        section["own"]["replica"] = {**{key: checkpoint[key] for key in _CORE}, "others": others}
        section["own"]["replica"]["scaler"] = scaler.state_dict() if scaler else {}
        section["own"]["replica"]["optimizer_splits"] = [
            {key_of(path): [split_of(v), list(v.shape)] for path, v in leaves(state).items() if isinstance(v, DTensor)}
            for state in checkpoint["optimizer_states"]
        ]


def with_own_tensors(checkpoint: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """What a callback derives from the weights, as ``EMA`` does, differs between replicas when they do."""
    replica = own.get("replica", {})
    tensors, entries = dict(replica.get("others", {})), _others(checkpoint)
    if replica and _TRAINED in checkpoint:
        tensors |= {key_of(("state_dict", key)): value for key, value in replica["state_dict"].items()}
        entries["state_dict"] = checkpoint["state_dict"]

    def substitute(path: KeyPath, value: Any) -> Any:
        part = tensors.get(key_of(path)) if isinstance(value, Tensor) else None
        return with_part(value, part) if part is not None and part.shape == local(value).shape else value

    return {**checkpoint, **rewrite(entries, substitute)} if tensors else checkpoint


def load_state(
    section: dict[str, Any],
    own: dict[str, Any] | None,
    models: Mapping[str, ShardedModel],
    live: Mapping[int, Optimizer],
) -> dict[int, dict[str, Any]]:
    """``own`` is None on another mesh. Returns this replica's optimizer states, if it has its own."""
    resumed = {}
    for prefix, model in models.items():
        model.sync.load_state({}, None)  # The model may have trained before.
        if (shared := section.get(f"{prefix}replica_sync")) is None:
            continue
        if model.sync.saved_as != shared["kind"]:
            rank_zero_warn(
                "The checkpoint's `replica_sync` state does not apply to this run and was reset."
                " Every replica starts from replica 0's weights and optimizer state."
            )
            continue
        resumed[prefix] = model
        if reset := model.sync.load_state(shared, own[f"{prefix}replica_sync"] if own else None):
            rank_zero_warn(f"The checkpoint was saved on a {' x '.join(map(str, section['mesh']))} mesh. {reset}")
    return _load_own_replica(own["replica"], resumed, live) if resumed and own and "replica" in own else {}


def load_own_scale(own: dict[str, Any] | None, scaler: GradScaler | None) -> None:
    """Replicas that run apart overflow apart, so each has a loss scale of its own."""
    if scaler and (state := (own or {}).get("replica", {}).get("scaler")):
        scaler.load_state_dict(state)


def _load_own_replica(
    replica: dict[str, Any], models: Mapping[str, ShardedModel], live: Mapping[int, Optimizer]
) -> dict[int, dict[str, Any]]:
    """Under DiLoCo the checkpoint proper is replica 0's. The others saved what they held: parts, or whole weights."""
    is_loaded = any(key.startswith(f"{_TRAINED}.") for key in replica.get("others", {}))
    for prefix, model in () if is_loaded else models.items():
        for key, tensor in model.module.state_dict().items():
            if isinstance(part := replica["state_dict"].get(prefix + plain_name(key)), Tensor):
                local(tensor).detach().copy_(part[own_box(tensor)] if part.shape == tensor.shape else part)

    def as_saved(optimizer: Optimizer, saved: dict[str, Any], splits: dict[str, Any]) -> dict[str, Any]:
        def lay_out(path: KeyPath, value: Any) -> Any:
            if (found := splits.get(key_of(path))) is None:
                return value
            mesh = next(param.device_mesh for param in parameters(optimizer) if isinstance(param, DTensor))
            return sharded_along(mesh, found[0], found[1], value)

        return mapped(saved, lay_out)

    def as_shards(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """For a checkpoint that does not say which tensors were sharded."""
        params = parameters(optimizer)

        def lay_out(path: Any, value: Any) -> Any:
            is_part = isinstance(value, Tensor) and value.shape == local(params[path[0]]).shape
            return with_part(params[path[0]], value) if is_part else value

        return {**saved, "state": rewrite(saved["state"], lay_out)}

    states, splits = replica["optimizer_states"], replica.get("optimizer_splits")
    return {
        n: as_saved(each, states[n], splits[n]) if splits else as_shards(each, states[n]) for n, each in live.items()
    }
