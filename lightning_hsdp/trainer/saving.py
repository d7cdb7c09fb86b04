"""A Trainer's saves and loads: whether a save may go ahead, and what ``ModelCheckpoint`` does after it."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor, nn

from lightning_hsdp.checkpoint.opening import require_lightning_checkpoint
from lightning_hsdp.checkpoint.participants import Participants
from lightning_hsdp.checkpoint.plugin import CheckpointPlugin
from lightning_hsdp.checkpoint.saver import Saver
from lightning_hsdp.checkpoint.schema import MeshSizes, RankState, Section
from lightning_hsdp.checkpoint.storage.integrity import FORMAT
from lightning_hsdp.config.settings import Settings
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.unsharding import FormerModel
from lightning_hsdp.job import Job
from lightning_hsdp.parallel import parameter_mesh
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.trainer import internals
from lightning_hsdp.trainer.resume import Resume
from lightning_hsdp.weights import huggingface


class Saving:
    """A run's saves, links and removals, and the load that starts it."""

    def __init__(self, trainer: Trainer, job: Job, resume: Resume, settings: Settings) -> None:
        self._trainer = trainer
        self._job = job
        self._resume = resume
        self._saver = job.checkpoints.saver
        self._async = settings.async_save
        # The run sets these as it goes.
        self.has_trained = False
        self.has_failed = False
        self.is_over = False
        self.unsharded: FormerModel | None = None
        # Whether the latest save was refused.
        self._refused = False
        # The step of the latest save, and for each path that was saved in it, whether it has only the weights.
        self._step = -1
        self._saved: dict[str, bool] = {}
        # The paths whose weights have changed since, in the same step.
        self._outdated: set[str] = set()
        if trainer.state.fn == TrainerFn.FITTING and trainer.checkpoint_callbacks:
            _warn_of_missed_uploads(trainer, settings.state_dict_type == "sharded", settings.async_save)

    @property
    def _may_be_async(self) -> bool:
        """Outside a run, nothing would wait for the save or report its failure."""
        return not self.is_over and self._trainer.state.status == TrainerStatus.RUNNING

    def _objection(self, model: ShardedModel | FormerModel | None) -> str | None:
        """Wait for all ranks at a barrier, and return why they must not save, if there is a reason."""
        if not self._job.barriers.before_save(model is not None and model.is_in_training_batch):
            return "a checkpoint takes every rank, and only some have stopped here"
        if self._trainer.interrupted and not (self.has_trained or self.has_failed):
            # From an `on_exception` hook. The Trainer's step and optimizers may not belong to these weights.
            return "the exception came before any training in this run, so earlier checkpoints hold more"
        if model is None:
            return "the model has not been set up"
        if not self._trainer.interrupted:
            return None
        reasons = self._job.topology.world.gather(model.unsafe_to_save_because)
        return next(filter(None, reasons), None)

    def save(self, checkpoint: dict[str, Any], path: str, plugin: CheckpointPlugin) -> None:
        """Save on all ranks, or warn why not.

        After a refusal, ``ModelCheckpoint`` goes on as if it had saved, so its links and removals are skipped too.
        """
        model = ShardedModel.of(self._trainer.lightning_module) or self.unsharded
        reason = self._objection(model)
        self._refused = reason is not None
        if reason or model is None:
            rank_zero_warn(f"{path} was not saved: {reason}.")
            return
        self.write(checkpoint, path, model, self._job.checkpoints.all_ranks, plugin)
        if self._step != self._trainer.global_step:
            self._step = self._trainer.global_step
            self._saved = {}
        self._saved[path] = "optimizer_states" not in checkpoint
        self._outdated.discard(path)

    def write(
        self,
        checkpoint: dict[str, Any],
        path: str,
        model: ShardedModel | FormerModel,
        participants: Participants,
        plugin: CheckpointPlugin,
    ) -> None:
        """Add the Trainer's part of the section, and save. All participants make this call, and no other rank is needed."""
        loop = self._resume.loop_state(checkpoint) if "optimizer_states" in checkpoint else None
        section = Section(models=huggingface.describe(model.module), own=RankState(loop=loop))
        optimizers = self._trainer.optimizers
        self._job.checkpoints.save(
            checkpoint, section, path, {"": model}, optimizers, participants, self._may_be_async, plugin
        )

    def outdate_this_steps_saves(self) -> None:
        if self._step == self._trainer.global_step:
            self._outdated.update(self._saved)

    def save_again_if_outdated(self, path: str) -> None:
        """The first rank's path counts, as in any save."""
        if self._job.topology.world.first(path in self._outdated):
            weights_only = self._job.topology.world.first(self._saved.get(path))
            self._trainer.save_checkpoint(path, weights_only=weights_only)

    def file_exists(self, path: str, trainer: Trainer) -> bool:
        exists = trainer.is_global_zero and self._saver.will_exist(path)
        return trainer.strategy.reduce_boolean_decision(exists, all=False)

    def link(self, trainer: Trainer, source: str, path: str) -> None:
        if not self._refused:
            self._saver.link(source, path, self._async and self._may_be_async)

    def remove(self, path: str, plugin: CheckpointPlugin) -> None:
        if not self._refused:
            self._saver.remove(path, self._async and self._may_be_async, plugin)

    def load(self, path: str, weights_only: bool | None, plugin: CheckpointPlugin) -> dict[str, Any]:
        """Read the checkpoint on all ranks. Lightning then calls the strategy to load the weights and the optimizers."""
        job = self._job
        is_fitting = self._trainer.state.fn == TrainerFn.FITTING
        mesh = parameter_mesh(job.topology, job.options)
        checkpoint = job.checkpoints.load(path, weights_only, mesh, is_fitting, plugin)
        require_lightning_checkpoint(checkpoint, path)
        section = Section.of(checkpoint)
        is_from_a_trainers_run = section.mesh is not None and section.fabric is None
        if is_fitting and is_from_a_trainers_run and "optimizer_states" in checkpoint:
            self._resume.load(checkpoint, section, MeshSizes.of(job.topology.mesh))
        return checkpoint


def save_without_run(
    checkpoint: dict[str, Any], path: str, module: nn.Module, sharded: bool, is_first: bool, plugin: CheckpointPlugin
) -> None:
    """Save after only ``strategy.connect(module)``, or where other processes ran. Another Trainer may have sharded it."""
    if empty := [key for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor) and value.is_meta]:
        raise RuntimeError(
            f"A checkpoint needs values, but these tensors are on the meta device: {listed(empty)}."
            " Save it once a Trainer has run the model."
        )
    checkpoint = dict(checkpoint)
    Section(format=FORMAT, optimizer_params=[], models=huggingface.describe(module)).store_in(checkpoint)
    if (model := ShardedModel.of(module)) is not None:
        model.coordinator.serve_until_all_arrive()
        world = model.topology.world
        saver = Saver(Participants.all_ranks(model.topology, world), model.topology.device, model.coordinator.serving)
        saver.save(checkpoint, world.first(path), sharded, background=False, plugin=plugin)
    elif is_first:
        Saver().save(checkpoint, path, sharded, background=False, plugin=plugin)


def remove_without_run(path: str, is_first: bool, plugin: CheckpointPlugin) -> None:
    if is_first:
        Saver().remove(path, background=False, plugin=plugin)


def _warn_of_missed_uploads(trainer: Trainer, sharded: bool, in_background: bool) -> None:
    """Lightning's loggers upload only what is a file at the moment when they look."""
    for name in (type(logger).__name__ for logger in trainer.loggers if internals.uploads_checkpoints(logger)):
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
