"""What the tests need to know about each device: "cpu", "sim" and "cuda"."""

import os
import sys
from contextlib import contextmanager

import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator


def prepare():
    """Make this process ready for the device that the run tests."""
    # Every Trainer would start MPI to look for a launcher, which forked ranks do not survive.
    sys.modules["mpi4py"] = None
    torch.backends.cudnn.allow_tf32 = False
    if os.environ.get("TEST_DEVICE") == "sim":
        import tests.simulator  # noqa: F401


class SharedGPUs(CUDAAccelerator):
    """Any number of ranks on however many GPUs there are."""

    def setup_device(self, device):
        if torch.cuda.device_count() < int(os.environ.get("WORLD_SIZE", 1)):
            # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
            os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        super().setup_device(device)

    @staticmethod
    def parse_devices(devices):
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("cuda", index % torch.cuda.device_count()) for index in range(devices)]


def accelerator_class(device):
    if device == "sim":
        from tests.simulator.accelerator import SimulatedAccelerator

        return SimulatedAccelerator
    return {"cpu": CPUAccelerator, "cuda": SharedGPUs}[device]


@contextmanager
def checked(rank):
    """On the simulator, fail if the block has a hazard or takes memory on another rank's device."""
    if os.environ.get("TEST_DEVICE") != "sim":
        yield
        return
    from tests.simulator import watch

    with watch() as seen:
        yield
        torch.sim.synchronize()  # Some hazards show only when a transfer ends.
    assert not seen.hazards, "\n".join(seen.hazards)
    assert set(seen.allocations) <= {rank}, f"Rank {rank} took memory on devices {sorted(seen.allocations)}."
