"""One process as rank 0 of a large mesh, on torch's fake backend.

Everything that a rank does on its host and its streams is real, but no bytes travel: each collective gives what it
would if all ranks held this one's data.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

from lightning_hsdp.health.failures import Failures
from lightning_hsdp.health.lifeline import Lifeline
from lightning_hsdp.mesh.host import HostGroup

REPLICAS, SHARDS = 4, 8
# The simulator is for rehearsing a command that is meant for a GPU. Its figures mean nothing.
DEVICES = ("cpu", "cuda", "sim")


def first_device(name):
    if name == "sim":
        import tests.simulator  # noqa: F401
    return torch.device("cpu" if name == "cpu" else f"{name}:0")


def placement(device):
    """Arguments that make a strategy the first rank of the first node."""
    device = torch.device(device)
    arguments = {"parallel_devices": [device] * SHARDS, "cluster_environment": TorchElasticEnvironment()}
    arguments["unshard_after_run"] = False  # The other ranks' shards do not exist.
    if device.type == "sim":  # Lightning infers its own accelerators from the devices.
        from tests.simulator.accelerator import SimulatedAccelerator

        arguments["accelerator"] = SimulatedAccelerator()
    return arguments


def _receive(ranks, tensor, rank, tag=0):
    """`HostGroup.maximum` hears nothing that is above its own values."""
    tensor.fill_(torch.iinfo(tensor.dtype).min)
    return SimpleNamespace(wait=lambda *_: None)


def _reduce_scatter(output, input, *_, **__):
    """The fake backend of torch 2.11 leaves the output unset."""
    output.copy_(input[: len(output)])


@contextmanager
def joined(replicas=REPLICAS, store=None, device="cpu") -> Iterator[None]:
    world, new_group = replicas * SHARDS, dist.new_group
    place = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": world, "LOCAL_WORLD_SIZE": SHARDS}
    # Torch 2.13 renamed it.
    scatter = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
    with (
        mock.patch.dict(os.environ, {name: str(value) for name, value in place.items()}),
        mock.patch.object(dist, "new_group", lambda ranks, *_, **__: new_group(ranks)),
        mock.patch.object(Lifeline, "connect", lambda *_: None),
        mock.patch.object(dist, scatter, _reduce_scatter),
        mock.patch.multiple(HostGroup, receive=_receive, gather_on_first=lambda ranks, value: [value] * ranks.size),
        # After an exception, there is nobody to wait for.
        mock.patch.multiple(Failures, spread=lambda *_: None, failed_together=lambda *_, **__: True),
    ):
        backend = "cpu:fake,sim:fake" if torch.device(device).type == "sim" else "fake"
        dist.init_process_group(backend, store=store or dist.HashStore(), rank=0, world_size=world)
        try:
            yield
        finally:
            dist.destroy_process_group()
