"""Turning a model's calls into the engine's steps, and finding the models that a loss comes from."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.autograd import next_number
from lightning_hsdp.engine import step
from lightning_hsdp.engine.backward.search import reached_by
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.job import Job

T = TypeVar("T")
_SAME_CALLS = "Every rank must run the same training forwards and backwards, so even out the data. Evaluation may be uneven under `torch.no_grad()`."
AFTER_TEARDOWN = "`strategy.teardown()` has ended this run. To train on, call `fabric.launch()`, and set up the model and optimizer again."


class ShardedModuleWrapper(nn.Module):
    """Wraps a sharded module, as ``DistributedDataParallel`` wraps a plain one. ``number`` counts the job's models."""

    def __init__(self, model: ShardedModel, number: int, job: Job, before_forward: Callable[[], None]) -> None:
        super().__init__()
        self.module = model.module
        self.model = model
        self.number = number
        self._job = job
        self._before_forward = before_forward
        # Some models are trained in eval mode, which shows only at their first backward.
        self.trains_in_eval = False
        # Whether any forward has added to an autograd graph.
        self.has_graph = False
        # Autograd's sequence number at the start of the latest forward.
        self._first_number = 0
        self._may_train = True

    def end_training(self) -> None:
        """At the strategy's teardown. The model stays sharded, and can still be evaluated."""
        self._may_train = False
        self.trains_in_eval = False
        self.model.reset()

    @torch.compiler.disable(recursive=False)
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as running:
            training = self._begin(running, [*args, *kwargs.values()])
            return self._end(self.module(*args, **kwargs), running, training)

    @torch.compiler.disable
    def _begin(self, running: ExitStack, inputs: list[object]) -> bool:
        self._before_forward()
        training = torch.is_grad_enabled() and (self.module.training or self.trains_in_eval)
        if training and not self._may_train:
            raise RuntimeError(AFTER_TEARDOWN)
        if training and self.model.phase in (Phase.IDLE, Phase.UPDATE):
            barriers = self._job.barriers
            name = f"a training forward of model {self.number}"
            barriers.before_training_call(name, _SAME_CALLS, starts_step=not self.model.has_unaveraged_gradients)
            if barriers.buffers_differ and not self.model.has_unaveraged_gradients:
                self.model.buffers.share()
        # In generation, the later arguments may hold keys and values for this rank's heads alone.
        running.enter_context(step.forward(self.model, training, inputs if training else inputs[:1]))
        self._first_number = next_number()
        return training

    @torch.compiler.disable
    def _end(self, output: T, running: ExitStack, training: bool) -> T:
        running.close()
        self.has_graph |= next_number() > self._first_number
        # Such as a frozen teacher, for which no backward will come.
        if training and not self.has_graph and self.model.phase is Phase.IDLE:
            self.model.reshard()
        return output

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A model that Fabric has sharded cannot be copied or pickled. Copy it before `fabric.setup`, or save it with `fabric.save`."
        )


def modules_reached_by(loss: Tensor, modules: list[ShardedModuleWrapper], job: Job) -> list[ShardedModuleWrapper]:
    """The models that a backward from ``loss`` runs through: those whose forwards or parameters are in its graph."""
    reached = reached_by(loss, [module.model for module in modules])
    found = sorted(module.number for module in modules if module.model in reached)
    job.barriers.before_training_call(f"a backward through models {found}", _SAME_CALLS)
    return [module for module in modules if module.number in found]
