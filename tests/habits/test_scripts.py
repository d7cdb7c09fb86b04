"""Scripts made of habits give DDP's weights, and see what they see under DDP."""

import pytest

from tests.habits.catalog import HABITS
from tests.habits.scripts import Block, Script
from tests.ranks import run


def check(scripts, device, world):
    for found in run(lambda: [script.difference(device) for script in scripts], world):
        assert [(script, gap) for script, gap in zip(scripts, found, strict=True) if gap[0] > 1] == []


@pytest.mark.quick
@pytest.mark.parametrize("first", range(3))
def test_each_habit_by_itself_once_the_ranks_follow_a_plan(device, first):
    check([Script({name: 5}) for name in list(HABITS)[first::3]], device, world=2)


@pytest.mark.slow
def test_habits_that_meet(device):
    recomputed = {"activation_checkpointing_policy": [Block]}
    gathered_in_a_window = {"sharding_strategy": "HYBRID_SHARD_ZERO2", "accumulate_unsharded": True}
    scripts = [
        Script({"Tags": 3, "MoveToWhereItIs": 1}),
        Script({"Tags": 3, "ConvertAndBack": 1, "LateHook": 2}),
        Script({"ReachInside": 4, "EditInForward": 3}, options=recomputed, precision="bf16-mixed"),
        Script({"KeepAView": 2, "SwapAndRestore": 4}),
        Script({"KeepAView": 4, "SwapAndRestore": 0, "AssignData": 6}),
        Script({"KeepAWeightFromAForward": 2, "SwapAndRestore": 4}),
        Script({"Tags": 1, "CopyABlock": 3}),
        Script({"LayerDrop": 0}, options={"forward_prefetch": True}, accumulate=2),
        Script({"AssignData": 4}, options=gathered_in_a_window, accumulate=2),
        Script({"SwapAndRestore": 2, "KeepAView": 1}, options=gathered_in_a_window, accumulate=2),
        Script({"EditSlices": 1, "SampleOnFirstRank": 3, "PickleABlock": 0, "KeepAView": 2}),
        Script({"KeepAWeightFromAForward": 2, "ConvertAndBack": 4}),
    ]
    check(scripts, device, world=4)


@pytest.mark.parametrize("first", [0, 8])
@pytest.mark.slow
def test_habits_and_options_drawn_at_random(device, first):
    first += 16 * (device != "cpu")
    check([Script.draw(seed) for seed in range(first, first + 8)], device, world=4)
