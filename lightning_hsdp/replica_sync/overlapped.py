"""Averaging each unit's gradients over the replicas while backward goes on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.mesh.placement import is_copied
from lightning_hsdp.replica_sync.all_reduce import ReplicaSync
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.wire import Averager, Wire


class Overlapped(ReplicaSync):
    """The mode that the name of a wire format selects, such as ``replica_sync="int8"``."""

    saved_as = "Overlapped"

    def __init__(self, link: Link, params: Mapping[str, Tensor], wire: Wire) -> None:
        super().__init__(link, params)
        topology = link.topology
        self._wire = wire
        self._scale: Tensor | None = None
        self._averager = Averager(wire, topology.same_shard.group, topology.device, non_blocking=True)
        self._copied = {name for name, p in params.items() if is_copied(p) and wire.feeds_error_back}
        # Gradients and the scale belong to other streams' pools, so they are kept alive until those wait for ours.
        # Temporaries are made and freed on our stream alone, which needs no such care.
        self._in_flight: dict[str, tuple[Tensor, Tensor | None]] = {}

    def before_backward(self, loss_scale: Callable[[], Tensor | None]) -> None:
        self._scale = loss_scale()

    def start(self, params: Sequence[Tensor], ready: torch.Event | None) -> None:
        grads = {self._names[id(param)]: local(param.grad) for param in params if param.grad is not None}
        scale = self._scale
        self._in_flight.update({name: (grad, scale) for name, grad in grads.items()})
        # Copies in a tensor group must be rounded alike, so they share no block with slices.
        copies = {name: grads.pop(name) for name in list(grads) if name in self._copied}

        def exchange() -> None:
            self._averager.average(grads, scale)
            self._averager.average(copies, scale)

        self._link.executor.run(exchange, ready)

    def wait_for(self, params: Sequence[Tensor]) -> None:
        if any(self._names[id(param)] in self._in_flight for param in params):
            self.finish()

    def finish(self) -> None:
        self._link.executor.join()
        self._in_flight.clear()

    def own_state(self) -> dict[str, Any]:
        return {"residuals": self._averager.residuals}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        self._averager.load(own["residuals"] if own and self._wire.feeds_error_back else {}, self._params)
        if own is None:
            return "Error-feedback residuals, if the encoding has any, were reset to zero."
        return None
