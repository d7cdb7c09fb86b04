"""Recognizing transformers models, and what ``from_pretrained`` does to one apart from reading its weights."""

import copy
import functools
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lightning_hsdp.weights.slots import Slot

# These keep a submodel's generation settings in their own file: the prefix of those keys, and the submodel's name.
_INNER_GENERATORS = {
    "CsmForConditionalGeneration": ("depth_decoder_", "depth_decoder"),
    "KyutaiSpeechToTextForConditionalGeneration": ("codec_", "codec_model"),
}
_FLOAT32_MARKS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


@functools.cache
def _ancestors(cls: type, package: str) -> frozenset[str]:
    return frozenset(each.__name__ for each in cls.__mro__ if each.__module__.startswith(f"{package}."))


def ancestors(value: object, package: str) -> frozenset[str]:
    """The names of the value's classes that the package defines."""
    return _ancestors(type(value), package)  # type: ignore[arg-type]


@torch.compiler.assume_constant_result
def _descends_from(cls: type, package: str, name: str) -> bool:
    """For compiled code, since torch 2.11 cannot trace the walk over a class's bases."""
    return name in _ancestors(cls, package)


def is_model(module: nn.Module) -> bool:
    return "PreTrainedModel" in ancestors(module, "transformers")


def is_peft_model(module: nn.Module) -> bool:
    return "PeftModel" in ancestors(module, "peft")


def indivisible_classes(module: nn.Module) -> set[str]:
    return set(getattr(module, "_no_split_modules", None) or ())


def tensor_plan(model: nn.Module) -> dict[str, str]:
    """A model's own, which has those of the models inside it."""
    return getattr(model, "tp_plan", None) or {}


def is_cache(value: object) -> bool:
    return _descends_from(type(value), "transformers", "Cache")


def came_from_pretrained(module: nn.Module) -> bool:
    """``from_pretrained`` leaves on the model the conversions that it used, and nothing else sets them."""
    return vars(module).get("_weight_conversions") is not None


def outermost(root: nn.Module, test: Callable[[nn.Module], bool]) -> dict[str, Any]:
    """The modules that pass the test and lie in no other that does, by name."""
    found: dict[str, nn.Module] = {}
    last = None
    for name, module in root.named_modules():
        if (last is None or not name.startswith(last)) and test(module):
            found[name] = module
            last = f"{name}." if name else ""
    return found


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The live table from each name that the config ties, to the name that it is tied to."""
    return vars(model).get("all_tied_weights_keys", {})


def untie(model: nn.Module, name: str, slot: Slot, holder: tuple[nn.Module, str]) -> None:
    """Give one holder of a tied tensor a copy of its own. Slots that were made before are out of date then."""
    Slot(slot.is_parameter, holders=[holder]).put(slot.tensor.detach().clone())
    for prefix, inner in model.named_modules():
        declared_ties(inner).pop(name.removeprefix(f"{prefix}.") if prefix else name, None)


def kept_in_float32(model: Any, dtype: torch.dtype, names: Collection[str]) -> list[str]:
    """The names that ``from_pretrained`` keeps in float32 in a model of this dtype. ``from_config`` does not."""
    plan = model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else {}
    patterns = [re.compile(glob.replace("*", ".*")) for glob in plan]
    return [name for name in names if any(pattern.search(name) for pattern in patterns)]


def float32_patterns(module: nn.Module) -> list[re.Pattern[str]]:
    """What a module, from transformers, diffusers or the user, says must not be cast among the names below it."""
    marks = [vars(module).get(key, getattr(type(module), key, None)) for key in _FLOAT32_MARKS]
    globs = {glob for mark in marks for glob in mark or ()}
    return [re.compile(rf"(^|\.){glob.replace('*', '.*')}($|\.)") for glob in globs]


def drops_layers(module: nn.Module) -> bool:
    """Whether it belongs to a transformers model whose config asks for LayerDrop."""
    config = vars(module).get("config")
    settings = vars(config) if ancestors(config, "transformers") else {}
    return any("layerdrop" in key and isinstance(value, float) and value > 0 for key, value in settings.items())


def label(model: Any, name: str) -> None:
    """Say in the model and its configs where it came from, and which dtype it has."""
    model.name_or_path = model.name_or_path or name
    for inner in filter(is_model, model.modules()):
        for config in (inner.config, *(getattr(inner.config, key, None) for key in inner.config.sub_configs)):
            if config is not None:
                config.dtype = model.dtype


def read_generation_config(model: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    if not model.can_generate():
        return
    if (folder / "generation_config.json").is_file():
        _adopt(model, GenerationConfig.from_pretrained(folder))
    elif (folder / "config.json").is_file():  # Older models keep these settings there.
        _adopt(model, GenerationConfig.from_pretrained(folder, "config.json", _from_model_config=True))


def restore_generation_config(model: Any, text: str) -> None:
    if model.can_generate():
        _adopt(model, type(model.generation_config).from_dict(json.loads(text)))


def _adopt(model: Any, settings: Any) -> None:
    """Use these generation settings, with the user's on top, as if the user had made theirs after loading."""
    current = model.generation_config
    if not getattr(current, "_from_model_config", False) or type(current).__name__ != "GenerationConfig":
        return
    if getattr(current, "_original_object_hash", None) != hash(current):
        untouched = vars(type(current).from_model_config(model.config))
        for key, value in vars(current).items():
            if not key.startswith("_") and value != untouched.get(key):
                setattr(settings, key, value)
    model.generation_config = settings
    for prefix, inner in _inner_generators(model):
        own = {
            key.removeprefix(prefix): vars(settings).pop(key) for key in list(vars(settings)) if key.startswith(prefix)
        }
        vars(inner.generation_config).update({"_from_model_config": False, **own})


def generation_config_text(model: Any) -> str:
    settings = copy.copy(model.generation_config)
    vars(settings).pop("compile_config", None)
    for prefix, inner in _inner_generators(model):
        own = inner.generation_config.to_diff_dict()
        vars(settings).update({prefix + key: value for key, value in own.items() if key != "transformers_version"})
    return settings.to_json_string()


def _inner_generators(model: Any) -> list[tuple[str, Any]]:
    classes = ancestors(model, "transformers")
    return [(prefix, getattr(model, name)) for cls, (prefix, name) in _INNER_GENERATORS.items() if cls in classes]
