"""DiLoCo: replicas train alone, and now and then take one outer step on their averaged change."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import own_grad
from lightning_hsdp.config import options
from lightning_hsdp.mesh.placement import conform, with_part
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.exact import average_gradients, average_what_differs
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.outer import OuterOptimizer
from lightning_hsdp.replica_sync.wire import WIRES, wire_name


@dataclass(frozen=True)
class DiLoCo:
    """Let replicas train alone, and every ``every`` optimizer steps apply a Nesterov step to their averaged change.

    Args:
        every: Optimizer steps in a round.
        outer_lr: The outer step's learning rate. 1 with no momentum is plain averaging of the weights.
        outer_momentum: The outer step's Nesterov momentum.
        wire: How the change crosses the link: "fp32", "bf16", "int8" or "int4".
        delay: Optimizer steps between sending a round and applying it, in which it crosses in the background. With 0,
            training waits for it.
        warmup: The first optimizer steps, in which the gradients are averaged exactly. The first round follows them.
    """

    every: int = 50
    outer_lr: float = 0.7
    outer_momentum: float = 0.6
    wire: str = "fp32"
    delay: int = 0
    warmup: int = field(default=0, kw_only=True)
    is_local_sgd = True

    def __post_init__(self) -> None:
        options.count("every", self.every)
        if not isinstance(self.outer_lr, int | float) or not 0 < self.outer_lr < float("inf"):
            raise ValueError(f"`outer_lr` must be a number above 0, but is {self.outer_lr!r}.")
        if not isinstance(self.outer_momentum, int | float) or not 0 <= self.outer_momentum < 1:
            raise ValueError(f"`outer_momentum` must be at least 0 and below 1, but is {self.outer_momentum!r}.")
        object.__setattr__(self, "wire", wire_name("wire", self.wire))
        if isinstance(self.delay, bool) or not isinstance(self.delay, int) or not 0 <= self.delay < self.every:
            raise ValueError(
                f"`delay` must be a whole number of at least 0 and below `every` ({self.every}), but is {self.delay!r}."
                " A round is applied before the next one is sent."
            )
        if isinstance(self.warmup, bool) or not isinstance(self.warmup, int) or self.warmup < 0:
            raise ValueError(f"`warmup` must be a whole number of at least 0, but is {self.warmup!r}.")


class Rounds(ReplicaSync):
    """What a model keeps for `DiLoCo` without a delay: each round is applied in the step that ends it."""

    saved_as = "Rounds"

    def __init__(self, link: Link, params: dict[str, Any]) -> None:
        super().__init__(link, params)
        self._settings: DiLoCo = link.mode
        self._outer = self._build_outer()
        # Of the round, and what is left of the warm-up.
        self._steps = 0
        self._warmup = self._settings.warmup
        # The parameters that have had a gradient in this round, on this replica.
        self._reached: set[str] = set()

    def _build_outer(self) -> OuterOptimizer:
        topology = self._link.topology
        return OuterOptimizer(self._params, self._settings.wire, topology.same_shard.group, topology.device)

    def _home(self, name: str) -> torch.device:
        """Where the outer optimizer's state for a parameter lies."""
        return local(self._params[name]).device

    @property
    def in_round(self) -> bool:  # type: ignore[override]
        return self._steps > 0 or bool(self._outer.anchors)

    @property
    def is_due(self) -> bool:  # type: ignore[override]
        return self._steps >= self._settings.every

    def _trained_by(self, optimizer: Optimizer) -> Iterator[str]:
        """In a round."""
        for group in () if self.is_warming_up else optimizer.param_groups:
            yield from (self._names[id(p)] for p in group["params"] if id(p) in self._names and p.requires_grad)

    @property
    def is_warming_up(self) -> bool:  # type: ignore[override]
        return self._warmup > 0

    def after_backward(self) -> None:
        if self.is_warming_up:
            average_gradients(list(self._params.values()), self._link)
        self._note_gradients()

    def _note_gradients(self) -> None:
        others = () if self.is_warming_up else self._params.keys() - self._reached
        self._reached.update(name for name in others if own_grad(self._params[name]) is not None)

    def before_step(self, optimizer: Optimizer) -> None:
        self._link.is_warm_up_step = self.is_warming_up
        self._note_gradients()
        for name in self._trained_by(optimizer):
            if name not in self._outer.anchors:
                part = local(self._params[name]).detach()
                wide = torch.promote_types(part.dtype, torch.float32)
                self._outer.anchors[name] = part.to(self._home(name), wide, copy=True)

    def after_step(self) -> None:
        if self.is_warming_up:
            self._warmup -= 1
        else:
            self._steps += 1

    def advance(self) -> None:
        if self._steps >= self._settings.every:
            self._end_round()

    def restart(self) -> None:
        """An exception may have cut a round short, and the weights may have been replaced since, or still differ."""
        if self._outer.anchors:
            self._average_what_differs()
        super().restart()

    def finish_round(self) -> bool:
        """With a plain mean, which leaves alone whatever the user's hooks have written on all ranks."""
        self._steps = 0
        self._reached = set()
        self._outer.anchors = {}
        return self._average_what_differs()

    def _average_what_differs(self) -> bool:
        return average_what_differs([local(param) for param in self._params.values()], self._link)

    @torch.no_grad()
    def _end_round(self) -> None:
        weights = {name: local(self._params[name]) for name in self._outer.anchors}
        self._outer.step(weights, self._reached, self._settings.outer_lr, self._settings.outer_momentum)
        for name, part in weights.items():
            part.copy_(self._outer.anchors.pop(name))
        self._steps = 0
        self._reached = set()
        self._average_what_differs()  # Such as a teacher, which the user's code updates.

    def shared_state(self) -> dict[str, Any]:
        def laid_out(parts: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: with_part(self._params[name], part) for name, part in parts.items()}

        return {
            "steps": self._steps,
            **({"warmup_done": self._settings.warmup - self._warmup} if self._warmup else {}),
            "anchors": laid_out(self._outer.anchors),
            "momenta": laid_out(self._outer.momenta),
        }

    def own_state(self) -> dict[str, Any]:
        unreached = sorted(self._outer.anchors.keys() - self._reached)
        return {"residuals": self._outer.averager.residuals, **({"unreached": unreached} if unreached else {})}

    def _at_home(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: part.to(self._home(name), copy=True) for name, part in parts.items() if name in self._params}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        def parts(saved: dict[str, Tensor]) -> dict[str, Tensor]:
            known = sorted(saved.keys() & self._params.keys())
            return self._at_home({name: local(conform(saved[name], self._params[name])) for name in known})

        self._steps = shared.get("steps", 0)
        done = shared.get("warmup_done", self._settings.warmup) if shared else 0
        self._warmup = max(self._settings.warmup - done, 0)
        anchors, momenta = parts(shared.get("anchors", {})), parts(shared.get("momenta", {}))
        residuals = self._at_home(own["residuals"] if own and WIRES[self._settings.wire].feeds_error_back else {})
        self._outer = self._outer.with_state(anchors, momenta, residuals)
        self._reached = anchors.keys() - (own or {}).get("unreached", ())
        if own is None:
            return "Every replica starts from replica 0's weights and optimizer state, and error-feedback residuals were reset. The round's starting point and the outer momentum were kept."
        return None
