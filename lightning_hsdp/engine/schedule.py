"""Keeping the root unit gathered while user code needs it, and sharded whenever it does not.

A unit is a module whose weights are gathered as one. The root is the unit of every parameter that is in no other, such
as the embeddings. A step is not a ``forward``, and may run backward before it returns, so we replace the root's hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.autograd import in_backward, in_custom_function, in_transform, next_number, skip_number
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine.backward.streams import current_stream
from lightning_hsdp.engine.ordering import StreamOrdering
from lightning_hsdp.engine.proxy.model_parameters import ModelParameters
from lightning_hsdp.engine.proxy.origins import check_data_origins
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.swapping import make_plain, make_proxies
from lightning_hsdp.engine.proxy.tracing import refuse_tracing
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.proxy.untraced import UntracedEdits, differ_from_shards
from lightning_hsdp.engine.unit_uses import UnitUses
from lightning_hsdp.parallel import SameBatchChecks
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.patches import Patches, temporarily


class Phase(Enum):
    """Where a model is in its step."""

    IDLE = auto()
    EVALUATION = auto()
    FORWARD = auto()  # All of the user's training step, apart from a backward inside it.
    BACKWARD = auto()
    UPDATE = auto()  # The rest of a training batch: the hooks around backward, clipping and the optimizer.
    UNSHARDED = auto()


class GatherSchedule:
    """Knows a model's phase, gathers and frees the root accordingly, and notes the calls of the other units."""

    def __init__(
        self,
        units: list[Unit],
        link: Link,
        tracker: ShardTracker,
        same_batch: SameBatchChecks,
        names: dict[int, str],
        options: ShardingOptions,
        patches: Patches,
    ) -> None:
        self.units = units
        self.root = units[0]
        self.phase = Phase.IDLE
        self.tracker = tracker
        self.coordinator = tracker.coordinator
        self.ordering = StreamOrdering(units, link.topology.device, options.forward_prefetch, patches)
        self.uses = UnitUses()
        self.parameters = ModelParameters(units, names, link, tracker, self.uses, patches)
        self.swapper = self.parameters.swapper
        self.autocast: Callable[[], AbstractContextManager[object]] = nullcontext
        self.untraced = UntracedEdits(link.topology.device)
        self._same_batch = same_batch
        self._world = link.topology.world
        self._root_is_open = False
        self._unit_modules = {unit.module: unit for unit in units[1:]}
        self._device = link.topology.device
        self._shares_batches = link.topology.shares_batches
        # The outermost module that is being called outside a step, as by a callback, and what ends that call.
        self._outer_call: tuple[nn.Module, ExitStack] | None = None
        # For each unit that is being called, autograd's first number in it.
        self._calls: dict[Unit, int] = {}

    def install(self, holders: set[nn.Module], joined: list[nn.Module]) -> list[RemovableHandle]:
        """Gather the root whenever one of ``holders`` is called: the units, and the modules above its parameters."""
        handles = []
        inside = {block: list(block.modules()) for block in joined}
        for module in holders:
            inside_module = [
                parameter for each in inside.get(module, [module]) for parameter in self.parameters.of_module(each)
            ]
            own = [parameter for parameter in inside_module if parameter.unit is self.root]
            own = [] if module is self.root.module else own  # Its `forward` may hold any code of the step.
            before = torch.compiler.disable(partial(self._before_call, own))
            after = torch.compiler.disable(partial(self._after_call, own))
            handles.append(module.register_forward_pre_hook(before, prepend=True))
            handles.append(module.register_forward_hook(after, always_call=True))
        return handles

    def _before_call(self, own: list[ParameterRecord], module: nn.Module, args: object) -> None:
        if self.coordinator.is_other_thread:
            self.coordinator.refuse_other_threads(f"calls a module of the class {type(module).__name__}")
        self.tracker.open_calls += 1
        if self.phase in (Phase.UNSHARDED, Phase.BACKWARD):
            return
        refuse_tracing()
        self.tracker.write_back()
        if self.phase in (Phase.IDLE, Phase.UPDATE) and self._outer_call is None:
            check_data_origins(self.tracker)
            self._same_batch.before_call_outside_step()
            self._outer_call = module, ExitStack()
            self._outer_call[1].enter_context(self.using_root())
            self._outer_call[1].enter_context(self.autocast())
        if self.phase is Phase.FORWARD and module in self._unit_modules:
            self._world.mark_progress()
        if not self._is_entered:  # Hiding `enter` from the compiler takes longer than this.
            self.enter()
        make_plain(own)
        if self._shares_batches:  # A gather brings the ranks of a tensor group together too.
            unit = self._unit_modules.get(module)
            if (unit.is_gathered or unit.is_prefetched) if unit else any(parameter.is_split for parameter in own):
                self.coordinator.request_batch_collective(f"calls a {type(module).__name__}")

    def _after_call(self, own: list[ParameterRecord], module: nn.Module, args: object, output: object) -> None:
        if self.coordinator.is_other_thread:
            return
        self.tracker.open_calls -= 1
        if (unit := self._unit_modules.get(module)) in self._calls and not in_backward():
            unit.leave()  # Its forward has raised, so FSDP2's own hook has not run. The caller may well go on.
        if self.phase not in (Phase.UNSHARDED, Phase.BACKWARD):
            make_proxies(own)
        if self._outer_call is not None and self._outer_call[0] is module:
            (_, ending) = self._outer_call
            self._outer_call = None
            ending.close()

    def start_call(self, unit: Unit) -> None:
        self.swapper.swap_in_gathered(unit)
        self._calls[unit] = self.uses.start() if self._has_graph() else -1

    def _has_graph(self) -> bool:
        if in_backward():  # A recomputation, whose nodes belong to the first call.
            return False
        return torch.is_grad_enabled() or (self.phase is Phase.FORWARD and in_custom_function())

    def end_call(self, unit: Unit) -> None:
        start = self._calls.pop(unit, -1)
        if in_backward():
            return
        self.tracker.write_back()
        self._check_for_untraced_edits(unit)
        if in_transform():  # Its backward comes at once, and we do not see it.
            self.uses.add_use(unit, max(start, 0))
        elif start >= 0:
            self.uses.add_call(unit, start, current_stream(self._device))
        unit.stays_gathered |= in_transform() or (self.phase is Phase.FORWARD and bool(self.parameters.edited_in(unit)))
        if unit.stays_gathered:
            make_proxies(self.parameters.of[unit])
        else:
            self.swapper.end_use(unit)

    @contextmanager
    def using_root(self) -> Iterator[None]:
        """For a pass that other ranks may not run. What training has left gathered must stay so, as it does on them."""
        was_open = self._root_is_open
        start = next_number()
        was_sharded = not was_open and not any(unit.params and unit.is_gathered for unit in self.units)
        self.enter()
        yield
        self.note_root_use(start)
        if not was_open:
            self._leave()
        if was_sharded:
            self.reshard()

    @torch.compiler.disable
    def note_root_use(self, start: int) -> None:
        if start < next_number() and not in_backward():
            self.uses.add_use(self.root, start)

    @property
    def _is_entered(self) -> bool:
        return self._root_is_open and self.root in self.swapper.units and self.root.in_forward

    @torch.compiler.disable
    def enter(self) -> None:
        if not self._is_entered:
            if next_number() == 0:  # Backward leaves a unit at the number below its first node's.
                skip_number()
            self.root.enter()
            self._root_is_open = True
            self.swapper.swap_in_gathered(self.root)
            make_proxies(self.parameters.of[self.root])

    def _leave(self) -> None:
        was_open = self._root_is_open
        self._root_is_open = False
        if was_open:
            self.root.leave()
            self.swapper.end_use(self.root)

    @torch.compiler.disable
    def _check_for_untraced_edits(self, unit: Unit) -> None:
        if in_transform() or not unit.is_gathered:
            return
        shown = self.parameters.visible[unit]
        self.untraced.mark_detectable_edits(shown)
        if unit in self.ordering.maybe_stale:
            self.ordering.maybe_stale.remove(unit)
            unedited = [each for each in self.parameters.of[unit] if not each.is_edited]
            if changed := next((each for each in unedited if differ_from_shards([each])), None):
                raise RuntimeError(
                    f"{changed.label} was changed through `to_local()` after `forward_prefetch` had begun to gather it, so this forward missed the change."
                    " Change the parameter itself, or turn `forward_prefetch` off."
                )
        elif self.phase is Phase.FORWARD:
            edited = self.parameters.edited_in(unit)
            self.untraced.after_forward([each for each in shown if each not in edited] if edited else shown)

    def updating(self) -> AbstractContextManager[None]:
        if self.phase is Phase.UNSHARDED:
            raise RuntimeError("Training cannot run inside `strategy.unsharded()`. Leave it before the training step.")
        return temporarily(self, "phase", Phase.UPDATE) if self.phase is Phase.IDLE else nullcontext()

    @contextmanager
    def forward(self, training: bool) -> Iterator[None]:
        """After a training forward, the root waits gathered for its backward."""
        check_data_origins(self.tracker)
        if self.phase in (Phase.UNSHARDED, Phase.BACKWARD):
            yield
        elif not training:
            as_a_call = temporarily(self.tracker, "open_calls", self.tracker.open_calls + 1)
            with temporarily(self, "phase", Phase.EVALUATION), as_a_call, self.using_root():
                yield
        else:
            start = next_number()
            self.tracker.forget_own_values()
            with temporarily(self, "phase", Phase.FORWARD):
                self.enter()
                yield
                self.note_root_use(start)
                self.tracker.write_back()
                self._check_for_untraced_edits(self.root)
                self.untraced.after_step()

    @contextmanager
    def backward(self) -> Iterator[None]:
        """End the root's forward. FSDP2 frees and reduces it when backward ends."""
        try:
            with self.updating(), temporarily(self, "phase", Phase.BACKWARD):
                self._leave()
                self.tracker.forget_own_values()
                for unit in self.units:
                    unit.stays_gathered = False
                    if unit.is_gathered:
                        self.swapper.swap_in_gathered(unit)
                yield
        finally:
            self.ordering.maybe_stale.clear()
            for unit in self.units:
                if unit.is_gathered:
                    self.swapper.end_use(unit)

    @torch.compiler.disable
    def reshard(self) -> None:
        """Put the shards back in the modules, so that ``parameters()`` gives what the optimizer holds."""
        self.tracker.write_back()
        self._leave()
        for unit in self.units:
            unit.reshard()

    def reset(self) -> None:
        """Start afresh, whatever an exception interrupted."""
        self._root_is_open = False
        self._outer_call = None
        self._calls.clear()
        self.untraced.reset()
        self.tracker.open_calls = 0
        self.uses.clear()
        for parameter in self.parameters.all:
            parameter.drop_full_copies()
        self.root.forget_pass()
        self.ordering.finish()
