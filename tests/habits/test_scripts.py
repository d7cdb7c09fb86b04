"""Scripts made of habits give DDP's weights, and see what they see under DDP."""

import pytest

from tests.habits.catalog import HABITS
from tests.habits.scripts import Script
from tests.ranks import run


def check(scripts, device, world):
    for found in run(lambda: [script.difference(device) for script in scripts], world):
        assert [(script, gap) for script, gap in zip(scripts, found, strict=True) if gap[0] > 1] == []


@pytest.mark.quick
@pytest.mark.parametrize("first", range(3))
def test_each_habit_by_itself_once_the_ranks_follow_a_plan(device, first):
    check([Script({name: 5}) for name in list(HABITS)[first::3]], device, world=2)


@pytest.mark.parametrize("first", range(0, 24, 8))
def test_habits_and_options_drawn_at_random(device, first):
    check([Script.draw(seed) for seed in range(first, first + 8)], device, world=4)
