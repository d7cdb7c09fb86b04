"""Two nodes whose hostnames resolve to loopback, as on stock Ubuntu, each in a network namespace made here."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from benchmarks import network
from tests.ranks import ROOT
from tests.support import Net, alone, assert_close

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

SCRIPT = """
import os, torch, torch.distributed as dist
from lightning_hsdp import create_device_mesh
from tests.support import Net, fit, hsdp, rank

if os.environ["ENTRY"] == "create_device_mesh":
    create_device_mesh(device_type="cpu")
torch.save((fit(hsdp("cpu", 1), Net()), os.environ["GLOO_SOCKET_IFNAME"]), f"{rank()}.pt")
"""


def start_node(namespace, node, environment):
    """With a hostname and an /etc/hosts of its own, in which only the other node has its true address."""
    addresses = ["127.0.1.1" if other == node else address for other, address in enumerate(network.ADDRESSES)]
    Path(f"hosts{node}").write_text(f"127.0.0.1 localhost\n{addresses[0]} node0\n{addresses[1]} node1\n")
    # A second interface that leads nowhere, like Docker's bridge.
    decoy = f"ip link add decoy type veth peer name nowhere && ip address add 198.51.100.{node + 1}/24 dev decoy"
    set_up = (
        f'{decoy} && ip link set decoy up && hostname node{node} && mount --bind hosts{node} /etc/hosts && exec "$@"'
    )
    place = {"RANK": node, "NODE_RANK": node, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "TEST_WORLD": 2, "TEST_NODES": 2}
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    env |= {name: str(value) for name, value in {**place, "MASTER_PORT": 29500, **environment}.items()}
    isolated = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount", "sh", "-c", set_up, "-"]
    with open(f"{node}.log", "w") as log:
        return subprocess.Popen([*isolated, sys.executable, "-c", SCRIPT], env=env, stdout=log, stderr=log)


@pytest.mark.parametrize(
    ("entry", "main_address", "set_on_second"),
    [
        ("Trainer", "node0", {}),
        ("Trainer", network.ADDRESSES[0], {"GLOO_SOCKET_IFNAME": network.DEVICE}),
        ("create_device_mesh", "node0", {}),
    ],
    ids=["by name", "by address, set on one node", "create_device_mesh"],
)
@pytest.mark.slow
def test_nodes_find_the_interface_that_joins_them(entry, main_address, set_on_second):
    common = {"ENTRY": entry, "MASTER_ADDR": main_address, "PYTHONPATH": ROOT}
    with network.two_hosts() as namespaces, ExitStack() as running:
        nodes = []
        for node, namespace in enumerate(namespaces):
            nodes.append(running.enter_context(start_node(namespace, node, common | (set_on_second if node else {}))))
            running.callback(nodes[-1].kill)
        codes = [node.wait(240) for node in nodes]
    assert codes == [0, 0], [Path(f"{node}.log").read_text() for node in range(2)]
    for found, interface in (torch.load(f"{node}.pt") for node in range(2)):
        assert interface == network.DEVICE
        assert_close(found, alone("cpu", Net()))
