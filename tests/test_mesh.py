import gc
import os
import random
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

from lightning_hsdp import HSDPStrategy, create_device_mesh
from lightning_hsdp.config.settings import MeshRequest
from lightning_hsdp.mesh import groups
from lightning_hsdp.mesh.axes import adjacent_grid, divisors, mesh_shape
from lightning_hsdp.mesh.placement import chunk
from tests.adapters.ways import fabric_for
from tests.ranks import run_fresh
from tests.support import Net, Traffic, alone, assert_close, fit, hsdp, placement, rank, trainer_for


def test_either_size_implies_the_other():
    generator = random.Random(0)
    for _ in range(200):
        nodes, per_node = generator.randint(1, 12), generator.randint(1, 8)
        world = nodes * per_node
        shards = generator.choice(divisors(world))
        shape = (world // shards, shards)
        assert (
            mesh_shape(MeshRequest(shards, None), world, per_node)
            == mesh_shape(MeshRequest(None, shape[0]), world, per_node)
            == shape
        )
        assert mesh_shape(MeshRequest(None, None), world, per_node) == (nodes, per_node)
        assert mesh_shape(MeshRequest(None, None, "FULL_SHARD"), world, per_node) == (1, world)
        assert mesh_shape(MeshRequest(None, None, "NO_SHARD"), world, per_node) == (world, 1)
        assert [member for row in adjacent_grid(*shape) for member in row] == list(range(world))


def test_chunks_are_torchs():
    for length in range(1, 20):
        for parts in range(1, 9):
            expected = [piece.tolist() for piece in torch.arange(length).chunk(parts)]
            ours = [list(range(length))[chunk(length, parts, index)] for index in range(parts)]
            assert ours == expected + [[]] * (parts - len(expected))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((3, None), r"`shard_size` must divide the world size \(8\), but is 3. Use 1, 2, 4 or 8."),
        ((None, 16), "`replicate_size` must divide"),
        ((2, 2), r"must be the world size \(8\), but is 2 x 2"),
        ((4, None, "FULL_SHARD"), "needs `shard_size=8` and `replicate_size=1`, but they are 4 and 2"),
        ((None, 4, "NO_SHARD"), "needs `shard_size=1`"),
    ],
)
def test_impossible_sizes_are_explained(sizes, message):
    with pytest.raises(ValueError, match=message):
        mesh_shape(MeshRequest(*sizes), 8, 4)


def test_each_node_is_a_shard_group_by_default_and_more_gets_a_warning(device):
    def body():
        found = []
        for shard_size in (None, 4):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                fit(trainer := trainer_for(HSDPStrategy(shard_size, **placement(device))), Net(), 1)
            mesh = trainer.strategy.device_mesh
            found.append(
                (mesh.mesh.tolist(), mesh.mesh_dim_names, any("spans hosts" in str(w.message) for w in caught))
            )
        return found

    axes = ("replicate", "shard")
    assert run_fresh(body, nodes=2)[0] == [([[0, 1], [2, 3]], axes, False), ([[0, 1, 2, 3]], axes, True)]


@pytest.mark.quick
def test_users_meshes_and_groups_are_used(device):
    def strided():
        shard, replicate = (dist.new_subgroups_by_enumeration(rows)[0] for rows in ([[0, 2], [1, 3]], [[0, 1], [2, 3]]))
        return shard, replicate

    def body():
        def train(**arguments):
            trainer = trainer_for(HSDPStrategy(**arguments, **placement(device)))
            return fit(trainer, Net(rank()), 2), trainer.strategy.device_mesh.mesh.tolist()

        results = [train(process_group=strided), train(device_mesh=lambda: init_device_mesh(device, (2, 2)))]
        results.append(train(device_mesh=create_device_mesh(replicate_size=4, device_type=device)))
        for arguments, message in [
            ({"device_mesh": DeviceMesh(device, [[1, 0], [3, 2]])}, "ascending rows"),
            ({"device_mesh": init_device_mesh(device, (4,))}, "must be a 2-D"),
            (
                {"device_mesh": init_device_mesh(device, (2, 2), mesh_dim_names=("shard", "replicate"))},
                "replicate axis first",
            ),
            ({"process_group": strided, "shard_size": 4}, "`shard_size` must agree with `process_group`"),
            ({"process_group": strided()[:1] * 2}, "must lay all 4 ranks out"),
            ({"shard_size": 3}, "must divide the world size"),
            ({"shard_size": 2 if rank() else 4}, "rank 0: 1 x 4; ranks 1-3: 2 x 2"),
        ]:
            with pytest.raises(ValueError, match=message):
                train(**arguments)
        return results

    weights, grids = zip(*run_fresh(body)[0], strict=True)
    assert grids == ([[0, 2], [1, 3]], [[0, 1], [2, 3]], [[0], [1], [2], [3]])
    assert_close(list(weights), [alone(device, Net(), 2)] * 3)


def test_plain_torch_code_gets_the_same_mesh():
    def body():
        return [create_device_mesh(*sizes, device_type="cpu").mesh.tolist() for sizes in ((2,), (None, 4), ())]

    assert run_fresh(body)[3] == [[[0, 1], [2, 3]], [[0], [1], [2], [3]], [[0, 1, 2, 3]]]


@pytest.mark.parametrize("through", ["create_device_mesh", "Fabric"])
def test_rank_0_may_leave_with_the_store_once_it_has_its_mesh(through):
    def body():
        def link_late(*arguments, link=groups.connect_neighbors):
            time.sleep(0.3)
            link(*arguments)

        if os.environ["RANK"] == "3":
            groups.connect_neighbors = link_late
        if through == "create_device_mesh":
            return create_device_mesh(2, device_type="cpu").mesh.tolist()
        return fabric_for("cpu", 2).strategy.device_mesh.mesh.tolist()

    assert run_fresh(body, deadline=60) == [[[0, 1], [2, 3]]] * 4


def test_a_mesh_of_512_ranks():
    def body():
        dist.init_process_group("fake", store=FakeStore(), rank=21, world_size=512)
        mesh = create_device_mesh(8, device_type="cpu")
        return [dist.get_process_group_ranks(mesh.get_group(axis)) for axis in ("shard", "replicate")]

    assert run_fresh(body, 1)[0] == [list(range(16, 24)), list(range(5, 512, 8))]


def test_the_timeout_holds_on_both_axes():
    def body():
        fit(trainer := hsdp("cpu", 2, {"timeout": 5}), Net(), 1)
        if rank() in (0, 3):  # Whichever axis they use, their partners never come.
            start = time.monotonic()
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(
                    torch.ones(1), group=trainer.strategy.device_mesh.get_group("shard" if rank() else "replicate")
                )
            return time.monotonic() - start
        time.sleep(7)

    assert [seconds is not None for seconds in run_fresh(body, deadline=60)] == [True, False, False, True]


def test_another_timeout_takes_effect_and_takes_no_more_threads_or_descriptors():
    def body():
        def used(timeout):
            fit(hsdp("cpu", 2, {"timeout": timeout}), Net(), 1)
            gc.collect()
            time.sleep(0.2)
            return psutil.Process().num_threads(), psutil.Process().num_fds()

        before, *_, after = map(used, (60, 61, 62, 63))
        assert all(late - early < 8 for early, late in zip(before, after, strict=True)), (before, after)
        fit(trainer := hsdp("cpu", 2, {"timeout": 3}), Net(), 1)
        if rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 3000ms"):
                trainer.strategy.topology.world.barrier()
            Path("done").touch()
        while not Path("done").exists():
            time.sleep(0.1)

    def longer():
        fit(hsdp("cpu", 2, {"timeout": 3}), Net(), 1)
        fit(trainer := hsdp("cpu", 2, {"timeout": 60}), Net(), 1)
        time.sleep(4 * rank())
        return trainer.strategy.topology.world.gather(rank())

    run_fresh(body, 2, deadline=60)
    assert run_fresh(longer, 2, deadline=60) == [[0, 1]] * 2


@pytest.mark.quick
def test_a_rank_gets_the_device_that_it_was_given_and_no_group_splits_the_world(sim):
    def body():
        from tests.simulator.collectives import splits

        return fit(hsdp(sim), Net(), 1), splits

    assert_close(run_fresh(body, nodes=2)[3], (alone(sim, Net(), 1), []))


def test_every_group_has_carried_a_collective_before_the_model_is_set_up(device):
    class Counting(Net):
        def setup(self, stage):
            self.groups = {ranks for kind, ranks, _, _ in traffic.log if kind == "allreduce"}

    def body():
        global traffic
        with Traffic() as traffic:
            fit(hsdp(device), model := Counting(), 1)
        return model.groups

    assert run_fresh(body)[3] == {(0, 1, 2, 3), (2, 3), (1, 3)}


def test_a_run_can_follow_destroy_process_group():
    def body():
        first = fit(hsdp("cpu", 2, {"timeout": 30}), Net(), 2)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        time.sleep(rank())  # So that rank 0 would read the other's old address.
        second = fit(hsdp("cpu", 2, {"timeout": 30}), Net(), 2)
        assert first["head.weight"].equal(second["head.weight"])

    run_fresh(body, 2)
