"""Refusing a model that cannot be sharded, or that would not train as it does under DDP."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from lightning_hsdp.config.ddp import BufferSync
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.parallel import fsdp_mesh
from lightning_hsdp.sharding.undo import is_managed
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.weights.slots import Slot


def common_mesh(root: nn.Module, topology: Topology, options: ShardingOptions) -> DeviceMesh:
    """One optimizer call cannot mix meshes, so an equivalent one that the user has already sharded on wins."""
    mesh = fsdp_mesh(topology, options)
    wanted = "self.trainer.strategy.device_mesh" + ("" if mesh.ndim == 2 else '["shard"]')
    found = [(name, p.device_mesh) for name, p in root.named_parameters() if isinstance(p, DTensor) and is_managed(p)]
    for name, given in found:
        if torch.atleast_2d(given.mesh).tolist() != torch.atleast_2d(mesh.mesh).tolist() or given != found[0][1]:
            raise ValueError(
                f"`{name}` was sharded by hand over ranks {given.mesh.tolist()}, but the strategy shards over {mesh.mesh.tolist()}, so the replicas would not train one model."
                f" Call `fully_shard(module, mesh={wanted})`, or leave the sharding to `auto_wrap_policy`."
            )
    if found and (options.cpu_offload or not options.reshard_after_forward):
        rank_zero_warn("Modules that you gave to `fully_shard` keep their own offload and resharding options.")
    return found[0][1] if found else mesh


def refuse_unshardable(root: nn.Module, options: ShardingOptions) -> None:
    tables = [(name, m) for name, m in root.named_modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    if sparse := [name for name, table in tables if table.sparse and table.weight.requires_grad]:
        raise ValueError(
            f"Sparse gradients cannot be sharded, but {listed(sparse)} would make them. Pass `sparse=False`."
        )
    own = set(getattr(root, "_ddp_params_and_buffers_to_ignore", ()))
    buffers = [] if options.buffer_sync is BufferSync.NEVER else root.named_buffers()
    if ignored := [name for name, _ in (*root.named_parameters(), *buffers) if name in own]:
        raise ValueError(
            f"All ranks share every parameter and buffer, but the model asks DDP to leave each rank its own {listed(ignored, 3)}."
            " For buffers, pass `broadcast_buffers=False`. If the ranks may share them, delete `_ddp_params_and_buffers_to_ignore`."
        )
    if lazy := [name for name, param in root.named_parameters() if nn.parameter.is_lazy(param)]:
        raise ValueError(
            f"Parameters must have a shape before they are sharded, but these are lazy: {listed(lazy)}."
            " Run one forward in `configure_model`, or use the modules that take their sizes."
        )


def check_same_model(topology: Topology, slots: list[Slot]) -> None:
    mine = [f"{slot.name} {tuple(slot.tensor.shape)} {slot.tensor.dtype}" for slot in slots]
    first = topology.world.first(mine)

    def compare() -> None:
        if mine != first:
            differing = sorted(set(mine) ^ set(first)) or ["the order of its tensors"]
            raise ValueError(
                f"Every rank must build the same model, but rank {topology.world.rank}'s differs from rank 0's in: {listed(differing)}."
            )

    topology.world.together(compare)
