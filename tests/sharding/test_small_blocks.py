"""With the package's own threshold, which the rest of the suite turns off, "auto" leaves tiny blocks in the root."""

import pytest
import torch
from torch import nn

from tests.devices import split_small_blocks
from tests.ranks import run
from tests.sharding.test_units import units
from tests.support import Net, alone, assert_close, ddp, fit, hsdp, logged, traffic_of_steps
from tests.test_parity import CASES, LIKE_DDP


@pytest.fixture
def with_the_threshold():
    split_small_blocks(False)
    yield
    split_small_blocks()


@pytest.mark.parametrize(
    ("widths", "expected"),
    [
        ([8] * 40, []),
        ([8, 1024, 8, 1024], [1, 3]),
        ([1000] * 8, []),
        ([8, *[1000] * 9], range(1, 10)),  # Together they would be too large to gather at once.
    ],
)
def test_blocks_are_joined_if_they_are_small_and_few_enough(with_the_threshold, widths, expected):
    model = nn.Sequential(*(nn.Linear(width, width, device="meta") for width in widths))
    assert units(model, "auto") == list(map(str, expected))
    assert len(units(model, nn.Linear)) == len(widths)


def test_a_model_of_small_blocks_is_one_unit_and_trains_as_in_one_process(device):
    names = "plain", "ignored modules", "offload", "together, default", "together, zero2"
    cases = {name: CASES[name] for name in names}

    def body():
        split_small_blocks(False)
        with logged() as lines, traffic_of_steps(trainer := hsdp(device)) as traffic:
            fit(trainer, Net(), 1)
        assert traffic.counts() == {"allgather": 1, "reduce_scatter": 1, "allreduce": 1}
        for name in ("units run twice", "shared between blocks", "two dtypes"):
            build, options, arguments = LIKE_DDP[name]
            assert_close(
                *(fit(each, build()) for each in (hsdp(device, 2, options, **arguments), ddp(device, **arguments)))
            )
        found = {
            name: fit(hsdp(device, 2, o, **arguments), Net(**model)) for name, (model, o, arguments) in cases.items()
        }
        return found, "".join(lines)

    found, text = run(body)[0]
    assert_close(
        found, {name: alone(device, Net(**model), **arguments) for name, (model, _, arguments) in cases.items()}
    )
    assert "with 3 blocks that are too small to be units" in text


@pytest.mark.quick
def test_joined_blocks_are_still_recomputed_and_compile_whole():
    def body():
        split_small_blocks(False)
        recomputed, compiled, calls = Net(), Net(), []
        recomputed.blocks[0].up.register_forward_hook(lambda *_: calls.append(None))
        for block in compiled.blocks:
            block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
        options = {"activation_checkpointing_policy": "auto"}
        return [fit(hsdp("cpu", 2, options), recomputed), fit(hsdp("cpu"), compiled)], len(calls)

    assert_close(run(body, 2)[0], ([alone("cpu", Net())] * 2, 8))
