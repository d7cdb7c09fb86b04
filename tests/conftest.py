"""One run tests one device, since the simulator changes torch for the whole process."""

import os

import pytest
import torch

from tests import devices
from tests.sharing import share_of

torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):
    # Ranks inherit this. With fewer cores than ranks, gloo's threads otherwise keep interrupting the ones they wait for.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# A test names its devices by the argument that it takes. One that takes none of these runs with "cpu".
DEVICES = {"device": ("cpu", "sim", "cuda"), "accelerator": ("sim", "cuda"), "sim": ("sim",), "gpu": ("cuda",)}


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES["device"], default="cpu", help="run the tests for this device")
    parser.addoption(
        "--every-case", action="store_true", help="do not share the cases out between the CPU and the simulator"
    )


def pytest_configure(config):
    os.environ["TEST_DEVICE"] = config.getoption("device")
    devices.prepare()


def pytest_generate_tests(metafunc):
    for argument in DEVICES.keys() & set(metafunc.fixturenames):
        metafunc.parametrize(argument, [metafunc.config.getoption("device")])


@pytest.hookimpl(tryfirst=True)  # Before `-m` looks at the marks.
def pytest_collection_modifyitems(config, items):
    device = config.getoption("device")
    for item in items:
        for argument in {"device", "gpu"} & set(item.fixturenames):
            item.add_marker(argument)

    def applies(item):
        allowed = next((DEVICES[argument] for argument in DEVICES if argument in item.fixturenames), ("cpu",))
        return device in allowed

    chosen = list(filter(applies, items))
    if device != "cuda" and not config.getoption("every_case"):
        chosen = share_of(device, chosen)
    kept = set(chosen)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = chosen


@pytest.fixture(params=["full", "sharded"])
def kind(request):
    return request.param


@pytest.fixture
def without_disk_waits(monkeypatch):
    """For sweeps of thousands of saves. Each `fsync` is still called and can fail, but only a power cut needs its wait."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_hazards():
    with devices.checked(rank=0):
        yield
