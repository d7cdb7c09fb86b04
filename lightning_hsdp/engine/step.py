"""A training step, from top to bottom. ``models`` are those that take part: one under a Trainer, any under Fabric."""

import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.autograd import BackwardCall
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.unit import without_profiler_labels
from lightning_hsdp._torch.tensors import own_grad, without_overrides
from lightning_hsdp.engine.backward.run import run_backward
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.proxy.origins import check_origins_before_update
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.optim.runner import OptimizerRunner
from lightning_hsdp.optim.shards import ELEMENTWISE
from lightning_hsdp.optim.state import parameters, swap_in_shards
from lightning_hsdp.replica_sync.exact import average_what_differs
from lightning_hsdp.support.patches import temporarily

_HALF_UPDATED = "the exception came in the middle of an optimizer step, which left some weights updated"


def optimizer_step(
    models: Sequence[ShardedModel],
    precision: ShardedPrecision,
    runner: OptimizerRunner,
    forward_and_backward: Callable[[], object],
    update: Callable[[Callable[[], object]], object],
    clip: Callable[[], object] = lambda: None,
    clip_may_edit: bool = False,
    ends_batch: bool = True,
) -> object:
    """Forward, backward, reduce, clip and update. ``update`` gets a closure for the optimizer, which does all but the last."""
    optimizer = runner.optimizer
    tracker = runner.tracker
    coordinator = tracker.coordinator

    def closure() -> object:
        _mark_unsafe(models, None)
        loss = forward_and_backward()
        reduce_and_clip()
        return loss

    @torch.compiler.disable  # The user may have compiled the optimizer's step, and with it the closure.
    def reduce_and_clip() -> None:
        for model in models:
            _before_update(model, optimizer)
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
        _after_update(model, optimizer)
        model.sync.after_step()
        model.schedule.uses.next_step()
        if ends_batch:
            _advance_round(model)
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
    _advance_round(model)
    model.refresh_views()
    _mark_unsafe([model], None)


@contextmanager
def forward(model: ShardedModel, training: bool, batch: object) -> Iterator[None]:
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


def finish_round(model: ShardedModel, applies_round: bool = False) -> bool:
    """On all ranks: leave replicas that take local steps with the same weights and buffers. Returns whether any differed."""
    if not model.link.local_sgd:
        return False
    model.reshard()
    if applies_round:
        model.sync.apply_round()
    differed = [model.sync.finish_round(), _average_late_parameters(model)]
    have_changed = agreements.on_any_rank(model.topology.world, any(differed))
    model.buffers.share_across_replicas()
    model.refresh_views()
    return have_changed


def _average_late_parameters(model: ShardedModel) -> bool:
    """Those that have joined the module since it was sharded, such as a teacher's, if all ranks have them."""
    late = [param for param in model.module.parameters() if id(param) not in model.names]
    kinds = [(param.shape, param.dtype) for param in late]
    is_alike = agreements.same_late_parameters(model.topology.world, zlib.crc32(repr(kinds).encode()))
    return is_alike and average_what_differs(list(map(local, late)), model.link)


def _before_update(model: ShardedModel, optimizer: Optimizer) -> None:
    if any(use.is_call for use in model.schedule.uses):  # A forward has had no backward yet.
        for parameter in filter(None, map(model.schedule.parameters.find, parameters(optimizer))):
            parameter.before_write()


def _after_update(model: ShardedModel, optimizer: Optimizer) -> None:
    """Under DDP, autograd counts the steps of torch's own optimizers, unless they are fused."""
    if type(optimizer) not in ELEMENTWISE or model.options.dtypes.param is not None:
        return
    has_calls = any(use.is_call for use in model.schedule.uses)
    counted = {id(p) for group in optimizer.param_groups if not group.get("fused") for p in group["params"]}
    with without_overrides():
        for parameter in model.schedule.parameters.all if has_calls else model.schedule.parameters.of[model.root]:
            is_updated = id(parameter.shard) in counted and own_grad(parameter.shard) is not None
            if is_updated and not parameter.is_rounded_for_autocast:
                parameter.outdate_graphs()


def _advance_round(model: ShardedModel) -> None:
    if model.sync.is_due:  # A hook may have run, and a round changes the shards and waits for other replicas.
        model.coordinator.serve_until_all_arrive()
    with model.gradients.peer_wait.running(), model.gradients.replica_wait.running():
        model.sync.advance()


def _mark_unsafe(models: Sequence[ShardedModel], reason: str | None) -> None:
    for model in models:
        model.unsafe_to_save_because = reason
