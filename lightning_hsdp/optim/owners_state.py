"""The optimizer's state in the layout "owners", where only a parameter's owner has its values.

Between steps, every rank's ``optimizer.state`` has the same entries. Numbers are the owner's. Each tensor is a *handle*: a
``DTensor`` whose only shard lies on the owner, and which acts as the full tensor. So schedulers, wrappers and checkpoints
need not know who owns what. After a step, the owner sends an *outline* of the new state, from which the others make handles.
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
from lightning_hsdp.engine.proxy.records import number_of, record_of
from lightning_hsdp.engine.proxy.sharded import ShardedTensor
from lightning_hsdp.mesh.placement import on_owner, own_peer, owner_of, whole
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.optim.state import Path, leaves, mapped


class OwnerOnly(NamedTuple):
    """The placeholder for an object, such as a preconditioner, that only the owner has."""

    owner: int


class _TensorOutline(NamedTuple):
    """What a rank needs to make a handle."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool
    # Whether it is the very tensor that was there before the step.
    is_kept: bool = False


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, FullTensor, torch.nn.Parameter) and value.layout == torch.strided


def _is_kept_on_all_ranks(value: Any) -> bool:
    return isinstance(value, torch.dtype | torch.Size) or (type(value).__module__ == "numpy" and not value.shape)


class OwnedState:
    """Converts one parameter's state between plain tensors on its owner and handles on all ranks."""

    def __init__(self, param: DTensor, owner: int, device: torch.device) -> None:
        self.owner = owner
        self._param = param
        self._device = device
        self._is_owner = own_peer(param.device_mesh) == owner

    def placed(self, state: Any) -> Any:
        """The state with handles. All ranks call this, with entries that are alike but may be sharded in any way."""
        return mapped(state, self._placed)

    def _placed(self, path: Path, value: Any) -> Any:
        if not (isinstance(value, DTensor) or _is_dense(value)):
            return value if self._is_owner or _is_kept_on_all_ranks(value) else OwnerOnly(self.owner)
        is_in_place = owner_of(value) == self.owner and value.device_mesh is self._param.device_mesh
        if is_in_place and type(value) is ShardedTensor and number_of(value) != UNNAMED:
            return value
        outline = _TensorOutline(tuple(value.shape), value.dtype, local(value).is_cpu)
        full = local(value) if is_in_place else whole(value)
        # A loaded tensor may be mapped from the file.
        own = full.detach().as_subclass(Tensor).to(local(value).device, copy=True) if self._is_owner else None
        return self._handle(path, outline, own)

    def _handle(self, path: Path, outline: _TensorOutline, own: Tensor | None) -> DTensor:
        if own is None:
            shape = (0, *outline.shape[1:]) if outline.shape else ()
            own = torch.zeros(shape, dtype=outline.dtype, device="cpu" if outline.is_cpu else self._device)
        handle = on_owner(self._param.device_mesh, self.owner, outline.shape, own)
        if isinstance(record := record_of(self._param), ParameterRecord):
            record.adopt_state(handle, ".".join(map(str, path)))
        return handle

    @staticmethod
    def unwrapped(state: Any) -> Any:
        """The state as the optimizer has made it, with plain tensors. Only the owner calls this."""
        return mapped(state, lambda _, value: local(value) if isinstance(value, DTensor) else value)

    def outline(self, new: Any, old: Any) -> Any:
        """What the other ranks must know of ``new``. The owner calls this after a step."""
        before = leaves(old)

        def describe(path: Path, value: Any) -> Any:
            if not _is_dense(value):
                return value if _is_kept_on_all_ranks(value) else OwnerOnly(self.owner)
            handle = before.get(path)
            is_kept = (
                isinstance(handle, DTensor)
                and local(handle) is value
                and (handle.shape, handle.dtype) == (value.shape, value.dtype)
            )
            return _TensorOutline(tuple(value.shape), value.dtype, value.is_cpu, is_kept)

        return mapped(new, describe)

    def changes_for_peers(self, outline: Any, old: Any) -> bool:
        """Whether the other ranks' state would change. Their tensors hold no values, so it seldom does."""
        return old is None or outline != self.outline(self.unwrapped(old), old)

    def from_outline(self, outline: Any, old: Any, new: Any) -> Any:
        """The state with handles, after a step. All ranks call this, and only the owner has ``new``."""
        before = leaves(old)
        own = leaves(new)

        def build(path: Path, value: Any) -> Any:
            if not isinstance(value, _TensorOutline):
                return own.get(path, value)
            return before[path] if value.is_kept else self._handle(path, value, own.get(path))

        return mapped(outline, build)


def with_all_objects(states: Any, topology: Topology, device: torch.device) -> Any:
    """A copy in which each `OwnerOnly` is the owner's object, with tensors on ``device``. All of a replica call this."""
    mine = leaves(states)
    peers = topology.replica.host
    missing_here = {path for path, leaf in mine.items() if isinstance(leaf, OwnerOnly)}
    missing_anywhere = set().union(*agreements.from_all_owners(peers, missing_here))
    if not missing_anywhere:
        return states
    file = io.BytesIO()
    torch.save({path: mine[path] for path in missing_anywhere if not isinstance(mine[path], OwnerOnly)}, file)
    found: dict[Path, Any] = {}
    for data, saved_on in agreements.from_all_owners(peers, (file.getvalue(), str(topology.device))):
        map_location = None if saved_on == "cpu" else {saved_on: str(device)}
        found |= torch.load(io.BytesIO(data), map_location, weights_only=False)
    return mapped(states, lambda path, leaf: found.get(path, leaf))
