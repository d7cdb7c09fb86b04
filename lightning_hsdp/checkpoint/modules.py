"""Making a plain LightningModule from a checkpoint."""

import os
import warnings
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule

from lightning_hsdp import _compat
from lightning_hsdp.checkpoint.layout import SECTION
from lightning_hsdp.checkpoint.reading import checked, opened, verify
from lightning_hsdp.ranks import Ranks
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.adapter_start import AdapterStart
from lightning_hsdp.sharding.materialize import Materializer
from lightning_hsdp.sharding.pretrained import Pretrained
from lightning_hsdp.sharding.recording import Recording
from lightning_hsdp.sharding.slots import listed, plain_name, slots_of

ModuleT = TypeVar("ModuleT", bound=LightningModule)
_HOST = torch.device("cpu")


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
    with opened(path, weights_only, Ranks()) as stored:
        verify(stored, Ranks())
        checkpoint = checked(stored.load(None, 0, optimizers=False), stored.location)
    recording = Recording()
    with warnings.catch_warnings(), recording.running():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        module: Any = _compat.instantiate_from_checkpoint(cls, checkpoint, strict=strict, **hyperparameters)
    models, keys = checkpoint.get(SECTION, {}).get("models", {}), set(checkpoint["state_dict"])

    # Lightning has checked the keys and called the hooks, but meta tensors took nothing, and tied ones only one value.
    tensors = len(slots_of(module))
    huggingface.restore(module, models, keys)
    slots = slots_of(module)
    empty = [slot for slot in slots if slot.tensor.is_meta and keys.intersection(slot.names)]
    for slot in empty:
        slot.put(torch.zeros_like(slot.tensor, device=_HOST))
    if empty or len(slots) != tensors:
        module.load_state_dict(checkpoint["state_dict"], strict=False)

    sources = {
        (prefix + name).rstrip("."): source
        for prefix, entry in models.items()
        for name, source in entry.get("pretrained", {}).items()
    }
    _fill_the_rest(module, keys, sources, recording, path)
    return module


def _fill_the_rest(
    module: LightningModule, keys: set[str], sources: dict[str, str], recording: Recording, path: object
) -> None:
    """Give values to what the checkpoint has none for, such as a frozen base model and buffers that are never saved."""
    lacking = {plain_name(key) for key in module.state_dict() if key not in keys}
    sources = {name: source for name, source in sources.items() if any(key.startswith(name) for key in lacking)}
    try:
        pretrained = Pretrained(module, sources, Ranks(), keys)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The checkpoint {path} leaves weights to the `pretrained` that it was trained from, which cannot be read. {error}"
        ) from error
    slots = slots_of(module)
    empty = [slot for slot in slots if slot.tensor.is_meta and slot not in pretrained]
    if frozen := [slot.name for slot in empty if slot.is_parameter and not slot.tensor.requires_grad]:
        raise ValueError(
            f"The checkpoint {path} has no values for these frozen weights, which are on the meta device: {listed(frozen, 3)}."
            " Build them with `from_pretrained`, or pass the checkpoint as `ckpt_path` to a Trainer whose strategy has `pretrained`."
        )
    materializer = Materializer(module, slots, recording, None, _HOST)
    materializer.fill_attributes()
    adapter_start = AdapterStart(module, slots, pretrained, materializer.fill, Ranks())
    for slot in slots:
        if slot in adapter_start:
            adapter_start.fill(slot, _HOST)
        elif slot in pretrained:
            pretrained.fill(slot, None, _HOST)
    if rest := [slot for slot in slots if slot.tensor.is_meta]:
        materializer.fill(rest)
        _compat.place_modules(module, _HOST)
    pretrained.finish()
