"""Tracing and exporting a sharded module, which give a program with whole weights."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn

import torch
from torch import nn

from lightning_hsdp import runtime
from lightning_hsdp.support.messages import WHOLE_MODEL
from lightning_hsdp.support.patches import Patches

Lender = Callable[[nn.Module], AbstractContextManager[None]]
_SCRIPTING = "__prepare_scriptable__"


class _Holder:
    """Set on each module with shards below it. TorchScript calls it before it compiles the module."""

    def __init__(self, lend_whole: Lender) -> None:
        self.lend_whole = lend_whole

    def __call__(self) -> NoReturn:
        raise RuntimeError(f"`torch.jit.script` needs whole weights, but the model is sharded. {WHOLE_MODEL}")


def allow_tracing(holders: set[nn.Module], lend_whole: Lender, patches: Patches) -> None:
    _tracers.keep_for(patches)
    for module in holders:
        patches.replace(module, "Module.__prepare_scriptable__", _Holder(lend_whole))


def refuse_tracing() -> None:
    """In a module's call, for a tracer that has not come through one of the functions below."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        raise RuntimeError(f"Tracing a model needs its whole weights, but it is sharded. {WHOLE_MODEL}")


@runtime.shared
def _tracers(patches: Patches) -> None:
    for owner, target in ((torch.jit, "jit.trace"), (torch.jit, "jit.trace_module"), (torch.export, "export.export")):
        if hasattr(owner, target.partition(".")[2]):  # The newest torch has no TorchScript.
            patches.wrap(owner, target, _with_whole_weights)


def _with_whole_weights(trace: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    subject: Any = args[0] if args else kwargs.get("func", kwargs.get("mod"))
    subject = getattr(subject, "__self__", subject)
    with ExitStack() as lent:
        for module in subject.modules() if isinstance(subject, nn.Module) else ():
            if isinstance(holder := vars(module).get(_SCRIPTING), _Holder):  # Lending takes it off the whole model.
                lent.enter_context(holder.lend_whole(subject))
        return trace(*args, **kwargs)
