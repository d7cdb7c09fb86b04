"""Running code that initializes a module, when only some of the tensors that it reaches may change.

A model gets its values a unit at a time, but ``init_weights`` on the root goes over all units. Calling it again for each
would take quadratic time, so it is recorded once on the meta device, and each unit replays its own part.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from lightning_hsdp._torch.tensors import storage_id, tree_leaves, tree_map_only
from lightning_hsdp.weights.init.recording import Recording
from lightning_hsdp.weights.slots import Slot


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@contextmanager
def swapped_for_meta(slots: Iterable[Slot]) -> Iterator[None]:
    """Inside the block, new meta tensors take these slots' places. Whatever is done to them is then forgotten."""
    before = {slot: slot.tensor for slot in slots}
    for slot, tensor in before.items():
        slot.put(_on_meta(tensor))
    try:
        yield
    finally:
        for slot, tensor in before.items():
            slot.put(tensor)


class HideOtherTensors(TorchFunctionMode):
    """For code that reaches beyond its own module: it gets a meta tensor in place of any in the model but ``exposed``."""

    def __init__(self, any_slot: Slot, exposed: Collection[Slot] = ()) -> None:
        super().__init__()
        self._holder_of = any_slot.in_same_model
        self._exposed = exposed

    def _hide(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return _on_meta(tensor)
        slot = None if tensor.is_meta else self._holder_of(tensor)
        return tensor if slot is None or slot in self._exposed else _on_meta(tensor)

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        args, kwargs = tree_map_only(Tensor, self._hide, (args, kwargs or {}))
        return func(*args, **kwargs)


class _ReplayObstacles(TorchFunctionMode):
    """Notices code whose effect a recording would not repeat."""

    def __init__(self) -> None:
        super().__init__()
        # Storages whose device the code asked for. It may have skipped them for being on the meta device.
        self.asked: set[int] = set()
        self.brings_values = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if func in (Tensor.is_meta.__get__, Tensor.device.__get__):  # type: ignore[attr-defined]
            self.asked.add(storage_id(tensors[0]))
        elif any(t.is_meta for t in tensors) and any(not t.is_meta and t.numel() > 1 for t in tensors):
            self.brings_values = True
            raise RuntimeError("A recording would keep these values, for the whole model at once.")
        return func(*args, **(kwargs or {}))


class DryRun:
    """A recording, on the meta device, of what ``call`` does to the slots ``below`` a module."""

    def __init__(self, call: Callable[[], None], below: list[Slot]) -> None:
        self._recording = Recording()
        obstacles = _ReplayObstacles()
        self._seed = int(torch.randint(2**31, (), device="cpu"))
        self._asked = obstacles.asked
        with swapped_for_meta(below):
            self._before = {slot: slot.tensor.detach() for slot in below}
            try:
                with self._recording.running(), obstacles, HideOtherTensors(below[0]):
                    call()
                self._is_usable = not obstacles.brings_values
            except Exception:  # If it is the code's own fault, the real call raises it again.
                self._is_usable = False
            self._after = {slot: slot.tensor.detach() for slot in below if slot.tensor.is_meta}
        self.has_generator = self._recording.has_generator()

    def replay(self, slots: list[Slot], device: torch.device) -> bool:
        """Do to these slots what the call would have. If that takes the real call, change nothing and return False."""
        if not self._is_usable or any(slot not in self._after for slot in slots):
            return False
        given = {storage_id(self._before[slot]): slot.tensor for slot in slots}
        values = {}
        for slot in slots:
            storage = storage_id(self._after[slot])
            if storage != storage_id(self._before[slot]) or self._recording.has_written(storage):
                if (value := self._recording.replay(self._after[slot], device, self._seed, given)) is None:
                    return False
                values[slot] = value
            elif storage in self._asked:
                return False
        for slot, value in values.items():
            slot.put(value)
        return True
