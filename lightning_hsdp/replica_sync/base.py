"""The interface behind every ``replica_sync`` mode."""

from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


class ReplicaSync:
    """Called in the same order on every rank. Gradients arrive averaged over the shard group only.

    A mode overrides the hooks that it needs.
    """

    # The name under which checkpoints hold this mode's state. Released checkpoints fix it.
    saved_as: str
    # Whether weights differ between replicas from one step to the next.
    replicas_train_alone = False
    # What 16-mixed has multiplied the running backward's gradients by.
    loss_scale: Tensor | None = None

    @property
    def between_rounds(self) -> bool:
        """Whether they differ right now."""
        return False

    def start(self, params: list[nn.Parameter], ready: Any) -> None:
        """These gradients are final. On an accelerator they may be read after the event ``ready``, if there is one."""

    def wait_for(self, params: list[nn.Parameter]) -> None:
        """These gradients are about to be added to."""

    def finish(self) -> None:
        """Backward has ended, and the gradients are about to be used."""

    def before_step(self, optimizer: Optimizer) -> None:
        pass

    def after_step(self) -> None:
        pass

    def on_train_end(self) -> None:
        """Leave the replicas in agreement."""

    def shared_state(self) -> dict[str, Any]:
        """State that all replicas have alike. It is restored on any mesh."""
        return {}

    def own_state(self) -> dict[str, Any]:
        """State of this rank alone. It is restored on the same mesh only."""
        return {}

    def load_state(self, shared: dict[str, Any], own: dict[str, Any] | None) -> str | None:
        """``own`` is None on another mesh, and ``shared`` empty to start afresh. Returns what was reset, if anything."""
        return None
