"""Finds the tensors over a storage that Python code refers to, wherever it keeps them.

A storage's use count also includes the views that autograd has saved. But code can refer to a tensor only as a Python
object, and the garbage collector lists all of those. Its list of young objects is short, so that is the one to search
after a forward. Each collection empties that list, so it is also searched just before one.
"""

import gc
import sys
import sysconfig
import weakref
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lightning_hsdp import runtime
from lightning_hsdp._torch.tensors import compiled_only_inline, storage_address, use_count
from lightning_hsdp.support.patches import Patches

# Without the GIL, the collector does not list objects by their age.
_IS_ORDERED = not sysconfig.get_config_var("Py_GIL_DISABLED")


@dataclass
class _WatchedStorage:
    """The tensors over one storage, by their identities: those of its owner, and those that have been made since."""

    own: set[int]
    found: WeakValueDictionary[int, Tensor] = field(default_factory=WeakValueDictionary)


class AliasWatch:
    """Follows the tensors that are made over some storages."""

    def __init__(self) -> None:
        self._watched: dict[int, _WatchedStorage] = {}
        # An object that was made at the last search, so that the next can stop there.
        self._bookmark: list[None] = []

    def watch(self, own: list[Tensor]) -> None:
        """``own`` are all the tensors that a storage has now. They must last as long as it is watched."""
        address = storage_address(own[0])
        self._watched[address] = _WatchedStorage(set(map(id, own)))
        weakref.finalize(own[0].untyped_storage(), self._watched.pop, address, None).atexit = False

    def is_referenced(self, tensors: list[Tensor], known: Collection[Tensor]) -> list[bool]:
        """Whether code reaches each one's storage other than through the ``known`` tensors. All must be watched."""
        self._search_young_objects()
        if gc.get_count()[0] > 10_000:  # The collector is off, so the list would grow for ever.
            gc.collect(0)
        tables = [self._watched[storage_address(tensor)].found for tensor in tensors]
        return [bool(table and _referenced(list(table.values()), known)) for table in tables]

    @compiled_only_inline
    def before_collection(self, phase: str, _: object) -> None:
        if phase == "start" and self._watched:
            self._search_young_objects()

    @compiled_only_inline
    def _search_young_objects(self) -> None:
        young = gc.get_objects(generation=0)  # First, since any new object may start a collection, which searches too.
        last = self._bookmark if _IS_ORDERED else None
        self._bookmark = []
        for alias in _tensors_over(self._watched, reversed(young), last):
            watched = self._watched.get(storage_address(alias))
            if watched and id(alias) not in watched.own:
                watched.found[id(alias)] = alias


@runtime.shared
def alias_watch(patches: Patches) -> AliasWatch:
    watch = AliasWatch()
    gc.callbacks.append(watch.before_collection)
    patches.undo_with("gc.callbacks", gc.callbacks.remove, watch.before_collection)
    return watch


def referenced_anywhere(storages: Container[int], known: Collection[Tensor]) -> set[int]:
    """Those of these storages that code reaches other than through the ``known`` tensors. It searches all objects."""
    gc.unfreeze()  # Or it would not list what the script has frozen.
    gc.collect()
    return _referenced(_tensors_over(storages, gc.get_objects()), known)


@compiled_only_inline
def _tensors_over(storages: Container[int], objects: Iterable[Any], until: object = None) -> list[Tensor]:
    aliases = []
    for each in objects:
        if each is until:
            break
        if issubclass(type(each), Tensor) and torch._C._has_storage(each) and storage_address(each) in storages:
            aliases.append(each)
    return aliases


def _referenced(aliases: list[Tensor], known: Collection[Tensor]) -> set[int]:
    """The storages of those that something other than autograd refers to. The list must be the caller's only reference."""
    ours = set(map(id, known))
    baseline = _references([torch.empty(0, device="meta")], 0)
    indices = [index for index in range(len(aliases)) if id(aliases[index]) not in ours]
    return {storage_address(aliases[index]) for index in indices if _references(aliases, index) > baseline}


def _references(tensors: list[Tensor], index: int) -> int:
    """Its reference count, without the reference that torch has to the Python object while autograd has the tensor."""
    return sys.getrefcount(tensors[index]) - (use_count(tensors[index]) > 1)
