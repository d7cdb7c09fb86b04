"""Registering functions with the compiler for a limited time."""

from collections.abc import Callable

import torch
from torch._dynamo.trace_rules import _allowed_callable_ids

from lightning_hsdp.support.patches import Patches


def allow_in_graph(function: Callable[..., object], patches: Patches) -> None:
    """Torch's ``disallow_in_graph`` would not undo it: each call of the function would then break the graph."""
    torch.compiler.allow_in_graph(function)
    patches.undo_with("compiler.allow_in_graph", _allowed_callable_ids.remove, id(function))
