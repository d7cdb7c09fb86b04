"""A training step, from top to bottom. ``models`` are those that take part: one under a Trainer, any under Fabric."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.autograd import BackwardCall
from lightning_hsdp._torch.fsdp2.unit import without_profiler_labels
from lightning_hsdp.engine.backward.run import run_backward
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.proxy.origins import check_origins_before_update
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.optim.state import parameters, swap_in_shards
from lightning_hsdp.support.patches import temporarily

_HALF_UPDATED = "the exception came in the middle of an optimizer step, which left some weights updated"


def optimizer_step(
    models: Sequence[ShardedModel],
    precision: ShardedPrecision,
    runner: OptimizerRunner,
    forward_and_backward: Callable[[], Any],
    update: Callable[[Callable[[], Any]], Any],
    clip: Callable[[], object] = lambda: None,
    clip_may_edit: bool = False,
    ends_batch: bool = True,
) -> Any:
    """Forward, backward, reduce, clip and update. ``update`` takes the first four as the optimizer's closure."""
    optimizer = runner.optimizer
    tracker = runner.tracker
    coordinator = tracker.coordinator

    def closure() -> Any:
        _mark_unsafe(models, None)
        loss = forward_and_backward()
        reduce_and_clip()
        return loss

    @torch.compiler.disable  # The user may have compiled the optimizer's step, and with it the closure.
    def reduce_and_clip() -> None:
        for model in models:
            model.before_update(optimizer)
        coordinator.serve_until_all_arrive()
        for model in models:
            model.finish_reductions()
            model.sync.before_step(optimizer)
        precision.unscale_gradients(optimizer)
        precision.measure_and_clip(optimizer, clip, clip_may_edit)
        if clip_may_edit:
            coordinator.serve_until_all_arrive()
        tracker.forget_own_values()
        check_origins_before_update(tracker, parameters(optimizer))
        _mark_unsafe(models, _HALF_UPDATED)

    with ExitStack() as step:
        for model in models:
            step.enter_context(model.updating())
            step.enter_context(temporarily(model, "is_stepping", True))
        result = runner.run(closure, update)
    coordinator.optimizer_steps += 1
    for model in models:
        model.reshard()  # A hook may have run a forward, and its gathered weights are now out of date.
        model.after_update(optimizer)
        model.sync.after_step()
        model.schedule.visits.next_step()
        if ends_batch:
            model.advance_round()
        model.refresh_views()
    _mark_unsafe(models, None)
    return result


@contextmanager
def direct_step(model: ShardedModel, optimizer: Optimizer) -> Iterator[None]:
    """Around a step that the user's code or a wrapper calls. One inside another step is a part of that."""
    swap_in_shards(optimizer)
    model.sync.before_step(optimizer)
    with temporarily(model, "is_stepping", True):
        yield
    if not model.is_stepping:
        model.schedule.coordinator.optimizer_steps += 1
        model.sync.after_step()


def between_batches(model: ShardedModel) -> None:
    """Send or apply a round that had to wait, since a backward of its batch might still have needed the weights."""
    if not model.sync.is_due:
        return
    model.reshard()
    _mark_unsafe([model], _HALF_UPDATED)
    model.advance_round()
    model.refresh_views()
    _mark_unsafe([model], None)


@contextmanager
def forward(model: ShardedModel, training: bool, batch: Any) -> Iterator[None]:
    """Around the user's code for one batch."""
    if model.phase not in (Phase.UNSHARDED, Phase.BACKWARD):
        model.same_batch.before_batch(batch)
    with without_profiler_labels(), model.schedule.forward(training):
        yield


def backward(
    models: Sequence[ShardedModel],
    precision: ShardedPrecision,
    scaled_loss: Tensor,
    run_hooks: Callable[[Tensor], object],
    has_hooks: bool,
) -> None:
    """Each unit's gradients are reduced as soon as they are complete.

    ``run_hooks`` is the adapter's way to ``loss.backward()``. It is needed only if it ``has_hooks`` of the user's, or
    passes arguments on, and the `BackwardRouter` then catches the backward that it starts.
    """
    for model in models:
        model.same_batch.before_backward(scaled_loss)
        model.sync.before_backward(precision.loss_scale)
    if models and not has_hooks and BackwardCall.is_plain_loss(scaled_loss):
        run_backward(BackwardCall.from_loss(scaled_loss), models, others=models[0].router.models)
        return
    with ExitStack() as awaiting:
        for model in models:
            awaiting.enter_context(temporarily(model, "awaits_backward_on", threading.get_ident()))
        run_hooks(scaled_loss)


def _mark_unsafe(models: Sequence[ShardedModel], reason: str | None) -> None:
    for model in models:
        model.unsafe_to_save_because = reason
