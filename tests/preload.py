"""Slow imports, done once in the fork server and not in every rank."""

import atexit
import functools
import gc
import importlib
from contextlib import suppress

from lightning.fabric.utilities import registry

from tests import devices

gc.disable()  # Imports make much that stays, and little garbage.
devices.prepare()
for module in (
    "cloudpickle",
    "jsonargparse",
    "peft",
    "pytorch_lightning",
    "pytorch_optimizer",
    "s3fs",
    "torch._dynamo",
    "torchdata.stateful_dataloader",
    "transformers.modeling_utils",
    "tests.ranks",
    "tests.support",
):
    with suppress(ModuleNotFoundError):  # The tests that need it skip.
        importlib.import_module(module)
# Every Trainer searches all installed packages for callbacks.
registry.entry_points = functools.cache(registry.entry_points)
gc.freeze()  # Or each rank's first collection would copy every page.
gc.enable()
atexit.register(gc.unfreeze)  # Or Triton would report leaks.
