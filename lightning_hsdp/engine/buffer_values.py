"""Noticing that a buffer has other values although nothing has counted an edit, as under ``F.batch_norm``."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.tensors import own_data
from lightning_hsdp.mesh.flat import as_bytes, checksum

# In bytes. Of a larger buffer, only a checksum is kept.
_LARGE = 2**16


def _summary(buffer: Tensor) -> Tensor:
    return as_bytes(checksum(buffer) if buffer.nbytes > _LARGE else buffer)


class BufferValues:
    """Keeps the earlier values of some modules' buffers, and compares them on the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # For each module: its buffers, and their summary.
        self._kept: dict[nn.Module, tuple[list[Tensor], Tensor]] = {}
        # On the host, whether any has changed, and the event after which that can be read.
        self._answer: tuple[Tensor, torch.Event] | None = None

    def keep(self, module: nn.Module, buffers: Iterable[Tensor]) -> None:
        self.drop(module)
        plain = [buffer for buffer in buffers if type(buffer) is Tensor and buffer.layout == torch.strided]
        if aliases := [own_data(buffer) for buffer in plain if buffer.device == self._device]:
            self._kept[module] = aliases, torch.cat(list(map(_summary, aliases)))

    def drop(self, module: nn.Module) -> None:
        self._kept.pop(module, None)

    def compare(self) -> None:
        """Between a forward and its backward. The device then has that backward to run while the host waits for this."""
        if self._kept and self._device.type != "cpu":
            flag = torch.empty((), dtype=torch.bool, device="cpu").pin_memory()
            flag.copy_(self._any_differs(), non_blocking=True)
            event = torch.get_device_module(self._device).Event()
            event.record()
            self._answer = flag, event

    def changed(self) -> list[nn.Module]:
        """The modules whose buffers have other values. On an accelerator, it knows of those that `compare` has seen."""
        answer = self._answer
        self._answer = None
        if answer is not None and not answer[1].query():
            answer[1].synchronize()
        has_changed = self._any_differs() if self._kept and self._device.type == "cpu" else answer and answer[0]
        if not has_changed:
            return []
        return [
            module
            for module, (buffers, then) in self._kept.items()
            if not torch.cat(list(map(_summary, buffers))).equal(then)
        ]

    def _any_differs(self) -> Tensor:
        now = torch.cat([_summary(buffer) for buffers, _ in self._kept.values() for buffer in buffers])
        return now.ne(torch.cat([then for _, then in self._kept.values()])).any()
