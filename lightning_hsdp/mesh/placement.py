"""Which part of a whole tensor a rank holds. Other code passes placements on or compares them, and asks here.

A mesh's *inner* axes are those of a replica: the last one, or the tensor axis and then the shard axis. A *peer* is a rank
of the replica, and with two inner axes, peers 0 and 1 are the first tensor group.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from lightning_hsdp._torch.dtensor import DTensorSpec, distributed, local, local_and_spec
from lightning_hsdp.mesh.axes import TENSOR
from lightning_hsdp.mesh.flat import as_bytes, unpacked

Box = tuple[slice, ...]
# How a tensor lies in a replica: along a dimension over the shard axis, on each rank, or as in `{"owner": 2}` on one.
# A list has the dimensions for the tensor axis and for the shard axis.
SplitDims = int | None | dict[str, int] | list[int | None]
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


@functools.cache
def _inner_sizes(mesh: DeviceMesh) -> tuple[int, ...]:
    return tuple(mesh.shape[-2:] if TENSOR in (mesh.mesh_dim_names or ())[-2:-1] else mesh.shape[-1:])


def _indices_of(mesh: DeviceMesh, peer: int) -> tuple[int, ...]:
    """On the inner axes."""
    *tensor, _ = _inner_sizes(mesh)
    return (peer % tensor[0], peer // tensor[0]) if tensor else (peer,)


def _peer_at(mesh: DeviceMesh, indices: Sequence[int]) -> int:
    *tensor, _ = _inner_sizes(mesh)
    return indices[-1] * tensor[0] + indices[-2] if tensor else indices[-1]


def own_peer(mesh: DeviceMesh) -> int:
    return _peer_at(mesh, [index for _, index in place_in(mesh)[0]])


def box_of(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement], peer: int | None = None) -> Box:
    """This rank's part, or that of a ``peer``. Of an owned number, the others hold a meaningless one."""
    box = [slice(0, length) for length in shape]
    (sizes, indices) = zip(*place_in(mesh)[0], strict=True)
    if peer is not None:
        indices = (*indices[: -len(_inner_sizes(mesh))], *_indices_of(mesh, peer))
    for placement, size, index in zip(placements, sizes, indices, strict=True):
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
    """The part of each rank in this rank's replica."""
    return _peers_boxes(local_and_spec(tensor)[1])


@functools.lru_cache(1024)
def _peers_boxes(spec: DTensorSpec) -> list[Box]:
    return [box_of(spec.shape, spec.mesh, spec.placements, peer) for peer in range(math.prod(_inner_sizes(spec.mesh)))]


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def slice_box(tensor: DTensor) -> Box:
    """What this rank holds once the shard axis has been gathered. Without a tensor axis, that is everything."""
    return box_of(tensor.shape, tensor.device_mesh, [*tensor.placements[:-1], Replicate()])


def box_in_slice(tensor: DTensor) -> Box:
    """This rank's part, within `slice_box`."""
    placements = [*[Replicate()] * (tensor.device_mesh.ndim - 1), tensor.placements[-1]]
    return box_of(box_shape(slice_box(tensor)), tensor.device_mesh, placements)


def is_copied(tensor: Tensor) -> bool:
    """Whether it has a tensor axis, and every rank of that holds the same part."""
    return isinstance(tensor, DTensor) and _is_copied(local_and_spec(tensor)[1])


@functools.lru_cache(1024)
def _is_copied(spec: DTensorSpec) -> bool:
    return len(_inner_sizes(spec.mesh)) > 1 and spec.placements[-2].is_replicate()


def counts_once(tensor: Tensor) -> bool:
    """Whether this rank's part belongs in a sum over the replica."""
    return not (isinstance(tensor, DTensor) and is_copied(tensor)) or place_in(tensor.device_mesh)[0][-2][1] == 0


def placements_for(mesh: DeviceMesh, split: SplitDims) -> list[Placement]:
    """A split may come from a checkpoint, whose mesh had more ranks or other axes."""
    sizes = _inner_sizes(mesh)
    inner = list[Placement]()
    if isinstance(split, dict):
        inner += map(OnOwner, _indices_of(mesh, split["owner"] % math.prod(sizes)))
    else:
        dims = split if isinstance(split, list) else [None, split]
        inner += [Replicate() if dim is None else Shard(dim) for dim in dims[-len(sizes) :]]
    return [*[Replicate()] * (mesh.ndim - len(inner)), *inner]


def box_along(mesh: DeviceMesh, dim: SplitDims, shape: Sequence[int]) -> Box:
    """This rank's part of a tensor that is split like this in each replica."""
    return box_of(shape, mesh, placements_for(mesh, dim))


def sharded_along(mesh: DeviceMesh, dim: SplitDims, shape: Sequence[int], part: Tensor) -> DTensor:
    """The tensor of which ``part`` fills `box_along`."""
    return distributed(part, mesh, placements_for(mesh, dim), shape)


def one_row_a_peer(mesh: DeviceMesh, row: Tensor) -> DTensor:
    return sharded_along(mesh, [0, 0], (math.prod(_inner_sizes(mesh)), *row.shape), row[None])


def on_owner(mesh: DeviceMesh, owner: int, shape: Sequence[int], part: Tensor) -> DTensor:
    return sharded_along(mesh, {"owner": owner}, shape, part)


def owner_of(tensor: Tensor) -> int | None:
    if not (isinstance(tensor, DTensor) and isinstance(tensor.placements[-1], OnOwner)):
        return None
    return _peer_at(tensor.device_mesh, [each.owner for each in tensor.placements if isinstance(each, OnOwner)])


def from_slice(part: Tensor, mesh: DeviceMesh, dim: int | None, shape: torch.Size) -> DTensor:
    """On a mesh of one axis, and inside autograd."""
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, placements_for(mesh, dim), shape=shape, stride=stride)


def with_part(like: Tensor, part: Tensor) -> Tensor:
    """A tensor that is laid out like another, with ``part`` as this rank's share."""
    return distributed(part, like.device_mesh, like.placements, like.shape) if isinstance(like, DTensor) else part


def whole(tensor: Tensor) -> Tensor:
    """The full tensor. Gathering one is a collective, and runs on the mesh's device even if the parts are offloaded."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    split = _split(tensor)
    part = unpacked(local(tensor)).detach().to(mesh.device_type)
    if not split or not tensor.numel():
        return part.reshape(tensor.shape)
    axes = [axis for axis, each in enumerate(tensor.placements) if (mesh.size(axis), each) in split]
    placements: list[Any] = list(tensor.placements)
    if owner_of(tensor) is not None:
        value = part.contiguous() if part.shape == tensor.shape else part.new_empty(tensor.shape)
        for axis in axes:
            dist.broadcast(as_bytes(value), group=mesh.get_group(axis), group_src=placements[axis].owner)
        return value
    if any(type(placement) is not Shard for _, placement in split):
        return with_part(tensor, part).full_tensor()  # type: ignore[attr-defined]
    for axis in reversed(axes):
        dim = placements[axis].dim
        placements[axis] = Replicate()
        length = box_shape(box_of(tensor.shape, mesh, placements))[dim]
        part = _joined(part, dim, length, mesh.get_group(axis))
    return part


def first_peers_value(value: Tensor, mesh: DeviceMesh) -> Tensor:
    """On all ranks of a replica: the value that its first rank has."""
    first = value.detach().to(mesh.device_type, copy=True, memory_format=torch.contiguous_format)
    for axis in range(mesh.ndim - len(_inner_sizes(mesh)), mesh.ndim):
        dist.broadcast(as_bytes(first), group=mesh.get_group(axis), group_src=0)
    return first


def _joined(part: Tensor, dim: int, length: int, group: dist.ProcessGroup) -> Tensor:
    """The group's chunks of ``dim`` in one tensor. ``full_tensor`` uses a coalesced gather, which gloo lacks on CUDA."""
    rows = part.movedim(dim, 0)
    gathered = rows.new_empty(group.size(), chunk(length, group.size(), 0).stop, *rows.shape[1:])
    padded = torch.zeros_like(gathered[0])
    padded[: len(rows)] = rows
    dist.all_gather(list(map(as_bytes, gathered)), as_bytes(padded), group=group)
    padded = gathered.flatten(0, 1)
    joined = padded[:length].movedim(0, dim)
    # A file would get the padding behind a view too.
    return joined.contiguous() if length == len(padded) else joined.clone(memory_format=torch.contiguous_format)


def conform(value: Tensor, like: Tensor) -> Tensor:
    """``value`` laid out like ``like``. A plain value is sliced, so only that part of a mapped file is ever read."""
    if isinstance(value, DTensor) and isinstance(like, DTensor) and _is_split_alike(value, like):
        if _own_pieces(value) != _own_pieces(like):
            raise ValueError(ONE_RANKS_PART)
        return with_part(like, local(value))
    if not isinstance(like, DTensor):
        return whole(value)
    part = unpacked(whole(value))[own_box(like)]
    # What has been gathered must not be kept alive by a view.
    return with_part(like, part.clone(memory_format=torch.contiguous_format) if isinstance(value, DTensor) else part)


def _split(tensor: DTensor) -> list[tuple[int, Placement]]:
    pairs = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return [(size, placement) for size, placement in pairs if size > 1 and not placement.is_replicate()]


def _is_split_alike(one: DTensor, other: DTensor) -> bool:
    """Under tensor axes of different sizes, the same chunk belongs to different ranks."""
    on_tensor_axis = {(_inner_sizes(tensor.device_mesh)[:-1], is_copied(tensor)) for tensor in (one, other)}
    return _split(one) == _split(other) and (len(on_tensor_axis) == 1 or not _split(one))


def _own_pieces(tensor: DTensor) -> list[int]:
    """A mesh that comes from a pickle still has the coordinates of the rank that wrote it."""
    axes = zip(tensor.device_mesh.get_coordinate() or (), tensor.device_mesh.shape, tensor.placements, strict=False)
    return [index for index, size, placement in axes if size > 1 and not placement.is_replicate()]


def is_split(tensor: object) -> bool:
    """Whether a rank holds less than all of it."""
    return isinstance(tensor, DTensor) and bool(_split(tensor))


def split_of(tensor: DTensor) -> SplitDims:
    if (owner := owner_of(tensor)) is not None:
        return {"owner": owner}
    dims = [placement.dim if isinstance(placement, Shard) else None for placement in tensor.placements]
    if len(_inner_sizes(tensor.device_mesh)) > 1 and dims[-2] is not None:
        return dims[-2:]
    return next((dim for dim in dims if dim is not None), None)


def laid_out_alike(one: Tensor, other: Tensor) -> bool:
    return getattr(one, "placements", None) == getattr(other, "placements", None)


def is_chosen_copy(tensor: DTensor, turn: int) -> bool:
    """True on one of the ranks that hold the same part, and on another for another ``turn``."""
    axes, has_first_rank = place_in(tensor.device_mesh)
    copies = [axis for axis, placement in zip(axes, tensor.placements, strict=True) if placement.is_replicate()]
    is_holder = owner_of(tensor) in (None, own_peer(tensor.device_mesh))
    return has_first_rank and is_holder and all(index == turn % size for size, index in copies)


def awaits_sum(tensor: DTensor) -> bool:
    """Whether each rank holds only a term of the value, as after ``sum()`` or ``norm()`` on shards."""
    return any(placement.is_partial() for _, placement in _split(tensor))


def summed(tensor: DTensor) -> DTensor:
    placements = tuple(Replicate() if placement.is_partial() else placement for placement in tensor.placements)
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)
