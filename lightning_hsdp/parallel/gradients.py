"""Making sure that the ranks of a tensor group compute the same thing outside the split layers.

They must have the same inputs and the same loss, and their copies of a parameter that is not split must get the same
gradient. A difference in any of those would train a model that no single process could run.
"""

import itertools
import math
import zlib
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import foreach_norm, own_grad, views_like
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.protocol.requests import OutOfStepError
from lightning_hsdp.mesh.flat import bounds_over, flattened
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.parallel.inputs import SameBatchInputs
from lightning_hsdp.parallel.model import ParallelLayers
from lightning_hsdp.support.device_checks import Message
from lightning_hsdp.support.messages import listed, who_says_what

# The elements of the gradients that are averaged at once.
_BUCKET = 2**24
# An accelerator may add in any order, which can even send a token to another expert. So there, a gradient must be far
# from the group's mean, and after the first step for many steps in a row.
_FAR_ON_CPU = 0.01
_FAR = 0.2
_STEPS_IN_A_ROW = 10
_ABOUT_LOSSES = (
    "The ranks of a tensor group must compute the same loss, but theirs differ."
    " Nothing in a step may depend on the rank, and the targets must be the same."
    " A transformers model's key-value cache has only this rank's heads, so no loss may use it."
)


class GradientChecks:
    """The checks of one model's loss and gradients."""

    def __init__(self, topology: Topology, coordinator: GatherCoordinator, names: dict[int, str]) -> None:
        self._peers = topology.same_batch.host
        self._group = topology.same_batch.group
        self._device = topology.device
        self._coordinator = coordinator
        self._names = names
        self.inputs = SameBatchInputs(topology, coordinator)
        self._steps = 0
        # By the identities of a bucket's parameters: for how many steps each one's gradient has been far off.
        self._streaks: dict[tuple[int, ...], Tensor] = {}

    def compare_in_backward(self, action: str) -> None:
        """Only the ranks that share a batch take part, since the rest of the replica serves no requests in backward."""
        if actions := agreements.different_actions(self._peers, zlib.crc32(action.encode()), action):
            raise OutOfStepError(
                f"The ranks of a tensor group must do the same in backward, but they differ ({who_says_what(actions)})."
                " Compute with a split activation's gradient on every rank, also if only one logs the result."
            )

    def check_loss(self, loss: Tensor, parallel_layers: ParallelLayers) -> None:
        """An accelerator's losses may differ by rounding, unless the graph shows a better reason."""
        if isinstance(loss, DTensor):
            return
        self._coordinator.request_batch_collective("starts a backward")
        is_strict = self._device.type == "cpu" or parallel_layers.leaks_into(loss)
        rounding = math.inf if self._steps else 0.01
        slack = 1e-6 if is_strict else rounding
        value = loss.detach().real.double().sum().to(self._device, non_blocking=True)
        lowest, highest = bounds_over(self._group, value)
        self.inputs.device_checks.add(
            (highest - lowest > slack * highest.maximum(-lowest))[None], lambda _: _ABOUT_LOSSES, not self._steps
        )

    @torch.no_grad()
    def merge_gradients(self, params: Sequence[Tensor]) -> None:
        """Give the copies of these parameters their mean gradient, so that rounding cannot make them drift apart."""
        self._steps += 1
        for bucket in _buckets([p for p in params if (grad := own_grad(p)) is not None and local(grad).numel()]):
            grads = [local(own_grad(param)) for param in bucket]
            with flattened(grads, self._device) as flat:
                mine = flat.clone()
                dist.all_reduce(flat.div_(self._peers.size), group=self._group)
                wide = torch.promote_types(flat.dtype, torch.float32)
                gaps = torch.stack(foreach_norm(views_like(mine.sub_(flat), grads), 2, wide))
                sizes = torch.stack(foreach_norm(views_like(flat, grads), 2, wide))
            is_exact = self._device.type == "cpu"
            is_far = gaps > (_FAR_ON_CPU if is_exact else _FAR) * (sizes + 1e-3 * sizes.max())
            key = tuple(map(id, bucket))
            streaks = (self._streaks.get(key, 0) + 1) * is_far
            self._streaks[key] = streaks
            needed = 1 if is_exact or self._steps == 1 else _STEPS_IN_A_ROW
            self.inputs.device_checks.add(streaks >= needed, self._about_gradients(key), at_once=self._steps == 1)

    def _about_gradients(self, params: tuple[int, ...]) -> Message:
        return lambda flags: (
            f"These parameters are not split, but their gradients differ within a tensor group: {listed([self._names[p] for p, flag in zip(params, flags, strict=True) if flag], 4)}."
            " Nothing in a step may depend on the rank."
        )


def _buckets(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Each has one dtype, and lies on one device."""
    kinds: dict[tuple[torch.dtype, bool], list[Tensor]] = {}
    for param in params:
        kinds.setdefault((param.dtype, local(param).is_cpu), []).append(param)
    for kind in kinds.values():
        ends = itertools.accumulate(local(param).numel() for param in kind)
        for _, pairs in itertools.groupby(zip(kind, ends, strict=True), key=lambda pair: pair[1] // _BUCKET):
            yield [param for param, _ in pairs]
