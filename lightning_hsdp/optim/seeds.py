"""Seeds for an optimizer that draws random numbers.

Ranks may have different random states, but all that run an update of one parameter must draw the same numbers. So the
generators are seeded for each step, and get their own states back afterwards.
"""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from lightning_hsdp.support.random_state import random_states, set_random_states


class OptimizerSeeds:
    """One optimizer's seeds. A checkpoint keeps `seed` and `steps`."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed = seed
        self.steps = 0
        self._device = device
        # The states that the generators do not have now: the user's inside `seeded`, and ours inside `paused`.
        self._others: list[Any] = []

    @contextmanager
    def seeded(self, index: int = 0) -> Iterator[None]:
        """Torch's numbers differ with ``index``. Python's and numpy's often decide for a whole step, and so do not."""
        self._others = random_states(self._device)
        try:
            for_step = zlib.crc32(f"{self.seed} {self.steps}".encode())
            random.seed(for_step)
            np.random.seed(for_step)
            self._seed_torch(zlib.crc32(str(index).encode(), for_step))
            yield
        finally:
            self._swap()

    @contextmanager
    def stepping(self) -> Iterator[None]:
        with self.seeded():
            yield
        self.steps += 1

    def _seed_torch(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            state = torch.Generator(self._device).manual_seed(seed).get_state()
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Give the user's forward and backward their own random states back, inside `seeded`."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        others = self._others
        self._others = random_states(self._device)
        set_random_states(others, self._device)
