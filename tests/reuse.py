"""Making a rank that has finished one test fit for the next. Its process groups stay, as between a script's Trainers."""

import functools
import gc
import sys
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.engine.protocol.user_collectives import Coordinators
from lightning_hsdp.fabric import process
from lightning_hsdp.mesh.groups import host_group


@functools.cache
def _namespaces(imported):
    """Those of the package's modules and their classes. They are found anew when the number of modules has changed."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("lightning_hsdp")]
    classes = [cls for module in modules for cls in vars(module).values() if _is_defined_in(cls, module)]
    return [vars(owner) for owner in (*modules, *classes)]


def _is_defined_in(value, module):
    return isinstance(value, type) and value.__module__ == module.__name__


def _end_fabric_jobs():
    """Few tests call their teardown."""
    if hooks := process.process_hooks.current:
        for strategy in hooks.strategies():
            strategy.job.finish_background_work()
            strategy.job.patches.close()
        hooks.launches.clear()
    coordinators = Coordinators.current()
    for run in list(coordinators.runs):
        coordinators.end_run(run, is_in_order=False)
        run.coordinator.tracker.end_run()


def _can_still_talk():
    if not dist.is_initialized():
        return True
    try:
        _end_fabric_jobs()
        Coordinators.current().serve_late_reads()
        dist.group.WORLD.set_timeout(DEFAULT_TIMEOUT)
        units = next(Coordinators.current().unit_numbers)
        return host_group("control", DEFAULT_TIMEOUT).all_equal(units)
    except RuntimeError:
        return False


def _calm_gloo():
    """Each group has a thread that wakes every 10 ms for nothing. Root may let it oversleep, and messages still wake it."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_text() == "gloo_tcp_loop\n":
                Path(f"/proc/{name.parent.name}/timerslack_ns").write_text("200000000")


@contextmanager
def restoring():
    """Afterwards, ``is_reusable`` is false if the block has patched the package or broken its connections."""
    imported = len(sys.modules)
    copies = [(namespace, namespace.copy()) for namespace in _namespaces(imported)]
    outcome = SimpleNamespace(is_reusable=False)
    with warnings.catch_warnings(), isolate_rng(include_cuda=False):
        yield outcome
    torch.set_default_dtype(torch.float32)
    torch.compiler.reset()
    is_patched = any(now.get(name) is not value for now, before in copies for name, value in before.items())
    outcome.is_reusable = _can_still_talk() and not is_patched
    _calm_gloo()
    gc.collect()
    if len(sys.modules) > imported:
        gc.freeze()  # Or each later collection would walk all that the block has imported.
