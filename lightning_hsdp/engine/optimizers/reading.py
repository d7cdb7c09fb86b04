"""What an optimizer's source shows: the names and numbers that it uses."""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch.optim import Optimizer

from lightning_hsdp.engine.optimizers.copying import contents_of


def names_and_constants(optimizer: Optimizer) -> list[Any]:
    return [each for code in _code_of(optimizer) for each in (*code.co_names, *code.co_consts)]


def thresholds(optimizer: Optimizer, kind: type) -> list[Any]:
    """The numbers of one kind, in its code and in its first settings, at which its step may turn to other code."""
    settings = [*getattr(optimizer, "defaults", {}).values(), *(vars(optimizer).values() if kind is int else ())]
    return sorted({each for each in (*names_and_constants(optimizer), *settings) if type(each) is kind})


def _code_of(optimizer: Optimizer) -> Iterator[CodeType]:
    """That of its class, and of the functions from the class's own package that it names or holds."""
    classes = [
        each for each in type(optimizer).__mro__ if each.__module__.partition(".")[0] not in ("torch", "builtins")
    ]
    packages = {each.__module__.partition(".")[0] for each in classes}
    waiting, seen = [member for each in (optimizer, *classes) for member in vars(each).values()], set()
    while waiting:
        member = waiting.pop()
        function = inspect.unwrap(getattr(member, "__func__", member)) if callable(member) else None
        if inspect.isfunction(function) and function not in seen and function.__module__.partition(".")[0] in packages:
            seen.add(function)
            waiting += (contents_of(function) or {}).values()
            for code in _with_inner(function.__code__):
                yield code
                waiting += [function.__globals__.get(name) for name in code.co_names]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _with_inner(constant) if isinstance(constant, CodeType) else ()
