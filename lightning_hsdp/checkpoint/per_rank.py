"""State that differs between ranks: that of a ``replica_sync`` mode, the other replicas' under DiLoCo, and buffers.

The checkpoint's own ``state_dict`` and ``optimizer_states`` are those of the first participant's replica.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.checkpoint.format.layout import KeyPath, key_of, rewrite
from lightning_hsdp.checkpoint.schema import SECTION, RankState, ReplicaState, Section, SharedSyncState
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.unsharding import FormerModel
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.mesh.placement import own_box, sharded_along, split_of, with_part
from lightning_hsdp.optim.state import leaves, mapped, parameters
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.weights.slots import plain_name

# Lightning's `WeightAveraging` keeps the trained weights under this key. Its average is the "state_dict".
_TRAINED = "current_model_state"


# The state of a `replica_sync` mode


def add_replica_sync(section: Section, own: RankState, models: Mapping[str, ShardedModel | FormerModel]) -> None:
    for prefix, model in models.items():
        if model.sync.saved_as:
            section.replica_sync[prefix] = SharedSyncState(model.sync.saved_as, model.sync.shared_state())
            own.replica_sync[prefix] = model.sync.own_state()


def load_replica_sync(
    section: Section, own: RankState | None, models: Mapping[str, ShardedModel], live: Mapping[int, Optimizer]
) -> dict[int, dict[str, Any]]:
    """Restore each model's mode, and this replica's weights if it has its own. ``own`` is None on another mesh.

    Returns this replica's optimizer states by their number, or nothing if it takes the checkpoint's.
    """
    resumed = {}
    for prefix, model in models.items():
        model.sync.load_state({}, None)  # The model may have trained before.
        if (shared := section.replica_sync.get(prefix)) is None:
            continue
        if model.sync.saved_as != shared.kind:
            rank_zero_warn(
                "The checkpoint's `replica_sync` state does not apply to this run and was reset."
                " Every replica starts from replica 0's weights and optimizer state."
            )
            continue
        resumed[prefix] = model
        # An empty state would mean a fresh start, so the mode gets the kind as well.
        if reset := model.sync.load_state(shared.to_dict(), own.replica_sync[prefix] if own else None):
            rank_zero_warn(f"{_how_it_was_saved(section)} {reset}")
    if not resumed or own is None or own.replica is None:
        return {}
    _load_replicas_weights(own.replica, resumed)
    return {number: _replicas_optimizer_state(own.replica, number, optimizer) for number, optimizer in live.items()}


def _how_it_was_saved(section: Section) -> str:
    if section.saved_by is not None:
        return "The checkpoint was saved by one replica, which counts as replica 0."
    assert section.mesh is not None
    return f"The checkpoint was saved on a {' x '.join(map(str, section.mesh.shape))} mesh."


# The other replicas under DiLoCo


def _entries_of_hooks(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The entries whose tensors come from callbacks and hooks."""
    left_out = ("state_dict", "optimizer_states", "loops", SECTION)
    return {key: value for key, value in checkpoint.items() if key not in left_out}


def replica_state(checkpoint: dict[str, Any], scaler: GradScaler | None) -> ReplicaState:
    others: dict[str, Tensor] = {}

    def collect(path: KeyPath, value: object) -> object:
        if isinstance(value, Tensor):
            others[key_of(path)] = value
        return value

    def splits_in(state: dict[str, Any]) -> dict[str, list[Any]]:
        shards = {path: value for path, value in leaves(state).items() if isinstance(value, DTensor)}
        return {key_of(path): [split_of(value), list(value.shape)] for path, value in shards.items()}

    rewrite(_entries_of_hooks(checkpoint), collect)
    return ReplicaState(
        state_dict=checkpoint["state_dict"],
        optimizer_states=checkpoint["optimizer_states"],
        others=others,
        scaler=scaler.state_dict() if scaler else {},
        optimizer_splits=[splits_in(state) for state in checkpoint["optimizer_states"]],
    )


def with_replicas_tensors(checkpoint: dict[str, Any], replica: ReplicaState) -> dict[str, Any]:
    """The checkpoint with this replica's values of what callbacks derive from the weights, as ``EMA`` does."""
    tensors = dict(replica.others)
    entries = _entries_of_hooks(checkpoint)
    if _TRAINED in checkpoint:
        tensors |= {key_of(("state_dict", key)): value for key, value in replica.state_dict.items()}
        entries["state_dict"] = checkpoint["state_dict"]

    def substitute(path: KeyPath, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        part = tensors.get(key_of(path))
        return with_part(value, part) if part is not None and part.shape == local(value).shape else value

    return {**checkpoint, **rewrite(entries, substitute)} if tensors else checkpoint


def load_loss_scale(own: RankState, scaler: GradScaler | None) -> None:
    """With asynchronous rounds, replicas overflow independently, so each has a loss scale of its own."""
    if scaler and own.replica is not None and own.replica.scaler:
        scaler.load_state_dict(own.replica.scaler)


def _load_replicas_weights(replica: ReplicaState, models: Mapping[str, ShardedModel]) -> None:
    """The rank has saved its shards, or full tensors if its model had been unsharded."""
    if any(key.startswith(f"{_TRAINED}.") for key in replica.others):  # `WeightAveraging` has loaded them.
        return
    for prefix, model in models.items():
        for key, tensor in model.module.state_dict().items():
            saved = replica.state_dict.get(prefix + plain_name(key))
            if isinstance(saved, Tensor):
                local(tensor).detach().copy_(saved[own_box(tensor)] if saved.shape == tensor.shape else saved)


def _replicas_optimizer_state(replica: ReplicaState, number: int, optimizer: Optimizer) -> dict[str, Any]:
    """The saved state, in which this rank's shards are ``DTensor``s again."""
    saved = replica.optimizer_states[number]
    params = parameters(optimizer)

    def by_shape(path: KeyPath, value: object) -> object:
        if isinstance(value, Tensor) and value.shape == local(params[path[0]]).shape:
            return with_part(params[path[0]], value)
        return value

    if not replica.optimizer_splits:  # Format 1 does not say which tensors were sharded.
        return {**saved, "state": rewrite(saved["state"], by_shape)}
    splits = replica.optimizer_splits[number]

    def as_recorded(path: KeyPath, value: object) -> object:
        if not isinstance(value, Tensor) or key_of(path) not in splits:
            return value
        split, shape = splits[key_of(path)]
        mesh = next(param.device_mesh for param in params if isinstance(param, DTensor))
        return sharded_along(mesh, split, shape, value)

    return mapped(saved, as_recorded)


# Buffers


def _dense_buffers(module: nn.Module) -> dict[str, Tensor]:
    named = ((plain_name(name), buffer) for name, buffer in module.named_buffers())
    return {name: buffer for name, buffer in named if type(buffer) is Tensor and buffer.layout == torch.strided}


def add_buffers(
    checkpoint: dict[str, Any], own: RankState, models: Mapping[str, ShardedModel | FormerModel], ranks: HostGroup
) -> None:
    """Record the buffers that differ from the first rank's, if this rank's next step will use its own."""
    for prefix, model in models.items():
        if not model.keeps_own_buffers:
            continue
        buffers = _dense_buffers(model.module)
        mine = {name: fingerprint(each) for name, each in buffers.items() if prefix + name in checkpoint["state_dict"]}
        first = ranks.first(mine)
        own.buffers[prefix] = {name: [buffers[name], first.get(name)] for name in mine if mine[name] != first.get(name)}


def load_buffers(own: RankState, models: Mapping[str, ShardedModel]) -> None:
    """A buffer that no longer has the first rank's value was edited by a hook, and keeps that edit."""
    for prefix, model in models.items():
        if (saved := own.buffers.get(prefix)) is None:
            continue
        model.buffers.is_due = False
        for name, buffer in _dense_buffers(model.module).items():
            if name in saved:
                value, first = saved[name]
                if value.shape == buffer.shape and fingerprint(buffer) == first:
                    buffer.copy_(value)
