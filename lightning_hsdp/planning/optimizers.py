"""What a run's optimizer holds beside the weights."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_hsdp._compat import tree_leaves
from lightning_hsdp.planning.sources import Source


class Copies(NamedTuple):
    """Of a rank's trainable shards: those that are kept, and those that torch's default for GPUs makes in a step."""

    state: int
    temporary: int


OPTIMIZERS = {"adam": Copies(2, 1), "fused-adam": Copies(2, 0), "momentum": Copies(1, 0), "sgd": Copies(0, 0)}


def _kind(name: str, settings: dict[str, Any]) -> str | None:
    if name in ("Adam", "AdamW"):
        return "fused-adam" if settings.get("fused") else "adam"
    if name == "SGD":
        return "momentum" if settings.get("momentum") else "sgd"
    return None


def find_optimizer(source: Source) -> str | None:
    """A key of `OPTIMIZERS`, or None for an optimizer that is not among them or cannot be seen."""
    if source.optimizer:
        return _kind(source.optimizer.get("class_path", "").rpartition(".")[2], source.optimizer.get("init_args") or {})
    with suppress(Exception):  # It may be missing, or need a Trainer.
        found = [leaf for leaf in tree_leaves(source.model.configure_optimizers()) if isinstance(leaf, Optimizer)]  # type: ignore[operator]
        return _kind(type(found[0]).__name__, found[0].defaults)
    return None
