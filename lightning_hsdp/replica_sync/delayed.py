"""DiLoCo with a delay: a round is exchanged while training goes on.

With ``every=50`` and ``delay=5``, a rank copies its weights to the host after step 50. A thread there averages their
change, and takes the outer step from the old anchor to the next. After step 55, the rank's weights become that anchor
plus what its replica has learnt since step 50. That progress is part of the change that it sends after step 100.

A weight that no optimizer trains, such as a teacher's, goes along as a checksum. Once that has differed between the
replicas, the next round takes the weight itself, and brings back its plain mean.

The thread works on copies. So a checkpoint need not wait for it, and holds what it takes to send the round again.
"""

import math
import time
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.replica_sync.diloco import DiLoCo
from lightning_hsdp.replica_sync.exact import can_average, checksums
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.replica_sync.outer import HostOuterOptimizer
from lightning_hsdp.replica_sync.rounds import Rounds
from lightning_hsdp.support.messages import listed

_HOST = torch.device("cpu")
# Seconds between checks for a reason why a round will never arrive.
_POLL_EVERY = 0.25


class _Arrival(NamedTuple):
    """The result of a round's exchange."""

    outer: HostOuterOptimizer
    # The parameters whose anchors differed between the replicas.
    averaged: list[str]
    # Of the untrained weights: those that differ, and the means of those that were sent.
    differing: list[str]
    means: dict[str, Tensor]
    time: float


class _SentRound(NamedTuple):
    """Host copies of what this rank contributes to a round."""

    trained: dict[str, Tensor]
    untrained: dict[str, Tensor]
    # For each parameter in the order of their names. It is 0 for one that has been trained.
    checksums: Tensor
    reached: set[str]


@dataclass(frozen=True)
class _RoundInFlight:
    sent: _SentRound
    arrival: Future[_Arrival]
    # None if the round was sent again after a resume.
    started: float | None


def _exchange(before: HostOuterOptimizer, sent: _SentRound, settings: DiLoCo) -> _Arrival:
    """Runs on the executor's thread, and leaves ``before`` as it is for checkpoints."""

    def copies(parts: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: part.clone() if name in sent.trained else part for name, part in parts.items()}

    anchors = {name: before.anchors[name].clone() for name in sent.trained}
    outer = before.with_state(anchors, copies(before.momenta), copies(before.averager.residuals))
    averaged = outer.agree_on_anchors()
    outer.step(sent.trained, sent.reached, settings.outer_lr, settings.outer_momentum)
    differing, means = outer.average_others(sent.checksums, sent.untrained)
    return _Arrival(outer, averaged, differing, means, time.perf_counter())


class DelayedRounds(Rounds):
    """What a model keeps for `DiLoCo` with a delay. All of it lies on the host."""

    _outer: HostOuterOptimizer

    def __init__(self, link: Link, params: Mapping[str, Tensor], settings: DiLoCo) -> None:
        super().__init__(link, params, settings)
        self._flight: _RoundInFlight | None = None
        # The parameters that have trained since the last round was sent.
        self._trained: set[str] = set()
        # The others that differed between the replicas when the last round to arrive was sent.
        self._differing: list[str] = []
        self._has_warned = False

    def _build_outer(self) -> HostOuterOptimizer:
        executor = self._link.round_executor
        return executor.run(
            partial(HostOuterOptimizer, self._params, self._settings.wire, executor.group, _HOST)
        ).result()

    def _state_device(self, name: str) -> torch.device:
        return _HOST

    @property
    def is_due(self) -> bool:
        return self._steps >= (self._settings.delay if self._flight else self._settings.every)

    def before_step(self, optimizer: Optimizer) -> None:
        super().before_step(optimizer)
        self._trained.update(self._trained_by(optimizer))

    def advance(self) -> None:
        if self._steps >= self._settings.delay:
            self.apply_round()
        super().advance()
        if self.is_last_batch:
            self.apply_round()

    def finish_round(self) -> bool:
        """The change that a round in flight carries is still in the weights, and so is in their mean."""
        if self._flight is not None:
            self._wait_for(self._flight)
        self._flight = None
        self._trained = set()
        self._differing = []
        self.is_last_batch = False
        return super().finish_round()

    def _end_round(self) -> None:
        parts = {name: local(self._params[name]) for name in sorted(self._params)}
        is_other = torch.tensor([name not in self._trained for name in parts], device=_HOST)
        sums = torch.zeros(len(parts), dtype=torch.long, device=_HOST)
        others = [part for name, part in parts.items() if name not in self._trained]
        if others:
            sums[is_other] = checksums(others, self._link.topology.device).cpu()
        untrained = [name for name in self._differing if name not in self._trained and can_average(parts[name])]
        sent = _SentRound(self._download(sorted(self._trained)), self._download(untrained), sums, self._reached)
        self._steps = 0
        self._reached = set()
        self._trained = set()
        self._send(sent, time.perf_counter())

    def _download(self, names: list[str]) -> dict[str, Tensor]:
        device = self._link.topology.device
        copies = {}
        for name in names:
            part = local(self._params[name]).detach()
            copies[name] = torch.empty(part.shape, dtype=part.dtype, device=_HOST, pin_memory=not part.is_cpu)
            copies[name].copy_(part, non_blocking=True)
        if names and device.type != "cpu":
            torch.get_device_module(device).current_stream(device).synchronize()
        return copies

    def _send(self, sent: _SentRound, started: float | None) -> None:
        arrival = self._link.round_executor.run(partial(_exchange, self._outer, sent, self._settings))
        self._flight = _RoundInFlight(sent, arrival, started)

    def _wait_for(self, flight: _RoundInFlight) -> _Arrival:
        while wait([flight.arrival], _POLL_EVERY).not_done:
            self.check_others()
        return flight.arrival.result()

    @torch.no_grad()
    def apply_round(self) -> None:
        flight = self._flight
        if flight is None:
            return
        due = time.perf_counter()
        outer, averaged, differing, means, arrived = self._wait_for(flight)
        self._differing = differing
        for name, sent in (flight.sent.trained | flight.sent.untrained).items():
            part = local(self._params[name])
            anchor = means[name] if name in means else outer.anchors[name]
            # In this order, weights that have not moved since they were sent become the very same on all replicas.
            progress = part.to(anchor.dtype).sub_(sent.to(part.device, non_blocking=True))
            part.copy_(progress.add_(anchor.to(part.device)))
        outer.anchors = {name: outer.anchors.get(name, self._outer.anchors[name]) for name in sorted(self._trained)}
        self._outer = outer
        self._flight = None
        if flight.started is not None and self._steps:
            self.delay_needed = math.ceil(self._steps * (arrived - flight.started) / (due - flight.started))
        if averaged and not self._has_warned and self._link.topology.same_shard.rank == 0:
            self._has_warned = True
            warnings.warn(
                f"The replicas began a round with different values of {listed([f'`{name}`' for name in averaged], 3)}, so those were averaged in float32."
                " To spare that traffic, make the same edits on every rank before a parameter's first step.",
                stacklevel=1,
            )

    def shared_state(self) -> dict[str, Any]:
        return {**super().shared_state(), "trained": sorted(self._trained), "differing": self._differing}

    def own_state(self) -> dict[str, Any]:
        if self._flight is None:
            return super().own_state()
        trained, untrained, sums, reached = self._flight.sent
        sent: dict[str, Any] = {"sent": trained, "untrained": untrained, "checksums": sums}
        if unreached := sorted(trained.keys() - reached):
            sent["sent_unreached"] = unreached
        return super().own_state() | sent

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        """Where the round in flight cannot be sent again, its change is still in the weights, and joins the next."""
        reset = super().load_state(shared, own)
        self._flight = None
        self.delay_needed = None
        self._trained = set(self._outer.anchors)
        self._differing = [name for name in shared.get("differing", ()) if name in self._params]
        if own and "sent" in own:
            self._trained &= set(shared["trained"])
            sums = torch.zeros(len(self._params), dtype=torch.long, device=_HOST)
            if len(own.get("checksums", ())) == len(sums):
                sums = own["checksums"].clone()
            trained = self._copied_to_state_device(own["sent"])
            untrained = self._copied_to_state_device(own.get("untrained", {}))
            self._send(_SentRound(trained, untrained, sums, trained.keys() - own.get("sent_unreached", ())), None)
        return reset
