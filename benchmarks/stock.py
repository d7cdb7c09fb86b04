"""Lightning's own sharded strategies, with their CUDA assumptions lifted so that they also run on CPU."""

from unittest import mock

import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
)


class StockFSDP(FSDPStrategy):
    """As a subclass it already escapes the Trainer's check for a GPU."""

    def __init__(self, mesh_shape=None, **kwargs):
        super().__init__(**kwargs)
        self.mesh_shape = mesh_shape

    def setup_environment(self):
        super().setup_environment()
        if self.mesh_shape:
            names = ("replicate", "shard")
            self.kwargs["device_mesh"] = init_device_mesh(self.root_device.type, self.mesh_shape, mesh_dim_names=names)

    def _setup_model(self, model):
        if self.root_device.type != "cpu":
            return super()._setup_model(model)
        return FullyShardedDataParallel(
            model,
            mixed_precision=self.mixed_precision_config,
            sharding_strategy=self.sharding_strategy,
            device_id=self.root_device,
            **self.kwargs,
        )

    def _on_host_without_offload(self, method, *args):
        """Offloading full state from CPU to CPU copies nothing, and leaves it pointing at memory that is reused."""
        if self.root_device.type != "cpu":
            return method(*args)

        def context(module, **_):
            configs = FullStateDictConfig(), FullOptimStateDictConfig(offload_to_cpu=False)
            return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT, *configs)

        with mock.patch("lightning.pytorch.strategies.fsdp._get_full_state_dict_context", context):
            return method(*args)

    def lightning_module_state_dict(self):
        return self._on_host_without_offload(super().lightning_module_state_dict)

    def optimizer_state(self, optimizer):
        return self._on_host_without_offload(super().optimizer_state, optimizer)

    def training_step(self, *args, **kwargs):
        """Its precision plugin autocasts on CUDA only."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision_plugin.precision == "bf16-mixed"):
            return super().training_step(*args, **kwargs)
