"""Sharded tensors in ``torch.distributed.checkpoint``, for scripts that call it themselves. Our own saves do not."""

from typing import Any

from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.mesh.placement import OnOwner


class SavedShard(DTensor):
    """Torch takes `OnOwner` for a replica, and would store another rank's empty tensor in place of the owner's."""

    __slots__ = ()

    def __create_write_items__(self, fqn: str, object: object) -> Any:
        return [] if _is_on_another_rank(self) else DTensor.__create_write_items__(self, fqn, object)

    def __create_chunk_list__(self) -> Any:
        return [] if _is_on_another_rank(self) else DTensor.__create_chunk_list__(self)


def _is_on_another_rank(tensor: DTensor) -> bool:
    return any(isinstance(each, OnOwner) for each in tensor.placements) and local(tensor).shape != tensor.shape
