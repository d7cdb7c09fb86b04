"""Reducing the model's head as soon as its gradient is ready, and not with the rest of the root.

The root holds what comes before the first unit and what comes after the last. FSDP2 reduces it when backward ends, with
nothing left to overlap. So when backward leaves its first unit, the ranks agree on which of the root's gradients are
complete on all of them, and reduce those at once. The weights stay in the root, where a loss can read them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning_hsdp._torch.fsdp2 import ShardedParameter, Unit
from lightning_hsdp.mesh.host import HostGroup

# A smaller share of the root, such as the last norm beside a tied embedding, is not worth collectives of its own.
_LEAST_SHARE = 0.1


class Head:
    """Finds the root's parameters that come after the last unit."""

    def __init__(self, root: Unit, peers: HostGroup) -> None:
        self._root, self._peers = root, peers
        # What the running backward has reduced early.
        self.params: list[ShardedParameter] = []
        # Until the ranks have agreed: the root's trainable parameters, and whether each one's gradient has arrived.
        self._arrived: dict[ShardedParameter, bool] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Around a backward that may reduce the head early."""
        arrived = self._arrived = {param: False for param in self._root.params if param.shard.requires_grad}

        def note(param: ShardedParameter) -> Callable[..., None]:
            return lambda _: arrived.update({param: True})

        hooks = [
            param.gathered.register_post_accumulate_grad_hook(note(param))
            for param in arrived
            if param.gathered is not None and param.gathered.requires_grad
        ]
        try:
            yield
        finally:
            self.params, self._arrived = [], {}
            for hook in hooks:
                hook.remove()

    def choose(self, early: bool) -> list[ShardedParameter]:
        """The parameters to reduce now. Only the first call in a backward may give any, the same on every rank.

        It is not ``early`` on a rank whose backward has entered no unit, which the others must hear too.
        """
        arrived, self._arrived = self._arrived, {}
        if not arrived:
            return []
        missing = self._peers.anywhere([not (here and early) for here in arrived.values()])
        ready = [param for param, anywhere in zip(arrived, missing, strict=True) if not anywhere]
        if sum(param.shard.numel() for param in ready) >= _LEAST_SHARE * sum(param.shard.numel() for param in arrived):
            self.params = ready
        return self.params
