"""The states of all random number generators that user code may draw from."""

import random
from typing import Any

import numpy as np
import torch


def random_states(device: torch.device) -> list[Any]:
    """Python's, numpy's, and torch's on the host and on the device."""
    on_device = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_device]


def set_random_states(states: list[Any], device: torch.device) -> None:
    for_python, for_numpy, for_host, *on_device = states
    random.setstate(for_python)
    np.random.set_state(for_numpy)
    torch.set_rng_state(for_host)
    for state in on_device:
        torch.get_device_module(device).set_rng_state(state, device)
