"""DiLoCo: replicas train alone, and now and then take one outer step on their averaged change."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.config import options
from lightning_hsdp.mesh.placement import conform, is_copied, with_part
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.wire import WIRES, Averager, wire_name

# Elements averaged at once, which bounds the memory that a round needs.
_BUCKET = 2**24


@dataclass(frozen=True)
class DiLoCo:
    """Let replicas train alone, and every ``every`` optimizer steps apply a Nesterov step to their averaged change.

    Args:
        every: Optimizer steps in a round.
        outer_lr: The outer step's learning rate. 1 with no momentum is plain averaging of the weights.
        outer_momentum: The outer step's Nesterov momentum.
        wire: How the change crosses the link: "fp32", "bf16" or "int8".
    """

    every: int = 50
    outer_lr: float = 0.7
    outer_momentum: float = 0.6
    wire: str = "fp32"
    trains_alone = True

    def __post_init__(self) -> None:
        options.count("every", self.every)
        if not isinstance(self.outer_lr, int | float) or not 0 < self.outer_lr < float("inf"):
            raise ValueError(f"`outer_lr` must be a number above 0, but is {self.outer_lr!r}.")
        if not isinstance(self.outer_momentum, int | float) or not 0 <= self.outer_momentum < 1:
            raise ValueError(f"`outer_momentum` must be at least 0 and below 1, but is {self.outer_momentum!r}.")
        object.__setattr__(self, "wire", wire_name("wire", self.wire))


class Rounds(ReplicaSync):
    """What a model keeps for `DiLoCo`."""

    saved_as = "Rounds"

    def __init__(self, link: Link, params: dict[str, Any]) -> None:
        super().__init__(link, params)
        self._settings, group, device = link.mode, link.topology.replicate_group, link.topology.device
        self._averager = Averager(WIRES[self._settings.wire], group, device)
        self._exact = Averager(WIRES["fp32"], group, device)
        self._steps = 0
        # The weights at the start of the round, for the parameters that have trained in it.
        self._anchors: dict[str, Tensor] = {}
        self._momenta: dict[str, Tensor] = {}

    @property
    def in_round(self) -> bool:  # type: ignore[override]
        return self._steps > 0

    def before_step(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            for param in group["params"]:
                name = self._names.get(id(param))
                if name is not None and name not in self._anchors and param.requires_grad:
                    wide = torch.promote_types(param.dtype, torch.float32)
                    self._anchors[name] = local(param).detach().to(wide, copy=True)

    def after_step(self) -> None:
        self._steps += 1
        if self._steps >= self._settings.every:
            self._end_round(self._settings.outer_lr, self._settings.outer_momentum)

    def finish_round(self) -> None:
        """The momentum was built on whole rounds, so a last, shorter one ends in a plain average."""
        if self.in_round:
            self._end_round(1.0, 0.0)

    @torch.no_grad()
    def _end_round(self, lr: float, momentum: float) -> None:
        for names, averager in self._buckets():
            changes = {name: self._anchors[name] - local(self._params[name]) for name in names}
            averager.average(changes)
            for name, change in changes.items():
                if momentum:
                    velocity = self._momenta.setdefault(name, torch.zeros_like(change))
                    change.add_(velocity.mul_(momentum).add_(change), alpha=momentum)
                local(self._params[name]).copy_(self._anchors.pop(name).sub_(change, alpha=lr))
        self._steps = 0

    def _buckets(self) -> list[tuple[list[str], Averager]]:
        """Rounding a value along with a shard or a slice would differ between the ranks that hold copies of it.

        So whole parameters go apart, and exactly, and the copies in a tensor group go apart too.
        """
        names = sorted(self._anchors)
        buckets = [([name for name in names if not isinstance(self._params[name], DTensor)], self._exact)]
        for copied in (False, True):
            filled = _BUCKET
            for name in (n for n in names if isinstance(p := self._params[n], DTensor) and is_copied(p) == copied):
                if filled >= _BUCKET:
                    buckets.append(([], self._averager))
                    filled = 0
                buckets[-1][0].append(name)
                filled += self._anchors[name].numel()
        return buckets

    def shared_state(self) -> dict[str, Any]:
        def laid_out(parts: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: with_part(self._params[name], part) for name, part in parts.items()}

        return {"steps": self._steps, "anchors": laid_out(self._anchors), "momenta": laid_out(self._momenta)}

    def own_state(self) -> dict[str, Any]:
        return {"residuals": self._averager.residuals}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        def parts(saved: dict[str, Tensor]) -> dict[str, Tensor]:
            known = {name: self._params[name] for name in sorted(saved) if name in self._params}
            return {n: local(conform(saved[n], p)).to(local(p).device, copy=True) for n, p in known.items()}

        self._steps = shared.get("steps", 0)
        self._anchors, self._momenta = parts(shared.get("anchors", {})), parts(shared.get("momenta", {}))
        self._averager.load(own["residuals"] if own else {}, self._params)
        if own is None:
            return "Every replica starts from replica 0's weights and optimizer state, and error-feedback residuals were reset. The round's starting point and the outer momentum were kept."
        return None
