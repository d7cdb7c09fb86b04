"""Slow imports, done once in the fork server and not in every rank."""

import gc
import importlib

for module in (
    "peft",
    "torch._dynamo",
    "torchdata.stateful_dataloader",
    "transformers.modeling_utils",
    "tests.support",
):
    importlib.import_module(module)
gc.freeze()  # Or each rank's first collection would copy every page.
