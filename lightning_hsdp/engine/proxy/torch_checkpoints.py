"""Sharded tensors in ``torch.distributed.checkpoint``, for scripts that call it themselves. Our own saves do not."""

from typing import Any

from torch.distributed.tensor import DTensor

from lightning_hsdp.mesh.placement import OnOwner


class SavedShard(DTensor):
    """Torch takes `OnOwner` for a replica, and would store another rank's placeholder instead of the owner's tensor."""

    __slots__ = ()

    def __create_write_items__(self, fqn: str, object: object) -> Any:
        return [] if _is_on_another_rank(self) else DTensor.__create_write_items__(self, fqn, object)

    def __create_chunk_list__(self) -> Any:
        return [] if _is_on_another_rank(self) else DTensor.__create_chunk_list__(self)


def _is_on_another_rank(tensor: DTensor) -> bool:
    axes = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=True)
    return any(isinstance(placement, OnOwner) and placement.owner != index for placement, index in axes)
