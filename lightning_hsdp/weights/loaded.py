"""Telling weights that somebody has loaded from those that a constructor drew, which ``pretrained`` may replace.

Values do not show it, so ``load_state_dict`` leaves a note on each module that it fills.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers, own_parameters
from lightning_hsdp.support.patches import PERMANENT
from lightning_hsdp.weights.huggingface import adapters
from lightning_hsdp.weights.init.late_writes import is_recorded
from lightning_hsdp.weights.slots import Slot

# Set on a module, to a dict from the name of each tensor that was given a value, to whether it could take it.
_GIVEN = "_hsdp_given"
# Set on a model that `pretrained` has filled, to the source as the user wrote it and as it was resolved.
_SOURCE = "_hsdp_source"


def _mark(module: nn.Module, attribute: str, tensor: Tensor) -> None:
    vars(module).setdefault(_GIVEN, {})[attribute] = not tensor.is_meta


def _load_state_dict(original: Any, self: nn.Module, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    if any(map(is_recorded, self.parameters())):  # The recording keeps the values.
        warnings.filterwarnings("ignore", "for .*: copying from a non-meta parameter")
    result = original(self, state_dict, *args, **kwargs)
    for prefix, module in self.named_modules(remove_duplicate=False):
        for attribute, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            key = f"{prefix}.{attribute}" if prefix else attribute
            if tensor is not None and key in state_dict and not getattr(state_dict[key], "is_meta", True):
                _mark(module, attribute, tensor)
    return result


# On import, since users load weights before they make a strategy.
PERMANENT.wrap(nn.Module, "Module.load_state_dict", _load_state_dict)


def mark(slots: Iterable[Slot]) -> None:
    """From now on these hold the user's weights, which training changes."""
    for slot in slots:
        for module, attribute in slot.holders:
            _mark(module, attribute, slot.tensor)


def _notes(slot: Slot) -> list[bool | None]:
    return [vars(module).get(_GIVEN, {}).get(attribute) for module, attribute in slot.holders]


def was_loaded(slot: Slot) -> bool:
    return not slot.tensor.is_meta and True in _notes(slot)


def was_lost(slot: Slot) -> bool:
    """Whether it was given values on the meta device, which keeps none."""
    return slot.tensor.is_meta and (False in _notes(slot) or was_moved_to_meta(slot))


def was_moved_to_meta(slot: Slot) -> bool:
    """PEFT and transformers move an adapter that they have read to the device of its base layer."""
    was_given = True in _notes(slot) or adapters.was_read_from_file(slot.tensor)
    is_adapter = adapters.belongs_to_adapter(slot.paths[0]) or adapters.is_trainable_copy(slot.name)
    return slot.tensor.is_meta and was_given and is_adapter


def mark_pretrained(model: nn.Module, written: str, resolved: str) -> None:
    vars(model)[_SOURCE] = written, resolved


def pretrained_name_of(model: nn.Module) -> str | None:
    """An absolute path, or a name with its commit."""
    return vars(model).get(_SOURCE, (None, None))[1]


def came_from(model: nn.Module, source: str) -> bool:
    return source in vars(model).get(_SOURCE, ())
