"""Each rank's random state and place in its data, so that a resumed run goes on as the unbroken one would have."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader

from lightning_hsdp.checkpoint.schema import LoopState, MeshSizes, Section
from lightning_hsdp.mesh.axes import ranks_text
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.trainer import internals
from lightning_hsdp.trainer.loaders import UnstartedLoader, restore_after_epoch


def _random_state(device: torch.device) -> dict[str, Any]:
    """The generators' state, in types that ``weights_only`` accepts. Asking another rank's GPU would give it a context."""
    state = internals.random_state(include_cuda=False)
    kind, keys, *rest = state["numpy"]
    state["numpy"] = (kind, keys.tolist(), *rest)
    if device.type != "cpu":
        state["device"] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    internals.set_random_state({**state, "torch": state["torch"].clone()})
    if device.type != "cpu" and "device" in state:
        torch.get_device_module(device).set_rng_state(state["device"].clone(), device)


def _generators(loaders: Sequence[object]) -> list[torch.Generator]:
    """The loaders' and samplers' own generators, which no ``state_dict`` holds from one epoch to the next."""
    owners = [owner for loader in loaders for owner in (loader, *internals.samplers(loader))]
    found = [getattr(owner, "generator", None) for owner in owners]
    return [generator for generator in dict.fromkeys(found) if isinstance(generator, torch.Generator)]


def _fit_loop_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})


class Resume:
    """Notes this rank's own state as a run goes, and puts a loaded one back at the moments that the loops need it."""

    def __init__(self, trainer: Trainer, device: torch.device, patches: Patches) -> None:
        self._trainer = trainer
        self._device = device
        # Lightning declares its trackers as their base class, which lacks the counters that are used here.
        self._epochs: Any = trainer.fit_loop.epoch_progress
        # The loaded state, until the first batch is fetched.
        self._loaded: LoopState | None = None
        self._before_read_ahead: list[object] | None = None
        self._validated = True
        self._prepared_in = -1
        # For each sampler that Lightning has wrapped: the random state from which it drew this epoch's order.
        self._orders: list[dict[str, Any] | None] = []
        # Undone for each new set of loaders, so that the old ones can be freed.
        self._sampler_patches = patches.enter_context(Patches())
        self._is_set_up = False
        # What is undone once Lightning has set up the loaders.
        self._unstarted = ExitStack()

    def _datamodule_key(self) -> str:
        return type(self._trainer.datamodule).__qualname__  # type: ignore[attr-defined]

    def loop_state(self, checkpoint: dict[str, Any]) -> LoopState:
        trainer = self._trainer
        loaders = _fit_loop_state(checkpoint).get("combined_loader")
        return LoopState(
            random=self._capture(internals.train_loaders(trainer)),
            orders=self._orders,
            loaders=self._before_read_ahead if loaders and internals.reads_ahead(trainer) else loaders,
            datamodule=checkpoint.get(self._datamodule_key()),
            loaders_made_in=internals.loaders_made_in(trainer),
            epoch_over=internals.epoch_data_is_used_up(trainer),
            next_epoch=self._epochs.total.started,
            validation_due=not self._validated and trainer.training and internals.validation_follows(trainer),
        )

    def load(self, checkpoint: dict[str, Any], section: Section, mesh: MeshSizes) -> None:
        """Put this rank's state where Lightning will find it, or warn that it does not fit the run's ``mesh``."""
        loop = _fit_loop_state(checkpoint)
        saved = section.own.loop if section.own is not None else None
        if saved is None:
            message = (
                f"The checkpoint holds state for each of {section.describe_ranks()}, which cannot be mapped onto {ranks_text(mesh.shape)}."
                " Weights, optimizers, schedulers and counters are restored, but random generators are not."
            )
            if loop.pop("combined_loader", None):
                message += " The data loaders start their epoch from its beginning."
            rank_zero_warn(message)
            return
        if saved.loaders:
            loop["combined_loader"] = copy.deepcopy(saved.loaders)
        if saved.datamodule is not None and self._datamodule_key() in checkpoint:
            checkpoint[self._datamodule_key()] = saved.datamodule
        self._loaded = saved

    def prepare_loader(self, loader: object) -> None:
        if not self._trainer.training:
            return
        # Lightning starts the first iterator before it tells the sampler the epoch.
        internals.set_sampler_epoch(loader, self._epochs.current.processed)
        if self._epochs.current.processed != self._prepared_in:
            self._prepared_in = self._epochs.current.processed
            self._orders = []
            self._sampler_patches.close()
        index = len(self._orders)
        self._orders.append(None)

        def draw_order() -> None:
            saved = self._loaded.orders if self._loaded and not self._loaded.epoch_over else []
            if index < len(saved) and (state := saved[index]):
                self._apply(state, [loader])
            self._orders[index] = self._capture([loader])

        for sampler in internals.samplers(loader):
            if isinstance(sampler, DistributedSamplerWrapper):  # It lists the inner order anew for every iterator.
                self._sampler_patches.before(sampler.dataset, "_DatasetSamplerWrapper.reset", draw_order)

    def _stateful_loaders(self) -> list[Any]:
        return [loader for loader in internals.train_loaders(self._trainer) if hasattr(loader, "load_state_dict")]

    def _not_starting_loaders(self) -> AbstractContextManager[None]:
        unstarted = [UnstartedLoader(loader) for loader in internals.train_loaders(self._trainer)]
        return internals.with_train_loaders(self._trainer, unstarted)

    def set_up_loaders(self, original: Callable[[], None]) -> None:
        with self._unstarted:
            original()

    def before_loaders_start(self) -> None:
        """After an epoch's end, the loaders are started in `start_epoch` and nowhere else."""
        loaded = None if self._is_set_up else self._loaded
        self._is_set_up = True
        if loaded and loaded.loaders_made_in >= 0:
            self._unstarted.callback(internals.set_loaders_made_in, self._trainer, loaded.loaders_made_in)
        if loaded and loaded.epoch_over:
            limit = self._trainer.limit_train_batches
            for loader, state in zip(self._stateful_loaders(), loaded.loaders or (), strict=False):
                restore_after_epoch(loader, state, is_limited=isinstance(limit, int) or limit < 1)
            self._unstarted.enter_context(self._not_starting_loaders())

    def _capture(self, loaders: Sequence[object]) -> dict[str, Any]:
        return {**_random_state(self._device), "generators": [g.get_state() for g in _generators(loaders)]}

    def _apply(self, state: dict[str, Any], loaders: Sequence[object]) -> None:
        _set_random_state(state, self._device)
        for generator, saved in zip(_generators(loaders), state["generators"], strict=False):
            generator.set_state(saved.clone())

    def on_train_start(self) -> None:
        if self._trainer.ckpt_path is not None:
            internals.mark_step_saved(self._trainer)
        if self._loaded and self._loaded.epoch_over:
            self._restore_random_state()

    def start_epoch(self, original: Callable[[Iterable[object]], None], fetcher: Iterable[object]) -> None:
        trainer = self._trainer
        if not (self._loaded and self._loaded.epoch_over and trainer.current_epoch >= self._loaded.next_epoch):
            original(fetcher)
            return
        # The unbroken run starts its iterator here, which draws a seed. Lightning may not, and if the loader has no
        # length, it keeps the finished epoch's batch count.
        loaders = internals.train_loaders(trainer)
        trainer.fit_loop.epoch_loop.batch_progress.reset_on_run()
        # With `max_steps`, it also counts the finished epoch a second time, which would shift every later shuffle.
        progress = self._epochs
        progress.total.processed = progress.total.completed
        progress.current.processed = progress.current.completed
        for loader in loaders:
            internals.set_sampler_epoch(loader, progress.current.processed)
        with self._not_starting_loaders():
            original(fetcher)
        iter(fetcher)
        self._loaded = LoopState(random=self._capture(loaders))

    def before_fetch(self) -> None:
        if self._loaded:
            self._restore_random_state()
            self._loaded = None
        if internals.reads_ahead(self._trainer):
            self._before_read_ahead = [copy.deepcopy(loader.state_dict()) for loader in self._stateful_loaders()]
        self._validated = False

    def on_validation(self) -> None:
        self._validated = True

    def _restore_random_state(self) -> None:
        assert self._loaded is not None
        # Lightning skips a validation that was due right after the save. Its loaders would each have drawn a seed.
        loaders = internals.validation_loaders(self._trainer) if self._loaded.validation_due else []
        self._apply(self._loaded.random, internals.train_loaders(self._trainer))
        for loader in loaders:
            if isinstance(loader, DataLoader) and loader.generator is None:
                torch.empty((), dtype=torch.int64).random_()
