"""What a checkpoint says about the transformers and PEFT models in it, as plain data."""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any, TypedDict

from torch import nn

from lightning_hsdp._torch.modules import plain_class
from lightning_hsdp.weights import loaded
from lightning_hsdp.weights.huggingface import adapter_files, adapters, conversions, models
from lightning_hsdp.weights.slots import Slot, plain_name, slots_of

# All keys are optional. The first checkpoints have only the config files, "tied" and "adapter".
ModelDescription = TypedDict(
    "ModelDescription",
    {
        # The text of each config file.
        "config.json": str,
        "generation_config.json": str,
        "adapter_config.json": str,
        # All keys of its `state_dict`, those that are tied to another, and those that are never saved.
        "keys": list[str],
        "tied": list[str],
        "skipped": list[str],
        # What `save_pretrained` would undo, and the dtype that it would put into the config.
        "transforms": list[dict[str, Any]],
        "dtype": str | None,
        # The active adapter's name, each adapter's config and key map, and the seed from which they were started.
        "adapter": str,
        "adapters": dict[str, dict[str, Any]],
        "adapter_seed": int | None,
        # Whether the adapters are inside a transformers model, and not in a `PeftModel` around it.
        "injected": bool,
        # The sources that the strategy has filled it from, by the name of the submodule.
        "pretrained": dict[str, str],
        # Why the rest is incomplete.
        "error": str,
    },
    total=False,
)

# A model has this attribute, with what is slow or impossible to find out at each save.
_NOTES = "_hsdp_notes"


def _models(root: nn.Module) -> dict[str, Any]:
    found = models.outermost(root, lambda module: models.is_model(module) or models.is_peft_model(module))
    return {plain_name(f"{name}." if name else ""): model for name, model in found.items()}


def note(root: nn.Module) -> None:
    """Record what cannot be found out once the models are sharded."""
    for model in _models(root).values():
        notes: dict[str, object] = {}
        vars(model)[_NOTES] = notes
        if models.is_model(model):
            with suppress(Exception):  # `describe` gets the same error, and keeps it for whoever exports.
                notes["transforms"] = conversions.default_transforms(model)


def describe(root: nn.Module) -> dict[str, ModelDescription]:
    """For each model in the tree, by its key prefix, what an export of it needs. No model can make this fail."""
    entries: dict[str, ModelDescription] = {}
    for prefix, model in _models(root).items():
        entry: ModelDescription = {}
        entries[prefix] = entry
        try:
            _describe(model, entry)
        except Exception as error:
            entry["error"] = f"{type(error).__name__}: {error}"
    return entries


def _describe(model: Any, entry: ModelDescription) -> None:
    notes = vars(model).setdefault(_NOTES, {})
    base = adapters.base_of(model)
    filled = models.outermost(model, lambda module: loaded.pretrained_name_of(module) is not None)
    sources = {plain_name(f"{name}.")[:-1]: loaded.pretrained_name_of(module) for name, module in filled.items()}
    entry["pretrained"] = {name: source for name, source in sources.items() if source is not None}
    if models.is_model(base):
        entry["tied"] = list(_tied(base))
        if base.can_generate():
            entry["generation_config.json"] = models.generation_config_text(base)
    if adapters.has_adapters(model):
        _describe_adapters(model, entry, notes)
        return
    config = copy.deepcopy(model.config)
    config.architectures = [plain_class(model).__name__]
    vars(config).pop("transformers_weights", None)  # The name of the file that it was read from.
    entry["config.json"] = config.to_json_string()
    entry["dtype"] = next((str(param.dtype) for param in model.parameters() if param.is_floating_point()), None)
    entry["keys"] = list(map(plain_name, model.state_dict()))
    entry["skipped"] = sorted(getattr(model, "_keys_to_ignore_on_save", None) or ())
    if models.came_from_pretrained(model):
        entry["transforms"] = conversions.used_transforms(model)
    else:
        entry["transforms"] = notes["transforms"] if "transforms" in notes else conversions.default_transforms(model)


def _describe_adapters(model: Any, entry: ModelDescription, notes: dict[str, Any]) -> None:
    active = adapter_files.active_adapters(model)
    if len(active) != 1:
        raise ValueError(f"transformers saves one active adapter, but there are {len(active)}: {', '.join(active)}")
    names = list(model.peft_config) if models.is_peft_model(model) else active
    texts = {name: adapter_files.config_text(model, name) for name in names}
    entry["adapter"] = active[0]
    entry["adapter_config.json"] = texts[active[0]]
    # PEFT takes time in the square of the tensors, so it is asked again only when its answer may have changed.
    question = active, texts, [param.requires_grad for param in model.parameters()]
    if notes.get("question") != question:
        notes["adapters"] = {name: {"config": texts[name], **adapter_files.key_map(model, name)} for name in names}
        unsaved = set.intersection(*(set(each["unsaved"]) for each in notes["adapters"].values()))
        for name, each in notes["adapters"].items():  # What no adapter saves is told once.
            each["unsaved"] = sorted(unsaved) if name in active else []
        notes["question"] = question
    entry["adapters"] = notes["adapters"]
    entry["injected"] = not models.is_peft_model(model)
    entry["adapter_seed"] = vars(model).get(adapters.SEED)


def _tied(model: nn.Module) -> dict[str, tuple[Slot, tuple[nn.Module, str]]]:
    """The names that the config ties to another and that are still tied, with their slot and holder."""
    if not (ties := models.declared_ties(model)):
        return {}
    places = {
        adapters.base_name(plain_name(name), path): (slot, holder)
        for slot in slots_of(model)
        for name, holder, path in zip(slot.names, slot.holders, slot.paths, strict=True)
        if len(slot.names) > 1 and not adapters.is_trainable_copy(name)
    }
    return {
        name: places[name]
        for name, other in ties.items()
        if name in places and places[name][0] in places.get(other, ())
    }


def restore(root: nn.Module, entries: Mapping[str, ModelDescription], keys: Collection[str]) -> None:
    """Make freshly built models what ``pretrained`` had made of those in a checkpoint, which holds ``keys``."""
    for prefix, model in _models(root).items():
        entry = entries.get(prefix, {})
        base = adapters.base_of(model)
        if "generation_config.json" in entry and models.is_model(base):
            models.restore_generation_config(base, entry["generation_config.json"])
        if entry.get("adapter_seed") is not None:
            vars(model)[adapters.SEED] = entry["adapter_seed"]
        if "tied" not in entry:
            continue
        inner = prefix + next(f"{name}." if name else "" for name, module in model.named_modules() if module is base)
        for name, (slot, holder) in _tied(base).items():
            if name not in entry["tied"] and all(plain_name(inner + each) in keys for each in slot.names):
                models.untie(base, name, slot, holder)
