"""Making sure that the ranks of a tensor group compute the same thing outside the split layers.

They must have the same batch and draw the same random numbers, and their copies of a parameter that is not split must
get the same gradient. A difference in any of those would train a model that no single process could run.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import foreach_norm, own_grad, tree_leaves, views_like
from lightning_hsdp.engine.gathering import shard_group
from lightning_hsdp.engine.optimizers.draws import random_states, set_random_states
from lightning_hsdp.mesh.axes import TENSOR
from lightning_hsdp.mesh.flat import flattened
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.hooks import tensors_within
from lightning_hsdp.support.messages import listed, name_ranks

# The elements of each tensor in a batch that are compared, and of the gradients that are averaged at once.
_SAMPLED, _BUCKET = 2**16, 2**24
# An accelerator may add in any order, which can even send a token to another expert. So there, a gradient must be far
# from the group's mean, and after the first step for many steps in a row.
_FAR_ON_CPU, _FAR, _STEPS_IN_A_ROW = 0.01, 0.2, 10


class Lockstep:
    """For one model. On an accelerator a verdict is read once the device has got there, so the host never waits."""

    def __init__(self, topology: Topology, names: dict[int, str]) -> None:
        assert topology.tensor is not None
        self._topology, self._peers, self._names = topology, topology.tensor.peers, names
        self._group, self._device = topology.mesh.get_group(TENSOR), topology.device
        self._talk = shard_group(topology.shard_peers)
        self._unread: deque[tuple[Tensor, Any, Callable[[list[bool]], str]]] = deque()
        self._batches = self._steps = 0
        # By the identities of a bucket's parameters: for how many steps each one's gradient has been far off.
        self._streaks: dict[tuple[int, ...], Tensor] = {}

    def start_batch(self, batch: Any) -> None:
        """Compare the batch, and take the first rank's random state if that differs."""
        self._talk.pass_together("starts a batch")
        leaves = [leaf for leaf in tree_leaves(batch) if not huggingface.is_cache(leaf)]
        tensors = [t for t in tensors_within(leaves, set()) if not isinstance(t, DTensor) and t.layout == torch.strided]
        outline = [(t.shape, t.dtype) for t in tensors], [x for x in leaves if isinstance(x, str | int | float)]
        described, drawn = zlib.crc32(repr(outline).encode()), _digest(random_states(self._device))
        high, low, *states = self._peers.maximum([described, -described, drawn, -drawn])
        if high != -low:
            raise RuntimeError(self._about_batches([]))
        if sum(states):
            share_random_state(self._topology)
        self._batches += 1
        if tensors := [tensor for tensor in tensors if tensor.numel()]:
            self._report(self._differ(tensors), self._about_batches, at_once=self._batches == 1)

    @torch.no_grad()
    def _differ(self, tensors: list[Tensor]) -> Tensor:
        """Numbers that a device has computed may differ by rounding."""
        samples = [t.flatten()[:: t.numel() // _SAMPLED | 1].to(self._device, non_blocking=True) for t in tensors]
        rows = [(t.real if t.is_complex() else t).double().nan_to_num(0, 0, 0) for t in samples]
        slack = [row.abs().max() * (0.02 * t.is_floating_point()) for row, t in zip(rows, samples, strict=True)]
        slack = [each.expand(len(row)) for each, row in zip(slack, rows, strict=True)]
        values = torch.cat(rows)
        dist.all_reduce(bounds := torch.stack([values, -values, torch.cat(slack)]), dist.ReduceOp.MAX, self._group)
        return (bounds[0] + bounds[1] > bounds[2]).any()[None]

    def _about_batches(self, _: list[bool]) -> str:
        return (
            f"The ranks of a tensor group must get the same batch, but {name_ranks(dist.get_process_group_ranks(self._group))} got different ones."
            " Let Lightning add its sampler, or split and seed the data by the `rank` and `num_replicas` in `strategy.distributed_sampler_kwargs`."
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
                gaps, sizes = (
                    torch.stack(foreach_norm(views_like(t, grads), 2, wide)) for t in (mine.sub_(flat), flat)
                )
            is_exact = self._device.type == "cpu"
            is_far = gaps > (_FAR_ON_CPU if is_exact else _FAR) * (sizes + 1e-3 * sizes.max())
            key = tuple(map(id, bucket))
            self._streaks[key] = streaks = (self._streaks.get(key, 0) + 1) * is_far
            needed = 1 if is_exact or self._steps == 1 else _STEPS_IN_A_ROW
            self._report(streaks >= needed, self._about_gradients(key), at_once=self._steps == 1)

    def _about_gradients(self, params: tuple[int, ...]) -> Callable[[list[bool]], str]:
        return lambda flags: (
            f"These parameters are not split, but their gradients differ within a tensor group: {listed([self._names[p] for p, flag in zip(params, flags, strict=True) if flag], 4)}."
            " A module that acts on a split output, such as a norm for each head, needs the style 'replicated_with_grad_allreduce'."
            " No loss may use such an output, and nothing in a step may depend on the rank."
        )

    def _report(self, flags: Tensor, message: Callable[[list[bool]], str], at_once: bool) -> None:
        event = None
        if not flags.is_cpu:
            flags = torch.empty_like(flags, device="cpu").pin_memory().copy_(flags, non_blocking=True)
            (event := torch.get_device_module(self._device).Event()).record()
        self._unread.append((flags, event, message))
        self.read_verdicts(wait=at_once)

    def read_verdicts(self, wait: bool) -> None:
        while self._unread and ((event := self._unread[0][1]) is None or wait or event.query()):
            if event is not None and wait:
                event.synchronize()
            flags, _, message = self._unread.popleft()
            if flags.any():
                raise RuntimeError(message(flags.tolist()))


def _buckets(params: list[Tensor]) -> Iterator[list[Tensor]]:
    """Each has one dtype, and lies on one device."""
    kinds: dict[Any, list[Tensor]] = {}
    for param in params:
        kinds.setdefault((param.dtype, local(param).is_cpu), []).append(param)
    for kind in kinds.values():
        ends = itertools.accumulate(local(param).numel() for param in kind)
        for _, pairs in itertools.groupby(zip(kind, ends, strict=True), key=lambda pair: pair[1] // _BUCKET):
            yield [param for param, _ in pairs]


def _digest(states: list[Any]) -> int:
    for_python, (_, keys, place, *_), *for_torch = states
    arrays = [keys, *(state.numpy() for state in for_torch)]
    return hash((for_python[1], place, *(zlib.crc32(array.data) for array in arrays))) >> 1


def share_random_state(topology: Topology) -> None:
    """On all ranks of a tensor group."""
    if topology.tensor:
        set_random_states(topology.tensor.peers.first(random_states(topology.device)), topology.device)
