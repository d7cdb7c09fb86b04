"""The sockets on a rank.

python -m benchmarks.scale sockets

The first table is measured: real ranks on loopback, and the operating system's count on the last of them. The second is
counted on the fake backend, where no socket exists: one for each group and peer that rank 0 turns to in a real `fit`, one
for each group to listen on, two for the store and at most three for the lifeline. It takes every group of the
strategy's to have a gloo half, as under `cpu_offload`, and leaves out the default group and NCCL. The process that runs
the store also holds two for each rank.
"""

import math
import multiprocessing
import os
import socket
from unittest import mock

import lightning as L
import psutil
import torch
import torch.distributed as dist

from benchmarks import fake_mesh, measure
from benchmarks.host import Llama, batches
from lightning_hsdp import HSDPStrategy
from lightning_hsdp.mesh import groups
from lightning_hsdp.mesh.host import HostGroup

REAL_RANKS, PER_NODE, FAKE_RANKS = 12, 2, (64, 1_024, 16_384)
TO_THE_STORE, LIFELINE = 2, 3


def allowed(ranks, per_node):
    """Two groups span all ranks and one the replicas. Two more lie inside the node. Each also listens."""
    spanning = sum(2 * math.ceil(math.log2(size)) for size in (ranks, ranks, ranks // per_node))
    return spanning + 2 * (per_node - 1) + 5 + TO_THE_STORE + LIFELINE


def train(strategy, **arguments):
    trainer = L.Trainer(accelerator="cpu", strategy=strategy, max_steps=2, **arguments, **measure.QUIET)
    trainer.fit(Llama(blocks=2), iter(batches("cpu", 2)))


def real_rank(name, rank, port, counts):
    place = {"RANK": rank, "LOCAL_RANK": rank % PER_NODE, "NODE_RANK": rank // PER_NODE, "WORLD_SIZE": REAL_RANKS}
    network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    os.environ.update({key: str(value) for key, value in {**place, **network}.items()})
    torch.set_num_threads(1)
    measure.hush()

    def count():
        counts[rank] = len(psutil.Process().net_connections("tcp"))

    train(name, devices=PER_NODE, num_nodes=REAL_RANKS // PER_NODE, callbacks=[measure.AfterStep(count)])
    dist.barrier()


def on_real_ranks(name):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    counts = context.Array("i", REAL_RANKS)
    ranks = [context.Process(target=real_rank, args=(name, r, port, counts), daemon=True) for r in range(REAL_RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        if process.exitcode != 0:
            raise SystemExit(f"A rank under {name!r} failed or did not finish.")
    return counts[-1]


def on_the_fake_backend(ranks):
    links = set()

    def noting(method):
        def noted(self, tensor, peer, tag=0):
            links.add((self.group, peer))
            return method(self, tensor, peer, tag)

        return noted

    with (
        fake_mesh.joined(ranks // fake_mesh.SHARDS),
        mock.patch.multiple(HostGroup, send=noting(HostGroup.send), receive=noting(HostGroup.receive)),
        mock.patch.object(groups, "_has_gloo", lambda _: True),
    ):
        train(HSDPStrategy(**fake_mesh.placement("cpu")), num_nodes=ranks // fake_mesh.SHARDS)
    used = {group for group, _ in links}
    others = len(used) + TO_THE_STORE + LIFELINE
    return len(links) + others, sum(group.size() - 1 for group in used) + others


def main():
    torch.set_num_threads(1)
    measure.hush()
    ddp, ours = map(on_real_ranks, ("ddp", "hsdp"))
    measure.table(
        f"Sockets on the last of {REAL_RANKS} real CPU ranks, {PER_NODE} to a node",
        ["DDP", "HSDPStrategy", "Beyond DDP's"],
        [[ddp, ours, measure.verdict(ours - ddp, allowed(REAL_RANKS, PER_NODE), digits=0)]],
    )
    rows = []
    for ranks in FAKE_RANKS:
        counted, all_pairs = on_the_fake_backend(ranks)
        rows.append([f"{ranks:,}", measure.verdict(counted, allowed(ranks, fake_mesh.SHARDS), digits=0), all_pairs])
    measure.table(
        f"Sockets of the strategy's own groups, counted on the fake backend, {fake_mesh.SHARDS} ranks to a node",
        ["Ranks", "Sockets", "If all pairs were connected"],
        rows,
    )
