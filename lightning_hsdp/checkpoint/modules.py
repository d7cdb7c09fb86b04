"""Filling a plain module, which may be on the meta device, from a checkpoint's full weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lightning_hsdp._torch.modules import move_metrics
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.huggingface.description import ModelDescription
from lightning_hsdp.weights.init.adapter_start import AdapterStart
from lightning_hsdp.weights.init.late_writes import late_writes_paused
from lightning_hsdp.weights.init.materialize import Materializer
from lightning_hsdp.weights.init.pretrained import Pretrained
from lightning_hsdp.weights.init.recording import Recording
from lightning_hsdp.weights.slots import plain_name, slots_of

_HOST = torch.device("cpu")


@late_writes_paused()
def fill_module(
    module: nn.Module,
    weights: dict[str, Any],
    models: Mapping[str, ModelDescription],
    recording: Recording,
    path: object,
) -> None:
    """Complete a ``load_state_dict``, from which meta tensors took nothing, and tied ones only one value."""
    keys = set(weights)
    tensors = len(slots_of(module))
    huggingface.restore(module, models, keys)
    slots = slots_of(module)
    empty = [slot for slot in slots if slot.tensor.is_meta and keys.intersection(slot.names)]
    for slot in empty:
        slot.put(torch.zeros_like(slot.tensor, device=_HOST))
    if empty or len(slots) != tensors:
        module.load_state_dict(weights, strict=False)

    sources = {
        (prefix + name).rstrip("."): source
        for prefix, entry in models.items()
        for name, source in entry.get("pretrained", {}).items()
    }
    _fill_the_rest(module, keys, sources, recording, path)


def _fill_the_rest(
    root: nn.Module, keys: set[str], sources: dict[str, str], recording: Recording, path: object
) -> None:
    """Give values to what the checkpoint has none for, such as a frozen base model and buffers that are never saved."""
    lacking = {plain_name(key) for key in root.state_dict() if key not in keys}
    sources = {name: source for name, source in sources.items() if any(key.startswith(name) for key in lacking)}
    try:
        pretrained = Pretrained.after_load(root, sources, keys)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"The checkpoint {path} leaves weights to the `pretrained` that it was trained from, which cannot be read. {error}"
        ) from error
    slots = slots_of(root)
    empty = [slot for slot in slots if slot.tensor.is_meta and slot not in pretrained]
    if frozen := [slot.name for slot in empty if slot.is_parameter and not slot.tensor.requires_grad]:
        raise ValueError(
            f"The checkpoint {path} has no values for these frozen weights, which are on the meta device: {listed(frozen, 3)}."
            " Build them with `from_pretrained`, or pass the checkpoint as `ckpt_path` to a Trainer whose strategy has `pretrained`."
        )
    materializer = Materializer(root, slots, recording, None, _HOST)
    materializer.fill_attributes()
    adapter_start = AdapterStart(root, slots, pretrained, materializer.fill, HostGroup())
    for slot in slots:
        if slot in adapter_start:
            adapter_start.fill(slot, _HOST)
        elif slot in pretrained:
            pretrained.fill(slot, None, _HOST)
    if rest := [slot for slot in slots if slot.tensor.is_meta]:
        materializer.fill(rest)
        move_metrics(root, _HOST)
    pretrained.finish()
