"""Hybrid sharded data parallelism for PyTorch Lightning: shard inside each node, replicate across nodes."""

from lightning.pytorch.strategies import StrategyRegistry

from lightning_hsdp.checkpoint.modules import load_from_checkpoint
from lightning_hsdp.checkpoint.reading import read_checkpoint
from lightning_hsdp.mesh import create_device_mesh
from lightning_hsdp.precision import HSDPPrecision
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.strategy import HSDPStrategy

__all__ = ["DiLoCo", "HSDPPrecision", "HSDPStrategy", "create_device_mesh", "load_from_checkpoint", "read_checkpoint"]

HSDPStrategy.register_strategies(StrategyRegistry)
