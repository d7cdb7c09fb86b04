"""What the tests need to know about each device: "cpu", "sim" and "cuda"."""

import json
import os
import sys
from contextlib import contextmanager

import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator

# Where it is installed, every Trainer would start MPI just to look for a launcher.
sys.modules["mpi4py"] = None


def prepare():
    """Make this process ready for the device that the run tests."""
    torch.backends.cudnn.allow_tf32 = False
    if os.environ.get("TEST_DEVICE") == "sim":
        import tests.simulator  # noqa: F401


def share_gpus():
    """NCCL refuses two ranks on one GPU, unless it takes them for different hosts and joins them by loopback."""
    if os.environ.get("TEST_DEVICE") == "cuda" and torch.cuda.device_count() < int(os.environ.get("WORLD_SIZE", 1)):
        os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")


class SharedGPUs(CUDAAccelerator):
    """Any number of ranks on however many GPUs there are."""

    def setup_device(self, device):
        share_gpus()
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


def accelerator_flag(device):
    """For LightningCLI."""
    cls = accelerator_class(device)
    return f"--trainer.accelerator={json.dumps({'class_path': f'{cls.__module__}.{cls.__name__}'})}"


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
