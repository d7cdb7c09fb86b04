"""Finding the tensors over a storage that Python code holds, wherever it keeps them.

A storage's use count also includes the views that autograd has saved. But code can hold a tensor only as a Python
object, and the garbage collector lists all of those. Its list of young objects is short, so that is the one to search
after a forward. Each collection empties that list, so it is also searched just before one.
"""

import functools
import gc
import sys
from collections.abc import Collection, Container, Iterable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from lightning_hsdp._torch.tensors import compiled_only_inline, storage_address
from lightning_hsdp.support.patches import PERMANENT

_use_count = vars(torch._C.TensorBase)["_use_count"]
# Each by its identity: the storages that are watched, and the tensors over them that have been made since.
_watched: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()
_found: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def watch(storage: UntypedStorage) -> None:
    _watched[storage._cdata] = storage
    _install()


@functools.cache
def _install() -> None:
    gc.callbacks.append(_before_collection)
    PERMANENT.undo_with("gc.callbacks", gc.callbacks.remove, _before_collection)


@compiled_only_inline
def _before_collection(phase: str, _: Any) -> None:
    if phase == "start" and _watched:
        _note_young_aliases()


@compiled_only_inline
def _note_young_aliases() -> None:
    for alias in _over(_watched, gc.get_objects(generation=0)):
        _found[id(alias)] = alias


@compiled_only_inline
def _over(storages: Container[int], objects: Iterable[Any]) -> list[Tensor]:
    aliases = []
    for each in objects:
        if issubclass(type(each), Tensor) and torch._C._has_storage(each) and storage_address(each) in storages:
            aliases.append(each)
    return aliases


def watched_and_held(known: Collection[Tensor]) -> set[int]:
    """The watched storages to which code has a way, other than through the ``known`` tensors."""
    _note_young_aliases()
    if gc.get_count()[0] > 10_000:  # The collector is off, so the list would grow for ever.
        gc.collect(0)
    return _held(list(_found.values()), known)


def held(storages: Container[int], known: Collection[Tensor]) -> set[int]:
    """Like `watched_and_held`, for any storages. It searches the whole process."""
    gc.collect()
    return _held(_over(storages, gc.get_objects()), known)


def _held(aliases: list[Tensor], known: Collection[Tensor]) -> set[int]:
    """``aliases`` must be the caller's only reference to each."""
    ours, unheld = set(map(id, known)), _references([torch.empty(0, device="meta")], 0)
    indices = [index for index in range(len(aliases)) if id(aliases[index]) not in ours]
    return {storage_address(aliases[index]) for index in indices if _references(aliases, index) > unheld}


def _references(tensors: list[Tensor], index: int) -> int:
    """Without the one that torch has to the Python object while autograd holds the tensor."""
    return sys.getrefcount(tensors[index]) - (_use_count(tensors[index]) > 1)
