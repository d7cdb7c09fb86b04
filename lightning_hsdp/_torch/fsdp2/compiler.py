"""Sparing FSDP2's hooks a cost that they have from torch 2.13."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_common

F = TypeVar("F", bound=Callable[..., Any])


def hidden_once(function: F) -> F:
    """FSDP2 applies ``torch.compiler.disable`` anew in every call of a hook. This applies it once."""
    decorator = getattr(_fsdp_common, "_dynamo_disable", None)
    if decorator and getattr(function, "__code__", None) is decorator(hidden_once).__code__:
        return torch.compiler.disable(function.__wrapped__)  # type: ignore[attr-defined]
    return function
