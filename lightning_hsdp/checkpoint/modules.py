"""Making a plain LightningModule from a checkpoint."""

import os
from typing import Any, TypeVar

from lightning.pytorch import LightningModule

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint.reading import checked, opened, verify
from lightning_hsdp.ranks import Ranks

ModuleT = TypeVar("ModuleT", bound=LightningModule)


def load_from_checkpoint(
    cls: type[ModuleT],
    path: str | os.PathLike[str],
    strict: bool | None = None,
    weights_only: bool | None = None,
    **hyperparameters: Any,
) -> ModuleT:
    """Like ``cls.load_from_checkpoint(path)``, which cannot read a sharded checkpoint."""
    with opened(path, weights_only, Ranks()) as stored:
        verify(stored, Ranks())
        checkpoint = checked(stored.load(None, 0, optimizers=False), stored.location)
    return _compat.instantiate_from_checkpoint(cls, checkpoint, strict=strict, **hyperparameters)  # type: ignore[return-value]
