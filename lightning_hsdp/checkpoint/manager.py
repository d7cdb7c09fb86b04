"""What goes into a running job's checkpoints, and how it comes back.

``models`` maps the prefix of a model's keys in the checkpoint's ``state_dict`` to the model. A Trainer has one, under "".
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import module_versions, with_module_versions
from lightning_hsdp.checkpoint import buffers, opening, optimizers, plain_state, replicas
from lightning_hsdp.checkpoint.format.layout import SECTION, rewrite
from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.checkpoint.storage.integrity import FORMAT
from lightning_hsdp.config.settings import Settings
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.engine.unsharding import FormerModel
from lightning_hsdp.mesh.groups import host_group
from lightning_hsdp.mesh.placement import with_part
from lightning_hsdp.parallel import unsplit
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.weights.slots import plain_name

Models = Mapping[str, ShardedModel]
Saved = Mapping[str, ShardedModel | FormerModel]


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return with_module_versions({rename(key): value for key, value in state.items()}, module_versions(state))


def state_dict(module: nn.Module) -> dict[str, Any]:
    if model := ShardedModel.of(module):
        if model.phase is Phase.UNSHARDED:
            raise RuntimeError("A checkpoint cannot be saved inside `strategy.unsharded()`. Save it after the block.")
        model.reshard()
    return _renamed(module.state_dict(), plain_name)


def load_weights(module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    live, params = {plain_name(key): key for key in module.state_dict()}, dict(module.named_parameters())
    state = _renamed(state, lambda key: live.get(plain_name(key), key))
    for key, value in state.items():  # Extra state and metrics take the very tensor that they are given.
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and key not in params:
            state[key] = value.clone()
    with model.coordinator.spmd_region() if (model := ShardedModel.of(module)) else nullcontext():
        module.load_state_dict(state, strict=strict)


def _names(models: Saved) -> dict[int, str]:
    return {key: prefix + name for prefix, model in models.items() for key, name in model.names.items()}


class Checkpoints:
    """Adds our section to a checkpoint in Lightning's layout, and restores from one. Every rank makes each call."""

    def __init__(
        self, link: Link, coordinator: GatherCoordinator, settings: Settings, precision: ShardedPrecision
    ) -> None:
        self._link, self._topology, self._settings, self._precision = link, link.topology, settings, precision
        writers = host_group("checkpoint", link.topology.timeout)
        self._coordinator = coordinator
        self.saver = Saver(link.topology.world, writers, link.topology.device, coordinator.serving)

    def save(
        self,
        checkpoint: dict[str, Any],
        path: str,
        models: Saved,
        live: Sequence[Optimizer],
        may_be_async: bool,
        plugin: CheckpointPlugin,
    ) -> None:
        """The checkpoint's section holds what the adapter adds: ``own`` for this rank's state, and ``models``."""
        if self._topology.splits_layers:
            with self._coordinator.serving():
                checkpoint = rewrite(checkpoint, lambda _, value: unsplit(value))
        names, topology, section = _names(models), self._topology, checkpoint[SECTION]
        section |= {"format": FORMAT, "mesh": list(topology.mesh.shape)}
        section["optimizer_params"] = [optimizers.parameter_names(optimizer, names) for optimizer in live]
        if "optimizer_states" in checkpoint:  # Not `save_weights_only`.
            optimizers.add_what_owners_have(checkpoint, live, topology, self._coordinator)
            wholes = {number: optimizers.whole_entries(optimizer, names) for number, optimizer in enumerate(live)}
            section |= {"whole_state": wholes} if any(wholes.values()) else {}
            replicas.add_state(checkpoint, models, self._link, self._precision.scaler)
            buffers.add_own(checkpoint, models, topology.world)
            if any(model.is_accumulating for model in models.values()):
                rank_zero_warn(
                    "This checkpoint is saved between two optimizer steps, so a run resumed from it lacks the gradients accumulated so far."
                    " Make `val_check_interval` a multiple of `accumulate_grad_batches`."
                )
        params = {prefix + name: param for prefix, model in models.items() for name, param in model.params.items()}
        is_sharded, background = self._settings.state_dict_type == "sharded", self._settings.async_save and may_be_async
        with self._coordinator.spmd_region():
            plain_state.set_apart(checkpoint, params, optimizers.not_on_shards(live, names), topology)
            self.saver.save(checkpoint, topology.world.first(path), is_sharded, background, plugin)

    def load(
        self, path: str, weights_only: bool | None, mesh: DeviceMesh | None, resuming: bool, plugin: CheckpointPlugin
    ) -> dict[str, Any]:
        """Verify and read. No weight changes here. When ``resuming``, the section's ``own`` is this rank's, or None."""
        world = self._topology.world
        weights_only = self._settings.weights_only if weights_only is None else weights_only
        self.saver.wait()
        with opening.open_checkpoint(world.first(path), weights_only, world, plugin) as stored:
            opening.verify(stored, world)
            checkpoint = world.together(lambda: stored.load(mesh, world.rank, resuming))
        section = checkpoint.get(SECTION, {})
        if resuming and "mesh" in section:
            saved_for = math.prod(section["mesh"]), math.prod(section["mesh"][2:])
            has_same_data = saved_for == (world.size, self._topology.same_batch.size)
            section["own"] = section["ranks"].get(world.rank) if has_same_data else None
            world.together(lambda: plain_state.put_back(checkpoint, self._topology, stored.location, weights_only))
            plain_state.warn_if_from_one_shard(checkpoint)
            if self._link.local_sgd and (own := self._own_on_same_mesh(section)):
                checkpoint = replicas.with_own_tensors(checkpoint, own)
        return checkpoint if self._topology.gathers_on_host else rewrite(checkpoint, self._to_device)

    def _own_on_same_mesh(self, section: dict[str, Any]) -> dict[str, Any] | None:
        return section.get("own") if section.get("mesh") == list(self._topology.mesh.shape) else None

    def _to_device(self, _: Any, value: Any) -> Any:
        """A hook may gather a restored shard, so it must lie where the user's mesh can send it."""
        return with_part(value, local(value).to(self._topology.device)) if isinstance(value, DTensor) else value

    def load_optimizers(self, checkpoint: Mapping[str, Any], models: Models, live: Mapping[int, Optimizer]) -> None:
        """After the weights. ``live`` has each optimizer under the number of the state that it is to get."""
        section, names = checkpoint.get(SECTION, {}), _names(models)
        own = self._own_on_same_mesh(section)
        replica = replicas.load_state(section, own, models, live)
        buffers.load_own(own, models)
        if self._link.async_rounds:
            replicas.load_own_scale(own, self._precision.scaler)
        by_fsdp1 = any("_fsdp_wrapped_module" in key for key in module_versions(checkpoint["state_dict"]))
        for number, optimizer in live.items():
            state = replica.get(number, checkpoint["optimizer_states"][number])
            saved_names = section["optimizer_params"][number] if section.get("optimizer_params") else None
            plain = optimizers.plain_entries(optimizer, section, number, names)
            with self._coordinator.spmd_region():
                optimizers.load_state(optimizer, state, saved_names, names, plain, by_fsdp1)
            optimizers.restore_draws(optimizer, section.get("optimizer_draws", {}).get(number, []))
