"""Lightning's own sharded strategies, with their CUDA assumptions lifted so that they also run on CPU."""

import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType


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

    def lightning_module_state_dict(self):
        """Offloading a full state dict from CPU to CPU frees the memory that it points to."""
        if self.root_device.type != "cpu" or self._state_dict_type != "full":
            return super().lightning_module_state_dict()
        with FullyShardedDataParallel.state_dict_type(self.model, StateDictType.FULL_STATE_DICT):
            return self.model.state_dict()

    def training_step(self, *args, **kwargs):
        """Its precision plugin autocasts on CUDA only."""
        with torch.autocast("cpu", torch.bfloat16, enabled=self.precision_plugin.precision == "bf16-mixed"):
            return super().training_step(*args, **kwargs)
