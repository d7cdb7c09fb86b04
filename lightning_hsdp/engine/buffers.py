"""Giving every rank the first rank's buffers, as DDP does, without sending those that never change."""

import torch.distributed as dist
from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers, persistent_buffer_names
from lightning_hsdp._torch.tensors import revision
from lightning_hsdp.replica_sync.link import Link


class Buffers:
    """Only persistent buffers count: the others are caches, whose size may differ between ranks."""

    def __init__(self, root: nn.Module, link: Link) -> None:
        self._modules, self._link = [module for module in root.modules() if persistent_buffer_names(module)], link
        self._seen = self._revisions()

    @staticmethod
    def _of(module: nn.Module) -> list[Tensor]:
        return [own_buffers(module)[name] for name in persistent_buffer_names(module)]

    def _revisions(self) -> list[list[tuple[int, int]]]:
        return [list(map(revision, self._of(module))) for module in self._modules]

    def share(self, everything: bool = False) -> None:
        """A module's buffers go together, because BatchNorm's kernels leave a trace only on its counter."""
        if not self._modules or self._link.peers.size == 1:
            return
        changed = [everything or now != seen for now, seen in zip(self._revisions(), self._seen, strict=True)]
        chosen = zip(self._modules, self._link.peers.maximum(list(changed)), strict=True)
        buffers = [buffer for module, anywhere in chosen if anywhere for buffer in self._of(module)]
        self._broadcast(buffers, self._link.peer_group)

    def share_across_replicas(self) -> None:
        """For replicas that train alone, and so keep their buffers to themselves until the end."""
        self._broadcast([buffer for module in self._modules for buffer in self._of(module)], None)

    def _broadcast(self, buffers: list[Tensor], group: dist.ProcessGroup | None) -> None:
        self._link.copy_from_first(buffers, group)
        self._seen = self._revisions()
