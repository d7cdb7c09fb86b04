"""Making a plain LightningModule from a checkpoint."""

import os
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule

from lightning_hsdp.checkpoint.modules import fill_module
from lightning_hsdp.checkpoint.opening import open_checkpoint, require_lightning_checkpoint, verify
from lightning_hsdp.checkpoint.schema import Section
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.messages import RIGHT_IMPORTS
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.trainer import internals
from lightning_hsdp.weights.init.initialization import RecordingWithLoads, building_on_host

ModuleT = TypeVar("ModuleT", bound=LightningModule)


def load_from_checkpoint(
    cls: type[ModuleT],
    path: str | os.PathLike[str],
    strict: bool | None = None,
    weights_only: bool | None = None,
    **hyperparameters: Any,
) -> ModuleT:
    """Like ``cls.load_from_checkpoint(path)``, which can read no sharded checkpoint and fill no meta model.

    The result is whole and on the host. Weights that the checkpoint leaves out, such as an adapter's base model, are
    read from the ``pretrained`` of the run that saved it.
    """
    if not issubclass(cls, LightningModule):
        raise TypeError(f"`cls` must be a `{LightningModule.__module__}.LightningModule`. {RIGHT_IMPORTS}")
    with open_checkpoint(path, weights_only, HostGroup()) as reader:
        verify(reader, HostGroup())
        checkpoint = require_lightning_checkpoint(reader.load(None, 0, optimizers=False), reader.location)
    recording = RecordingWithLoads()
    with Patches() as patches, building_on_host(), recording.running():
        patches.ignore_warning(".*copying from a non-meta parameter")
        module: Any = internals.instantiate_from_checkpoint(cls, checkpoint, strict=strict, **hyperparameters)
    with building_on_host():
        fill_module(module, checkpoint["state_dict"], Section.of(checkpoint).models or {}, recording, path)
    internals.set_device(module, torch.device("cpu"))
    return module
