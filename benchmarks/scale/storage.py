"""What one rank asks of the storage, and how long it takes, when it loads the checkpoint of a large job.

python -m benchmarks.scale storage

The checkpoints are synthetic: tiny tensors, laid out as a job of eight ranks to a node would write them. One process is
rank 0 on the fake backend. It makes the most requests, since it also finds the checkpoint and reads its index for all.
"""

import random
import tempfile
import time
import zlib
from collections import defaultdict
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from benchmarks import fake_mesh, measure
from lightning_hsdp.checkpoint import opening
from lightning_hsdp.checkpoint.format import full_writer, index
from lightning_hsdp.checkpoint.format.layout import RANK_STATE, key_of
from lightning_hsdp.checkpoint.format.snapshot import to_bytes
from lightning_hsdp.checkpoint.schema import SECTION, Section
from lightning_hsdp.checkpoint.storage import commit, integrity
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.mesh.host import HostGroup

RANKS = (64, 1_024, 16_384)
TENSORS = (1_000, 10_000)
SHARDS = fake_mesh.SHARDS
# Finding the checkpoint, its index and its meta.pt, and the size of the file that the rank verifies.
CONSTANT = 10


class Counted(fsspec.AbstractFileSystem):
    """A folder on the disk that acts as an object store, and notes each request."""

    protocol = "counted"
    async_impl = True
    root_marker = "/"
    requests = []

    def info(self, path, **_):
        self.requests.append(path)
        return fsspec.filesystem("file").info(path)

    def _open(self, path, mode="rb", **_):
        self.requests.append(path)
        return open(path, mode)


def own_state():
    return {"random": {"python": random.getstate(), "torch": torch.get_rng_state()}}


def write_folder(folder, ranks, tensors):
    """As in a real save, the replicas take turns by a hash of the name."""
    part = to_bytes(torch.ones(2, 4))
    own = to_bytes(own_state())
    items = {}
    contents = defaultdict(list)
    for number in range(tensors):
        path = ("model", f"layer{number}")
        items[path] = index.IndexEntry((2 * SHARDS, 4), torch.float32)
        replica = zlib.crc32(key_of(path).encode()) % (ranks // SHARDS)
        for shard in range(SHARDS):
            contents[replica * SHARDS + shard].append((path, part, (slice(2 * shard, 2 * shard + 2), slice(0, 4))))
    section = Section(format=integrity.FORMAT, sharded=dict.fromkeys(map(key_of, items), 0))
    folder.mkdir()
    digests = {}
    for rank in range(ranks):
        path = (RANK_STATE, str(rank), "state")
        items[path] = index.IndexEntry()
        with open(folder / (name := f"__{rank}_0.distcp"), "wb") as file:
            stream = integrity.ChecksumWriter(file)
            for key, data, box in [*contents[rank], (path, own, ())]:
                items[key].pieces.append(index.Piece(name, stream.size, stream.write(data), box))
        digests[name] = stream.digest()
    with open(folder / commit.META, "wb") as file:
        stream = integrity.ChecksumWriter(file)
        stream.save({SECTION: section.to_dict()})
    digests[commit.META] = stream.digest()
    with open(folder / commit.INDEX, "wb") as file:
        stream = integrity.ChecksumWriter(file)
        stream.write(index.dump(items))
        stream.write_footer(id="0", files=digests)


def load(path, ranks):
    """The checkpoint as rank 0 gets it in a resume, and the seconds that took."""
    with fake_mesh.joined(ranks // SHARDS):
        mesh = DeviceMesh("cpu", torch.arange(ranks).view(-1, SHARDS), mesh_dim_names=("replicate", "shard"))
        world = HostGroup(dist.group.WORLD)
        started = time.perf_counter()
        with opening.open_checkpoint(path, None, world) as reader:
            opening.verify(reader, world)
            checkpoint = reader.load(mesh, 0, optimizers=True)
        assert list(Section.of(checkpoint).ranks) == [0]
        return checkpoint, time.perf_counter() - started


def sharded_row(ranks, tensors):
    with tempfile.TemporaryDirectory() as scratch:
        write_folder(folder := Path(scratch, "saved"), ranks, tensors)
        Counted.requests.clear()
        checkpoint, seconds = load(f"counted://{folder}", ranks)
    assert sum(weight.to_local().sum() for weight in checkpoint["state_dict"].values()) == 8 * tensors
    files = len({path for path in Counted.requests if path.endswith(".distcp")})
    requests = measure.verdict(len(Counted.requests), files + CONSTANT, digits=0)
    return [f"{ranks:,}", f"{tensors:,}", files, requests, f"{seconds:.1f}"]


def full_row(ranks):
    with tempfile.TemporaryDirectory() as scratch:
        section = Section(ranks=dict.fromkeys(range(ranks), own_state()))
        full_writer.write({"state_dict": {}, SECTION: section.to_dict()}, file := Location.of(f"{scratch}/saved"))
        return [f"{ranks:,}", f"{file.size() / 1e6:.0f}", f"{min(load(file.path, ranks)[1] for _ in range(3)):.3f}"]


def main():
    torch.set_num_threads(1)
    measure.hush()
    fsspec.register_implementation("counted", Counted, clobber=True)
    measure.table(
        "Loading a sharded checkpoint on rank 0",
        ["Ranks", "Tensors", "Files that it reads", "Requests", "Seconds"],
        [sharded_row(ranks, tensors) for ranks in RANKS for tensors in TENSORS],
    )
    measure.table(
        "Reading a rank's own state from a full checkpoint, with its share of the verification",
        ["Ranks", "All ranks' state, MB", "Seconds"],
        [full_row(ranks) for ranks in RANKS],
    )
