"""Giving every rank the first rank's buffers, as DDP does, without sending those that never change."""

import zlib
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers
from lightning_hsdp._torch.tensors import own_data, storage_id
from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.engine.contents import Contents
from lightning_hsdp.engine.gathering import shard_group
from lightning_hsdp.engine.whole.assignments import Watch
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.replica_sync.link import Link

Watched = tuple[nn.Module, list[Watch]]


def _of(module: nn.Module) -> list[Tensor]:
    return [buffer for buffer in own_buffers(module).values() if buffer is not None]


def _shapes(buffers: list[Tensor]) -> int:
    return zlib.crc32(repr([(buffer.shape, buffer.dtype) for buffer in buffers]).encode())


class _Offered(NamedTuple):
    """One module's buffers. The aliases keep the shapes that were offered, whatever is assigned to ``.data`` since."""

    buffers: list[Tensor]
    aliases: list[Tensor]


class Buffers:
    """One model's buffers. Those of a module are sent together."""

    def __init__(self, root: nn.Module, link: Link, sync: BufferSync) -> None:
        self._link = link
        holders = [module for module in root.modules() if own_buffers(module) and sync is BufferSync.ALWAYS]
        self._watches = [(module, list(map(Watch, _of(module)))) for module in holders]
        # Modules whose buffers a training step has changed. They are sent after every step, and the others are compared.
        self._moving: set[nn.Module] = set()
        # Those whose buffers have changed without a trace since they were last shared.
        self._untraced: set[Any] = set()
        self._contents = Contents(link.topology.device)
        for module in holders if link.peers.size > 1 else ():
            self._contents.keep(module, _of(module))
        # By the index of their module, the buffers that all ranks have offered to share after this step.
        self._offered: dict[int, _Offered] | None = None

    def _changed(self) -> list[bool]:
        return [
            module in self._untraced
            or len(buffers := _of(module)) != len(watches)
            or any(map(Watch.is_outdated, watches, buffers))
            for module, watches in self._watches
        ]

    def _changed_in_any_way(self) -> list[bool]:
        self._untraced.update(self._contents.changed())
        return self._changed()

    def _note_shared(self, module: nn.Module, watches: list[Watch], buffers: list[Tensor]) -> None:
        watches[:] = map(Watch, buffers)
        if module in self._untraced:
            self._untraced.remove(module)
            self._moving.add(module)
        if module in self._moving:
            self._contents.drop(module)
        else:
            self._contents.keep(module, buffers)

    @property
    def have_changed(self) -> bool:
        return self._link.peers.size > 1 and any(self._changed_in_any_way())

    def offer(self) -> int:
        """Before a step's last backward: a digest of what has changed, which goes along with the ranks' message."""
        changed = self._changed() if self._link.peers.size > 1 else []
        found = {}
        for index, ((module, _), has_changed) in enumerate(zip(self._watches, changed, strict=False)):
            if has_changed or module in self._moving:
                self._moving.add(module)
                self._contents.drop(module)
                found[index] = _of(module)
        self._contents.compare()
        self._offered = {index: _Offered(buffers, list(map(own_data, buffers))) for index, buffers in found.items()}
        return hash(tuple((index, _shapes(buffers)) for index, buffers in found.items()))

    def forget_offer(self) -> None:
        """The ranks' offers differ."""
        self._offered = None

    def share_after_step(self) -> None:
        """Without a message, if all ranks have made the same offer."""
        offered, self._offered = self._offered, None
        if offered is None:
            self.share(with_moving=True)
        elif offered:
            shard_group(self._link.topology.shard_peers).settle()
            aliases = [alias for each in offered.values() for alias in each.aliases]
            self._link.copy_from_first(aliases, self._link.peer_group)
            for index, each in offered.items():
                if list(map(storage_id, each.buffers)) == list(map(storage_id, each.aliases)):
                    self._note_shared(*self._watches[index], each.buffers)

    def share(self, everything: bool = False, with_moving: bool = False) -> None:
        """Those of a module stay apart while their shapes differ between the ranks, as a cache's may."""
        if not self._watches or (peers := self._link.peers).size == 1:
            return
        shard_group(self._link.topology.shard_peers).settle()
        moving = self._moving if with_moving else ()
        mine = zip(self._watches, self._changed_in_any_way(), strict=True)
        changed = peers.anywhere([everything or has_changed or module in moving for (module, _), has_changed in mine])
        if chosen := [pair for pair, anywhere in zip(self._watches, changed, strict=True) if anywhere]:
            self._broadcast(chosen, peers, self._link.peer_group)

    def share_across_replicas(self) -> None:
        """For replicas that train alone, and so keep their buffers to themselves until the end."""
        if self._watches:
            self._broadcast(self._watches, self._link.topology.world, None)

    def _broadcast(self, chosen: list[Watched], ranks: HostGroup, group: dist.ProcessGroup | None) -> None:
        shapes = [_shapes(_of(module)) for module, _ in chosen]
        bounds = ranks.maximum([bound for shape in shapes for bound in (shape, -shape)])
        alike = [m for (m, _), high, low in zip(chosen, bounds[::2], bounds[1::2], strict=True) if high == -low]
        self._link.copy_from_first([buffer for module in alike for buffer in _of(module)], group)
        for module, watches in chosen:
            self._note_shared(module, watches, _of(module))
