"""State that lives on a parameter's owner alone.

Between steps, every rank's ``optimizer.state`` has the same entries. Numbers are the owner's, and each tensor is a
``DTensor`` whose only part lies on the owner, and which acts as the whole tensor. So schedulers, wrappers and
checkpoints need not know who owns what.
"""

import io
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import UNNAMED
from lightning_hsdp.engine.proxy.full_tensor import FullTensor
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.records import record_of
from lightning_hsdp.engine.proxy.sharded import ShardedTensor
from lightning_hsdp.mesh.placement import on_owner, own_peer, owner_of, whole
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.state import Path, leaves, mapped


class OwnerOnly(NamedTuple):
    """In place of an object, such as a preconditioner, that only the owner has."""

    owner: int


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    # Whether it is the very tensor that was there before the step.
    is_kept: bool = False


def _is_dense(value: object) -> bool:
    return type(value) in (Tensor, FullTensor, torch.nn.Parameter) and value.layout == torch.strided  # type: ignore[attr-defined]


def _is_common(value: object) -> bool:
    return isinstance(value, torch.dtype | torch.Size) or (type(value).__module__ == "numpy" and not value.shape)  # type: ignore[attr-defined]


class OwnedState:
    """Converts one parameter's state."""

    def __init__(self, param: DTensor, owner: int, device: torch.device) -> None:
        self.owner, self._param, self._device = owner, param, device
        self._is_mine = own_peer(param.device_mesh) == owner

    def placed(self, state: Any) -> Any:
        """On all ranks, whose entries are alike but may lie anywhere."""
        return mapped(state, self._placed)

    def _placed(self, path: Path, value: Any) -> Any:
        if not (isinstance(value, DTensor) or _is_dense(value)):
            return value if self._is_mine or _is_common(value) else OwnerOnly(self.owner)
        is_in_place = owner_of(value) == self.owner and value.device_mesh is self._param.device_mesh
        if is_in_place and type(value) is ShardedTensor and getattr(record_of(value), "number", UNNAMED) != UNNAMED:
            return value
        outline = _Outline(tuple(value.shape), value.dtype, local(value).is_cpu)
        full = local(value) if is_in_place else whole(value)
        # A loaded tensor may be mapped from the file.
        own = full.detach().as_subclass(Tensor).to(local(value).device, copy=True) if self._is_mine else None
        return self._handle(path, outline, own)

    def _handle(self, path: Path, outline: _Outline, own: Tensor | None) -> DTensor:
        if own is None:
            shape = (0, *outline.shape[1:]) if outline.shape else ()
            own = torch.zeros(shape, dtype=outline.dtype, device="cpu" if outline.is_cpu else self._device)
        handle = on_owner(self._param.device_mesh, self.owner, outline.shape, own)
        if isinstance(record := record_of(self._param), ParameterRecord):
            record.adopt_state(handle, ".".join(map(str, path)))
        return handle

    @staticmethod
    def opened(state: Any) -> Any:
        """On the owner: the state as the optimizer has made it."""
        return mapped(state, lambda _, value: local(value) if isinstance(value, DTensor) else value)

    def outline(self, new: Any, old: Any) -> Any:
        """On the owner, after a step: what the others must know of ``new``."""
        before = leaves(old)

        def describe(path: Path, value: Any) -> Any:
            if not _is_dense(value):
                return value if _is_common(value) else OwnerOnly(self.owner)
            handle = before.get(path)
            is_kept = isinstance(handle, DTensor) and local(handle) is value
            is_kept = is_kept and (handle.shape, handle.dtype) == (value.shape, value.dtype)  # type: ignore[union-attr]
            return _Outline(tuple(value.shape), value.dtype, value.is_cpu, is_kept)

        return mapped(new, describe)

    def is_news(self, outline: Any, old: Any) -> bool:
        """Whether the other ranks' state would change. Their tensors hold no values, so it seldom does."""
        return old is None or outline != self.outline(self.opened(old), old)

    def rebuilt(self, outline: Any, old: Any, new: Any) -> Any:
        """On all ranks. Only the owner has ``new``."""
        before, own = leaves(old), leaves(new)

        def build(path: Path, value: Any) -> Any:
            if not isinstance(value, _Outline):
                return own.get(path, value)
            return before[path] if value.is_kept else self._handle(path, value, own.get(path))

        return mapped(outline, build)


def with_all_objects(states: Any, topology: Topology, device: torch.device) -> Any:
    """On all ranks of a shard group: a copy in which every `OwnerOnly` is the owner's object, with tensors on ``device``."""
    mine, peers, own_device = leaves(states), topology.replica.host, topology.device
    wanted = set().union(
        *agreements.from_all_owners(peers, {path for path, leaf in mine.items() if isinstance(leaf, OwnerOnly)})
    )
    if not wanted:
        return states
    torch.save({path: mine[path] for path in wanted if not isinstance(mine[path], OwnerOnly)}, file := io.BytesIO())
    found: dict[Path, Any] = {}
    for data, saved_on in agreements.from_all_owners(peers, (file.getvalue(), str(own_device))):
        found |= torch.load(
            io.BytesIO(data), {saved_on: str(device)} if saved_on != "cpu" else None, weights_only=False
        )
    return mapped(states, lambda path, leaf: found.get(path, leaf))
