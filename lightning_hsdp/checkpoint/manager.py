"""What goes into a running job's checkpoints, and how it comes back."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp import _compat
from lightning_hsdp._compat import local
from lightning_hsdp.checkpoint import optimizers, plain_state, reading, replicas
from lightning_hsdp.checkpoint.integrity import FORMAT
from lightning_hsdp.checkpoint.layout import SECTION, rewrite
from lightning_hsdp.checkpoint.resume import Resume
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.mesh import Topology, host_ranks
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.ranks import Ranks
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.slots import listed, plain_name
from lightning_hsdp.tensors import with_part


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> OrderedDict[str, Any]:
    result = OrderedDict((rename(key), value) for key, value in state.items())
    result._metadata = getattr(state, "_metadata", None) or OrderedDict()  # type: ignore[attr-defined]
    return result


def state_dict(module: LightningModule) -> dict[str, Any]:
    model = ShardedModel.of(module)
    if model is not None and model.scope.suspended:
        raise RuntimeError("A checkpoint cannot be saved inside `strategy.unsharded()`. Save it after the block.")
    if model is not None:
        model.scope.reshard()
    return _renamed(module.state_dict(), plain_name)


def save_without_run(
    checkpoint: dict[str, Any], path: str, module: LightningModule, sharded: bool, is_first: bool
) -> None:
    """After ``strategy.connect(module)`` alone. The module is plain, or another Trainer has sharded it."""
    if empty := [key for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor) and value.is_meta]:
        raise RuntimeError(
            f"A checkpoint needs values, but these tensors are on the meta device: {listed(empty)}."
            " Save it once a Trainer has run the model."
        )
    section = {"format": FORMAT, "optimizer_params": [], "models": huggingface.describe(module), "own": {}}
    checkpoint = {**checkpoint, SECTION: section}
    if (model := ShardedModel.of(module)) is not None:
        world = model.topology.world
        Saver(world, world, model.topology.device).save(checkpoint, world.first(path), sharded, background=False)
    elif is_first:
        Saver(Ranks(), Ranks()).save(checkpoint, path, sharded, background=False)


def remove_without_run(path: str, is_first: bool) -> None:
    if is_first:
        Saver(Ranks(), Ranks()).remove(path, background=False)


def _warn_of_missed_uploads(trainer: Trainer, sharded: bool, in_background: bool) -> None:
    """Lightning's loggers upload only what is a file at the moment when they look."""
    for name in (type(logger).__name__ for logger in trainer.loggers if _compat.uploads_checkpoints(logger)):
        if sharded:
            rank_zero_warn(
                f"`{name}(log_model=...)` skips folders, so it will upload no sharded checkpoint."
                " Use `state_dict_type='full'`, or save to a URL."
            )
        elif in_background:
            rank_zero_warn(
                f"`{name}(log_model=...)` skips a checkpoint that is still being written, so it may upload only some."
                " Leave out `async_save`, or save to a URL."
            )


class Checkpoints:
    def __init__(self, trainer: Trainer, topology: Topology, sharded: bool, in_background: bool) -> None:
        self._trainer, self._topology, self._sharded, self._async = trainer, topology, sharded, in_background
        self.saver = Saver(topology.world, host_ranks("checkpoint", topology.timeout), topology.device)
        self.resume = Resume(trainer, topology.device)
        self._own: dict[str, Any] | None = None
        self._running = True
        self._refused = False
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, ModelCheckpoint):
                _compat.replace_linking(callback, self._link)
                _compat.around(callback, "file_exists", self._file_exists)
        if trainer.state.fn == TrainerFn.FITTING and trainer.checkpoint_callbacks:
            _warn_of_missed_uploads(trainer, sharded, in_background)

    @property
    def _background(self) -> bool:
        """Outside a run, nothing would wait for the save or report its failure."""
        return self._async and self._running and self._trainer.state.status == TrainerStatus.RUNNING

    def _file_exists(self, _: Any, path: str, trainer: Trainer) -> bool:
        return trainer.strategy.reduce_boolean_decision(
            trainer.is_global_zero and self.saver.will_exist(path), all=False
        )

    def close(self) -> None:
        self._running = False
        self.saver.wait()

    def save(self, checkpoint: dict[str, Any], path: str) -> None:
        model = ShardedModel.of(self._trainer.lightning_module)
        if model is None:
            self.refuse(path, "the model has not been set up")
            return
        self._refused = False
        own: dict[str, Any] = {}
        section = {
            "format": FORMAT,
            "mesh": [self._topology.replicas, self._topology.shards],
            "optimizer_params": [optimizers.parameter_names(o, model.names) for o in self._trainer.optimizers],
            "models": huggingface.describe(model.module),
            "own": own,
        }
        if "optimizer_states" in checkpoint:  # Not `save_weights_only`.
            own.update(self.resume.own_state(checkpoint))
            replicas.add_state(section, checkpoint, model)
            if model.gradients.in_window:
                rank_zero_warn(
                    "This checkpoint is saved between two optimizer steps, so a run resumed from it lacks the gradients accumulated so far."
                    " Make `val_check_interval` a multiple of `accumulate_grad_batches`."
                )
        checkpoint = {**checkpoint, SECTION: section}
        plain_state.set_apart(checkpoint, model.params, self._topology)
        self.saver.save(checkpoint, self._topology.world.first(path), self._sharded, self._background)

    def refuse(self, path: str, reason: str) -> None:
        """``ModelCheckpoint`` goes on as if it had saved, so what it links and removes next is skipped too."""
        self._refused = True
        rank_zero_warn(f"{path} was not saved: {reason}.")

    def _link(self, source: str, path: str) -> None:
        if not self._refused:
            self.saver.link(source, path, self._background)

    def remove(self, path: str) -> None:
        if not self._refused:
            self.saver.remove(path, self._background)

    def load(self, path: str, weights_only: bool | None, mesh: DeviceMesh) -> dict[str, Any]:
        """Verify and read. No weight changes here."""
        world = self._topology.world
        fitting = self._trainer.state.fn == TrainerFn.FITTING
        self.saver.wait()
        with reading.opened(world.first(path), weights_only, world) as stored:
            reading.verify(stored, world)
            checkpoint = world.together(
                lambda: reading.checked(stored.load(mesh, world.rank, fitting), stored.location)
            )
        section = checkpoint.get(SECTION, {})
        if fitting and "mesh" in section and "optimizer_states" in checkpoint:
            world.together(lambda: plain_state.put_back(checkpoint, self._topology, stored.location, weights_only))
            plain_state.warn_if_from_one_shard(checkpoint)
            saved_ranks = section["mesh"][0] * section["mesh"][1]
            own = section["ranks"].get(world.rank) if saved_ranks == world.size else None
            self.resume.load(checkpoint, own, saved_ranks)
            self._own = own if section["mesh"] == list(self._topology.mesh.shape) else None
            if self._own and isinstance(self._trainer.strategy.options.replica_sync, DiLoCo):  # type: ignore[attr-defined]
                checkpoint = replicas.with_own_tensors(checkpoint, self._own)
        return checkpoint if self._topology.gathers_on_host else rewrite(checkpoint, self._to_device)

    def _to_device(self, _: Any, value: Any) -> Any:
        """A hook may gather a restored shard, so it must lie where the user's mesh can send it."""
        return with_part(value, local(value).to(self._topology.device)) if isinstance(value, DTensor) else value

    def load_weights(self, state: Mapping[str, Any], strict: bool, model: ShardedModel) -> None:
        module, device = model.module, self._topology.device
        model.scope.reshard()
        live = {plain_name(key): key for key in module.state_dict()}
        state = _renamed(state, lambda key: live.get(plain_name(key), key))
        for key, value in state.items():  # Extra state and metrics take the very tensor that they are given.
            if isinstance(value, Tensor) and not isinstance(value, DTensor) and plain_name(key) not in model.params:
                state[key] = value.clone()
        module.load_state_dict(state, strict=strict)
        _compat.place_modules(module, device)

    def load_optimizers(self, checkpoint: Mapping[str, Any], live: list[Optimizer], model: ShardedModel) -> None:
        section, saved = checkpoint.get(SECTION, {}), checkpoint["optimizer_states"]
        if saved and len(saved) != len(live):  # A Trainer that has not fitted saves none.
            raise ValueError(
                f"The checkpoint has {len(saved)} optimizers, but `configure_optimizers` gives {len(live)}."
            )
        own, self._own = self._own, None
        saved = replicas.load_state(section, own, live, model) or saved
        names = section.get("optimizer_params") or [None] * len(saved)
        by_fsdp1 = any("_fsdp_wrapped_module" in key for key in getattr(checkpoint["state_dict"], "_metadata", ()))
        for number, (optimizer, state, saved_names) in enumerate(zip(live, saved, names, strict=False)):
            plain = plain_state.plain_keys(section, number)
            optimizers.load_state(optimizer, state, saved_names, model.names, plain, by_fsdp1)
