"""Giving a sharded module its full weights back: inside a block, or for good when a run ends."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import from_local_and_spec, local, local_and_spec
from lightning_hsdp._torch.fsdp2.modules import (
    without_fsdp_hooks,
)
from lightning_hsdp.engine.proxy.copies import unshard_snapshots
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.mesh.placement import own_box, whole
from lightning_hsdp.optim.state import move_to_host
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.sharding.undo import make_whole, plain_parameter
from lightning_hsdp.support.patches import suspended, temporarily
from lightning_hsdp.weights.replaced import successor
from lightning_hsdp.weights.slots import Slot

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


@contextmanager
def unsharded(model: "ShardedModel") -> Iterator[None]:
    """On all ranks: a plain module inside the block. Edits of its weights go back into the shards."""
    if model.phase is Phase.UNSHARDED:
        yield
        return
    model.reshard()
    shards = {slot: slot.tensor for slot in model.slots if isinstance(slot.tensor, DTensor)}
    values = {slot: whole(shard).clone() for slot, shard in shards.items()}
    for slot, value in values.items():
        if (parameter := model.schedule.parameters.find(slot.tensor)) and parameter.is_rounded_for_autocast:
            parameter.keep_values_for_graphs(value)
    with _as_plain_module(model, values):
        for slot, shard in shards.items():
            if shard.requires_grad:
                slot.tensor.register_hook(_refuse_gradient)
        yield
        with torch.no_grad():
            for slot, shard in shards.items():
                local(shard).copy_(slot.tensor[own_box(shard)])
        for parameter in model.schedule.parameters.all:
            parameter.may_differ_across_replicas = True
    if model.phase in (Phase.FORWARD, Phase.EVALUATION):
        model.schedule.enter()


@contextmanager
def unsharded_for_tracing(model: "ShardedModel", part: nn.Module) -> Iterator[None]:
    """Like `unsharded`, for code that only reads ``part``. One rank may enter it alone."""
    inside = set(map(id, part.modules()))
    slots = [slot for slot in model.slots if any(id(module) in inside for module, _ in slot.holders)]
    records = {slot: record_of(slot.tensor) for slot in slots}
    with _as_plain_module(model, {slot: record.fetch() for slot, record in records.items() if record}):
        yield


@contextmanager
def _as_plain_module(model: "ShardedModel", values: Mapping[Slot, Tensor]) -> Iterator[None]:
    before = {slot: slot.tensor for slot in values}
    with without_fsdp_hooks(model.module) as undo, temporarily(model.schedule, "phase", Phase.UNSHARDED):
        undo.enter_context(temporarily(model.parallel_layers, "is_suspended", True))
        for module in model.module.modules():
            undo.enter_context(suspended(module, ("forward", "__prepare_scriptable__")))
        undo.callback(_put, model, before)
        shards = {slot: getattr(record_of(tensor), "shard", tensor) for slot, tensor in before.items()}
        _put(model, {slot: plain_parameter(shards[slot], value) for slot, value in values.items()})
        yield


def _put(model: "ShardedModel", tensors: Mapping[Slot, Tensor]) -> None:
    with model.coordinator.spmd_region():
        for slot, tensor in tensors.items():
            slot.put(tensor)


def unshard_for_good(model: "ShardedModel", optimizers: Sequence[Optimizer]) -> "FormerModel":
    """On all ranks: leave the plain module on the host. The optimizers keep their state, still in shards, there."""
    model.reshard()
    with model.coordinator.spmd_region(), torch.inference_mode(False):
        model.take_apart()
        params = dict(model.params)
        # `replica_sync` lays its state out like these. They stay shards, while the parameters turn whole.
        model.params |= {
            name: from_local_and_spec(*local_and_spec(p)) for name, p in params.items() if isinstance(p, DTensor)
        }
        make_whole(model.module)
        model.module.cpu()
    for optimizer in optimizers:
        move_to_host(optimizer)
    with model.coordinator.spmd_region(), torch.inference_mode(False):
        unshard_snapshots(model.coordinator, model.topology.replica.host)
    params = {name: successor(param) for name, param in params.items()}
    sync = model.sync if model.sync.saved_as else ReplicaSync(model.link, {})
    names = {id(param): name for name, param in params.items()}
    return FormerModel(model.module, params, names, sync, model.keeps_own_buffers)


@dataclass(frozen=True)
class FormerModel:
    """What a checkpoint needs to know of a model that has been unsharded for good. It refers to no shard."""

    module: nn.Module
    params: dict[str, Tensor]
    names: dict[int, str]
    sync: ReplicaSync
    keeps_own_buffers: bool
    phase = Phase.IDLE
    has_unaveraged_gradients = False
    is_in_training_batch = False
    unsafe_to_save_because = None

    def pass_state_on(self, model: "ShardedModel") -> None:
        """To the next run of the same Trainer, which has sharded the module again."""
        shapes = [{name: param.shape for name, param in each.params.items()} for each in (self, model)]
        if model.module is self.module and self.sync.saved_as and shapes[0] == shapes[1]:
            model.sync.load_state(self.sync.shared_state(), self.sync.own_state())


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "Gradients cannot reach the weights through `strategy.unsharded()`, whose weights are copies."
        " Compute the loss outside it."
    )
