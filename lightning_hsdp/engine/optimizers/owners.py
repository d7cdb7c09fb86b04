"""The layout "owners": one rank of the shard group updates each parameter, whole, and keeps its state.

The parameters go to their owners a bucket at a time, and a twin of the optimizer steps for each bucket. The optimizer
itself then steps once, with only the parameters that are whole on every rank, which advances its own counters.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import opened, with_step_hooks, without_step_hooks
from lightning_hsdp._torch.tensors import own_grad, set_own_grad
from lightning_hsdp.engine.optimizers import exchange
from lightning_hsdp.engine.optimizers.contents import parameters, replace_state
from lightning_hsdp.engine.optimizers.costs import Cost, Costs, deal
from lightning_hsdp.engine.optimizers.draws import Draws
from lightning_hsdp.engine.optimizers.layout import Layout
from lightning_hsdp.engine.optimizers.owned import Holder
from lightning_hsdp.engine.optimizers.trial import Findings
from lightning_hsdp.engine.optimizers.twins import fingerprints, narrowed, twin_of
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import listed, size_text

# The elements that an owner takes at once, unless a parameter is larger.
BUCKET = 2**22


class Owners(Layout):
    """It is right only for an optimizer that treats each parameter by itself, which `trial.py` finds out."""

    name = "owners"

    def __init__(self, optimizer: Optimizer, link: Link, draws: Draws, findings: Findings) -> None:
        super().__init__(optimizer, link)
        self.findings, self._draws, self._rank = findings, draws, link.topology.shard_peers.rank
        # By each parameter's identity. A parameter keeps its owner, so that state never has to move during a run.
        self._holders: dict[int, Holder] = {}
        self._work: dict[int, int] = {}
        self._loads = [Cost(0, 0)] * self.topology.shards
        self._give_owners(self._trained())

    def describe(self) -> str:
        state, work = (max(column) for column in list(zip(*self._loads, strict=True))[:2])
        share = work / max(sum(load.work for load in self._loads), 1)
        return f"on owners, of which none has more than about {size_text(state)} of state and {share:.0%} of the work"

    def _trained(self) -> list[DTensor]:
        return [p for p in parameters(self.optimizer) if isinstance(p, DTensor) and p.requires_grad]

    def _give_owners(self, params: list[DTensor]) -> None:
        if new := [param for param in params if id(param) not in self._holders]:
            costs = list(map(Costs(self.optimizer).of, new))
            for param, cost, owner in zip(new, costs, deal(costs, self._loads), strict=True):
                self._holders[id(param)], self._work[id(param)] = Holder(param, owner, self.topology.device), cost.work

    def placed(self, param: Tensor, state: Any) -> Any:
        if not isinstance(param, DTensor):
            return state
        self._give_owners([param])
        return self._holders[id(param)].placed(state)

    def loaded(self, param: Tensor, state: Any) -> Any:
        """Only the owner reads a tensor, and it makes a copy in any case."""
        return self.placed(param, state) if isinstance(param, DTensor) else super().loaded(param, state)

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The closure and the hooks run once, however often the optimizer is called."""

        def run(optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
                kwargs["closure"] = lambda: loss
            with without_step_hooks(optimizer):
                return self._update(original, kwargs)

        return with_step_hooks(run, self.optimizer)(*args, **kwargs)

    def _update(self, original: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        optimizer, params = self.optimizer, parameters(self.optimizer)
        shards = [param for param in params if isinstance(param, DTensor)]
        due = [param for param in shards if self.findings.uses_idle or own_grad(param) is not None]
        with self.group.in_step():
            self._give_owners(self._trained())
            self._give_owners(due)
            self.place_state()
            before, call = fingerprints(optimizer), _Calls(optimizer, self._draws, kwargs)
            for bucket in self._buckets(due):
                self._update_bucket(bucket, call)
            plain = {id(param) for param in params if not isinstance(param, DTensor)}
            with narrowed(optimizer, plain), opened(shards, {}), self._draws.seeded(-1):
                result = original(**kwargs)
            self._draws.steps += 1
            self._share(params, call, before)
        return result

    def _buckets(self, params: list[DTensor]) -> Iterator[exchange.Bucket]:
        """Each owner begins with its most work, so that the ranks have about as much to do in each bucket."""
        size, queues = max([BUCKET, *(param.numel() for param in params)]), dict[Any, list[list[DTensor]]]()
        for param in sorted(params, key=lambda param: self._work[id(param)]):
            kind = queues.setdefault((param.dtype, local(param).is_cpu), [[] for _ in self._loads])
            kind[self._holders[id(param)].owner].append(param)
        for kind in queues.values():
            while any(kind):
                yield [_take(queue, size) for queue in kind]

    def _update_bucket(self, bucket: exchange.Bucket, call: "_Calls") -> None:
        mine = bucket[self._rank]
        graded = [[*params, *(grad for grad in map(own_grad, params) if grad is not None)] for params in bucket]
        wholes = exchange.collect(graded, self.topology)
        values, grads = {id(p): value for p, value in zip(mine, wholes, strict=False)}, iter(wholes[len(mine) :])
        for param in mine:
            values[id(param)].requires_grad_(param.requires_grad).grad = (
                None if own_grad(param) is None else next(grads)
            )
        # With a seed for each parameter, the draws do not depend on who owns it.
        for members in [[param] for param in mine] if self.findings.draws else [mine] if mine else []:
            call(members, {id(param): values[id(param)] for param in members})
        if self.findings.edits_gradients:
            edited = [(values[id(p)].grad) for p in mine if own_grad(p) is not None]
            grads_now = [old if new is None else new for old, new in zip(wholes[len(mine) :], edited, strict=True)]
            exchange.hand_back(graded, [*wholes[: len(mine)], *grads_now], self.topology)
        else:
            exchange.hand_back(bucket, wholes[: len(mine)], self.topology)

    def _share(self, params: list[Tensor], call: "_Calls", before: dict[str, Any]) -> None:
        """Tell the others what this rank's parameters now have in their state, and compare the common state."""
        optimizer, mine = self.optimizer, {}
        for index, state in call.states.items():
            holder, old = self._holders[id(params[index])], optimizer.state.get(params[index])
            if holder.is_news(outline := holder.outline(state, old), old):
                mine[index] = outline
            else:
                replace_state(optimizer, params[index], holder.rebuilt(outline, old, state))
        after = fingerprints(optimizer)
        changes = [
            {name: each.get(name) for name in (*before, *each) if each.get(name) != before.get(name)}
            for each in (after, *call.common)
        ]
        heard = self.topology.shard_peers.gather((mine, call.cleared, changes))
        everyones = [each for *_, changes in heard for each in changes]
        names = sorted({name for each in everyones for name in each})
        if coupled := [name for name in names if len({each.get(name) for each in everyones}) > 1]:
            raise RuntimeError(
                f"{type(optimizer).__name__} has made its `{listed(coupled, 3)}` depend on which parameters it has updated, so this step on owners was wrong."
                " Resume with `optimizer_layout='whole'`."
            )
        for outlines, cleared, _ in heard:
            for index, outline in outlines.items():
                param = params[index]
                state = self._holders[id(param)].rebuilt(outline, optimizer.state.get(param), call.states.get(index))
                optimizer.state.pop(param, None) if state is None else replace_state(optimizer, param, state)
            for index in cleared:
                set_own_grad(params[index], None)


class _Calls:
    """Steps a twin for some parameters at a time, and keeps what has come of it, by their places in the optimizer."""

    def __init__(self, optimizer: Optimizer, draws: Draws, kwargs: dict[str, Any]) -> None:
        self._optimizer, self._draws, self._kwargs = optimizer, draws, kwargs
        self._params = parameters(optimizer)
        self._places = {id(param): index for index, param in enumerate(self._params)}
        self.states: dict[int, Any] = {}
        # The parameters whose gradient the optimizer has set to None, and each twin's common state.
        self.cleared: list[int] = []
        self.common: list[dict[str, Any]] = []

    def __call__(self, members: list[DTensor], values: dict[int, Tensor]) -> None:
        state = {p: Holder.opened(self._optimizer.state[p]) for p in members if p in self._optimizer.state}
        twin = twin_of(self._optimizer, values, state)
        with opened(self._params, values), self._draws.seeded(self._places[id(members[0])]):
            twin.step(**self._kwargs)
        self.common.append(fingerprints(twin))
        for param in members:
            self.states[self._places[id(param)]] = twin.state.get(param)
            self.cleared += [self._places[id(param)]] * (values[id(param)].grad is None)


def _take(queue: list[DTensor], size: int) -> list[DTensor]:
    taken = []
    while queue and (size := size - queue[-1].numel()) >= 0:
        taken.append(queue.pop())
    return taken
