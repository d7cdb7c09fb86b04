"""The strategy for Lightning Fabric."""

from lightning_hsdp.fabric import names  # It checks Fabric's private names, before any is imported.
from lightning_hsdp.fabric.precision import HSDPPrecision
from lightning_hsdp.fabric.strategy import HSDPStrategy
from lightning_hsdp.replica_sync.diloco import DiLoCo

__all__ = ["DiLoCo", "HSDPPrecision", "HSDPStrategy"]
