"""DiLoCo's outer optimizer: the weights that all replicas share, and the step that moves them."""

import copy
from collections.abc import Iterable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from typing_extensions import Self

from lightning_hsdp.mesh.flat import bounds_over, checksum
from lightning_hsdp.mesh.placement import is_copied
from lightning_hsdp.replica_sync.exact import BUCKET
from lightning_hsdp.replica_sync.wire import WIRES, Averager
from lightning_hsdp.support.messages import listed

# Above any checksum.
_ABSENT = 2**40


class OuterOptimizer:
    """Nesterov SGD on this rank's parts, whose gradient is the replicas' mean change. ``device`` is the group's."""

    def __init__(self, params: Mapping[str, Tensor], wire: str, group: dist.ProcessGroup, device: torch.device) -> None:
        self._names = sorted(params)
        self._group = group
        self._device = device
        self._replicated = {name for name, param in params.items() if not isinstance(param, DTensor)}
        self._copied = {name for name, param in params.items() if name not in self._replicated and is_copied(param)}
        self.averager = Averager(WIRES[wire], group, device)
        self._exact = Averager(WIRES["fp32"], group, device)
        # The weights at the start of the round, for the parameters that have trained in it.
        self.anchors: dict[str, Tensor] = {}
        self.momenta: dict[str, Tensor] = {}

    def with_state(self, anchors: dict[str, Tensor], momenta: dict[str, Tensor], residuals: dict[str, Tensor]) -> Self:
        """A copy that has this state. The original stays as it is."""
        other = copy.copy(self)
        other.anchors = anchors
        other.momenta = momenta
        other.averager = copy.copy(self.averager)
        other.averager.residuals = residuals
        return other

    @torch.no_grad()
    def step(self, weights: dict[str, Tensor], reached: set[str], lr: float, momentum: float) -> None:
        """Move the anchors of these ``weights``, which this replica has come to from them.

        ``reached`` are those that have had a gradient here. One that has had none on any replica can only have been
        changed by hand, like a teacher's, so it moves by just the mean change.
        """
        flags = torch.tensor([name in reached for name in self._names], dtype=torch.int32, device=self._device)
        dist.all_reduce(flags, dist.ReduceOp.MAX, self._group)
        trained = {name for name, flag in zip(self._names, flags.tolist(), strict=True) if flag}
        for names, averager in self._buckets(weights):
            changes = {name: self.anchors[name] - weights[name] for name in names}
            averager.average(changes)
            for name, change in changes.items():
                if momentum and name in trained:
                    velocity = self.momenta.setdefault(name, torch.zeros_like(change))
                    self._add(change, velocity.mul_(momentum).add_(change), momentum)
                self._add(self.anchors[name], change, -lr if name in trained else -1.0)

    def _add(self, total: Tensor, term: Tensor, factor: float) -> None:
        total.add_(term, alpha=factor)

    def _buckets(self, names: Iterable[str]) -> list[tuple[list[str], Averager]]:
        """Rounding a value along with a shard or a slice would differ between the ranks that hold copies of it.

        So replicated parameters go apart, and exactly, and the copies in a tensor group go apart too.
        """
        names = set(names)
        buckets = [(sorted(names & self._replicated), self._exact)]
        for kind in (names - self._replicated - self._copied, names & self._copied):
            filled = BUCKET
            for name in sorted(kind):
                if filled >= BUCKET:
                    buckets.append(([], self.averager))
                    filled = 0
                buckets[-1][0].append(name)
                filled += self.anchors[name].numel()
        return buckets


class HostOuterOptimizer(OuterOptimizer):
    """An outer optimizer whose state is on the host, where it can be compared without making a device wait."""

    def _add(self, total: Tensor, term: Tensor, factor: float) -> None:
        """All hosts must get the same bits, and whether a CPU fuses ``alpha``'s product depends on its model."""
        total.add_(term * factor)

    def agree_on_anchors(self) -> list[str]:
        """Average those that differ, as after an edit before their first step, and return their names."""
        sums = [int(checksum(self.anchors[name])) if name in self.anchors else _ABSENT for name in self._names]
        lowest, highest = bounds_over(self._group, torch.tensor(sums, device=self._device))
        bounds = zip(self._names, lowest.tolist(), highest.tolist(), strict=True)
        unequal = {name: high for name, low, high in bounds if low != high}
        if uneven := [f"`{name}`" for name, high in unequal.items() if high == _ABSENT]:
            raise RuntimeError(
                f"Under DiLoCo all replicas must train the same parameters in a round, but only some have trained {listed(uneven, 3)}."
                " Freeze and unfreeze parameters at the same step on every rank."
            )
        for name in unequal:
            self._exact.average({name: self.anchors[name]})
        return list(unequal)

    def average_others(self, sums: Tensor, sent: dict[str, Tensor]) -> tuple[list[str], dict[str, Tensor]]:
        """For the weights that no optimizer has trained: the names of those whose ``sums`` differ, and the means of ``sent``."""
        lowest, highest = bounds_over(self._group, sums)
        names = [name for name, differs in zip(self._names, lowest.ne(highest).tolist(), strict=True) if differs]
        means = {
            name: part.to(torch.promote_types(part.dtype, torch.float32), copy=True) for name, part in sent.items()
        }
        for name in sorted(means):
            self._exact.average({name: means[name]})
        return names, means
