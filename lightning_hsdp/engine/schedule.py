"""Keeping the root unit gathered while user code needs it, and sharded whenever it does not.

A unit is a module whose weights are gathered as one. The root is the unit of every parameter that is in no other, such
as the embeddings. A step is not a ``forward``, and may run backward before it returns, so we replace the root's hooks.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2 import ShardedParameter, Unit
from lightning_hsdp._torch.tensors import revision
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine.gathering import gathers_among
from lightning_hsdp.engine.ordering import Ordering
from lightning_hsdp.mesh.placement import own_box
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.messages import who_says_what
from lightning_hsdp.support.patches import temporarily

# Checks that cost a device sync or a message for each unit run in this many training steps.
_CAREFUL_STEPS = 3

DIFFERENT_UNITS = (
    "Every rank must call the same units in the same order during training."
    " Choose an `auto_wrap_policy` whose units contain the part that differs, such as the block around routed experts, or seed layer dropping alike on all ranks."
)


class Phase(Enum):
    """Where a model is in its step."""

    IDLE = auto()
    EVALUATION = auto()
    FORWARD = auto()  # All of the user's training step, apart from a backward inside it.
    BACKWARD = auto()
    UPDATE = auto()  # The rest of a training batch: the hooks around backward, clipping and the optimizer.
    UNSHARDED = auto()


class GatherSchedule:
    """Knows a model's phase, gathers and frees the root accordingly, and checks that ranks call the same units."""

    def __init__(self, units: list[Unit], topology: Topology, names: dict[int, str], options: ShardingOptions) -> None:
        self.units, self.root, self.phase = units, units[0], Phase.IDLE
        self.ordering = Ordering(units, topology.device, options.forward_prefetch)
        self._gathers = gathers_among(topology.shard_peers)
        self._gathers.add(units, self._in_lockstep)
        for unit in units:
            unit.plan_prefetch_only_if(self._in_lockstep)
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        # Since the last backward: how often each unit ran with gradients on, and a hash of their order.
        self.calls, self.call_order = [0] * len(units), 0
        self._world, self._names, self._always_careful = topology.world, names, options.find_unused_parameters
        self._steps = 0
        # While the root's forward is open: each parameter's `requires_grad` and revision from when it was gathered.
        self._as_gathered: list[tuple[bool, tuple[int, int]]] | None = None
        # The outermost module that is being called outside a step, as by a callback, its autocast, and its way back.
        self._outer_call: tuple[nn.Module, ExitStack, Callable[[Any], None]] | None = None

    def install(self, holders: set[nn.Module]) -> list[RemovableHandle]:
        """Gather the root whenever a unit is called, or one of ``holders``: the modules above its parameters."""
        indices = {unit.module: index for index, unit in enumerate(self.units) if index}
        handles = []
        for module in holders | set(indices):
            before = torch.compiler.disable(partial(self._before_call, indices.get(module)))
            after = torch.compiler.disable(partial(self._after_call))
            handles.append(module.register_forward_pre_hook(before, prepend=True))
            handles.append(module.register_forward_hook(after, always_call=True))
            if module in indices:  # Before FSDP2's own hook, which frees the weights.
                check = torch.compiler.disable(partial(self._check_unit, self.units[indices[module]]))
                handles.append(module.register_forward_hook(check, prepend=True))
        return handles

    def _in_lockstep(self) -> bool:
        return self.phase is Phase.BACKWARD or (self.phase is Phase.FORWARD and torch.is_grad_enabled())

    def _before_call(self, index: int | None, module: nn.Module, args: Any) -> None:
        if self.phase in (Phase.UNSHARDED, Phase.BACKWARD):
            return
        if self.phase in (Phase.IDLE, Phase.UPDATE) and self._outer_call is None:
            self._outer_call = module, ExitStack(), self._way_back()
            self._outer_call[1].enter_context(self.autocast())
        if self._in_lockstep():
            self._gathers.settle_if_asked()
        self.enter()
        if index is not None and self._in_lockstep():
            self.calls[index] += 1
            self.call_order = zlib.crc32(index.to_bytes(4, "little"), self.call_order)
            self._check_next(index)

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._outer_call is not None and self._outer_call[0] is module:
            (_, autocast, go_back), self._outer_call = self._outer_call, None
            autocast.close()
            go_back(output)

    def _way_back(self) -> Callable[[Any], None]:
        """For a forward that other ranks may not run. What training has left gathered must stay so, as it does on them."""
        was_open = self._as_gathered is not None
        was_sharded = not was_open and not any(unit.params and unit.is_gathered for unit in self.units)

        def go_back(output: Any) -> None:
            if not was_open:
                self._leave(output)
            if was_sharded:
                self.reshard()

        return go_back

    def _check_next(self, index: int) -> None:
        """Gathering different units at once would hang, or silently mix their weights."""
        self._world.count_collective()
        if self._always_careful or self._steps <= _CAREFUL_STEPS:
            latest, earliest = self._world.maximum([index, -index])
            if latest != -earliest:
                mine = f"calls `{self.units[index].name}`" if index else "starts backward"
                raise RuntimeError(
                    f"The ranks went different ways ({who_says_what(self._world.gather(mine))}). {DIFFERENT_UNITS}"
                )

    def enter(self) -> None:
        if self._as_gathered is None or not (self.root.is_gathered and self.root.in_forward):
            self.root.enter()
            self._as_gathered = [(p.gathered.requires_grad, revision(p.gathered)) for p in self.root.params]  # type: ignore[union-attr, arg-type]

    def _leave(self, output: Any = None) -> Any:
        as_gathered, self._as_gathered = self._as_gathered, None
        if as_gathered is None:
            return output
        edited = self._edited_in_root(as_gathered) if self.root.is_gathered else []
        output = self.root.leave(output)
        self._refuse(edited)
        return output

    def _edited_in_root(self, as_gathered: list[tuple[bool, tuple[int, int]]]) -> list[ShardedParameter]:
        edited = []
        for param, (required_grad, before) in zip(self.root.params, as_gathered, strict=True):
            assert param.gathered is not None
            if param.gathered.requires_grad != required_grad:  # Frozen or thawed through the module.
                param.shard.requires_grad_(param.gathered.requires_grad)
            if revision(param.gathered) != before or (self._compares and self._differs(param)):
                edited.append(param)
        return edited

    @property
    def _compares(self) -> bool:
        return self._steps <= _CAREFUL_STEPS and self._in_lockstep()

    def _check_unit(self, unit: Unit, *_: Any) -> None:
        if self.phase in (Phase.UNSHARDED, Phase.BACKWARD):
            return
        if unit in self.ordering.maybe_stale:
            self.ordering.maybe_stale.remove(unit)
            if stale := next(filter(self._differs, unit.params), None):
                raise RuntimeError(
                    f"`{self._names[id(stale.shard)]}` was changed after `forward_prefetch` had begun to gather it, so this forward missed the change."
                    " Change it before the first unit is called, or turn `forward_prefetch` off."
                )
        elif self._compares:
            self._refuse(list(filter(self._differs, unit.params)))

    def _differs(self, param: ShardedParameter) -> bool:
        """Compares values, since an edit of ``.data`` leaves no other trace."""
        if param.gathered is None:
            return False
        expected = local(param.shard).detach().to(param.gathered.device, param.gathered.dtype)
        return not param.gathered.detach()[own_box(param.shard)].allclose(expected, 0, 0, equal_nan=True)

    def _refuse(self, edited: list[ShardedParameter]) -> None:
        if edited:
            raise RuntimeError(
                f"`{self._names[id(edited[0].shard)]}` was changed in place during a forward, where it is a gathered copy, so the change would be lost."
                " Change weights in a hook such as `on_train_batch_end`, or after `optimizer.step()`."
            )

    def updating(self) -> AbstractContextManager[None]:
        if self.phase is Phase.UNSHARDED:
            raise RuntimeError("Training cannot run inside `strategy.unsharded()`. Leave it before the training step.")
        return temporarily(self, "phase", Phase.UPDATE) if self.phase is Phase.IDLE else nullcontext()

    @contextmanager
    def forward(self, training: bool) -> Iterator[None]:
        """After a training forward, the root waits gathered for its backward."""
        if self.phase in (Phase.UNSHARDED, Phase.BACKWARD):
            yield
            return
        self._steps += training
        go_back = None if training else self._way_back()
        with temporarily(self, "phase", Phase.FORWARD if training else Phase.EVALUATION):
            self.enter()
            yield
            go_back(None) if go_back else self._gathers.settle_if_asked()

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """End the root's forward at the loss, which makes the backward of the loss start FSDP2's."""
        self._gathers.settle_if_asked()
        self._check_next(0)
        try:
            with self.updating(), temporarily(self, "phase", Phase.BACKWARD):
                self.enter()
                with torch.enable_grad():
                    loss = self._leave(loss.clone())
                yield loss
        finally:
            self.ordering.maybe_stale.clear()
            self.calls, self.call_order = [0] * len(self.units), 0

    def reshard(self) -> None:
        """Put the shards back in the modules, so that ``parameters()`` gives what the optimizer holds."""
        self._leave()
        for unit in self.units:
            unit.reshard()

    def reset(self) -> None:
        """Start afresh, whatever an exception interrupted."""
        self._as_gathered, self.calls, self.call_order = None, [0] * len(self.units), 0
        self.root.forget_pass()
        self.ordering.finish()
