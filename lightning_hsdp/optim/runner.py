"""Gives an optimizer its layout, and takes its steps in that layout."""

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
from lightning_hsdp.optim.layout import Closure, OptimizerLayout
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

# The attribute under which an optimizer has its `OptimizerRunner`.
RUNNER = "_hsdp_runner"
# The layouts, from the fastest to the safest.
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
        """All ranks call this. ``wanted`` is the option ``optimizer_layout``."""
        self.optimizer = optimizer
        self.link = link
        self.tracker = tracker
        self._coordinator = tracker.coordinator
        self._wanted = wanted
        self._patches = patches
        self._wrapper = wrapper
        self._is_stepping = False
        self._is_patched = False
        self._around_direct_step: Callable[[Optimizer], AbstractContextManager[object]] = nullcontext
        self._known = look_up(optimizer)
        # An optimizer that was used in an earlier run goes on with that run's random numbers.
        earlier = OptimizerRunner.of(optimizer)
        self.seeds: OptimizerSeeds | None = None if earlier is None else earlier.seeds
        vars(optimizer)[RUNNER] = self
        wrapped = [each for each in innermost(optimizer) if each is not optimizer]
        # The runners of the optimizers that make the update.
        self.leaves = [OptimizerRunner(each, link, tracker, wanted, patches, optimizer) for each in wrapped] or [self]
        if wrapped:
            self.layout = WrapperLayout(optimizer, link, tracker)
            self.layout.place_state()
        else:
            self._choose_layout(link.topology.world)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy of the optimizer has no runner."""
        return type(None), ()

    @staticmethod
    def of(optimizer: Optimizer) -> "OptimizerRunner | None":
        return vars(optimizer).get(RUNNER)

    # Choosing the layout

    def _choose_layout(self, ranks: HostGroup) -> None:
        name = layout_for(self.optimizer) if self._wanted == "auto" else self._wanted
        if name != "whole" and is_lbfgs(self.optimizer):
            raise ValueError(
                f"LBFGS needs the whole gradient as one vector, so it cannot run on {name}. Leave out `optimizer_layout`."
            )
        self._coordinator.serve_until_all_arrive()
        with self._coordinator.spmd_region():
            name = self._agree(name, ranks)
            if name != "shards":
                self._fetch_owner_only_objects()
                if self.seeds is None:
                    seed = agreements.optimizer_seed(ranks, self._own_seed())
                    self.seeds = OptimizerSeeds(seed, self.link.topology.device)
            self._set_layout(self._build(name))
            self.layout.place_state()
        if (name != "shards" or self._wrapper) and not self._is_patched:
            self._patch_step()

    def _agree(self, name: str, ranks: HostGroup) -> str:
        """The safest of the ranks' choices."""
        records = filter(None, map(record_of, parameters(self.optimizer)))
        parameters_digest = hash(frozenset(record.number for record in records if not record.is_snapshot)) >> 1
        settings_digest = _digest_of_integers(self.optimizer)
        is_known = self._known is not None
        votes = agreements.optimizer_layout(ranks, _ORDER.index(name), is_known, settings_digest, parameters_digest)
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
        if name == "on demand" and not votes.have_same_settings:
            return "whole"  # It has stored its rank, to give each rank different work.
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
        return OnDemandLayout(self.optimizer, self.link, self.tracker, self.seeds, self._set_layout)

    def _set_layout(self, layout: OptimizerLayout, cause: str = "") -> None:
        name = type(self.optimizer).__name__
        now = "now " if hasattr(self, "layout") else ""
        rank_zero_info(f"  Optimizer: {name}, {now}{layout.describe()}")
        self.layout = layout
        if layout.name == "whole" and self.link.topology.replica.size > 1:
            message = f"{name} runs on whole tensors{cause}, so each rank holds all of its state, and during its step all weights and gradients, as under DDP."
            if self._wanted == "auto" and not is_lbfgs(self.optimizer):
                message += " If it treats each parameter by itself, pass `optimizer_layout='owners'`."
            rank_zero_warn(message)

    def _own_seed(self) -> int:
        """The first parameter's name goes into it, so that two optimizers of one run get different seeds."""
        labels = [getattr(record_of(param), "label", "") for param in parameters(self.optimizer)[:1]]
        return zlib.crc32(f"{torch.initial_seed()} {labels}".encode())

    def _fetch_owner_only_objects(self) -> None:
        """An earlier layout "owners" may have left some objects of the state on one rank."""
        params = parameters(self.optimizer)
        topology = self.link.topology
        states = [self.optimizer.state.get(param) for param in params]
        complete = with_all_objects(states, topology, topology.device)
        if complete is states:
            return
        for param, state in zip(params, complete, strict=True):
            if state:
                replace_state(self.optimizer, param, state)

    # Stepping

    def run(self, closure: Closure, update: Callable[[Closure], Any]) -> Any:
        """``update`` calls the optimizer's ``step``. It gets a function to call first, or to pass as the closure."""
        if self._known and not self._known.covers(self.optimizer):
            self._known = None
            self._choose_layout(self.link.averaging_ranks)  # A replica that trains alone chooses anew alone.
        layout = self.layout
        calls = itertools.count()
        with temporarily(self, "_is_stepping", True), layout.stepping(), ExitStack() as updating:
            end_update = torch.compiler.disable(updating.close)

            @torch.compiler.disable
            def begin_update() -> None:
                updating.enter_context(self._inside_wrapper())
                updating.enter_context(self.layout.updating())  # The layout may have changed since the step began.
                updating.enter_context(temporarily(self.tracker, "is_updating", True))

            updating.enter_context(temporarily(self.tracker, "is_before_closure", layout.name != "shards"))

            def evaluate() -> Any:
                end_update()  # An optimizer may call its closure more than once.
                with temporarily(self.link, "repeats_closure", next(calls) > 0 or self.link.repeats_closure):
                    loss = layout.evaluate(closure)
                begin_update()
                return loss

            with before_post_hooks(self.optimizer, end_update):
                result = update(evaluate)
        return layout.returned(result)

    def _inside_wrapper(self) -> AbstractContextManager[object]:
        outer = OptimizerRunner.of(self._wrapper) if self._wrapper else None
        if outer is not None and isinstance(outer.layout, WrapperLayout):
            return outer.layout.around_inner(self.optimizer)
        return nullcontext()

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
        original = self.optimizer.step
        self._is_patched = True

        @wraps(getattr(original, "__func__", original))  # A scheduler looks for the mark that it has left on it.
        def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._is_stepping:
                return self.layout.step(original, *args, **kwargs)
            if self._coordinator.mode is Mode.AFTER_RUN:
                return original(*args, **kwargs)
            with self._inside_wrapper(), self._around_direct_step(self.optimizer):
                return self._run_directly(*args, **kwargs)

        method = MethodType(torch.compiler.disable(step), self.optimizer)
        self._patches.replace(self.optimizer, "Optimizer.step", method)

    def _run_directly(self, closure: Closure | None = None, *args: Any, **kwargs: Any) -> Any:
        """The model may be in the middle of a training step, so the update is a write like any other of user code's."""
        params = parameters(self.optimizer)
        step = self.optimizer.step
        records = list(filter(None, map(record_of, params)))
        has_begun_update = False

        def finish_write() -> None:
            for record in records:
                record.after_write(may_differ_across_replicas=False)

        def prepare_write() -> Any:
            nonlocal has_begun_update
            if has_begun_update:
                finish_write()
            has_begun_update = True
            loss = closure() if closure else None
            for record in records:
                record.before_write()
            with_gradients = hash(tuple(own_grad(param) is not None for param in params))
            self._coordinator.request_write(with_gradients, f"steps {type(self.optimizer).__name__}")
            for record in records:
                record.before_use()
            return loss

        def update(evaluate: Closure) -> Any:
            if closure is not None:
                return step(evaluate, *args, **kwargs)
            evaluate()
            return step(*args, **kwargs)

        result = self.run(prepare_write, update)
        finish_write()
        return result


def _digest_of_integers(optimizer: Optimizer) -> int:
    """A digest of its integer attributes and defaults, which differs between ranks if it has stored its rank."""
    values = [*vars(optimizer).values(), *getattr(optimizer, "defaults", {}).values()]
    values += [each for value in values if isinstance(value, tuple) for each in value]
    return hash(tuple(value for value in values if isinstance(value, int))) >> 1
