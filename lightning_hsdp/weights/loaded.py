"""Telling weights that somebody has loaded from those that a constructor drew, which ``pretrained`` may replace.

Values do not show it, so this goes by the notes of `load_watch.py`.
"""

from collections.abc import Iterable

from torch import nn

from lightning_hsdp._torch.tensors import version
from lightning_hsdp.weights.huggingface import adapters
from lightning_hsdp.weights.load_watch import TensorEvent, last_event, mark_loaded
from lightning_hsdp.weights.slots import Slot

# Set on a model that `pretrained` has filled, to the source as the user wrote it and as it was resolved.
_SOURCE = "_hsdp_source"


def mark(slots: Iterable[Slot]) -> None:
    """From now on these hold the user's weights, which training changes."""
    for slot in slots:
        for module, attribute in slot.holders:
            mark_loaded(module, attribute, slot.tensor)


def _events(slot: Slot) -> list[TensorEvent | None]:
    return [last_event(module, attribute) for module, attribute in slot.holders]


def was_loaded(slot: Slot) -> bool:
    return not slot.tensor.is_meta and "loaded" in _events(slot)


def has_unknown_values(slot: Slot) -> bool:
    """Whether it has values, which may have been loaded before the watch began."""
    return not slot.tensor.is_meta and None in _events(slot)


def was_lost(slot: Slot) -> bool:
    """Whether it was given values on the meta device, which keeps none."""
    return slot.tensor.is_meta and ("lost" in _events(slot) or _was_moved_to_meta(slot))


def _was_moved_to_meta(slot: Slot) -> bool:
    """PEFT and transformers move an adapter that they have read to the device of its base layer."""
    was_given = "loaded" in _events(slot) or adapters.was_read_from_file(slot.tensor)
    is_adapter = adapters.belongs_to_adapter(slot.paths[0]) or adapters.is_trainable_copy(slot.name)
    return slot.tensor.is_meta and was_given and is_adapter


def may_be_lost_adapter(slot: Slot) -> bool:
    """Whether PEFT may have read it from a file and moved it to the meta device, before the watch began.

    Such a move makes a new tensor, which nothing has written to. One that was initialized on the meta device has been.
    """
    is_unknown = slot.is_parameter and slot.tensor.is_meta and None in _events(slot)
    return is_unknown and adapters.belongs_to_adapter(slot.paths[0]) and version(slot.tensor) == 0


def mark_pretrained(model: nn.Module, written: str, resolved: str) -> None:
    vars(model)[_SOURCE] = written, resolved


def pretrained_name_of(model: nn.Module) -> str | None:
    """An absolute path, or a name with its commit."""
    return vars(model).get(_SOURCE, (None, None))[1]


def came_from(model: nn.Module, source: str) -> bool:
    return source in vars(model).get(_SOURCE, ())
