"""Averaging each unit's gradients over the replicas while backward goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hsdp._compat import local
from lightning_hsdp.mesh import Topology
from lightning_hsdp.replica_sync.base import ReplicaSync
from lightning_hsdp.replica_sync.wire import Averager, Wire


class _Thread:
    """Gloo's collectives block their caller, so they run on a thread of their own, in order."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, "hsdp-replica-sync")
        self._running: list[Future[None]] = []

    def run(self, work: Callable[[], None], ready: Any) -> None:
        self._running.append(self._pool.submit(work))

    def join(self) -> None:
        running, self._running = self._running, []
        for future in running:
            future.result()


class _Stream:
    """NCCL's collectives block only the current stream. Launching them from one thread keeps the ranks' order equal."""

    def __init__(self, device: torch.device) -> None:
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream(device)

    def run(self, work: Callable[[], None], ready: Any) -> None:
        self._stream.wait_stream(self._module.current_stream())
        if ready is not None:
            self._stream.wait_event(ready)
        with self._module.stream(self._stream):
            work()

    def join(self) -> None:
        self._module.current_stream().wait_stream(self._stream)


class Overlapped(ReplicaSync):
    saved_as = "Overlapped"

    def __init__(self, wire: Wire, topology: Topology, params: dict[str, Any]) -> None:
        self._averager = Averager(wire, topology.replicate_group, topology.device, non_blocking=True)
        self._params = params
        self._names = {id(param): name for name, param in params.items()}
        self._lane = _Thread() if topology.device.type == "cpu" else _Stream(topology.device)
        # Gradients and the scale belong to other streams' pools, so they are held until those wait for ours.
        # Temporaries are made and freed on our stream alone, which needs no such care.
        self._in_flight: dict[str, tuple[Tensor, Tensor | None]] = {}

    def start(self, params: list[nn.Parameter], ready: Any) -> None:
        grads = {self._names[id(param)]: local(param.grad) for param in params if param.grad is not None}
        scale = self.loss_scale
        self._in_flight.update({name: (grad, scale) for name, grad in grads.items()})
        self._lane.run(lambda: self._averager.average(grads, scale), ready)

    def wait_for(self, params: list[nn.Parameter]) -> None:
        if any(self._names[id(param)] in self._in_flight for param in params):
            self.finish()

    def finish(self) -> None:
        self._lane.join()
        self._in_flight.clear()

    def own_state(self) -> dict[str, Any]:
        return {"residuals": self._averager.residuals}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        self._averager.load(own["residuals"] if own else {}, self._params)
        return "Error-feedback residuals, if the encoding has any, were reset to zero." if own is None else None
