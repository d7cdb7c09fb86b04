"""What goes into a running job's checkpoints, and how it comes back.

``models`` maps the prefix of a model's keys in the checkpoint's ``state_dict`` to the model. A Trainer has one, under "".
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.modules import module_versions, with_module_versions
from lightning_hsdp.checkpoint import opening, optimizer_metadata, optimizers, per_rank, plain_state
from lightning_hsdp.checkpoint.format.layout import KeyPath, rewrite
from lightning_hsdp.checkpoint.participants import Participants
from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.checkpoint.schema import MeshSizes, RankState, Section
from lightning_hsdp.checkpoint.storage.integrity import FORMAT
from lightning_hsdp.checkpoint.storage.location import Location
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

ModelsToSave = Mapping[str, ShardedModel | FormerModel]


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return with_module_versions({rename(key): value for key, value in state.items()}, module_versions(state))


def state_dict(module: nn.Module) -> dict[str, Any]:
    """The module's shards, under names without the prefixes of wrappers such as ``torch.compile``."""
    if model := ShardedModel.of(module):
        if model.phase is Phase.UNSHARDED:
            raise RuntimeError("A checkpoint cannot be saved inside `strategy.unsharded()`. Save it after the block.")
        model.reshard()
    return _renamed(module.state_dict(), plain_name)


def load_weights(module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    live_keys = {plain_name(key): key for key in module.state_dict()}
    params = dict(module.named_parameters())
    state = _renamed(state, lambda key: live_keys.get(plain_name(key), key))
    for key, value in state.items():  # Extra state and metrics keep the very tensor that they are given.
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and key not in params:
            state[key] = value.clone()
    model = ShardedModel.of(module)
    with model.coordinator.spmd_region() if model else nullcontext():
        module.load_state_dict(state, strict=strict)


def _parameter_names(models: ModelsToSave) -> dict[int, str]:
    """Each parameter's key in the checkpoint, by its identity."""
    return {key: prefix + name for prefix, model in models.items() for key, name in model.names.items()}


class Checkpoints:
    """Saves a checkpoint in Lightning's layout with our section, and restores from one. Both adapters use it."""

    def __init__(
        self, link: Link, coordinator: GatherCoordinator, settings: Settings, precision: ShardedPrecision
    ) -> None:
        self._link = link
        self._topology = link.topology
        self._coordinator = coordinator
        self._settings = settings
        self._precision = precision
        self._mesh = MeshSizes.of(self._topology.mesh)
        self.all_ranks = Participants.all_ranks(self._topology, host_group("checkpoint", self._topology.timeout))
        self.saver = Saver(self.all_ranks, self._topology.device, coordinator.serving)

    # Saving

    def save(
        self,
        checkpoint: dict[str, Any],
        section: Section,
        path: str,
        models: ModelsToSave,
        live: Sequence[Optimizer],
        participants: Participants,
        may_be_async: bool,
        plugin: CheckpointPlugin,
    ) -> None:
        """Complete the section that an adapter has begun, and write the checkpoint. All participants make this call.

        A save by one replica blocks. It does not wait for queued background saves, since those need all ranks.
        """
        checkpoint = dict(checkpoint)
        if self._topology.splits_layers:
            with self._coordinator.serving():
                checkpoint = rewrite(checkpoint, lambda _, value: unsplit(value))
                if section.own is not None:
                    section.own = rewrite(section.own, lambda _, value: unsplit(value))
        self._complete_section(checkpoint, section, models, live, participants)
        section.store_in(checkpoint)

        is_sharded = self._settings.state_dict_type == "sharded"
        if participants is self.all_ranks:
            saver = self.saver
            background = self._settings.async_save and may_be_async
        else:
            saver = Saver(participants, self._topology.device, self._coordinator.serving)
            background = False
        with self._coordinator.spmd_region():
            saver.save(checkpoint, participants.ranks.first(path), is_sharded, background, plugin)

    def _complete_section(
        self,
        checkpoint: dict[str, Any],
        section: Section,
        models: ModelsToSave,
        live: Sequence[Optimizer],
        participants: Participants,
    ) -> None:
        """Fill the section's fields, which may replace the checkpoint's ``optimizer_states``."""
        names = _parameter_names(models)
        section.format = FORMAT
        section.mesh = self._mesh
        section.saved_by = list(participants.members) if participants.is_one_replica else None
        section.optimizer_params = [optimizer_metadata.parameter_names(optimizer, names) for optimizer in live]
        section.own = section.own or RankState()
        if "optimizer_states" in checkpoint:  # `save_weights_only` leaves them out.
            optimizer_metadata.add_to(checkpoint, section, live, names, self._topology, self._coordinator)
            per_rank.add_replica_sync(section, section.own, models)
            if self._link.local_sgd and participants.members[0] not in self._topology.replica.members:
                section.own.replica = per_rank.replica_state(checkpoint, self._precision.scaler)
            per_rank.add_buffers(checkpoint, section.own, models, participants.ranks)
            if any(model.has_unaveraged_gradients for model in models.values()):
                rank_zero_warn(
                    "This checkpoint is saved between two optimizer steps, so a run resumed from it lacks the gradients accumulated so far."
                    " Make `val_check_interval` a multiple of `accumulate_grad_batches`."
                )
        params = {prefix + name: param for prefix, model in models.items() for name, param in model.params.items()}
        with self._coordinator.spmd_region():
            updated_whole = optimizer_metadata.not_on_shards(live, names)
            plain_state.set_apart(checkpoint, section, params, updated_whole, self._topology)

    # Loading

    def load(
        self, path: str, weights_only: bool | None, mesh: DeviceMesh | None, resuming: bool, plugin: CheckpointPlugin
    ) -> dict[str, Any]:
        """Verify and read a checkpoint on all ranks, without changing any weight.

        Sharded tensors come as this rank's shards on ``mesh``. When ``resuming``, the result also has the optimizers'
        state, and `Section.own` is this rank's state if that fits the run.
        """
        world = self._topology.world
        if weights_only is None:
            weights_only = self._settings.weights_only
        self.saver.wait()
        with opening.open_checkpoint(world.first(path), weights_only, world, plugin) as reader:
            opening.verify(reader, world)
            checkpoint = world.together(lambda: reader.load(mesh, world.rank, resuming))
        if resuming:
            checkpoint = self._with_own_state(checkpoint, reader.location, weights_only)
        return checkpoint if self._topology.gathers_on_host else rewrite(checkpoint, self._to_device)

    def _with_own_state(self, checkpoint: dict[str, Any], file: Location, weights_only: bool | None) -> dict[str, Any]:
        section = Section.of(checkpoint)
        if section.mesh is None:
            return checkpoint
        world = self._topology.world
        section.select_own_state(self._mesh, world.rank)
        world.together(lambda: plain_state.put_back(checkpoint, section, self._topology, file, weights_only))
        plain_state.warn_if_from_one_shard(checkpoint, section)
        section.store_in(checkpoint)
        own = section.own_state_on(self._mesh)
        if self._link.local_sgd and own is not None and own.replica is not None:
            return per_rank.with_replicas_tensors(checkpoint, own.replica)
        return checkpoint

    def _to_device(self, _: KeyPath, value: object) -> object:
        """A hook may all-gather a restored shard, so it must lie where the user's mesh can send it."""
        return with_part(value, local(value).to(self._topology.device)) if isinstance(value, DTensor) else value

    def load_optimizers(
        self, checkpoint: Mapping[str, Any], models: Mapping[str, ShardedModel], live: Mapping[int, Optimizer]
    ) -> None:
        """Restore the optimizers and each rank's own state, after the weights.

        ``live`` has each optimizer under the number of the state that it is to get.
        """
        section = Section.of(checkpoint)
        names = _parameter_names(models)
        own = section.own_state_on(self._mesh)
        replicas_states = per_rank.load_replica_sync(section, own, models, live)
        if own is not None:
            per_rank.load_buffers(own, models)
            if self._link.async_rounds:
                per_rank.load_loss_scale(own, self._precision.scaler)
        by_fsdp1 = any("_fsdp_wrapped_module" in key for key in module_versions(checkpoint["state_dict"]))
        for number, optimizer in live.items():
            state = replicas_states.get(number, checkpoint["optimizer_states"][number])
            plain = optimizer_metadata.plain_entries(optimizer, section, number, names)
            with self._coordinator.spmd_region():
                optimizers.load_state(optimizer, state, section.parameter_names(number), names, plain, by_fsdp1)
            optimizer_metadata.restore_seeds(optimizer, section, number)
