"""One file for each library, with the calls that its users make.

`DDP` and `HSDP` are the two values of the line that changes: a registered name, or the path of a class. `run(strategy)`
runs on each rank, in an empty folder that the ranks share. It calls `strategy()` for that value, and returns a `Result`.
A library that needs more than that line also has `run_as_advised`, which does what the manual says and is not counted.
"""

import os
from typing import Any, NamedTuple

TWO_CPUS = {"accelerator": "cpu", "devices": 2}


class Result(NamedTuple):
    """Each field holds tensors or arrays, in any nest of dicts and lists."""

    # The model's state after training.
    weights: Any
    # The state of the models that the library has loaded from its files.
    reloaded: Any
    predictions: Any


def rank():
    return int(os.environ["RANK"])
