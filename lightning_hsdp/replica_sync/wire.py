"""Wire formats for the slow link, and averaging a flat tensor over the replicas with one of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.mesh.flat import flattened

# One float32 scale for this many int8 values adds 1.6% to the bytes.
BLOCK = 256
# One bfloat16 scale for this many int4 values adds 6.3%.
SMALL_BLOCK = 64


class Wire:
    """The format that sends values as they are. A compressed one subclasses `EncodedWire`."""

    # What users write as `replica_sync` or as DiLoCo's `wire`.
    name = "fp32"
    # With the scales. `lightning-hsdp plan` estimates traffic from this.
    bytes_per_value = 4.0
    # The largest rounding error that two replicas carry over into their next exchange, as a share of the new values'
    # norm. It is about ten times what the encoding usually rounds away. 0 turns error feedback off.
    carries = 0.0

    @property
    def feeds_error_back(self) -> bool:
        return self.carries > 0

    def average(self, flat: Tensor, group: dist.ProcessGroup, error: Tensor | None) -> None:
        """Average in place, to the same bits on every replica. ``error`` receives what was rounded away."""
        dist.all_reduce(flat.div_(group.size()), group=group)


class EncodedWire(Wire, ABC):
    """A compressed format. The replicas exchange encoded bytes, and sum the decoded values in float32."""

    @abstractmethod
    def encode(self, rows: Tensor) -> Tensor:
        """Rows of float32 whose length is a multiple of `BLOCK`, as rows of bytes."""

    @abstractmethod
    def decode(self, payload: Tensor) -> Tensor:
        """Rows of bytes from `encode`, as rows of float32."""

    def average(self, flat: Tensor, group: dist.ProcessGroup, error: Tensor | None) -> None:
        replicas = group.size()
        length = flat.numel()
        # Two replicas can swap everything at once for the same bytes, which saves a round trip and a rounding.
        chunks = replicas if replicas > 2 else 1
        rows = torch.nn.functional.pad(flat.float(), (0, -length % (chunks * BLOCK))).view(chunks, -1)
        payload = self.encode(rows)
        if chunks == 1:
            received = _all_gather(payload, group)
        else:
            received = torch.empty_like(payload)
            dist.all_to_all_single(received, payload, group=group)
        decoded = self.decode(received)
        mean = decoded[:1] + decoded[1:2]
        for row in decoded[2:]:
            mean += row
        mean /= replicas
        if error is not None:
            rows -= decoded[group.rank()] if chunks == 1 else self.decode(payload)
        if chunks > 1:
            exact = mean
            mean = self.decode(_all_gather(self.encode(exact), group))
            if error is not None:  # Only this replica knows its chunk's second error, so it carries all of it.
                rows[group.rank()].add_(exact[0] - mean[group.rank()], alpha=replicas)
        if error is not None:
            error.copy_(rows.view(-1)[:length])
        flat.copy_(mean.view(-1)[:length])


def _all_gather(row: Tensor, group: dist.ProcessGroup) -> Tensor:
    rows = row.new_empty(group.size(), row.numel())
    dist.all_gather(list(rows), row.view(-1), group=group)
    return rows


class BFloat16(EncodedWire):
    name = "bf16"
    bytes_per_value = 2.0

    def encode(self, rows: Tensor) -> Tensor:
        return rows.bfloat16().view(torch.uint8)

    def decode(self, payload: Tensor) -> Tensor:
        return payload.view(torch.bfloat16).float()


def _scales(blocks: Tensor, levels: int) -> Tensor:
    """An infinity or NaN makes its scale, and so its block, non-finite."""
    largest = torch.maximum(blocks.amax(-1, keepdim=True), -blocks.amin(-1, keepdim=True))
    return (largest / levels).clamp_(min=torch.finfo(torch.float32).tiny)


class Int8(EncodedWire):
    """A row's values, then its scales."""

    name = "int8"
    bytes_per_value = 1 + 4 / BLOCK
    carries = 0.1

    def encode(self, rows: Tensor) -> Tensor:
        blocks = rows.view(len(rows), -1, BLOCK)
        scales = _scales(blocks, 127)
        values = (blocks / scales).round_().to(torch.int8)
        return torch.cat([values.flatten(1).view(torch.uint8), scales.flatten(1).view(torch.uint8)], dim=1)

    def decode(self, payload: Tensor) -> Tensor:
        length = payload.shape[1] // (BLOCK + 4) * BLOCK
        values = payload[:, :length].view(torch.int8).float().view(len(payload), -1, BLOCK)
        return values.mul_(payload[:, length:].view(torch.float32).unsqueeze(-1)).flatten(1)


class Int4(EncodedWire):
    """A row's values from -7 to 7, then its scales. A byte is 16 times a value plus the one half a block after it."""

    name = "int4"
    bytes_per_value = 0.5 + 2 / SMALL_BLOCK
    carries = 1.0

    def encode(self, rows: Tensor) -> Tensor:
        blocks = rows.view(len(rows), -1, SMALL_BLOCK)
        scales = _scales(blocks, 7).bfloat16()
        high, low = (blocks / scales.float()).round_().chunk(2, dim=-1)
        pairs = low.add(high, alpha=16).to(torch.int8)
        return torch.cat([pairs.flatten(1).view(torch.uint8), scales.flatten(1).view(torch.uint8)], dim=1)

    def decode(self, payload: Tensor) -> Tensor:
        half = SMALL_BLOCK // 2
        length = payload.shape[1] // (half + 2) * half
        pairs = payload[:, :length].view(torch.int8).float().view(len(payload), -1, half)
        high = (pairs / 16).round_()
        values = torch.cat([high, pairs.sub_(high, alpha=16)], dim=-1)
        return values.mul_(payload[:, length:].view(torch.bfloat16).float().unsqueeze(-1)).flatten(1)


_FORMATS = Wire(), BFloat16(), Int8(), Int4()
WIRES = {wire.name: wire for wire in _FORMATS}
assert len(WIRES) == len(_FORMATS), "Each wire format needs a name of its own."


def wire_name(argument: str, value: object, also: str = "") -> str:
    name = str(value).strip().lower()
    if name not in WIRES:
        raise ValueError(f"`{argument}` must be one of {', '.join(map(repr, WIRES))}{also}, but is {value!r}.")
    return name


class Averager:
    """Averages named tensors over the replicas, and keeps the error feedback of each."""

    def __init__(self, wire: Wire, group: dist.ProcessGroup, device: torch.device, non_blocking: bool = False) -> None:
        """``non_blocking`` leaves it to the caller to wait for the device before it reads offloaded tensors."""
        self._wire = wire
        self._group = group
        self._device = device
        self._non_blocking = non_blocking and device.type != "cpu"
        self.residuals: dict[str, Tensor] = {}
        # An encoding may use a collective that needs connections of its own, and set-up is the time to make them.
        wire.average(torch.zeros(1, dtype=torch.float32, device=device), group, None)

    @torch.no_grad()
    def average(self, tensors: dict[str, Tensor], scale: Tensor | None = None) -> None:
        """Residuals are kept without the loss ``scale``, which changes from step to step."""
        parts = {name: local(tensor) for name, tensor in tensors.items() if local(tensor).numel()}
        if not parts:
            return
        with flattened(list(parts.values()), self._device, self._non_blocking) as flat:
            wide = flat.to(torch.promote_types(flat.dtype, torch.float32))
            if self._wire.feeds_error_back:
                self._average_with_feedback(wide, parts, scale)
            else:
                self._wire.average(wide, self._group, None)
            flat.copy_(wide)

    def _average_with_feedback(self, flat: Tensor, parts: dict[str, Tensor], scale: Tensor | None) -> None:
        for name, part in parts.items():
            if name not in self.residuals:
                self.residuals[name] = self._pinned_if_needed(torch.zeros_like(part, dtype=torch.float32))
        with flattened([self.residuals[name] for name in parts], self._device, self._non_blocking) as error:
            if scale is not None:
                error *= scale
            # Much more than rounding usually leaves is the rest of a spike, which the user may have skipped or clipped,
            # and which would swamp this step. A replica carries its chunk's error for all others.
            limit = flat.norm() * (self._wire.carries * (self._group.size() / 2) ** 0.5)
            flat.addcmul_(error, error.norm() <= limit)
            self._wire.average(flat, self._group, error)
            if scale is not None:
                error /= scale
            # An overflow skips one step. Left in here, it would return in every later one.
            error.nan_to_num_(0.0, 0.0, 0.0)

    def _pinned_if_needed(self, residual: Tensor) -> Tensor:
        return residual.pin_memory() if self._non_blocking and residual.is_cpu else residual

    def load(self, residuals: dict[str, Tensor], params: Mapping[str, Tensor]) -> None:
        self.residuals = {
            name: self._pinned_if_needed(residual.to(local(params[name]).device, copy=True))
            for name, residual in residuals.items()
            if name in params
        }
