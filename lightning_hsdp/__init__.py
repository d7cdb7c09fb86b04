"""Hybrid sharded data parallelism for PyTorch Lightning: shard inside each node, replicate across nodes."""

import lightning  # It tells our start-up checks which rank this is.

from lightning_hsdp import fabric, pytorch_lightning  # Each makes `strategy="hsdp"` work there.
from lightning_hsdp.checkpoint.opening import read_checkpoint
from lightning_hsdp.mesh.building import create_device_mesh
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.strategy import HSDPStrategy
from lightning_hsdp.trainer.loading import load_from_checkpoint
from lightning_hsdp.trainer.precision import HSDPPrecision
from lightning_hsdp.version import __version__ as __version__

__all__ = ["DiLoCo", "HSDPPrecision", "HSDPStrategy", "create_device_mesh", "load_from_checkpoint", "read_checkpoint"]
