"""Starting the default process group."""

import multiprocessing.util
import os
import time
import uuid
from contextlib import nullcontext
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist

from lightning_hsdp._torch.distributed import default_store
from lightning_hsdp.config.options import DEFAULT_TIMEOUT
from lightning_hsdp.mesh.groups import connect_neighbors, connecting_lazily, with_host
from lightning_hsdp.mesh.network import choose_gloo_interface
from lightning_hsdp.mesh.store import Server
from lightning_hsdp.support.patches import for_good

# From 2.15, NCCL binds GPU number `LOCAL_RANK % device_count` unless it is given one. Before that, it binds at the first
# collective, and a `device_id` would make each of the user's new groups wait for all ranks.
_BINDS_A_DEVICE = torch.__version__ >= "2.15.0.dev0"


class ClusterEnvironment(Protocol):
    """What is needed of Lightning's class of that name."""

    @property
    def main_address(self) -> str: ...

    @property
    def main_port(self) -> int: ...

    def global_rank(self) -> int: ...

    def world_size(self) -> int: ...


def store_server(environment: ClusterEnvironment) -> Server:
    """The store that `connect` will use."""
    if dist.is_initialized():
        return Server.of(default_store())
    return Server((environment.main_address, environment.main_port))


def connect(
    environment: ClusterEnvironment, backend: str, device: torch.device, timeout: timedelta | None, offload: bool
) -> None:
    rank = environment.global_rank()
    world_size = environment.world_size()
    wait = timeout or DEFAULT_TIMEOUT
    if dist.is_initialized():
        choose_gloo_interface(default_store(), world_size)
        return
    for_good("environ.MASTER_ADDR")
    os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
    store, _, _ = next(dist.rendezvous("env://", rank, world_size, timeout=wait))
    store = dist.PrefixStore(_name_attempt(store, rank, world_size, wait), store)
    choose_gloo_interface(store, world_size)
    # Offloaded shards are host tensors. Without them, the default group is the one that DDP would make.
    wanted = with_host(backend, device.type) if offload else backend
    device_id = device if _BINDS_A_DEVICE and device.type != "cpu" and backend != "gloo" else None
    with connecting_lazily() if wanted != backend else nullcontext():
        dist.init_process_group(
            wanted, store=store, timeout=timeout, rank=rank, world_size=world_size, device_id=device_id
        )
    if "nccl" in wanted:
        # Unlike `atexit`, this also runs in the children that `start_method` makes.
        for_good("util.Finalize")
        multiprocessing.util.Finalize(None, disconnect, exitpriority=0)
    if wanted != backend:
        connect_neighbors(dist.group.WORLD, timeout)  # type: ignore[arg-type]


def disconnect() -> None:
    """NCCL may still be sending when a collective has ended here, and a rank that just exits makes its peers abort."""
    if dist.is_initialized():
        dist.destroy_process_group()


def _name_attempt(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> str:
    """A name that the ranks now running share with no earlier ones.

    A store outlives torchrun's restarts and may outlive ``destroy_process_group``, so new ranks would read the
    addresses of dead ones. Torchrun's restart count does not help, since each node keeps its own.
    """
    if rank > 0:
        name = store.get(f"hsdp/answer/{store.add('hsdp/questions', 1)}").decode()
        store.add(f"{name}/joined", 1)
        return name
    name = f"hsdp/{uuid.uuid4().hex}"
    answered = 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := store.add(f"{name}/joined", 0)) < world_size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {joined + 1} of {world_size} ranks started within `timeout` ({timeout}).")
        asked = store.add("hsdp/questions", 0)
        for question in range(answered + 1, asked + 1):
            store.set(f"hsdp/answer/{question}", name)
        answered = asked
        time.sleep(0.01)
    return name
