"""Messages between the ranks' hosts, and the connections that they take."""

import os
import random
import re
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

from lightning_hsdp.mesh import groups
from lightning_hsdp.mesh.connection import connect
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.messages import name_ranks, who_says_what
from tests.ranks import launch, run_fresh
from tests.support import Net, fit, hsdp, rank, world

TIMEOUT = timedelta(seconds=60)


def connections():
    return sum(link.status == psutil.CONN_ESTABLISHED for link in psutil.Process().net_connections("tcp"))


def join():
    dist.init_process_group("gloo", timeout=TIMEOUT)


def test_ranks_are_named_in_runs():
    assert (name_ranks([3]), name_ranks([5, 0, 2, 1])) == ("rank 3", "ranks 0-2, 5")
    assert who_says_what(["b", "b", "a", "b"]) == "ranks 0-1, 3: b; rank 2: a"
    generator = random.Random(0)
    for _ in range(100):
        ranks = generator.sample(range(30), generator.randint(1, 30))
        runs = [(int(start), int(end or start)) for start, end in re.findall(r"(\d+)-?(\d*)", name_ranks(ranks))]
        assert [number for start, end in runs for number in range(start, end + 1)] == sorted(ranks)
        assert all(start - 1 not in ranks for start, _ in runs)


@pytest.mark.quick
def test_every_message_arrives_over_the_links_to_neighbors_alone():
    def value(number):
        return {"of": number, "text": random.Random(number).randbytes(number * 30_000)}

    def fail_on(culprits, ranks):
        if ranks.rank in culprits:
            raise KeyError(ranks.rank)

    def body():
        join()
        for size in (2, 3, 5, 6, 7, 8):
            before = connections()
            dist.barrier()
            ranks = groups.host_group("test", TIMEOUT, [list(range(size)), *([r] for r in range(size, world()))])
            if rank() < size:
                apart = {
                    other for other in range(size) if {(other - rank()) % size, (rank() - other) % size} & {1, 2, 4}
                }
                assert connections() - before == len(apart)
                everything = list(map(value, range(size)))
                assert ranks.gather(value(rank())) == everything
                assert ranks.gather_on_first(value(rank())) == (everything if rank() == 0 else [])
                assert ranks.first(value(rank() + 1)) == ranks.on_first(lambda: value(1)) == value(1)
                assert ranks.maximum([rank(), -rank()]) == [size - 1, 0]
                assert ranks.anywhere([rank() == size - 1, False, True]) == [True, False, True]
                for lowest in range(size):
                    culprits = {lowest, size - 1}
                    with pytest.raises(KeyError, match=str(rank() if rank() in culprits else lowest)):
                        ranks.together(lambda: fail_on(culprits, ranks))  # noqa: B023
                assert connections() - before == len(apart)
            dist.barrier()

    run_fresh(body, 8, deadline=90)


def test_a_run_adds_no_connections_between_all_pairs_and_leaves_the_users_groups_alone():
    def body():
        fit(trainer := hsdp("cpu", 1, {"state_dict_type": "sharded"}), Net(), 1)
        trainer.save_checkpoint("saved.ckpt")
        after_run = connections()
        dist.new_group()
        added = connections() - after_run
        dist.barrier()
        return after_run, added, os.environ.get("TORCH_GLOO_LAZY_INIT")

    # Of six ranks, four are neighbors. Three groups of ours span them all, beside DDP's group and two links to the store.
    assert run_fresh(body, 6, deadline=90)[1:] == [(3 * 4 + 5 + 2, 5, None)] * 5


def test_the_host_half_that_offload_adds_to_the_default_group_connects_only_neighbors(sim):
    def body():
        environment = LightningEnvironment()
        environment.set_global_rank(rank())
        environment.set_world_size(world())
        connect(environment, "simccl", torch.device(sim), TIMEOUT, offload=True)
        dist.all_reduce(total := torch.ones(1))
        found = connections()
        dist.all_reduce(torch.ones(1))
        return total.item(), found

    assert run_fresh(body, 6, deadline=90)[1:] == [(6, 4 + 1)] * 5


@pytest.mark.quick
@pytest.mark.parametrize("how", ["dies", "disconnects"])
def test_ranks_that_wait_on_a_link_are_released_when_the_other_end(how):
    def body():
        join()
        ranks = groups.host_group("test", TIMEOUT)
        dist.barrier()
        started = time.monotonic()
        if rank() == 3 and how == "dies":
            return 0.0
        try:
            if rank() != 3:
                with pytest.raises(RuntimeError, match="gloo/transport"):
                    ranks.gather(rank())
        finally:
            groups.disconnect_all()
        time.sleep(1)  # The others must not depend on this process ending.
        return time.monotonic() - started

    job = launch(body, 6, deadline=50)
    assert not any(job.codes), job
    assert max(job.results) < TIMEOUT.total_seconds() / 3


def test_a_tests_ranks_can_use_the_store_after_rank_0_has_returned():
    def body():
        join()
        if rank() == 1:
            time.sleep(0.5)
            return dist.group.WORLD.get_group_store().add("late", 1)

    assert run_fresh(body, 2, deadline=50) == [None, 1]


def test_a_neighbor_that_never_connects_is_reported_after_the_timeout():
    def body():
        join()
        with groups.connecting_lazily():
            group = dist.new_group(timeout=TIMEOUT)
        if rank() == 1:
            with pytest.raises(dist.DistNetworkError, match="Rank 1 could not exchange a first message with rank 0"):
                groups.connect_neighbors(group, timedelta(seconds=0.5))
        dist.barrier()

    run_fresh(body, 2, deadline=50)


def test_one_process_needs_no_group():
    ranks = HostGroup()
    tensor = torch.ones(1)
    assert ranks.gather(tensor)[0] is ranks.first(tensor) is ranks.on_first(lambda: tensor) is tensor
    assert ranks.maximum([3]) == [3] and ranks.neighbors == set()
