import pytest
import torch
import torch.distributed as dist

from lightning_hsdp.replica_sync.wire import BLOCK, SMALL_BLOCK, WIRES, Averager
from tests.ranks import run_fresh
from tests.support import assert_close, assert_equal, rank


@pytest.mark.parametrize("seed", range(10))
# The scale of int4 is itself rounded, to the eight bits of bfloat16.
@pytest.mark.parametrize(("name", "block", "step"), [("int8", BLOCK, 1 / 127), ("int4", SMALL_BLOCK, (1 + 2**-8) / 7)])
def test_integers_are_within_half_a_step_of_each_block(device, seed, name, block, step):
    torch.manual_seed(seed)
    blocks = torch.randn(3, 8, block) * 10.0 ** torch.randint(-20, 20, (3, 8, 1))
    blocks[0, 0] = 0
    wire = WIRES[name]
    payload = wire.encode(blocks.flatten(1).to(device))
    assert payload.nbytes == blocks.numel() * wire.bytes_per_value
    error = (wire.decode(payload).cpu().view_as(blocks) - blocks).abs()
    assert (error <= blocks.abs().amax(-1, keepdim=True) * step / 2 * 1.001).all()


def test_int4_keeps_every_pair_of_its_levels(device):
    high, low = torch.cartesian_prod(*[torch.arange(-7.0, 8)] * 2).T
    blocks = torch.full((228, SMALL_BLOCK), 7.0)
    blocks[:225, 1], blocks[:225, 1 + SMALL_BLOCK // 2] = high, low
    rows = blocks.view(1, -1).to(device)
    assert_equal(WIRES["int4"].decode(WIRES["int4"].encode(rows)), rows)


@pytest.mark.parametrize("name", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("bad", [float("inf"), -float("inf"), float("nan")])
def test_an_overflow_survives_the_wire(device, name, bad):
    rows = torch.ones(1, 2 * BLOCK, device=device)
    rows[0, 3] = bad
    finite = WIRES[name].decode(WIRES[name].encode(rows)).isfinite()[0]
    assert not finite[3] and finite[BLOCK:].all()


@pytest.mark.quick
@pytest.mark.parametrize("replicas", [2, 3])
def test_averages_are_identical_everywhere_and_errors_do_not_build_up(replicas):
    def values(member, length):
        return torch.randn(length, generator=torch.Generator().manual_seed(member))

    lengths, rounds = (1, BLOCK, 3 * BLOCK + 5), 20

    def body():
        dist.init_process_group("gloo")
        means = {}
        for name, wire in WIRES.items():
            averager, totals = Averager(wire, dist.group.WORLD, torch.device("cpu")), dict.fromkeys(lengths, 0)
            for turn in range(rounds):
                scale = torch.tensor(2.0 ** (turn % 4))
                tensors = {length: values(rank(), length) * scale for length in lengths}
                averager.average(tensors, scale)
                totals = {length: totals[length] + tensors[length] / scale for length in lengths}
            means[name] = {length: total / rounds for length, total in totals.items()}
        return means

    results = run_fresh(body, replicas)
    assert_equal(results, [results[0]] * replicas)
    exact = {length: sum(values(member, length) for member in range(replicas)) / replicas for length in lengths}
    # Values reach 4. One int8 rounding is then up to 4/254, and feedback spreads the last two over all the rounds.
    tolerances = {"fp32": 1e-6, "bf16": 2 * 4 / 512, "int8": 2 * 4 / 254 / rounds, "int4": 2 * 4 / 14 / rounds}
    for name, tolerance in tolerances.items():
        assert_close(results[0][name], exact, atol=tolerance)
