"""Giving every rank the first rank's buffers, as DDP does, without sending those that never change."""

import zlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers
from lightning_hsdp._torch.tensors import WriteMark, own_data, storage_id, version
from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.engine.gathering import shard_group
from lightning_hsdp.mesh.flat import as_words
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.replica_sync.link import Link

# In bytes. For a larger buffer, waiting for the device to compare it costs less than sending it.
_LARGE = 2**22


def _digest(buffer: Tensor) -> Tensor:
    return as_words(buffer).cumsum(0).sum()


class Watch:
    """Tells whether a buffer may have changed, also under a kernel that leaves its version alone, as BatchNorm's does."""

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        self._version = version(buffer)
        is_large = type(buffer) is Tensor and buffer.layout == torch.strided and buffer.nbytes >= _LARGE
        self._digest = _digest(buffer) if is_large else None
        self._mark = WriteMark(buffer)

    def is_outdated(self, buffer: Tensor) -> bool:
        if buffer is not self._buffer or version(buffer) != self._version:
            return True
        if self._mark.is_intact(buffer):
            return False
        if self._digest is None or not self._digest.equal(_digest(buffer)):
            return True
        self._mark = WriteMark(buffer)
        return False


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
        # By the index of their module, the buffers that all ranks have offered to share after this step.
        self._offered: dict[int, _Offered] | None = None

    def _changed(self) -> list[bool]:
        return [
            len(buffers := _of(module)) != len(watches) or any(map(Watch.is_outdated, watches, buffers))
            for module, watches in self._watches
        ]

    @property
    def have_changed(self) -> bool:
        return self._link.peers.size > 1 and any(self._changed())

    def offer(self) -> int:
        """Before a step's last backward: a digest of what has changed, which goes along with the ranks' message."""
        changed = self._changed() if self._link.peers.size > 1 else []
        found = {index: _of(self._watches[index][0]) for index, has_changed in enumerate(changed) if has_changed}
        self._offered = {index: _Offered(buffers, list(map(own_data, buffers))) for index, buffers in found.items()}
        return hash(tuple((index, _shapes(buffers)) for index, buffers in found.items()))

    def forget_offer(self) -> None:
        """The ranks' offers differ."""
        self._offered = None

    def share_after_step(self) -> None:
        """Without a message, if all ranks have made the same offer."""
        offered, self._offered = self._offered, None
        if offered is None:
            self.share()
        elif offered:
            shard_group(self._link.topology.shard_peers).settle()
            aliases = [alias for each in offered.values() for alias in each.aliases]
            self._link.copy_from_first(aliases, self._link.peer_group)
            for index, each in offered.items():
                if list(map(storage_id, each.buffers)) == list(map(storage_id, each.aliases)):
                    self._watches[index][1][:] = map(Watch, each.buffers)

    def share(self, everything: bool = False) -> None:
        """Those of a module stay apart while their shapes differ between the ranks, as a cache's may."""
        if not self._watches or (peers := self._link.peers).size == 1:
            return
        shard_group(self._link.topology.shard_peers).settle()
        changed = peers.anywhere([everything or changed for changed in self._changed()])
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
            watches[:] = map(Watch, _of(module))
