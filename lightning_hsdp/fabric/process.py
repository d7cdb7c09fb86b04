"""The process's own hooks, which serve a Fabric script in place of the Trainer's teardown and exception hooks.

They are installed by the first ``fabric.launch()``, and removed when each strategy that was launched has been torn down.
The garbage collector never removes them: it runs at different moments on different ranks, and all ranks must act alike
when the script ends.
"""

import os
import sys
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_hsdp import runtime
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.fabric import internals
from lightning_hsdp.health import lifeline
from lightning_hsdp.job import Job
from lightning_hsdp.support.patches import Patches


class LaunchedStrategy(Protocol):
    """What the hooks need of Fabric's ``HSDPStrategy``."""

    @property
    def job(self) -> Job: ...

    def on_exception(self, exception: BaseException) -> None: ...

    def refuse_foreign_step(self, optimizer: Optimizer) -> None: ...


@dataclass(eq=False)
class Launch:
    """A strategy whose ranks have connected. The record lasts until its teardown, also if the script drops it."""

    strategy: weakref.ref[LaunchedStrategy]
    coordinator: GatherCoordinator
    # The hooks list this record, so the lease ends only when `end` takes it off their list.
    lease: "runtime.Lease[ProcessHooks]"


class ProcessHooks:
    """The hooks, and the launches that they act for, the oldest first."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []

    def strategies(self) -> list[LaunchedStrategy]:
        """Those that the script still has."""
        found = [launch.strategy() for launch in self.launches]
        return [strategy for strategy in found if strategy is not None]

    def on_exception(
        self, original: Callable[..., None], kind: type, error: BaseException, trace: TracebackType | None
    ) -> None:
        for strategy in self.strategies():
            strategy.on_exception(error)
        original(kind, error, trace)

    def on_exit(self) -> None:
        """A rank can serve all-gathers for only one coordinator, which must be the same on all: the latest."""
        try:
            if self.launches:
                self.launches[-1].coordinator.serve_until_all_have_ended()
            for strategy in self.strategies():
                strategy.job.finish_background_work()
        except Exception:  # Python would print it and still exit with 0.
            traceback.print_exc()
            sys.stdout.flush()
            os._exit(1)

    @torch.compiler.disable
    def on_optimizer_step(self, optimizer: Optimizer, *_: object) -> None:
        for strategy in self.strategies():
            strategy.refuse_foreign_step(optimizer)


@runtime.shared
def process_hooks(patches: Patches) -> ProcessHooks:
    hooks = ProcessHooks()
    patches.wrap(sys, "sys.excepthook", hooks.on_exception)
    patches.wrap(os, "os._exit", _on_immediate_exit)
    internals.call_before_threads_end(hooks.on_exit, patches)
    internals.patch_wrappers(patches)
    handle = register_optimizer_step_pre_hook(hooks.on_optimizer_step)
    patches.undo_with("optimizer.register_optimizer_step_pre_hook", handle.remove)
    return hooks


def start(strategy: LaunchedStrategy) -> Launch:
    """Make the hooks act for a strategy that has just connected."""
    lease = process_hooks.lease()
    launch = Launch(weakref.ref(strategy), strategy.job.coordinator, lease)
    lease.state.launches.append(launch)
    # These are the job's own threads and patches, for which no other rank waits.
    weakref.finalize(strategy, strategy.job.patches.close)
    return launch


def end(launch: Launch, job: Job) -> None:
    """Do now what the end of the script would do. The hooks go once the caller has dropped the last `Launch`."""
    job.coordinator.serve_until_all_have_ended()
    job.finish_background_work()
    launches = launch.lease.state.launches
    launches.remove(launch)
    # Strategies with the same replicas have one coordinator, and another of them may still be training.
    if all(other.coordinator is not job.coordinator for other in launches):
        job.end_run(is_in_order=True)
    job.patches.close()


def _on_immediate_exit(original: Callable[[int], None], status: int) -> None:
    if status == 0:
        lifeline.leave_all()
    original(status)
