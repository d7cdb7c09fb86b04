"""Host tensors that are read when an operation needs them, and give their memory back when it moves on to others."""

import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_hsdp._torch.tensors import (
    OpOverload,
    TorchDispatchMode,
    storage_id,
    tree_leaves,
    without_dispatch_modes,
    written_arguments,
)


@dataclass(eq=False)
class _LazyEntry:
    memory: mmap.mmap
    tensor: Tensor
    read: Callable[[], Tensor]
    is_present: bool = False
    is_changed: bool = False


class LazyTensors:
    """Its tensors are ordinary ones to the code that gets them, but have their values only inside ``loading``."""

    def __init__(self) -> None:
        self._entries: dict[int, _LazyEntry] = {}
        self._evictable: set[_LazyEntry] = set()
        self.was_read = False

    def tensor(self, like: Tensor, read: Callable[[], Tensor]) -> Tensor:
        if not like.numel():
            return torch.empty(like.shape, dtype=like.dtype, device="cpu")
        # Pages take memory only once they are written to.
        memory = mmap.mmap(-1, like.numel() * like.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        tensor = torch.frombuffer(memory, dtype=like.dtype).view(like.shape)
        self._entries[storage_id(tensor)] = _LazyEntry(memory, tensor.data, read)
        return tensor

    def is_as_read(self, tensor: Tensor) -> bool:
        entry = self._entries.get(storage_id(tensor))
        return entry is not None and not entry.is_changed and tensor.shape == entry.tensor.shape

    @contextmanager
    def loading(self) -> Iterator[None]:
        owner = self

        class LoadForOperators(TorchDispatchMode):
            def __torch_dispatch__(
                self,
                func: OpOverload,
                types: object,
                args: Sequence[object] = (),
                kwargs: dict[str, object] | None = None,
            ) -> object:
                takes_only_shape = "_like" in func.__name__ or func.__name__.startswith("new_")
                if not (takes_only_shape or func.is_view):
                    owner._load(owner._among((args, kwargs)))
                for entry in owner._among(written_arguments(func, args, kwargs or {})):
                    entry.is_changed = True
                    owner._evictable.discard(entry)
                return func(*args, **(kwargs or {}))

        class LoadForArrays(TorchFunctionMode):
            """These use the memory without an operation, and an array goes on using it."""

            def __torch_function__(
                self,
                func: Callable[..., object],
                types: object,
                args: Sequence[object] = (),
                kwargs: Mapping[str, object] | None = None,
            ) -> object:
                if func in (Tensor.numpy, Tensor.__array__, Tensor.tolist):
                    with without_dispatch_modes():
                        entries = owner._among(args)
                        owner._load(entries)
                    owner._evictable -= entries
                return func(*args, **(kwargs or {}))

        with LoadForOperators(), LoadForArrays():
            yield

    def _among(self, tree: object) -> set[_LazyEntry]:
        tensors = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and not leaf.is_sparse]
        return {self._entries[key] for key in map(storage_id, tensors) if key in self._entries}

    def _load(self, needed: set[_LazyEntry]) -> None:
        if absent := [entry for entry in needed if not entry.is_present]:
            for entry in self._evictable - needed:
                entry.memory.madvise(mmap.MADV_DONTNEED)
                entry.is_present = False
            self._evictable = (self._evictable & needed) | set(absent)
            for entry in absent:
                entry.tensor.copy_(entry.read())
                entry.is_present = True
                self.was_read = True
