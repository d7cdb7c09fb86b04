"""Choosing a ``replica_sync`` mode for a link, from how many steps' time the float32 gradient takes on it."""

import math
from dataclasses import replace

import torch

from lightning_hsdp.planning.estimate import Estimate
from lightning_hsdp.planning.report import LinkAdvice
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.wire import WIRES

# The most exact mode that needs the link for about half a step, which backward hides. `docs/slow-links.md` has these.
_UP_TO = {None: 0.5, "bf16": 1, "int8": 2, "int4": 4}
# A delay is this many times the steps that a round should take on the link.
_MARGIN = 1.5


def mode_for(ratio: float) -> str | dict[str, int | str] | None:
    """The mode, as it is written in YAML, for a float32 gradient that takes ``ratio`` steps on the link."""
    for mode, limit in _UP_TO.items():
        if ratio <= limit:
            return mode
    delay = max(math.ceil(_MARGIN * ratio * WIRES["int4"].bytes_per_value / 4), 2)
    return {"every": max(DiLoCo.every, 2 * delay), "delay": delay, "wire": "int4"}


def _gradient_bytes(run: Estimate, shards: int, mode: str | None) -> int:
    """What a node sends to other replicas in a step. A shard group that spans nodes sends more, whatever the mode."""

    def between_nodes(sync: str | DiLoCo | None) -> int:
        return replace(run, options=replace(run.options, replica_sync=sync)).traffic(shards)["between_nodes"]

    never = DiLoCo(every=2**62)
    return between_nodes(mode) - between_nodes(never)


def advise(run: Estimate, shards: int, link: float | None, step: float | None) -> tuple[LinkAdvice | None, list[str]]:
    """The recommendation, if there is a ``link`` and replicas send over it, and notes for the plan."""
    notes: list[str] = []
    exact = _gradient_bytes(run, shards, "fp32")
    if not exact:
        if link:
            notes.append(
                "No `replica_sync` is recommended, since no gradient crosses between replicas on different nodes."
            )
        return None, notes
    default = _gradient_bytes(run, shards, None)
    is_half = run.options.dtypes.compute == torch.bfloat16
    if is_half and run.options.replica_sync is None and default == exact:
        notes.append(
            "Gradients cross the link in float32, which is twice the bytes of `FSDPStrategy` under bf16-mixed. `replica_sync='bf16'` sends as few."
        )
    if link is None:
        return None, notes
    if step is None:
        needed = exact / link / _UP_TO[None]
        notes.append(
            f"The float32 gradient takes {exact / link:.3g} s on this link, which a step of {needed:.3g} s or more hides."
            " The modes for a shorter step are lossy, so time one on a single node and give it as --step-time to have one recommended."
        )
        return None, notes
    mode = mode_for(exact / link / step)
    if mode == "bf16" and default < exact:  # The default already reduces in half precision.
        mode = None
    return {"gradient_seconds": exact / link, "step_seconds": step, "recommended": mode}, notes
