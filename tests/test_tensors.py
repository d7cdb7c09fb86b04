import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

from lightning_hsdp.mesh.placement import whole
from tests.ranks import run
from tests.support import Net, assert_equal, fit, hsdp


def test_whole_undoes_any_split(device):
    def body():
        fit(trainer := hsdp(device), Net(), 1)
        mesh = trainer.strategy.device_mesh
        layouts = [(Replicate(), Shard(0)), (Shard(1), Replicate()), (Replicate(), Replicate())]
        layouts += [(Shard(0), Shard(1)), (Replicate(), Partial())] * (device == "cpu")
        for shape in [(5, 3), (1, 1), (4, 2, 3), (0, 2)]:
            value = torch.arange(torch.Size(shape).numel(), device=device).view(shape).bfloat16()
            for placements in layouts[: None if value.numel() else 3]:
                assert_equal(whole(distribute_tensor(value, mesh, placements, src_data_rank=None)), value)

    run(body)
