"""Reducing the model's output layer as soon as its gradient is ready, and not with the rest of the root.

The root holds what comes before the first unit and what comes after the last. FSDP2 reduces it when backward ends, with
nothing left to overlap. So the gradients that are complete on all ranks when backward enters its first unit are reduced
right then, beside that unit's compute. The weights stay in the root, where a loss can read them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from lightning_hsdp._torch.fsdp2.parameter import HSDPParam
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.engine.backward.streams import current_stream, joined
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.support.patches import temporarily

# A smaller share of the root, such as the last norm beside a tied embedding, is not worth collectives of its own.
_LEAST_SHARE = 0.1


class EarlyReduction:
    """Reduces the root's parameters that come after the last unit."""

    def __init__(self, root: Unit, device: torch.device) -> None:
        self._root = root
        self._device = device
        # What the running backward reduces early, and whether it is doing that right now.
        self.params: list[HSDPParam] = []
        self.is_reducing = False
        # Those on which autograd has written their gradients.
        self._streams: set[torch.Stream | None] = set()

    @contextmanager
    def expecting(self, ready: list[ParameterRecord]) -> Iterator[None]:
        """Around a backward. ``ready`` is the same on all ranks, and may have parameters of other models too."""
        own = [each.fsdp_param for each in ready if each.unit is self._root and each.shard.requires_grad]
        total = sum(param.shard.numel() for param in self._root.params if param.shard.requires_grad) if own else 0
        if sum(param.shard.numel() for param in own) < _LEAST_SHARE * total:
            own = []
        with temporarily(self, "params", own), temporarily(self, "_streams", set()), ExitStack() as hooks:
            for param in own:
                hooks.enter_context(torch.Tensor.register_post_accumulate_grad_hook(param.gathered, self._note_stream))  # type: ignore[arg-type]
            yield

    def _note_stream(self, _: object) -> None:
        self._streams.add(current_stream(self._device))

    def reduce(self) -> None:
        if self.params:
            with temporarily(self, "is_reducing", True), joined(self._device, self._streams):
                self._root.reduce_early()
