"""Refusing code which relies on ``p.data = x`` or ``p.grad = x`` to share the memory of ``x``, since here they copy it."""

from collections.abc import Iterable
from weakref import ref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import layout_of, rebuilt
from lightning_hsdp._torch.tensors import own_data, without_overrides
from lightning_hsdp.engine.gathering import ShardGroup
from lightning_hsdp.engine.whole.sources import Source, source_of
from lightning_hsdp.mesh.flat import fingerprint
from lightning_hsdp.mesh.placement import own_box


class Origin:
    """This rank's rows of a tensor that was assigned. It does not keep that tensor's memory alive."""

    def __init__(self, rows: Tensor, owner: Source | None) -> None:
        self.storage = ref(rows.untyped_storage())
        self._view = rows.storage_offset(), rows.shape, rows.stride()
        self._dtype = rows.dtype
        self._fingerprint = fingerprint(rows)
        # The sharded tensor whose memory it is, and how often that had been given other data.
        self._owner = owner and (ref(owner), owner.assignments)

    @property
    def is_over(self) -> bool:
        owner = self._owner and self._owner[0]()
        return self.storage() is None or bool(self._owner and owner and owner.assignments != self._owner[1])

    def has_left(self, part: Tensor) -> bool:
        """Whether it has been edited in a way that ``part`` has not."""
        if (storage := self.storage()) is None:
            return False
        rows = torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._view)
        before = self._fingerprint
        self._fingerprint = fingerprint(rows)
        return before != self._fingerprint and not rows.to(part).equal(part)


def note_origin(source: Source, value: Tensor) -> None:
    """``value`` has just been copied into the tensor of ``source``."""
    is_sharded = isinstance(value, DTensor)
    with without_overrides():
        memory = layout_of(value)[0] if is_sharded else value  # type: ignore[arg-type]
        if memory.layout == torch.strided and not memory.is_inference():
            rows = own_data(memory) if is_sharded else own_data(memory)[own_box(rebuilt(source.part, source.spec))]
            if rows.shape == source.part.shape:
                source.group.origins[source] = Origin(rows, source_of(value) if is_sharded else None)


def refuse_shared_memory(group: ShardGroup, trained: Iterable[Tensor] = ()) -> None:
    """``trained`` are the parameters of an optimizer that is about to step."""
    for source in [source for source, origin in group.origins.items() if origin.is_over]:
        del group.origins[source]
    if not group.origins:
        return
    plain = {id(param.untyped_storage()) for param in trained if not isinstance(param, DTensor)}
    for source, origin in list(group.origins.items()):
        if origin.has_left(source.part) or id(origin.storage()) in plain:
            raise RuntimeError(
                f"A tensor that was assigned to {source.label} is changed afterwards, which under DDP would change both. A sharded tensor has only taken a copy of it."
                " If that is what you want, assign a `clone()`. To share the memory, name the parameter in `ignored_states`."
            )
