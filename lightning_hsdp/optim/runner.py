"""Giving an optimizer its layout, and taking its steps in it."""

import itertools
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_hsdp._torch.optim import before_post_hooks
from lightning_hsdp._torch.tensors import own_grad
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import Mode
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.optim.known import is_lbfgs, layout_for, look_up
from lightning_hsdp.optim.layout import OptimizerLayout
from lightning_hsdp.optim.on_demand import OnDemandLayout, WrapperLayout
from lightning_hsdp.optim.owners import OwnersLayout
from lightning_hsdp.optim.owners_state import with_all_objects
from lightning_hsdp.optim.seeds import OptimizerSeeds
from lightning_hsdp.optim.shards import ShardsLayout
from lightning_hsdp.optim.state import innermost, parameters, replace_state
from lightning_hsdp.optim.whole import WholeLayout
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import rank_zero_info, rank_zero_warn
from lightning_hsdp.support.patches import Patches, temporarily

# The attribute under which an optimizer holds its `OptimizerRunner`.
RUNNER = "_hsdp_runner"
# From the fastest to the safest.
_ORDER = ("shards", "owners", "on demand", "whole")


class OptimizerRunner:
    """Runs one optimizer. It stays with the optimizer, and each optimizer inside a wrapper has one of its own."""

    layout: OptimizerLayout

    def __init__(
        self,
        optimizer: Optimizer,
        link: Link,
        tracker: ShardTracker,
        wanted: str,
        patches: Patches,
        wrapper: Optimizer | None = None,
    ) -> None:
        """On all ranks."""
        self.optimizer = optimizer
        self.link = link
        self._wanted = wanted
        self._patches = patches
        self._wrapper = wrapper
        self.tracker = tracker
        self._coordinator = tracker.coordinator
        self._is_stepping = self._is_patched = False
        self._around_direct_step: Callable[[Optimizer], AbstractContextManager[object]] = nullcontext
        self._known = look_up(optimizer)
        self.seeds = getattr(OptimizerRunner.of(optimizer), "seeds", None)
        vars(optimizer)[RUNNER] = self
        inner = [each for each in innermost(optimizer) if each is not optimizer]
        self.leaves = [OptimizerRunner(each, link, tracker, wanted, patches, optimizer) for each in inner] or [self]
        if inner:
            self.layout = WrapperLayout(optimizer, link, tracker)
            self.layout.place_state()
        else:
            self._choose(link.topology.world)

    def __reduce__(self) -> Any:
        """A copy of the optimizer has none."""
        return type(None), ()

    @staticmethod
    def of(optimizer: Optimizer) -> "OptimizerRunner | None":
        return vars(optimizer).get(RUNNER)

    # Choosing

    def _choose(self, ranks: HostGroup) -> None:
        name = layout_for(self.optimizer) if self._wanted == "auto" else self._wanted
        if name != "whole" and is_lbfgs(self.optimizer):
            raise ValueError(
                f"LBFGS needs the whole gradient as one vector, so it cannot run on {name}. Leave out `optimizer_layout`."
            )
        self._coordinator.serve_until_all_arrive()
        with self._coordinator.spmd_region():
            name = self._agree(name, ranks)
            if name != "shards":
                self._fetch_objects()
                self.seeds = self.seeds or OptimizerSeeds(
                    agreements.optimizer_seed(ranks, self._own_seed()), self.link.topology.device
                )
            self._take(self._build(name))
            self.layout.place_state()
        if (name != "shards" or self._wrapper) and not self._is_patched:
            self._patch_step()

    def _agree(self, name: str, ranks: HostGroup) -> str:
        """The safest of the ranks' choices."""
        records = filter(None, map(record_of, parameters(self.optimizer)))
        held = hash(frozenset(record.number for record in records if not record.is_snapshot)) >> 1
        settings = _digest_of_numbers(self.optimizer)
        votes = agreements.optimizer_layout(ranks, _ORDER.index(name), self._known is not None, settings, held)
        if not votes.have_same_parameters:
            inner = type(self.optimizer).__name__
            who = f"the {inner} inside {type(self._wrapper).__name__}" if self._wrapper else inner
            raise ValueError(
                f"An optimizer must hold the same sharded parameters on every rank, but {who} does not."
                f" The strategy shards the optimizer's state itself, so give all parameters to a plain {inner}."
            )
        if not votes.is_known:
            self._known = None
        name = _ORDER[votes.layout]
        if name == "on demand" and not votes.have_same_settings:  # It has noted its rank, to give each other work.
            return "whole"
        has_one_owner = self._wanted == "auto" and name == "owners" and self.link.topology.replica.size == 1
        return "whole" if has_one_owner else name

    def _build(self, name: str) -> OptimizerLayout:
        if name == "shards":
            return ShardsLayout(self.optimizer, self.link, self.tracker)
        assert self.seeds is not None
        if name == "owners":
            return OwnersLayout(self.optimizer, self.link, self.tracker, self.seeds, self._known)
        if name == "whole":
            return WholeLayout(self.optimizer, self.link, self.tracker, self.seeds)
        return OnDemandLayout(self.optimizer, self.link, self.tracker, self.seeds, self._take)

    def _take(self, layout: OptimizerLayout, cause: str = "") -> None:
        name = type(self.optimizer).__name__
        rank_zero_info(f"  Optimizer: {name}, {'now ' * hasattr(self, 'layout')}{layout.describe()}")
        self.layout = layout
        if layout.name == "whole" and self.link.topology.replica.size > 1:
            faster = " If it treats each parameter by itself, pass `optimizer_layout='owners'`."
            rank_zero_warn(
                f"{name} runs on whole tensors{cause}, so each rank holds all of its state, and during its step all weights and gradients, as under DDP."
                + faster * (self._wanted == "auto" and not is_lbfgs(self.optimizer))
            )

    def _own_seed(self) -> int:
        """Two optimizers of one run get different ones."""
        labels = [getattr(record_of(param), "label", "") for param in parameters(self.optimizer)[:1]]
        return zlib.crc32(f"{torch.initial_seed()} {labels}".encode())

    def _fetch_objects(self) -> None:
        """From the owners of an earlier layout."""
        params, topology = parameters(self.optimizer), self.link.topology
        states = [self.optimizer.state.get(param) for param in params]
        if (complete := with_all_objects(states, topology, topology.device)) is not states:
            for param, state in ((param, state) for param, state in zip(params, complete, strict=True) if state):
                replace_state(self.optimizer, param, state)

    # Stepping

    def run(self, closure: Callable[[], Any], update: Callable[[Callable[[], Any]], Any]) -> Any:
        """``update`` calls the optimizer's ``step``. It gets what must run first, or as that step's closure."""
        if self._known and not self._known.covers(self.optimizer):
            self._known = None
            self._choose(self.link.peers)  # A replica that trains alone chooses anew alone.
        layout = self.layout
        calls = itertools.count()
        with temporarily(self, "_is_stepping", True), layout.stepping(), ExitStack() as updating:
            leave = torch.compiler.disable(updating.close)

            @torch.compiler.disable
            def enter() -> None:
                updating.enter_context(self._inside_wrapper())
                updating.enter_context(self.layout.updating())  # It may be another one by now.
                updating.enter_context(temporarily(self.tracker, "is_updating", True))

            updating.enter_context(temporarily(self.tracker, "is_before_closure", layout.name != "shards"))

            def evaluate() -> Any:
                leave()  # An optimizer may call it again.
                with temporarily(self.link, "repeats_closure", next(calls) > 0 or self.link.repeats_closure):
                    loss = layout.evaluate(closure)
                enter()
                return loss

            with before_post_hooks(self.optimizer, leave):
                result = update(evaluate)
        return layout.returned(result)

    def _inside_wrapper(self) -> AbstractContextManager[object]:
        outer = OptimizerRunner.of(self._wrapper) if self._wrapper else None
        return (
            outer.layout.around_inner(self.optimizer)
            if outer and isinstance(outer.layout, WrapperLayout)
            else nullcontext()
        )

    def around_direct_steps(self, context: Callable[[Optimizer], AbstractContextManager[object]]) -> None:
        """Run each step that does not come through `run` in ``context``, also those of an optimizer in a wrapper."""
        self._around_direct_step = context
        if not self._is_patched:
            self._patch_step()
        for leaf in self.leaves:
            if leaf is not self:
                leaf.around_direct_steps(context)

    def _patch_step(self) -> None:
        """A wrapper, or the user's own code, may call ``step`` without going through the strategy."""
        original, self._is_patched = self.optimizer.step, True

        @wraps(getattr(original, "__func__", original))  # A scheduler looks for the mark that it has left on it.
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._is_stepping:
                return self.layout.step(original, *args, **kwargs)
            if self._coordinator.mode is Mode.AFTER_RUN:
                return original(*args, **kwargs)
            with self._inside_wrapper(), self._around_direct_step(self.optimizer):
                return self._run_directly(*args, **kwargs)

        self._patches.replace(
            self.optimizer, "Optimizer.step", MethodType(torch.compiler.disable(step), self.optimizer)
        )

    def _run_directly(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """The model may be in the middle of a training step, with gathered copies that must follow the update."""
        params, step = parameters(self.optimizer), self.optimizer.step
        records = list(filter(None, map(record_of, params)))

        def prepare() -> Any:
            for record in records if len(calls) else ():
                record.after_write(False)
            calls.append(None)
            loss = closure() if closure else None
            for record in records:
                record.before_write()
            with_gradients = hash(tuple(own_grad(param) is not None for param in params))
            self._coordinator.request_write(with_gradients, f"steps {type(self.optimizer).__name__}")
            for record in records:
                record.before_use()
            return loss

        def update(evaluate: Callable[[], Any]) -> Any:
            if closure is not None:
                return step(evaluate, *args, **kwargs)
            evaluate()
            return step(*args, **kwargs)

        calls: list[None] = []
        result = self.run(prepare, update)
        for record in records:
            record.after_write(False)
        return result


def _digest_of_numbers(optimizer: Optimizer) -> int:
    values = [*vars(optimizer).values(), *getattr(optimizer, "defaults", {}).values()]
    values += [each for value in values if isinstance(value, tuple) for each in value]
    return hash(tuple(value for value in values if isinstance(value, int))) >> 1
