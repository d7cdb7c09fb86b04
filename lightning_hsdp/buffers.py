"""Giving every rank the first rank's buffers, as DDP does, without sending those that never change."""

import torch.distributed as dist
from torch import Tensor, nn

from lightning_hsdp import _compat
from lightning_hsdp.mesh import Topology
from lightning_hsdp.tensors import as_bytes, for_each_dtype


class Buffers:
    """Only persistent buffers count: the others are caches, whose size may differ between ranks."""

    def __init__(self, root: nn.Module, topology: Topology, within_replica: bool) -> None:
        self._modules = [module for module in root.modules() if _compat.persistent_buffer_names(module)]
        self._topology = topology
        self._peers = topology.shard_peers if within_replica else topology.world
        self._group = topology.shard_group if within_replica else None
        self._seen = self._revisions()

    @staticmethod
    def _of(module: nn.Module) -> list[Tensor]:
        return [_compat.own_buffers(module)[name] for name in _compat.persistent_buffer_names(module)]

    def _revisions(self) -> list[list[tuple[int, int]]]:
        return [list(map(_compat.revision, self._of(module))) for module in self._modules]

    def share(self, everything: bool = False) -> None:
        """A module's buffers go together, because BatchNorm's kernels leave a trace only on its counter."""
        if not self._modules or self._peers.size == 1:
            return
        changed = [everything or now != seen for now, seen in zip(self._revisions(), self._seen, strict=True)]
        chosen = zip(self._modules, self._peers.maximum(list(changed)), strict=True)
        buffers = [buffer for module, anywhere in chosen if anywhere for buffer in self._of(module)]
        self._broadcast(buffers, self._group)

    def share_across_replicas(self) -> None:
        """For replicas that train alone, and so keep their buffers to themselves until the end."""
        self._broadcast([buffer for module in self._modules for buffer in self._of(module)], None)

    def _broadcast(self, buffers: list[Tensor], group: dist.ProcessGroup | None) -> None:
        device = self._topology.device
        for_each_dtype(buffers, device, lambda flat: dist.broadcast(as_bytes(flat), group=group, group_src=0))
        self._seen = self._revisions()
