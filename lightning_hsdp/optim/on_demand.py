"""The layout "on demand", for an optimizer that `known.py` lacks, and the layout of a wrapper around other optimizers.

The optimizer's tensors act as full tensors, and are all-gathered when they must be. Elementwise work, and the state that
comes of it, stay sharded. An optimizer that asks for a tensor's memory, or for its own rank, goes on from that very call in
the layout "whole".
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import own_grad, set_own_grad, tree_map_only
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import UNNAMED
from lightning_hsdp.engine.proxy.full_tensor import is_lookup
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.engine.proxy.sharded import number_gradients
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.mesh.placement import conform, laid_out_alike, whole, with_part
from lightning_hsdp.optim.facade import Facade
from lightning_hsdp.optim.layout import Closure, OptimizerLayout
from lightning_hsdp.optim.seeds import OptimizerSeeds
from lightning_hsdp.optim.shards import adopt_state
from lightning_hsdp.optim.state import leaves, mapped, parameters, settings_of
from lightning_hsdp.optim.whole import WholeLayout, mean_loss, trained_shards
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.patches import Patches, temporarily
from lightning_hsdp.weights.replaced import redirect_to, successor


class _FacadeLayout(OptimizerLayout):
    """The base for unknown optimizers. Their tensors look plain, and the ranks compare what is done with them."""

    def __init__(self, optimizer: Optimizer, link: Link, tracker: ShardTracker) -> None:
        super().__init__(optimizer, link, tracker)
        self._facade = Facade(self.tracker)
        self.is_stepping = False

    def stepping(self) -> ExitStack:
        stack = ExitStack()
        stack.enter_context(temporarily(self, "is_stepping", True))
        return stack

    def evaluate(self, closure: Closure) -> Any:
        with temporarily(self, "is_stepping", False):
            loss = closure()
        if not isinstance(loss, Tensor):
            return mean_loss(loss, self)
        if isinstance(loss, _LazyMeanLoss):
            return loss
        lazy = loss.detach().as_subclass(_LazyMeanLoss)
        lazy.own = loss
        lazy.layout_of_step = self
        return lazy

    def returned(self, result: Any) -> Any:
        is_own = isinstance(result, _LazyMeanLoss) and result.layout_of_step is self
        return result.value() if is_own else result

    @contextmanager
    def updating(self) -> Iterator[None]:
        optimizer = self.optimizer
        params = parameters(optimizer)
        number_gradients(params)
        adopt_state(optimizer)
        tensors = _tensors_of(optimizer)
        with Patches() as step:
            step.enter_context(torch.compiler.set_stance("force_eager"))
            step.enter_context(self.coordinator.spmd_region())
            step.enter_context(_restoring_replica_flags(params))
            followed = self._follow_views_alike(tensors) if self.coordinator.any_rank_has_full_copies else []
            step.callback(followed.clear)
            step.enter_context(temporarily(self.coordinator, "compares_reads", True))
            step.enter_context(temporarily(self.coordinator, "edits_digest", 0))
            on_memory_use = partial(self._on_memory_use, step)
            step.enter_context(temporarily(self.tracker, "before_memory_use", on_memory_use))
            step.before(dist, "distributed.get_rank", partial(on_memory_use, "asks for its rank"))
            step.callback(adopt_state, optimizer)
            step.callback(self._facade.remove)
            self._facade.apply(tensors)
            del tensors  # The step may replace its state, and free the old.
            yield
            _average_kept_losses(optimizer)

    def _on_memory_use(self, step: ExitStack, cause: str = "needs its tensors' own memory") -> None:
        """Called when the optimizer does what a facade cannot serve. ``step`` closes when the update ends."""
        raise NotImplementedError

    def _follow_views_alike(self, tensors: list[object]) -> list[Tensor]:
        """Each write refreshes a tensor's views, which takes all ranks. So in this step, all keep the views that any has."""
        records = [record_of(each) for each in tensors if isinstance(each, DTensor)]
        named = {record.number: record for record in records if record and record.number != UNNAMED}
        mine = [number for number, record in named.items() if record.has_full_copies]
        anywhere = agreements.numbers_on_any_rank(self.topology.replica.host, mine)
        return [named[number].memory_of_views() for number in anywhere]


class WrapperLayout(_FacadeLayout):
    """The layout of a wrapper, such as Lookahead. Each optimizer inside it has a layout of its own."""

    def place_state(self) -> None:
        adopt_state(self.optimizer)

    def around_inner(self, inner: Optimizer) -> ExitStack:
        stack = ExitStack()
        if self.coordinator.compares_reads:
            stack.enter_context(torch.compiler.set_stance("default"))
            stack.enter_context(temporarily(self.coordinator, "compares_reads", False))
            stack.enter_context(temporarily(self.tracker, "before_memory_use", lambda: None))
            stack.enter_context(self._facade.suspended(_tensors_of(inner)))
        return stack

    def _on_memory_use(self, step: ExitStack, cause: str = "") -> None:
        """A wrapper cannot switch to "whole" around the others' layouts, so its tensors go on as they are between steps."""
        if not self._facade.is_in_call and self.coordinator.compares_reads:
            self._facade.remove()


class OnDemandLayout(_FacadeLayout):
    """``set_layout`` replaces this layout by another, and takes the cause for its warning."""

    name = "on demand"

    def __init__(
        self,
        optimizer: Optimizer,
        link: Link,
        tracker: ShardTracker,
        seeds: OptimizerSeeds,
        set_layout: Callable[[OptimizerLayout, str], None],
    ) -> None:
        super().__init__(optimizer, link, tracker)
        self._seeds = seeds
        self._set_layout = set_layout

    def describe(self) -> str:
        return (
            "on demand: elementwise work stays on shards, and any other gathers."
            " If it treats each parameter by itself but needs whole ones, `optimizer_layout='owners'` is faster."
        )

    def placed(self, param: Tensor, state: Any) -> Any:
        def place(_: object, value: Any) -> object:
            if not isinstance(value, DTensor) or _is_sharded_like(value, param):
                return value
            value = conform(value, param) if value.shape == param.shape else whole(value).to(local(value).device)
            return with_part(value, local(value).to(param.device if value.ndim else value.device, copy=True))

        return mapped(state, place)

    def stepping(self) -> ExitStack:
        stack = super().stepping()
        stack.enter_context(self._seeds.stepping())
        return stack

    def evaluate(self, closure: Closure) -> Any:
        with self._seeds.paused():
            return super().evaluate(closure)

    def _on_memory_use(self, step: ExitStack, cause: str = "needs its tensors' own memory") -> None:
        """Switch to "whole" in the middle of a step, whose variables may refer to any of the tensors."""
        if self._facade.is_in_call or not self.coordinator.compares_reads:
            return
        tensors = self._facade.remove()
        self.coordinator.request_read(len(tensors), f"runs an optimizer that {cause}", [])
        self.coordinator.compares_reads = False
        params = parameters(self.optimizer)
        trained = trained_shards(self.optimizer)
        frozen = {record_of(param) for param in params} - {record_of(param) for param in trained}
        values: dict[ShardRecord | None, Tensor] = {}
        for record in dict.fromkeys(map(record_of, [*trained, *tensors])):
            if record is not None and record not in frozen:
                values[record] = record.take_full_tensor()
        memory = {id(param): values[record_of(param)] for param in trained}
        for param in trained:
            grad = own_grad(param)
            memory[id(param)].grad = None if grad is None else values[record_of(grad)]
            # The object that the optimizer has seen is about to become a full tensor.
            set_own_grad(param, None if grad is None else with_part(param, local(grad)))
        for tensor in tensors:
            if not isinstance(tensor, torch.nn.Parameter) and (value := values.get(record_of(tensor))) is not None:
                redirect_to(tensor, value.detach())
        _replace_in_place(self.optimizer.state)
        layout = WholeLayout(self.optimizer, self.link, self.tracker, self._seeds, keeps_memory=True)
        self._set_layout(layout, f", since it {cause}")
        step.enter_context(layout.redirected(trained, memory))


class _LazyMeanLoss(Tensor):
    """What a closure has returned. An optimizer that uses it must see the same on all ranks, and so gets their mean."""

    IS_PROXY = True

    # This rank's loss, and the mean over the ranks once the optimizer has read it.
    own: Tensor
    averaged: Tensor | None = None
    layout_of_step: _FacadeLayout

    def value(self) -> Tensor:
        layout = self.layout_of_step
        if self.averaged is None and layout.is_stepping:
            # If only some ranks read it, their digests differ, which they learn before the all-reduce.
            layout.coordinator.work_digest += 1
            self.averaged = mean_loss(self.own, layout)
        return self.own if self.averaged is None else self.averaged

    @property
    def data(self) -> Tensor:  # type: ignore[override]
        return self.value().data

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if is_lookup(func):
            return func(args[0].own)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        """Some functions, such as ``torch.tensor``, do not ask ``__torch_function__``."""
        args, kwargs = tree_map_only(_LazyMeanLoss, _LazyMeanLoss.value, (args, kwargs or {}))
        return func(*args, **kwargs)


def _average_kept_losses(optimizer: Optimizer) -> None:
    """A checkpoint is saved between steps, and must have the value that the next step would read."""
    state = list(getattr(optimizer, "state", {}).values())
    settings = list(map(settings_of, optimizer.param_groups))
    for value in (*leaves([state, settings]).values(), *vars(optimizer).values()):
        if type(value) is _LazyMeanLoss:
            value.value()


def _tensors_of(optimizer: Optimizer) -> list[object]:
    params = parameters(optimizer)
    state = getattr(optimizer, "state", {})
    return [*params, *map(own_grad, params), *leaves(list(state.values())).values()]


def _is_sharded_like(value: DTensor, param: Tensor) -> bool:
    is_on_mesh = value.device_mesh is getattr(param, "device_mesh", None)
    return is_on_mesh and value.shape == param.shape and laid_out_alike(value, param)


def _replace_in_place(state: object) -> None:
    """Put each tensor's successor in its place, within the same dicts and lists, to which the step may refer."""
    if not isinstance(state, dict | list):
        return
    keys = state.keys() if isinstance(state, dict) else range(len(state))
    for key in keys:
        state[key] = successor(state[key])
        _replace_in_place(state[key])


@contextmanager
def _restoring_replica_flags(params: list[Tensor]) -> Iterator[None]:
    """Restore `may_differ_across_replicas`. An update from full tensors is no edit that the replicas must compare."""
    before: dict[ShardRecord, bool] = {
        record: record.may_differ_across_replicas for record in filter(None, map(record_of, params))
    }
    yield
    for record, may_differ_across_replicas in before.items():
        record.may_differ_across_replicas = may_differ_across_replicas
