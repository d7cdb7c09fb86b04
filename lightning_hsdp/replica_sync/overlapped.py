"""Averaging each unit's gradients over the replicas while backward goes on."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.mesh.placement import is_copied
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.wire import WIRES, Averager


class Overlapped(ReplicaSync):
    """The "fp32", "bf16", "int8" and "int4" modes."""

    saved_as = "Overlapped"

    def __init__(self, link: Link, params: dict[str, Any]) -> None:
        super().__init__(link, params)
        topology, self._scale = link.topology, None
        self._averager = Averager(WIRES[link.mode], topology.same_shard.group, topology.device, non_blocking=True)
        self._copied = {name for name, p in params.items() if is_copied(p) and WIRES[link.mode].feeds_error_back}
        # Gradients and the scale belong to other streams' pools, so they are held until those wait for ours.
        # Temporaries are made and freed on our stream alone, which needs no such care.
        self._in_flight: dict[str, tuple[Tensor, Tensor | None]] = {}

    def before_backward(self, loss_scale: Callable[[], Any]) -> None:
        self._scale = loss_scale()

    def start(self, params: list[nn.Parameter], ready: Any) -> None:
        grads = {self._names[id(param)]: local(param.grad) for param in params if param.grad is not None}
        scale = self._scale
        self._in_flight.update({name: (grad, scale) for name, grad in grads.items()})
        # Copies in a tensor group must be rounded alike, so they share no block with slices.
        copies = {name: grads.pop(name) for name in list(grads) if name in self._copied}
        self._link.executor.run(lambda: [self._averager.average(each, scale) for each in (grads, copies)], ready)

    def wait_for(self, params: list[nn.Parameter]) -> None:
        if any(self._names[id(param)] in self._in_flight for param in params):
            self.finish()

    def finish(self) -> None:
        self._link.executor.join()
        self._in_flight.clear()

    def own_state(self) -> dict[str, Any]:
        return {"residuals": self._averager.residuals}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        self._averager.load(own["residuals"] if own else {}, self._params)
        return "Error-feedback residuals, if the encoding has any, were reset to zero." if own is None else None
