"""Lightning's steps, backward and optimizer step on a sharded model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint.optimizers import parameters
from lightning_hsdp.guards.hints import PARTIAL_ITEM
from lightning_hsdp.model import ShardedModel
from lightning_hsdp.precision import HSDPPrecision
from lightning_hsdp.sharding.apply import REPLACED
from lightning_hsdp.sharding.slots import listed


class Steps:
    def __init__(self, model: ShardedModel, precision: HSDPPrecision) -> None:
        self.model, self._precision = model, precision
        model.scope.autocast = precision.forward_context
        precision.replicas_differ = model.replicas_differ
        precision.before_update = self._before_update
        _compat.refuse_partial_item(PARTIAL_ITEM)

    def connect(self, optimizers: list[Optimizer]) -> None:
        if stale := [getattr(p, REPLACED) for o in optimizers for p in parameters(o) if hasattr(p, REPLACED)]:
            raise ValueError(
                f"The optimizer holds parameters from before the model was sharded, so they would never train: {listed(stale)}."
                " Take them from the module inside `configure_optimizers`."
            )
        for optimizer in optimizers:
            if isinstance(optimizer, torch.optim.LBFGS):
                raise ValueError("LBFGS needs the whole gradient as one vector, so it cannot run on shards. Use DDP.")
            if self.model.options.accumulate_unsharded:
                _compat.around(optimizer, "zero_grad", self._zero_optimizer_grad(optimizer))
        if not self.model.module.automatic_optimization:
            self._support_manual_optimization()

    def _zero_optimizer_grad(self, optimizer: Optimizer) -> Callable[..., None]:
        def zero_grad(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.model.gradients.discard(parameters(optimizer))
            original(*args, **kwargs)

        return zero_grad

    def _support_manual_optimization(self) -> None:
        """A manual step may toggle and zero gradients while modules hold gathered copies of the parameters."""
        model = self.model

        def toggle(original: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
            original(optimizer)
            model.scope.refresh()

        def zero_grad(module: nn.Module, set_to_none: bool = True) -> None:
            shards = {id(p.gathered): p.shard for unit in model.units for p in unit.params if p.gathered is not None}
            params = nn.ParameterList(shards.get(id(param), param) for param in module.parameters())
            model.gradients.discard(params)
            params.zero_grad(set_to_none)

        _compat.around(model.module, "toggle_optimizer", toggle)
        _compat.around(model.module, "untoggle_optimizer", toggle)
        for module in model.module.modules():
            if type(module).zero_grad is nn.Module.zero_grad:
                vars(module)["zero_grad"] = MethodType(zero_grad, module)

    @contextmanager
    def training(self) -> Iterator[None]:
        with self.model.scope.training_batch(), _compat.without_profiler_labels(), self.model.scope.step(training=True):
            yield
        if not self.model.module.automatic_optimization:
            self.model.scope.reshard()
            self.model.buffers.share()

    def evaluating(self) -> AbstractContextManager[None]:
        return self.model.scope.step(training=False)

    def backward(self, loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        model, precision = self.model, self._precision
        with model.scope.training_batch(), _compat.without_profiler_labels():
            loss = precision.pre_backward(loss, model.module)
            if model.sync is not None:
                model.sync.loss_scale = precision.loss_scale()
            model.gradients.backward(
                loss, lambda end: precision.backward(end, model.module, optimizer, *args, **kwargs)
            )
            return precision.post_backward(loss, model.module)

    def _before_update(self) -> None:
        self.model.flaw = "the exception came in the middle of an optimizer step, which left some weights updated"

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        model = self.model
        with model.scope.training_batch(), _compat.update_on_parts(optimizer), ExitStack() as updating:

            def closure_then_reshard() -> Any:
                updating.close()
                model.flaw = None
                result = closure()
                model.scope.collectives += 1  # The norm's.
                model.gradients.complete()
                model.scope.reshard()
                if model.sync is not None:
                    model.sync.before_step(optimizer)
                if model.replicated:  # Foreach and fused optimizers put whole and sharded parameters in one call.
                    updating.enter_context(implicit_replication())
                return result

            result = self._precision.optimizer_step(optimizer, model.module, closure_then_reshard, **kwargs)
        model.scope.reshard()  # A hook may have run a forward, and its gathered weights are now out of date.
        if model.sync is not None:
            with model.gradients.peer_wait.running(), model.gradients.replica_wait.running():
                model.sync.after_step()
        model.flaw = None
        if model.module.automatic_optimization:
            model.buffers.share()
        return result

    def end_training(self) -> None:
        if self.model.sync is not None:
            self.model.sync.on_train_end()
            self.model.buffers.share_across_replicas()
