"""Callbacks that work on shards."""

from lightning_hsdp.callbacks.ema import EMA
from lightning_hsdp.callbacks.monitor import Monitor

__all__ = ["EMA", "Monitor"]
