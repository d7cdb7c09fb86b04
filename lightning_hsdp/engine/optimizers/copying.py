"""Copying what an optimizer keeps beside its parameters, so that a twin's step changes nothing of the original's."""

import copy
import enum
import logging
import random
import weakref
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.optim import OutOfReach
from lightning_hsdp.engine.optimizers.contents import Path, mapped

# A step only reads these, or does to them what it would do anyway.
_SHARED = (nn.Parameter, nn.Module, type, ModuleType, BuiltinFunctionType, logging.Logger, enum.Enum)
_SHARED_PACKAGES = ("lightning", "pytorch_lightning", "torch.distributed", "torch._")
# More than this is no helper, but a way into the rest of the program.
_MOST_OBJECTS = 200


class NotCopyable(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}, so it cannot run on owners. Pass `optimizer_layout='whole'`.")


def contents_of(value: Any) -> dict[Any, Any] | None:
    """What a helper, a closure or a bound function holds, or None for anything that is shared or has no parts."""
    if isinstance(value, _SHARED) or type(value).__module__.startswith(_SHARED_PACKAGES):
        return None
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__", "")
        if module.startswith(("torch.", *_SHARED_PACKAGES)) and module != torch.optim.lr_scheduler.__name__:
            return None
        return {index: cell.cell_contents for index, cell in enumerate(value.__closure__ or ()) if _is_set(cell)}
    if isinstance(value, MethodType):
        return {"function": value.__func__, "object": value.__self__}
    if isinstance(value, partial):
        return {"function": value.func, "args": value.args, "keywords": value.keywords}
    return None if isinstance(value, Tensor | random.Random) else getattr(value, "__dict__", None)


def _is_set(cell: CellType) -> bool:
    with suppress(ValueError):
        return cell.cell_contents is cell.cell_contents
    return False


class Copier:
    """For `mapped`. Whatever leads to ``original`` leads to ``twin`` in the copy."""

    def __init__(self, original: object, twin: object) -> None:
        self._copies: dict[int, Any] = {id(original): twin}
        self._objects = 0

    def __call__(self, _: Path, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _SHARED):
            return value
        if isinstance(value, DTensor):
            raise OutOfReach(
                "The optimizer keeps a sharded tensor outside its `state`. Pass `optimizer_layout='whole'`."
            )
        if isinstance(value, Tensor | torch.Generator):
            return value.detach().clone() if isinstance(value, Tensor) else value.clone_state()
        if isinstance(value, np.random.Generator | np.random.RandomState):
            return copy.deepcopy(value)
        if isinstance(value, weakref.ref):
            return weakref.ref(self._copies[id(value())]) if id(value()) in self._copies else value
        contents = contents_of(value)
        if isinstance(value, FunctionType):
            return self._copy_function(value, contents) if contents else value
        if isinstance(value, MethodType | partial):
            function, *rest = mapped(contents, self).values()
            return (
                MethodType(function, *rest) if isinstance(value, MethodType) else partial(function, *rest[0], **rest[1])
            )
        return value if type(value).__module__.startswith(_SHARED_PACKAGES) else self._copy_object(value, contents)

    def _copy_function(self, function: FunctionType, contents: dict[int, Any]) -> FunctionType:
        cells = tuple(self._copies.setdefault(id(cell), CellType()) for cell in function.__closure__ or ())
        new = FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__, cells)
        new.__kwdefaults__, self._copies[id(function)] = function.__kwdefaults__, new
        vars(new).update(vars(function))
        for index, value in mapped(contents, self).items():
            cells[index].cell_contents = value
        return new

    def _copy_object(self, value: Any, contents: dict[str, Any] | None) -> Any:
        self._objects += contents is not None
        if self._objects <= _MOST_OBJECTS and not hasattr(value, "__del__"):
            with suppress(TypeError):
                self._copies[id(value)] = copy.copy(value)
        if (new := self._copies.get(id(value))) is None:
            raise NotCopyable(f"The optimizer holds a {type(value).__name__}, which cannot be copied")
        if contents and new is not value:
            object.__setattr__(new, "__dict__", mapped(contents, self))
        return new
