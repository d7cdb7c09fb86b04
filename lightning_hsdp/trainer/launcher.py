"""Running the ranks as child processes, for any ``start_method`` but "popen", and getting the weights back."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher, _WorkerOutput
from lightning.pytorch.trainer.call import _call_and_handle_interrupt, _call_configure_model
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.distributed.tensor import DTensor
from typing_extensions import override

from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.checkpoint.modules import fill_module
from lightning_hsdp.mesh.placement import whole
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.trainer import internals
from lightning_hsdp.weights import huggingface


class TrainerLauncher(_MultiProcessingLauncher):
    """Lightning's would hand back shards, skip the children's ``on_exception`` hooks, and fill no meta model."""

    # Whether this copy of the launcher is in a rank, which must start no more.
    in_child = False

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        assert trainer is not None
        if self.in_child:
            return function(*args, **kwargs)
        trainer.lightning_module.trainer = trainer  # So that this process saves no untrained weights on an exception.
        return super().launch(partial(_run_rank, trainer, function), *args, trainer=trainer, **kwargs)

    @override
    def get_extra_results(self, trainer: Trainer) -> dict[str, Any]:
        return {**super().get_extra_results(trainer), "models": huggingface.describe(trainer.lightning_module)}

    @override
    def _recover_results_in_main_process(self, worker_output: _WorkerOutput, trainer: Trainer) -> None:
        if worker_output.weights_path:
            path = os.fspath(worker_output.weights_path)
            try:
                _take_weights(trainer, path, worker_output.extra["models"])
                trainer.strategy.checkpoint_io.remove_checkpoint(path)
            except Exception as error:  # The training itself has succeeded.
                rank_zero_warn(f"This process could not take the trained weights, which are kept in {path}: {error}")
        super()._recover_results_in_main_process(worker_output._replace(weights_path=None), trainer)


def _take_weights(trainer: Trainer, path: str, models: dict[str, Any]) -> None:
    """Load the ranks' result into the parent process's module, which may be unbuilt or on the meta device."""
    module = trainer.lightning_module
    strategy = trainer.strategy
    weights = strategy.checkpoint_io.load_checkpoint(path, weights_only=False)
    assert isinstance(strategy, BaseStrategy)
    if not weights.keys() <= module.state_dict().keys():
        _call_configure_model(trainer)
    with Patches() as patches:
        patches.ignore_warning(".*copying from a non-meta parameter")
        lacking = module.load_state_dict(weights, strict=False).unexpected_keys
    fill_module(module, weights, models, strategy.initialization.recording, path)
    internals.set_device(module, torch.device("cpu"))
    if lacking:
        raise ValueError(f"Only the ranks have built {listed(lacking, 3)}. Build them in `configure_model`.")


def _run_rank(trainer: Trainer, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def gather_shards(module: nn.Module, state: dict[str, Any], *_: object) -> None:
        for key in [key for key, value in state.items() if isinstance(value, DTensor)]:
            gathered = whole(state[key])
            state[key] = gathered.cpu() if trainer.local_rank == 0 else None

    launcher = trainer.strategy.launcher
    assert isinstance(launcher, TrainerLauncher)
    launcher.in_child = True
    try:
        result = _call_and_handle_interrupt(trainer, function, *args, **kwargs)
    except SystemExit as stopped:  # After an exit without an error, the parent would wait for a result for ever.
        raise RuntimeError(f"The run was stopped by {type(stopped).__name__}.") from stopped
    if trainer.state.fn == TrainerFn.FITTING:
        # Lightning takes the state dict next, and then the process ends, so nothing closes these patches.
        handle = trainer.lightning_module.register_state_dict_post_hook(gather_shards)
        Patches().undo_with("LightningModule.register_state_dict_post_hook", handle.remove)
    return result
