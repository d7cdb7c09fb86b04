"""DiLoCo without a delay: replicas train independently, and end each round with an outer step on their mean change."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.tensors import own_grad
from lightning_hsdp.mesh.placement import conform, with_part
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.exact import average_gradients, average_what_differs
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.outer import OuterOptimizer
from lightning_hsdp.replica_sync.wire import WIRES


class Rounds(ReplicaSync):
    """What a model keeps for `DiLoCo` without a delay: each round is applied in the step that ends it."""

    saved_as = "Rounds"

    def __init__(self, link: Link, params: Mapping[str, Tensor], settings: DiLoCo) -> None:
        super().__init__(link, params)
        self._settings = settings
        self._outer = self._build_outer()
        # The optimizer steps that this round has had.
        self._steps = 0
        # The optimizer steps that are left of the warm-up.
        self._warmup = self._settings.warmup
        # The parameters that have had a gradient in this round, on this replica.
        self._reached: set[str] = set()

    def _build_outer(self) -> OuterOptimizer:
        topology = self._link.topology
        return OuterOptimizer(self._params, self._settings.wire, topology.same_shard.group, topology.device)

    def _state_device(self, name: str) -> torch.device:
        """Where the outer optimizer's state for a parameter lies."""
        return local(self._params[name]).device

    @property
    def in_round(self) -> bool:
        return self._steps > 0 or bool(self._outer.anchors)

    @property
    def is_due(self) -> bool:
        return self._steps >= self._settings.every

    def _trained_by(self, optimizer: Optimizer) -> list[str]:
        """The names of the parameters that this optimizer's step trains as a part of a round."""
        if self.is_warming_up:
            return []
        params = [param for group in optimizer.param_groups for param in group["params"]]
        return [self._names[id(param)] for param in params if id(param) in self._names and param.requires_grad]

    @property
    def is_warming_up(self) -> bool:
        return self._warmup > 0

    def after_backward(self) -> None:
        if self.is_warming_up:
            average_gradients(list(self._params.values()), self._link)
        self._note_gradients()

    def _note_gradients(self) -> None:
        if self.is_warming_up:
            return
        others = self._params.keys() - self._reached
        self._reached.update(name for name in others if own_grad(self._params[name]) is not None)

    def before_step(self, optimizer: Optimizer) -> None:
        self._link.is_warm_up_step = self.is_warming_up
        self._note_gradients()
        for name in self._trained_by(optimizer):
            if name not in self._outer.anchors:
                part = local(self._params[name]).detach()
                wide = torch.promote_types(part.dtype, torch.float32)
                self._outer.anchors[name] = part.to(self._state_device(name), wide, copy=True)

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
        """Ends the round with a plain mean, which leaves alone whatever the user's hooks have written on all ranks."""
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
        self._average_what_differs()  # The user's code may have updated other weights, such as a teacher's.

    def shared_state(self) -> dict[str, Any]:
        def laid_out(parts: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: with_part(self._params[name], part) for name, part in parts.items()}

        state: dict[str, Any] = {"steps": self._steps}
        if self.is_warming_up:
            state["warmup_done"] = self._settings.warmup - self._warmup
        state["anchors"] = laid_out(self._outer.anchors)
        state["momenta"] = laid_out(self._outer.momenta)
        return state

    def own_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"residuals": self._outer.averager.residuals}
        unreached = sorted(self._outer.anchors.keys() - self._reached)
        if unreached:
            state["unreached"] = unreached
        return state

    def _copied_to_state_device(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: part.to(self._state_device(name), copy=True) for name, part in parts.items() if name in self._params
        }

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        def parts(saved: dict[str, Tensor]) -> dict[str, Tensor]:
            known = sorted(saved.keys() & self._params.keys())
            return self._copied_to_state_device(
                {name: local(conform(saved[name], self._params[name])) for name in known}
            )

        self._steps = shared.get("steps", 0)
        done = shared.get("warmup_done", self._settings.warmup) if shared else 0
        self._warmup = max(self._settings.warmup - done, 0)
        anchors = parts(shared.get("anchors", {}))
        momenta = parts(shared.get("momenta", {}))
        residuals = {}
        if own and WIRES[self._settings.wire].feeds_error_back:
            residuals = self._copied_to_state_device(own["residuals"])
        self._outer = self._outer.with_state(anchors, momenta, residuals)
        self._reached = anchors.keys() - (own or {}).get("unreached", ())
        if own is None:
            return "Every replica starts from replica 0's weights and optimizer state, and error-feedback residuals were reset. The round's starting point and the outer momentum were kept."
        return None
