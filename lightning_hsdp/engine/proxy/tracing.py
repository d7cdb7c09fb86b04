"""Tracing and exporting a sharded module, which give a program with full weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_hsdp import runtime
from lightning_hsdp.support.messages import WHOLE_MODEL
from lightning_hsdp.support.patches import Patches

# Gives a context in which the module has full weights.
Unshard = Callable[[nn.Module], AbstractContextManager[None]]
_SCRIPTING = "__prepare_scriptable__"


class _ShardedMarker:
    """The ``__prepare_scriptable__`` of each module with shards below it. TorchScript calls that before it compiles."""

    def __init__(self, unsharded: Unshard) -> None:
        self.unsharded = unsharded

    def __call__(self) -> NoReturn:
        raise RuntimeError(f"`torch.jit.script` needs whole weights, but the model is sharded. {WHOLE_MODEL}")


def allow_tracing(modules_with_shards: set[nn.Module], unsharded: Unshard, patches: Patches) -> None:
    _tracers.keep_for(patches)
    for module in modules_with_shards:
        patches.replace(module, "Module.__prepare_scriptable__", _ShardedMarker(unsharded))


def refuse_tracing() -> None:
    """Called in a module's call, to stop a tracer that has not come through one of the functions below."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(f"Tracing a model needs its whole weights, but it is sharded. {WHOLE_MODEL}")


@runtime.shared
def _tracers(patches: Patches) -> None:
    for owner, target in ((torch.jit, "jit.trace"), (torch.jit, "jit.trace_module"), (torch.export, "export.export")):
        if hasattr(owner, target.partition(".")[2]):  # The newest torch has no TorchScript.
            patches.wrap(owner, target, _with_full_weights)


def _with_full_weights(trace: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    subject = args[0] if args else kwargs.get("func", kwargs.get("mod"))
    subject = getattr(subject, "__self__", subject)
    if not isinstance(subject, nn.Module):
        return trace(*args, **kwargs)
    with ExitStack() as stack:
        for module in subject.modules():
            marker = vars(module).get(_SCRIPTING)
            if isinstance(marker, _ShardedMarker):  # Unsharding takes the markers off all modules of that model.
                stack.enter_context(marker.unsharded(subject))
        return trace(*args, **kwargs)
