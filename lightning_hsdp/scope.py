"""Keeping the root unit gathered while user code needs it, and sharded whenever it does not.

The root holds every parameter that is in no other unit, such as the embeddings. Lightning's steps are not ``forward``,
and may call ``backward`` before they return, so FSDP2's hooks on the root are replaced by this class.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_hsdp import _compat
from lightning_hsdp._compat import ShardedParameter, Unit, local
from lightning_hsdp.attributes import temporarily
from lightning_hsdp.gathering import Gathering
from lightning_hsdp.mesh import Topology
from lightning_hsdp.options import ShardingOptions
from lightning_hsdp.ordering import Ordering
from lightning_hsdp.ranks import who_says_what
from lightning_hsdp.tensors import own_box

# Checks that cost a device sync or a message for each unit run in this many training steps.
_CAREFUL_STEPS = 3

DIFFERENT_UNITS = (
    "Every rank must call the same units in the same order during training."
    " Choose an `auto_wrap_policy` whose units contain the part that differs, such as the block around routed experts, or seed layer dropping alike on all ranks."
)


class Scope:
    def __init__(self, units: list[Unit], topology: Topology, names: dict[int, str], options: ShardingOptions) -> None:
        self.units, self.root = units, units[0]
        self.ordering = Ordering(units, topology.device, options.forward_prefetch)
        self.gathering = Gathering(units, topology.shard_peers, self._in_lockstep)
        self.autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.in_step = self.training = self.in_backward = self.suspended = False
        # Anywhere from a training step to its optimizer step, where other ranks may be inside a collective of FSDP2's.
        self.in_training_batch = False
        # Gathers and reductions that training has begun since the ranks last met.
        self.collectives = 0
        # Since the last backward: how often each unit ran with gradients on, and a hash of their order.
        self.calls = [0] * len(units)
        self.call_order = 0
        self._world, self._names, self._always_careful = topology.world, names, options.find_unused_parameters
        self._steps = 0
        self._entered = False
        self._as_gathered: list[tuple[bool, tuple[int, int]]] = []
        self._outer_call: tuple[nn.Module, ExitStack] | None = None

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
        return self.in_backward or (self.training and torch.is_grad_enabled())

    def _before_call(self, index: int | None, module: nn.Module, args: Any) -> None:
        if self.suspended or self.in_backward:
            return
        if not self.in_step and self._outer_call is None:
            self._outer_call = module, ExitStack()
            self._outer_call[1].enter_context(self.autocast())
        if self._in_lockstep():
            self.gathering.settle_if_asked()
        self.enter()
        if index is not None and self._in_lockstep():
            self.calls[index] += 1
            self.call_order = zlib.crc32(index.to_bytes(4, "little"), self.call_order)
            self._check_next(index)

    def _after_call(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._outer_call is not None and self._outer_call[0] is module:
            self._outer_call[1].close()
            self._outer_call = None
            self._leave(output)
            self.reshard()

    def _check_next(self, index: int) -> None:
        """Gathering different units at once would hang, or silently mix their weights."""
        self.collectives += 1
        if self._always_careful or self._steps <= _CAREFUL_STEPS:
            latest, earliest = self._world.maximum([index, -index])
            if latest != -earliest:
                mine = f"calls `{self.units[index].name}`" if index else "starts backward"
                raise RuntimeError(
                    f"The ranks went different ways ({who_says_what(self._world.gather(mine))}). {DIFFERENT_UNITS}"
                )

    def enter(self) -> None:
        if not (self._entered and self.root.is_gathered and self.root.in_forward):
            self.root.enter()
            self._entered = True
            self._as_gathered = [(p.gathered.requires_grad, _compat.revision(p.gathered)) for p in self.root.params]  # type: ignore[union-attr, arg-type]

    def _leave(self, output: Any = None) -> Any:
        if not self._entered:
            return output
        self._entered = False
        edited = self._edited_in_root() if self.root.is_gathered else []
        output = self.root.leave(output)
        self._refuse(edited)
        return output

    def _edited_in_root(self) -> list[ShardedParameter]:
        edited = []
        for param, (required_grad, revision) in zip(self.root.params, self._as_gathered, strict=True):
            assert param.gathered is not None
            if param.gathered.requires_grad != required_grad:  # Frozen or thawed through the module.
                param.shard.requires_grad_(param.gathered.requires_grad)
            if _compat.revision(param.gathered) != revision or (self._compares and self._differs(param)):
                edited.append(param)
        return edited

    @property
    def _compares(self) -> bool:
        return self._steps <= _CAREFUL_STEPS and self._in_lockstep()

    def _check_unit(self, unit: Unit, *_: Any) -> None:
        if self.suspended or self.in_backward:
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

    def training_batch(self) -> AbstractContextManager[None]:
        return temporarily(self, "in_training_batch", True)

    @contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """One of Lightning's four steps. After a training step, the root waits gathered for its backward."""
        outer = self.in_step, self.training
        self.in_step, self.training = True, training
        self._steps += training
        try:
            if not self.suspended:
                self.enter()
            yield
            if training:
                self.gathering.settle_if_asked()
            else:
                self.reshard()
        finally:
            self.in_step, self.training = outer

    @contextmanager
    def backward(self, loss: Tensor) -> Iterator[Tensor]:
        """End the root's forward at the loss, which makes the backward of the loss start FSDP2's."""
        if self.suspended:
            raise RuntimeError("Backward cannot run inside `strategy.unsharded()`. Leave it before the training step.")
        self.gathering.settle_if_asked()
        self._check_next(0)
        self.in_backward = True
        try:
            self.enter()
            with torch.enable_grad():
                loss = self._leave(loss.clone())
            yield loss
        finally:
            self.in_backward = False
            self.ordering.maybe_stale.clear()
            self.calls, self.call_order = [0] * len(self.units), 0

    def reshard(self) -> None:
        """Put the shards back in the modules, so that ``parameters()`` gives what the optimizer holds."""
        self._leave()
        for unit in self.units:
            unit.reshard()

    def refresh(self) -> None:
        """Pass a change of the shards' ``requires_grad`` on to their gathered copies."""
        for unit in self.units:
            for param in unit.params:
                if param.gathered is not None:
                    param.gathered.requires_grad_(param.shard.requires_grad)

    def reset(self) -> None:
        """Start afresh, whatever an exception interrupted."""
        self._entered = self.in_step = self.training = self.in_backward = False
        self.calls, self.call_order = [0] * len(self.units), 0
        self.root.forget_pass()
        self.ordering.finish()
