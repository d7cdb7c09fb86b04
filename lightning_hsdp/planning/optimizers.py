"""What a run's optimizer holds beside the weights."""

from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import Optimizer

from lightning_hsdp._torch.tensors import tree_leaves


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


def find_optimizer(model: Any, config: dict[str, Any]) -> str | None:
    """A key of `OPTIMIZERS`, or None for an optimizer that is not among them or cannot be seen."""
    if config:
        return _kind(config.get("class_path", "").rpartition(".")[2], config.get("init_args") or {})
    with suppress(Exception):  # It may be missing, or need a Trainer.
        found = [leaf for leaf in tree_leaves(model.configure_optimizers()) if isinstance(leaf, Optimizer)]
        return _kind(type(found[0]).__name__, found[0].defaults)
    return None
