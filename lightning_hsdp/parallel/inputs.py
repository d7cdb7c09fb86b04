"""Giving the ranks of a tensor group the same random numbers, and making sure that they have the same input."""

import itertools
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.protocol.requests import OutOfStepError
from lightning_hsdp.mesh.flat import bounds_over, fingerprint
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.support.device_checks import DeviceChecks
from lightning_hsdp.support.messages import name_ranks
from lightning_hsdp.support.random_state import random_states, set_random_states
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.slots import tensors_within

# The elements that are compared of each tensor on an accelerator.
_SAMPLED = 2**16
_IN_A_STEP = (
    "batch",
    "Let Lightning add its sampler, or split and seed the data by the `rank` and `num_replicas` in `strategy.distributed_sampler_kwargs`."
    " Nothing in a batch may depend on the rank or the clock, and under Fabric the ranks of the group need the same seed.",
)
_IN_A_CALL = (
    "input in a call of the model",
    "To give each rank its own, enter `strategy.unsharded()` on every rank.",
)


class SameBatchInputs:
    """All ranks of a tensor group make each call."""

    def __init__(self, topology: Topology, coordinator: GatherCoordinator) -> None:
        self._peers = topology.same_batch.host
        self._group = topology.same_batch.group
        self._device = topology.device
        self._coordinator = coordinator
        self._is_first = True
        self.device_checks = DeviceChecks(topology.device, OutOfStepError)

    def before_drawing(self, action: str) -> None:
        """Where code may follow that draws random numbers, after code in which one rank may have drawn alone."""
        self._coordinator.request_batch_collective(action)
        self.share_random_state()

    @torch.compiler.disable
    def share_random_state(self) -> None:
        """Take the first rank's, if that differs."""
        self._compare([], _IN_A_STEP)

    def start_batch(self, batch: object) -> None:
        self._coordinator.request_batch_collective("starts a batch")
        self._check(batch, _IN_A_STEP, at_once=self._is_first)
        self._is_first = False

    def check_call(self, whole: Tensor) -> None:
        """Outside a step there is no batch, so this is what the first split layer gets."""
        self._check([whole], _IN_A_CALL, at_once=True)

    def _check(self, batch: object, about: tuple[str, str], at_once: bool) -> None:
        leaves = [leaf for leaf in tree_leaves(batch) if not huggingface.is_cache(leaf)]
        tensors = [t for t in tensors_within(leaves, set()) if not isinstance(t, DTensor) and t.layout == torch.strided]
        others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        self._compare([text for each in (*tensors, *others) if (text := _described(each))], about)
        if on_device := [tensor for tensor in tensors if tensor.numel() and not tensor.is_cpu]:
            message = partial(self._about_tensors, list(map(_described, on_device)), about)
            self.device_checks.add(self._differ(on_device), message, at_once)

    def _compare(self, entries: list[str], about: tuple[str, str]) -> None:
        described = zlib.crc32(repr(entries).encode())
        drawn = _digest(random_states(self._device))
        has_same_batch, has_same_random_state = agreements.same_inputs(self._peers, described, drawn)
        if not has_same_batch:
            rows = itertools.zip_longest(*agreements.reports(self._peers, entries), fillvalue="nothing")
            differing = next(row for row in rows if len(set(row)) > 1)
            raise OutOfStepError(self._message(" and ".join(entry[:80] for entry in dict.fromkeys(differing)), about))
        if not has_same_random_state:
            set_random_states(agreements.first_random_state(self._peers, random_states(self._device)), self._device)

    @torch.no_grad()
    def _differ(self, tensors: Sequence[Tensor]) -> Tensor:
        """Numbers that a device has computed may differ by rounding, so one must be far off, or most of them somewhat."""
        samples = [tensor.flatten()[:: tensor.numel() // _SAMPLED | 1] for tensor in tensors]
        values = torch.cat([(t.real if t.is_complex() else t).double().nan_to_num(0, 0, 0) for t in samples])
        lowest, highest = bounds_over(self._group, values)
        lengths = [len(sample) for sample in samples]
        flags = []
        for tensor, gaps, sizes in zip(
            tensors, (highest - lowest).split(lengths), highest.maximum(-lowest).split(lengths), strict=True
        ):
            is_far = gaps.max() > sizes.max() * (0.02 * tensor.is_floating_point())
            flags.append(is_far | ((gaps > 0.1 * sizes).sum() > len(gaps) / 2))
        return torch.stack(flags)

    def _about_tensors(self, entries: list[str | None], about: tuple[str, str], flags: list[bool]) -> str:
        return self._message(f"other values in {entries[flags.index(True)]}", about)

    def _message(self, found: str, about: tuple[str, str]) -> str:
        ranks = name_ranks(dist.get_process_group_ranks(self._group))
        return f"The ranks of a tensor group must get the same {about[0]}, but {ranks} got {found}. {about[1]}"


def _described(value: object) -> str | None:
    """With a checksum of what lies on the host."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return f"an array of shape {value.shape} with checksum {zlib.crc32(value.tobytes())}"
    if isinstance(value, Tensor):
        values = f" with checksum {fingerprint(value)}" if value.is_cpu else ""
        return f"a {value.dtype} of shape {tuple(value.shape)}{values}"
    return repr(value) if isinstance(value, str | bytes | int | float) else None


def _digest(states: list[Any]) -> int:
    for_python, (_, keys, place, *_), *for_torch = states
    arrays = [keys, *(state.numpy() for state in for_torch)]
    return hash((for_python[1], place, *(zlib.crc32(array.data) for array in arrays))) >> 1
