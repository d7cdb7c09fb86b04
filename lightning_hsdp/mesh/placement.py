"""Which part of a whole tensor a rank holds. This is the only code that reads a placement."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lightning_hsdp._torch.dtensor import distributed, layout_of, local
from lightning_hsdp.mesh.flat import as_bytes, unpacked

Box = tuple[slice, ...]
# How a tensor lies on the mesh's last axis: split along a dimension, on each rank, or as in `{"owner": 2}` on one.
Split = int | None | dict[str, int]
ONE_RANKS_PART = (
    "These weights are one rank's shards, as `torch.save` on a sharded model's `state_dict()` writes them, and the rest is missing."
    " Save with `trainer.save_checkpoint` or `fabric.save`, on every rank."
)


class OnOwner(Placement):
    """One rank of the axis has all of the tensor. Torch's own rules do not know this placement."""

    def __init__(self, owner: int) -> None:
        super().__init__()
        self.owner = owner

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnOwner) and other.owner == self.owner

    def __hash__(self) -> int:
        return hash(("owner", self.owner))

    def __repr__(self) -> str:
        return f"OnOwner({self.owner})"

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return OnOwner, (self.owner,)


def chunk(length: int, parts: int, index: int) -> slice:
    """``torch.chunk``'s split, which FSDP2 uses: 5 rows over 4 ranks are 2, 2, 1 and 0."""
    step = -(-length // parts)
    return slice(min(index * step, length), min((index + 1) * step, length))


@functools.cache
def place_in(mesh: DeviceMesh) -> tuple[list[tuple[int, int]], bool]:
    """The size and this rank's index for each axis, and whether rank 0 is in the mesh. A mesh is slow to say."""
    return [(mesh.size(axis), mesh.get_local_rank(axis)) for axis in range(mesh.ndim)], 0 in mesh.mesh


def box_of(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement], peer: int | None = None) -> Box:
    """This rank's part, or that of a ``peer`` on the last axis. Of an owned number, the others hold a meaningless one."""
    box = [slice(0, length) for length in shape]
    for axis, placement in enumerate(placements):
        size, index = place_in(mesh)[0][axis]
        index = peer if peer is not None and axis == len(placements) - 1 else index
        if type(placement) is Shard:
            outer = box[placement.dim]
            inner = chunk(outer.stop - outer.start, size, index)
            box[placement.dim] = slice(outer.start + inner.start, outer.start + inner.stop)
        elif isinstance(placement, OnOwner):
            box[:1] = [slice(0, 0)] if box and index != placement.owner else box[:1]
        elif not placement.is_replicate():
            raise ValueError(f"A distributed tensor must be sharded or replicated, but one is placed as {placement}.")
    return tuple(box)


def own_box(tensor: Tensor) -> Box:
    if isinstance(tensor, DTensor):
        return box_of(tensor.shape, tensor.device_mesh, tensor.placements)
    return tuple(slice(0, length) for length in tensor.shape)


def peers_boxes(tensor: DTensor) -> list[Box]:
    """The part of each rank in this rank's shard group."""
    return _peers_boxes(layout_of(tensor)[1])


@functools.lru_cache(1024)
def _peers_boxes(spec: Any) -> list[Box]:
    return [box_of(spec.shape, spec.mesh, spec.placements, peer) for peer in range(place_in(spec.mesh)[0][-1][0])]


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def _along(mesh: DeviceMesh, dim: Split) -> list[Placement]:
    if isinstance(dim, dict):  # A checkpoint may have had more ranks.
        return [*[Replicate()] * (mesh.ndim - 1), OnOwner(dim["owner"] % place_in(mesh)[0][-1][0])]
    return [*[Replicate()] * (mesh.ndim - 1), Replicate() if dim is None else Shard(dim)]


def box_along(mesh: DeviceMesh, dim: Split, shape: Sequence[int]) -> Box:
    """This rank's part of a tensor that is split along ``dim`` over the mesh's last axis, as parameters are."""
    return box_of(shape, mesh, _along(mesh, dim))


def sharded_along(mesh: DeviceMesh, dim: Split, shape: Sequence[int], part: Tensor) -> DTensor:
    """The tensor of which ``part`` fills `box_along`."""
    return distributed(part, mesh, _along(mesh, dim), shape)


def on_owner(mesh: DeviceMesh, owner: int, shape: Sequence[int], part: Tensor) -> DTensor:
    return sharded_along(mesh, {"owner": owner}, shape, part)


def owner_of(tensor: Tensor) -> int | None:
    last = tensor.placements[-1] if isinstance(tensor, DTensor) else None
    return last.owner if isinstance(last, OnOwner) else None


def with_part(like: Tensor, part: Tensor) -> Tensor:
    """A tensor that is laid out like another, with ``part`` as this rank's share."""
    return distributed(part, like.device_mesh, like.placements, like.shape) if isinstance(like, DTensor) else part


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. Gathering one is a collective, and runs on the mesh's device even if the parts are offloaded."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh, split = tensor.device_mesh, _split(tensor)
    part = unpacked(local(tensor)).detach().to(mesh.device_type)
    if not split or not tensor.numel():
        return part.reshape(tensor.shape)
    if (owner := owner_of(tensor)) is not None:
        value = part.contiguous() if part.shape == tensor.shape else part.new_empty(tensor.shape)
        dist.broadcast(as_bytes(value), group=mesh.get_group(mesh.ndim - 1), group_src=owner)
        return value
    if len(split) > 1 or type(placement := split[0][1]) is not Shard:
        return with_part(tensor, part).full_tensor()  # type: ignore[attr-defined]
    # `full_tensor` uses a coalesced gather, which gloo lacks on CUDA.
    size, dim = split[0][0], placement.dim
    axis = next(a for a, p in enumerate(tensor.placements) if p == placement and mesh.size(a) == size)
    rows = part.movedim(dim, 0)
    gathered = rows.new_empty(size, chunk(tensor.shape[dim], size, 0).stop, *rows.shape[1:])
    padded = torch.zeros_like(gathered[0])
    padded[: len(rows)] = rows
    dist.all_gather(list(map(as_bytes, gathered)), as_bytes(padded), group=mesh.get_group(axis))
    return gathered.flatten(0, 1)[: tensor.shape[dim]].movedim(0, dim).contiguous()


def conform(value: Tensor, like: Tensor) -> Tensor:
    """``value`` laid out like ``like``. A plain value is sliced, so only that part of a mapped file is ever read."""
    if isinstance(value, DTensor) and isinstance(like, DTensor) and _split(value) == _split(like):
        if _own_pieces(value) != _own_pieces(like):
            raise ValueError(ONE_RANKS_PART)
        return with_part(like, local(value))
    value = whole(value)
    return with_part(like, unpacked(value)[own_box(like)]) if isinstance(like, DTensor) else value


def _split(tensor: DTensor) -> list[tuple[int, Placement]]:
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return [(size, placement) for size, placement in pairs if size > 1 and not placement.is_replicate()]


def _own_pieces(tensor: DTensor) -> list[int]:
    """A mesh that comes from a pickle still has the coordinates of the rank that wrote it."""
    axes = zip(tensor.device_mesh.get_coordinate() or (), tensor.device_mesh.shape, tensor.placements, strict=False)
    return [index for index, size, placement in axes if size > 1 and not placement.is_replicate()]


def is_split(tensor: object) -> bool:
    """Whether a rank holds less than all of it."""
    return isinstance(tensor, DTensor) and bool(_split(tensor))


def split_of(tensor: DTensor) -> Split:
    if (owner := owner_of(tensor)) is not None:
        return {"owner": owner}
    return next((placement.dim for placement in tensor.placements if isinstance(placement, Shard)), None)


def laid_out_alike(one: Tensor, other: Tensor) -> bool:
    return getattr(one, "placements", None) == getattr(other, "placements", None)


def is_chosen_copy(tensor: DTensor, turn: int) -> bool:
    """True on one of the ranks that hold the same part, and on another for another ``turn``."""
    axes, has_first_rank = place_in(tensor.device_mesh)
    copies = [axis for axis, placement in zip(axes, tensor.placements, strict=True) if placement.is_replicate()]
    is_holder = owner_of(tensor) in (None, axes[-1][1])
    return has_first_rank and is_holder and all(index == turn % size for size, index in copies)


def awaits_sum(tensor: DTensor) -> bool:
    """Whether each rank holds only a term of the value, as after ``sum()`` or ``norm()`` on shards."""
    return any(placement.is_partial() for _, placement in _split(tensor))


def summed(tensor: DTensor) -> DTensor:
    placements = tuple(Replicate() if placement.is_partial() else placement for placement in tensor.placements)
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)
