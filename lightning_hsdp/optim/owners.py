"""The layout "owners", in which one rank of each replica updates a parameter's full tensor and keeps its state.

The parameters go to their owners a bucket at a time. A known optimizer steps for each bucket, with its counters put back
in between. Any other steps once, so an owner has the full tensors of all its parameters at the same time.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import redirected, with_step_hooks, without_step_hooks
from lightning_hsdp._torch.tensors import own_grad, set_own_grad
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.optim.costs import Cost, Costs, assign_owners, like_adam
from lightning_hsdp.optim.known import KnownOptimizer
from lightning_hsdp.optim.layout import Closure, OptimizerLayout
from lightning_hsdp.optim.owners_exchange import Bucket, gather_to_owners, scatter_from_owners
from lightning_hsdp.optim.owners_state import OwnedState
from lightning_hsdp.optim.seeds import OptimizerSeeds
from lightning_hsdp.optim.state import LISTS, parameters, replace_state
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import size_text

# The elements that an owner takes at once, unless a parameter is larger.
BUCKET = 2**22


class _StepOutcome(NamedTuple):
    """What a step has left for this rank's parameters, by their identities."""

    states: dict[int, Any]
    # Those whose gradient the optimizer has set to None.
    cleared: set[int]


class OwnersLayout(OptimizerLayout):
    """This layout is correct only for an optimizer that treats each parameter by itself."""

    name = "owners"

    def __init__(
        self,
        optimizer: Optimizer,
        link: Link,
        tracker: ShardTracker,
        seeds: OptimizerSeeds,
        known: KnownOptimizer | None,
    ) -> None:
        super().__init__(optimizer, link, tracker)
        self._known = known
        self._seeds = seeds
        self._rank = link.topology.replica.host.rank
        # By each parameter's identity. A parameter keeps its owner, so that state never has to move during a run.
        self._owned: dict[int, OwnedState] = {}
        self._work: dict[int, int] = {}
        self._loads = [Cost(0, 0)] * self.topology.replica.size
        self._assign_owners(self._trained())

    def describe(self) -> str:
        state = max(load.state for load in self._loads)
        work = max(load.work for load in self._loads)
        share = work / max(sum(load.work for load in self._loads), 1)
        return f"on owners, of which none has more than about {size_text(state)} of state and {share:.0%} of the work"

    def _trained(self) -> list[DTensor]:
        return [p for p in parameters(self.optimizer) if isinstance(p, DTensor) and p.requires_grad]

    def _assign_owners(self, params: list[DTensor]) -> None:
        new = [param for param in params if id(param) not in self._owned]
        if not new:
            return
        costs = list(map(Costs(self.optimizer).of if self._known else like_adam, new))
        for param, cost, owner in zip(new, costs, assign_owners(costs, self._loads), strict=True):
            self._owned[id(param)] = OwnedState(param, owner, self.topology.device)
            self._work[id(param)] = cost.work

    def placed(self, param: Tensor, state: Any) -> Any:
        if not isinstance(param, DTensor):
            return state
        self._assign_owners([param])
        return self._owned[id(param)].placed(state)

    def loaded(self, param: Tensor, state: Any) -> Any:
        """Only the owner reads a tensor, and it makes a copy in any case."""
        return self.placed(param, state) if isinstance(param, DTensor) else super().loaded(param, state)

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The closure and the hooks run once, however often the optimizer is called."""

        def run(optimizer: Optimizer, closure: Closure | None = None, **kwargs: Any) -> Any:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
                kwargs["closure"] = lambda: loss
            with without_step_hooks(optimizer):
                return self._update(lambda: original(**kwargs))

        return with_step_hooks(run, self.optimizer)(*args, **kwargs)

    def _update(self, step: Closure) -> Any:
        params = parameters(self.optimizer)
        due = [p for p in params if isinstance(p, DTensor) and not (self._known and own_grad(p) is None)]
        plain = [param for param in params if not isinstance(param, DTensor)]
        outcome = _StepOutcome({}, set())
        with self.coordinator.spmd_region():
            self._assign_owners(self._trained())
            self._assign_owners(due)
            self.place_state()
            buckets = list(self._buckets(due))
            earlier = buckets[:-1] if self._known else []
            for bucket in earlier:
                with _restoring_counters(self.optimizer):
                    self._step_buckets(step, [bucket], [], outcome)
            result = self._step_buckets(step, buckets[len(earlier) :], plain, outcome)
            self._seeds.steps += 1
            if plain and not self._known:  # Each owner has its own random numbers.
                self.link.copy_from_first([param.detach() for param in plain], self.topology.replica.group)
            self._share_outcome(params, outcome)
        return result

    def _buckets(self, params: list[DTensor]) -> Iterator[Bucket]:
        """Each owner begins with its most work, so that the ranks have about as much to do in each bucket."""
        size = max([BUCKET, *(param.numel() for param in params)])
        # For each dtype and device, a queue for each owner.
        queues: dict[tuple[torch.dtype, bool], list[list[DTensor]]] = {}
        for param in sorted(params, key=lambda param: self._work[id(param)]):
            kind = queues.setdefault((param.dtype, local(param).is_cpu), [[] for _ in self._loads])
            kind[self._owned[id(param)].owner].append(param)
        for kind in queues.values():
            while any(kind):
                yield [_pop_up_to(queue, size) for queue in kind]

    def _step_buckets(self, step: Closure, buckets: list[Bucket], plain: list[Tensor], outcome: _StepOutcome) -> Any:
        """One step of the optimizer, for this rank's parameters in these buckets, and for those that all ranks have."""
        optimizer = self.optimizer
        mine = [param for bucket in buckets for param in bucket[self._rank]]
        with_grads = [[[*params, *_gradients(params)] for params in bucket] for bucket in buckets]
        full: dict[int, Tensor] = {}
        for bucket in with_grads:
            full.update(zip(map(id, bucket[self._rank]), gather_to_owners(bucket, self.topology), strict=True))
        for param in mine:
            full[id(param)].requires_grad_(param.requires_grad)
            full[id(param)].grad = full.get(id(own_grad(param)))
        values = {id(param): full[id(param)] for param in mine}
        shards = [param for param in parameters(optimizer) if isinstance(param, DTensor)]
        states: dict[Tensor, Any] = {
            param: OwnedState.unwrapped(optimizer.state[param]) for param in mine if param in optimizer.state
        }
        with _narrowed(optimizer, {*values, *map(id, plain)}, shards), redirected(shards, values):
            optimizer.state.update(states)
            with self._seeds.seeded(self._rank):
                result = step()
            outcome.states.update({id(param): optimizer.state.pop(param, None) for param in mine})
        for param in mine:
            if own_grad(param) is None:
                continue
            if (grad := values[id(param)].grad) is None:
                outcome.cleared.add(id(param))
            else:
                full[id(own_grad(param))] = grad
        may_edit_gradients = self._known is None or self._known.edits_gradients
        for bucket in with_grads if may_edit_gradients else buckets:
            scatter_from_owners(bucket, [full[id(tensor)] for tensor in bucket[self._rank]], self.topology)
        return result

    def _share_outcome(self, params: list[Tensor], outcome: _StepOutcome) -> None:
        """Tell the others what this rank's parameters now have in their state."""
        optimizer = self.optimizer
        changed = {}
        for index, param in enumerate(params):
            if id(param) not in outcome.states:
                continue
            owned = self._owned[id(param)]
            old = optimizer.state.get(param)
            new = outcome.states[id(param)]
            outline = owned.outline(new, old)
            if owned.changes_for_peers(outline, old):
                changed[index] = outline
            else:
                replace_state(optimizer, param, owned.from_outline(outline, old, new))
        mine = changed, [index for index, param in enumerate(params) if id(param) in outcome.cleared]
        for outlines, cleared in agreements.from_all_owners(self.topology.replica.host, mine):
            for index, outline in outlines.items():
                param = params[index]
                new = outcome.states.get(id(param))
                state = self._owned[id(param)].from_outline(outline, optimizer.state.get(param), new)
                if state is None:
                    optimizer.state.pop(param, None)
                else:
                    replace_state(optimizer, param, state)
            for index in cleared:
                set_own_grad(params[index], None)


def _gradients(params: list[DTensor]) -> list[DTensor]:
    return [grad for grad in map(own_grad, params) if grad is not None]


@contextmanager
def _narrowed(optimizer: Optimizer, members: Collection[int], shards: list[DTensor]) -> Iterator[None]:
    """The optimizer has only the parameters with these identities meanwhile, and no state for the ``shards``."""
    before = [(group, {key: group[key] for key in LISTS if key in group}) for group in optimizer.param_groups]
    aside: dict[Tensor, Any] = {param: optimizer.state.pop(param) for param in shards if param in optimizer.state}
    try:
        for group, lists in before:
            places = [index for index, param in enumerate(group["params"]) if id(param) in members]
            group.update({key: [each[index] for index in places] for key, each in lists.items()})
        yield
    finally:
        optimizer.state.update(aside)
        for group, lists in before:
            group.update(lists)


@contextmanager
def _restoring_counters(optimizer: Optimizer) -> Iterator[None]:
    """Undo a step's changes to the groups, where a known optimizer keeps its counters as numbers."""
    before = [dict(group) for group in optimizer.param_groups]
    yield
    for group, entries in zip(optimizer.param_groups, before, strict=True):
        group.clear()
        group.update(entries)


def _pop_up_to(queue: list[DTensor], size: int) -> list[DTensor]:
    """Take tensors from the end of the queue, with at most ``size`` elements in all."""
    taken = []
    while queue and queue[-1].numel() <= size:
        size -= queue[-1].numel()
        taken.append(queue.pop())
    return taken
