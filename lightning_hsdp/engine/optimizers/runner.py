"""Giving an optimizer its layout, and taking its steps in it."""

import bisect
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.optim import before_post_hooks
from lightning_hsdp._torch.tensors import own_grad
from lightning_hsdp.engine.gathering import Mode, shard_group
from lightning_hsdp.engine.optimizers.choosing import choose
from lightning_hsdp.engine.optimizers.contents import innermost, parameters, replace_state
from lightning_hsdp.engine.optimizers.draws import Draws
from lightning_hsdp.engine.optimizers.layout import Layout
from lightning_hsdp.engine.optimizers.owned import with_all_objects
from lightning_hsdp.engine.optimizers.owners import Owners
from lightning_hsdp.engine.optimizers.reading import thresholds
from lightning_hsdp.engine.optimizers.shards import ELEMENTWISE, Shards, Wrapping
from lightning_hsdp.engine.optimizers.trial import Findings, try_out
from lightning_hsdp.engine.optimizers.twins import RUNNER, switches
from lightning_hsdp.engine.optimizers.whole import Whole
from lightning_hsdp.engine.whole.sources import source_of
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import rank_zero_info, rank_zero_warn
from lightning_hsdp.support.patches import Patches, temporarily

# From the cheapest to the safest.
_ORDER = ("shards", "owners", "whole")


class Runner:
    """Runs one optimizer. It stays with the optimizer, and each optimizer inside a wrapper has one of its own."""

    layout: Layout

    def __init__(self, optimizer: Optimizer, link: Link, wanted: str, patches: Patches, is_inner: bool = False) -> None:
        """On all ranks."""
        self.optimizer, self.link, self._wanted, self._patches = optimizer, link, wanted, patches
        self._group, self._is_inner = shard_group(link.topology.shard_peers), is_inner
        self._is_stepping = self._is_patched = False
        self._around_direct_step: Callable[[Optimizer], AbstractContextManager[object]] = nullcontext
        self._tried: set[Any] = set()
        self._thresholds = thresholds(optimizer, float)
        self.draws = getattr(Runner.of(optimizer), "draws", None)
        vars(optimizer)[RUNNER] = self
        inner = [each for each in innermost(optimizer) if each is not optimizer]
        self.leaves = [Runner(each, link, wanted, patches, is_inner=True) for each in inner] or [self]
        self._needs_trial = not inner and (
            wanted == "owners" or (wanted == "auto" and type(optimizer) not in ELEMENTWISE)
        )
        if inner:
            self.layout = Wrapping(optimizer, link)
            self.layout.place_state()
        else:
            self._choose(None)

    def __reduce__(self) -> Any:
        """A copy of the optimizer has none."""
        return type(None), ()

    @staticmethod
    def of(optimizer: Optimizer) -> "Runner | None":
        return vars(optimizer).get(RUNNER)

    # Choosing

    def _conditions(self, layout: str) -> Any:
        """What a trial has rested on. Under "shards", DTensor's own rules hold whatever the settings are."""
        sizes = tuple(len(group["params"]) for group in self.optimizer.param_groups)
        if layout != "owners":
            return sizes
        # A scheduler may take a rate past a number that the optimizer compares it with.
        rates = {value for group in self.optimizer.param_groups for value in group.values() if type(value) is float}
        passed = frozenset(bisect.bisect(self._thresholds, rate) for rate in rates)
        return sizes, repr(switches(self.optimizer)), passed

    def _choose(self, old: Layout | None) -> None:
        name, findings = "shards" if self._wanted == "auto" else self._wanted, Findings()
        sharded = [param for param in parameters(self.optimizer) if isinstance(param, DTensor)]
        if name == "shards" and not self._needs_trial and isinstance(self.optimizer, torch.optim.LBFGS):
            raise ValueError(
                "LBFGS needs the whole gradient as one vector, so it cannot run on shards. Leave out `optimizer_layout`."
            )
        if self._needs_trial and sharded:
            self._group.settle()
            with self._group.in_step():
                findings = try_out(self.optimizer, local(sharded[0]).device)
                name = self._agreed(findings, old)
        self._tried.add(self._conditions(name))
        if isinstance(old, Owners) and name == "owners":
            old.findings = findings
        elif old is None or old.name != name:
            self._take(name, findings, old)

    def _agreed(self, findings: Findings, old: Layout | None) -> str:
        """The safest of the ranks' choices. A run never goes back to a cheaper one."""
        if self._wanted == "owners":
            name = "whole" if findings.coupling else "owners"
        else:
            name = choose(self.optimizer, findings, self.link)
            name = "whole" if name == "owners" and self.link.topology.shards == 1 else name
        mine = [max(_ORDER.index(name), _ORDER.index(old.name) if old else 0)]
        ranks = self.link.peers if old else self.link.topology.world  # A replica that trains alone chooses anew alone.
        level, *flags = ranks.maximum([*mine, findings.draws, findings.edits_gradients, findings.uses_idle])
        findings.draws, findings.edits_gradients, findings.uses_idle = map(bool, flags)
        if self._wanted == "owners" and _ORDER[level] == "whole":
            raise ValueError(
                f"`optimizer_layout='owners'` needs an optimizer that treats each parameter by itself, but {type(self.optimizer).__name__} couples them: {findings.coupling or 'so another rank has found'}."
                " Use 'whole' or 'auto'."
            )
        return _ORDER[level]

    def _take(self, name: str, findings: Findings, old: Layout | None) -> None:
        optimizer, link, topology = self.optimizer, self.link, self.link.topology
        if name == "shards":
            self.layout = Shards(optimizer, link)
            self.layout.place_state()
        else:
            self._group.settle()
            with self._group.in_step():
                self._fetch_objects()
                ranks = link.peers if old else topology.world
                self.draws = self.draws or Draws(ranks.first(self._own_seed()), topology.device)
                is_whole = name == "whole"
                self.layout = (
                    Whole(optimizer, link, self.draws) if is_whole else Owners(optimizer, link, self.draws, findings)
                )
                self.layout.place_state()
        if (name != "shards" or self._is_inner) and not self._is_patched:
            self._patch_step()
        rank_zero_info(f"  Optimizer: {type(optimizer).__name__}, {'now ' * (old is not None)}{self.layout.describe()}")
        if name == "whole" and topology.shards > 1:
            self._warn_of_memory(findings)

    def _own_seed(self) -> int:
        """Two optimizers of one run get different ones."""
        labels = [getattr(source_of(param), "label", "") for param in parameters(self.optimizer)[:1]]
        return zlib.crc32(f"{torch.initial_seed()} {labels}".encode())

    def _fetch_objects(self) -> None:
        """From the owners of an earlier layout."""
        params, topology = parameters(self.optimizer), self.link.topology
        states = [self.optimizer.state.get(param) for param in params]
        if (complete := with_all_objects(states, topology, topology.device)) is not states:
            for param, state in ((param, state) for param, state in zip(params, complete, strict=True) if state):
                replace_state(self.optimizer, param, state)

    def _warn_of_memory(self, findings: Findings) -> None:
        name, cause = type(self.optimizer).__name__, ""
        if self._wanted == "auto" and findings.coupling:
            cause = f" It couples its parameters: {findings.coupling}."
        elif self._wanted == "auto" and findings.failure:
            cause = f" It could not be tried on small tensors ({findings.failure})."
            cause += " If it is elementwise, pass `optimizer_layout='shards'`, or 'owners' if it treats each parameter by itself."
        rank_zero_warn(
            f"{name} runs on whole tensors, so each rank holds all of its state, and during its step all weights and gradients, as under DDP.{cause}"
        )

    # Stepping

    def run(self, closure: Callable[[], Any], update: Callable[[Callable[[], Any]], Any]) -> Any:
        """``update`` calls the optimizer's ``step``. It gets what must run first, or as that step's closure."""
        if self._needs_trial and self.layout.name != "whole" and self._conditions(self.layout.name) not in self._tried:
            self._choose(self.layout)
        layout = self.layout
        with temporarily(self, "_is_stepping", True), layout.stepping(), ExitStack() as updating:
            enter = torch.compiler.disable(lambda: updating.enter_context(layout.updating()))

            def evaluate() -> Any:
                updating.close()  # An optimizer may call it again.
                loss = layout.evaluate(closure)
                enter()
                return loss

            with before_post_hooks(self.optimizer, updating.close):
                return update(evaluate)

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
            if self._group.mode is Mode.AFTER_RUN:
                return original(*args, **kwargs)
            with self._around_direct_step(self.optimizer):
                return self._run_directly(*args, **kwargs)

        self._patches.replace(
            self.optimizer, "Optimizer.step", MethodType(torch.compiler.disable(step), self.optimizer)
        )

    def _run_directly(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """The model may be in the middle of a training step, with gathered copies that must follow the update."""
        params, step = parameters(self.optimizer), self.optimizer.step
        sources = list(filter(None, map(source_of, params)))

        def prepare() -> Any:
            for source in sources if len(calls) else ():
                source.after_write(False)
            calls.append(None)
            loss = closure() if closure else None
            for source in sources:
                source.before_write()
            with_gradients = hash(tuple(own_grad(param) is not None for param in params))
            self._group.write(with_gradients, f"steps {type(self.optimizer).__name__}")
            for source in sources:
                source.before_use()
            return loss

        def update(evaluate: Callable[[], Any]) -> Any:
            if closure is not None:
                return step(evaluate, *args, **kwargs)
            evaluate()
            return step(*args, **kwargs)

        calls: list[None] = []
        result = self.run(prepare, update)
        for source in sources:
            source.after_write(False)
        return result
