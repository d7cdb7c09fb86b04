"""Telling torch's compiler which functions to take as they are, and which to skip."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.trace_rules import _allowed_callable_ids
from torch.distributed.fsdp._fully_shard import _fsdp_common

from lightning_hsdp.support.patches import Patches

F = TypeVar("F", bound=Callable[..., Any])


def allow_in_graph(function: Callable[..., object], patches: Patches) -> None:
    """Torch's ``disallow_in_graph`` would not undo it: each call of the function would then break the graph."""
    torch.compiler.allow_in_graph(function)
    patches.undo_with("compiler.allow_in_graph", _allowed_callable_ids.remove, id(function))


def hidden_once(function: F) -> F:
    """From torch 2.13, FSDP2 applies ``torch.compiler.disable`` anew in every call of a hook. This applies it once.

    `benchmarks.patches` measures what that saves.
    """
    decorator = getattr(_fsdp_common, "_dynamo_disable", None)
    if decorator and getattr(function, "__code__", None) is decorator(hidden_once).__code__:
        return torch.compiler.disable(function.__wrapped__)  # type: ignore[attr-defined]
    return function
