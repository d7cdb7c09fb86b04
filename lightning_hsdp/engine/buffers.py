"""Giving every rank the first rank's buffers, as DDP does, without sending those that never change.

Ranks must agree on which buffers to broadcast. To spare a message, each *offers* a digest of those that it has changed,
which goes along with the barrier before a step's last backward. If all offers are equal, and nothing else changes until
the next step, those buffers are broadcast then. Otherwise the ranks ask each other.
"""

import zlib
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers
from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.engine.buffer_values import BufferValues
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.proxy.assignments import EditWatch
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.replica_sync.link import Link

_Watched = tuple[nn.Module, list[EditWatch]]


def _of(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in own_buffers(module).values() if buffer is not None]


def _shapes(buffers: list[Tensor]) -> int:
    return zlib.crc32(repr([(buffer.shape, buffer.dtype) for buffer in buffers]).encode())


class _Offered(NamedTuple):
    """One module's buffers, as they were when the ranks compared their shapes."""

    module: nn.Module
    shapes: int

    @property
    def still_fits(self) -> bool:
        return _shapes(_of(self.module)) == self.shapes


class Buffers:
    """One model's buffers. Those of a module are sent together."""

    def __init__(self, root: nn.Module, link: Link, coordinator: GatherCoordinator, sync: BufferSync) -> None:
        self._link = link
        self._coordinator = coordinator
        self._is_on = sync is BufferSync.ALWAYS
        holders = [module for module in root.modules() if own_buffers(module) and self._is_on]
        self._watches = [(module, list(map(EditWatch, _of(module)))) for module in holders]
        # Modules whose buffers a training step has changed. They are sent after every step, and the others are compared.
        self._changing: set[nn.Module] = set()
        # Those whose buffers have changed without a trace since they were last shared.
        self._untraced: set[nn.Module] = set()
        self._values = BufferValues(link.topology.device)
        if link.averaging_ranks.size > 1:
            for module in holders:
                self._values.keep(module, _of(module))
        # By the index of their module, the buffers that all ranks have offered to share before the next step.
        self._offered: dict[int, _Offered] | None = None
        # Whether a training step has ended since they were last shared.
        self._has_stepped = False
        # Whether they are shared before the next step. Lightning's DDP does so before the first step of `fit`, and after
        # one whose automatic backward averages gradients. After any other step, each rank goes on with its own.
        self.is_due = True

    @property
    def stay_apart(self) -> bool:
        """Whether each rank's next step uses its own, although they are shared at other times."""
        return self._is_on and not self.is_due

    def _changed(self) -> list[bool]:
        return [
            module in self._untraced
            or len(buffers := _of(module)) != len(watches)
            or any(map(EditWatch.is_outdated, watches, buffers))
            for module, watches in self._watches
        ]

    def _changed_in_any_way(self) -> list[bool]:
        self._untraced.update(self._values.changed())
        return self._changed()

    def _note_shared(self, module: nn.Module, watches: list[EditWatch]) -> None:
        buffers = _of(module)
        watches[:] = map(EditWatch, buffers)
        if module in self._untraced:
            self._untraced.remove(module)
            self._changing.add(module)
        if module in self._changing:
            self._values.drop(module)
        else:
            self._values.keep(module, buffers)

    @property
    def have_changed(self) -> bool:
        """In a way that the offer does not cover."""
        if self._link.averaging_ranks.size == 1 or not self.is_due:
            return False
        offered = self._offered if self._has_stepped and self._offered else {}
        changed = [index for index, has_changed in enumerate(self._changed_in_any_way()) if has_changed]
        return not all(index in offered and offered[index].still_fits for index in changed)

    def offer(self) -> int:
        """Before a step's last backward: a digest of what has changed, which goes along with the ranks' message."""
        changed = self._changed() if self._link.averaging_ranks.size > 1 else []
        self._offered = {}
        for index, ((module, _), has_changed) in enumerate(zip(self._watches, changed, strict=False)):
            if has_changed or module in self._changing:
                self._changing.add(module)
                self._values.drop(module)
                self._offered[index] = _Offered(module, _shapes(_of(module)))
        self._values.compare()
        return hash(tuple((index, each.shapes) for index, each in self._offered.items()))

    def forget_offer(self) -> None:
        """The ranks' offers differ."""
        self._offered = None

    def note_step(self) -> None:
        """As under DDP, hooks see this rank's own buffers until the next step."""
        self._has_stepped = True
        self.is_due = True

    def restart(self) -> None:
        """Before a `fit`. An earlier run may have left the ranks with different ones."""
        self._offered = None
        self._has_stepped = bool(self._changing)
        self.is_due = True

    def _forget_step(self) -> None:
        self._offered = None
        self._has_stepped = False

    def before_validation(self) -> None:
        if self.is_due:
            self.share(everything=True)
        self.is_due = False

    def before_training_step(self, have_changed_anywhere: bool) -> None:
        """After a barrier. The ranks need not ask each other which to broadcast, if all have made the same offer."""
        if not self.is_due:
            return
        self.is_due = False
        if have_changed_anywhere or (self._has_stepped and self._offered is None):
            self.share()
        elif self._has_stepped:
            chosen = [self._watches[index] for index in self._offered or ()]
            self._forget_step()
            if chosen:
                self._send(chosen, [module for module, _ in chosen], self._link.averaging_group)

    def share(self, everything: bool = False) -> None:
        """Those of a module stay apart while their shapes differ between the ranks, as a cache's may."""
        changing = self._changing if self._has_stepped else ()
        self._forget_step()
        if not self._watches or (peers := self._link.averaging_ranks).size == 1:
            return
        self._coordinator.serve_until_all_arrive()
        mine = zip(self._watches, self._changed_in_any_way(), strict=True)
        changed = agreements.changed_buffers(
            peers, [everything or has_changed or module in changing for (module, _), has_changed in mine]
        )
        if chosen := [pair for pair, anywhere in zip(self._watches, changed, strict=True) if anywhere]:
            self._broadcast(chosen, peers, self._link.averaging_group)

    def share_across_replicas(self) -> None:
        """For replicas that take local steps, and so keep their buffers to themselves until the end."""
        if self._watches:
            self._broadcast(self._watches, self._link.topology.world, None)

    def _broadcast(self, chosen: list[_Watched], ranks: HostGroup, group: dist.ProcessGroup | None) -> None:
        shapes = [_shapes(_of(module)) for module, _ in chosen]
        are_same = agreements.same_buffer_shapes(ranks, shapes)
        alike = [module for (module, _), is_same in zip(chosen, are_same, strict=True) if is_same]
        self._send(chosen, alike, group)

    def _send(self, chosen: list[_Watched], alike: list[nn.Module], group: dist.ProcessGroup | None) -> None:
        self._link.copy_from_first([buffer for module in alike for buffer in _of(module)], group)
        for module, watches in chosen:
            self._note_shared(module, watches)
