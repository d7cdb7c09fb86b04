"""Making a rank that has finished one test fit for the next. Its process groups stay, as between a script's Trainers."""

import gc
import sys
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import torch
import torch.distributed as dist
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.engine import gathering
from lightning_hsdp.fabric import process
from lightning_hsdp.mesh.groups import host_group


def _attributes():
    """The identity of everything that the package's modules and their classes hold."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("lightning_hsdp")]
    classes = [cls for module in modules for cls in vars(module).values() if _is_defined_in(cls, module)]
    return {(id(owner), name): id(value) for owner in (*modules, *classes) for name, value in vars(owner).items()}


def _is_defined_in(value, module):
    return isinstance(value, type) and value.__module__ == module.__name__


def _end_fabric_jobs():
    """They have no teardown."""
    for strategy in list(process._running):
        strategy.job.leave()
        strategy.job.patches.close()
    process._running.clear()
    for group in list(gathering._listening):
        group.end_run()


def _can_still_talk():
    if not dist.is_initialized():
        return True
    try:
        _end_fabric_jobs()
        gathering.serve_late_reads()
        dist.group.WORLD.set_timeout(DEFAULT_TIMEOUT)
        units = next(gathering._unit_numbers)
        return host_group("control", DEFAULT_TIMEOUT).all_equal(units)
    except RuntimeError:
        return False


@contextmanager
def restoring():
    """Afterwards, ``is_reusable`` is false if the block has patched the package or broken its connections."""
    before, outcome = _attributes(), SimpleNamespace(is_reusable=False)
    with warnings.catch_warnings(), isolate_rng(include_cuda=False):
        yield outcome
    torch.set_default_dtype(torch.float32)
    torch.compiler.reset()
    after = _attributes()
    outcome.is_reusable = _can_still_talk() and all(after.get(key) == value for key, value in before.items())
    gc.collect()
