"""What the tests need to know about each device: "cpu", "sim" and "cuda"."""

import json
import os
import sys
from contextlib import contextmanager

import torch
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator

from lightning_hsdp.sharding import units

_SMALL_BLOCK = units.SMALL_BLOCK
# Where it is installed, every Trainer would start MPI just to look for a launcher.
sys.modules["mpi4py"] = None


def prepare():
    """Make this process ready for the device that the run tests."""
    torch.backends.cudnn.allow_tf32 = False
    if os.environ.get("TEST_DEVICE") == "sim":
        import tests.simulator  # noqa: F401
    split_small_blocks()


def split_small_blocks(split=True):
    """The tests' blocks are tiny, and stand for large ones, of which "auto" makes units."""
    units.SMALL_BLOCK = 0 if split else _SMALL_BLOCK


def backend(device, ranks):
    """None is the device's own. `make test-cuda` asks for gloo if its probe cannot run NCCL on a shared GPU."""
    return os.environ.get("TEST_SHARED_BACKEND") if shares_gpus(device, ranks) else None


def shares_gpus(device, ranks):
    return device == "cuda" and torch.cuda.device_count() < ranks


def pose_as_a_host(device, ranks):
    """NCCL refuses two ranks on one GPU only if they are on one host. So each claims its own, and they use loopback."""
    if shares_gpus(device, ranks):
        os.environ.update(NCCL_HOSTID=f"host-{os.getpid()}", NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_P2P_DISABLE="1", NCCL_SHM_DISABLE="1", NCCL_NVLS_ENABLE="0")
        # Its monitor keeps calling the ports of dead ranks, which another test may have taken since.
        os.environ.update(NCCL_RAS_ENABLE="0")


class SharedGPUs(CUDAAccelerator):
    """Any number of ranks on however many GPUs there are."""

    def setup_device(self, device):
        if "NCCL_HOSTID" in os.environ:  # A launcher has passed its own on.
            os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"
        super().setup_device(device)

    @staticmethod
    def parse_devices(devices):
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices):
        pose_as_a_host("cuda", devices)
        return [torch.device("cuda", index % torch.cuda.device_count()) for index in range(devices)]


def accelerator_class(device):
    if device == "sim":
        from tests.simulator.accelerator import SimulatedAccelerator

        return SimulatedAccelerator
    return {"cpu": CPUAccelerator, "cuda": SharedGPUs}[device]


def cli_flags(device, ranks):
    """What LightningCLI needs, after a config that names the strategy, to run that many ranks on the device."""
    cls = accelerator_class(device)
    return [
        f"--trainer.accelerator={json.dumps({'class_path': f'{cls.__module__}.{cls.__name__}'})}",
        f"--trainer.devices={ranks}",
        f"--trainer.strategy.process_group_backend={backend(device, ranks) or 'null'}",
    ]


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
