"""A Fabric script has no teardown and no hook for exceptions, so the process's own hooks stand in for them."""

import functools
import os
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.fabric import internals
from lightning_hsdp.health import lifeline
from lightning_hsdp.support.patches import PERMANENT

# The strategies whose ranks have connected.
_running: WeakSet[Any] = WeakSet()
# Its one member is the shard group of the latest. A rank can wait in only one, which must be the same on all.
_latest_group: list[GatherCoordinator] = []


def watch(strategy: Any) -> None:
    _install()
    _running.add(strategy)
    _latest_group[:] = [strategy.job.coordinator]
    weakref.finalize(strategy, strategy.job.patches.close)


@functools.cache
def _install() -> None:
    PERMANENT.wrap(sys, "sys.excepthook", _on_exception)
    PERMANENT.wrap(os, "os._exit", _on_immediate_exit)
    internals.patch_wrappers()
    internals.before_threads_end(_on_exit)
    register_optimizer_step_pre_hook(_on_optimizer_step)


def _on_exception(original: Callable[..., None], kind: type, error: BaseException, trace: Any) -> None:
    for strategy in list(_running):
        strategy.on_exception(error)
    original(kind, error, trace)


def _on_immediate_exit(original: Callable[[int], None], status: int) -> None:
    if status == 0:
        lifeline.leave_all()
    original(status)


def _on_exit() -> None:
    try:
        for group in _latest_group:
            group.serve_until_all_have_ended()
        for strategy in list(_running):
            strategy.job.leave()
    except Exception:  # Python would print it and still exit with 0.
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(1)


@torch.compiler.disable
def _on_optimizer_step(optimizer: Optimizer, *_: Any) -> None:
    for strategy in list(_running):
        strategy.refuse_foreign_step(optimizer)
