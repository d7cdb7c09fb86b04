"""What the package knows about transformers and PEFT. Neither is imported unless the model comes from it."""

import copy
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from lightning_hsdp._compat import plain_class


def _derives_from(value: object, name: str, package: str) -> bool:
    return any(cls.__name__ == name and cls.__module__.startswith(package) for cls in type(value).__mro__)


def is_model(module: nn.Module) -> bool:
    return _derives_from(module, "PreTrainedModel", "transformers.")


def is_peft_model(module: nn.Module) -> bool:
    return _derives_from(module, "PeftModel", "peft.")


def is_cache(value: object) -> bool:
    return _derives_from(value, "Cache", "transformers.")


def outermost(root: nn.Module, test: Callable[[nn.Module], bool]) -> dict[str, Any]:
    """The modules that pass the test and lie in no other that does, by name."""
    found: dict[str, nn.Module] = {}
    for name, module in root.named_modules():
        if test(module) and not any(not above or name.startswith(f"{above}.") for above in found):
            found[name] = module
    return found


def _in_adapter(path: tuple[nn.Module, ...]) -> bool:
    return any(
        _derives_from(layer, "BaseTunerLayer", "peft.")
        for layer, child in itertools.pairwise(path)
        if child is not getattr(layer, "base_layer", None)
    )


def initializes(path: tuple[nn.Module, ...]) -> bool:
    """Whether a transformers model's own scheme applies to the module at the end of the path."""
    return any(map(is_model, path)) and not _in_adapter(path)


def reset_adapters(path: tuple[nn.Module, ...]) -> bool:
    """Give a LoRA layer its usual start. Returns whether the module is PEFT's business and not the model's."""
    layer: Any = path[-1]
    if _derives_from(layer, "LoraLayer", "peft."):
        for adapter in layer.r:
            layer.reset_lora_parameters(adapter, True)
        return True
    return _in_adapter(path)


def name_without_peft(name: str) -> str:
    return re.sub(r"(base_layer|original_module|modules_to_save\.[^.]+)\.", "", name)


def is_adapter_name(name: str) -> bool:
    return "lora_" in name


@dataclass
class Source:
    """Where a tensor of the model comes from: one key of the files, or several that a converter joins or splits."""

    keys: list[tuple[str, str | None]] = field(default_factory=list)
    converter: Any = None
    first_target: str = ""

    def convert(self, model: Any, target: str, read: Callable[[str], Tensor]) -> Tensor:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.keys:
            converter.add_tensor(self.first_target, key, pattern, read(key))
        value = converter.convert(self.first_target, model=model, config=model.config)[target]
        return value[0] if isinstance(value, list) else value


def match_keys(model: nn.Module, names: set[str], keys: list[str]) -> dict[str, Source]:
    """Sources by the name that each key has in the model, after the renamings that ``from_pretrained`` applies."""
    if not is_model(model):
        return {key: Source([(key, None)]) for key in keys}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    known = dict.fromkeys(names, True)
    sources: dict[str, Source] = {}
    for key in sorted(keys, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in names and key in names:
            name, pattern = key, None
        source = sources.setdefault(name, Source(first_target=name))
        source.keys.append((key, pattern))
        if pattern is not None:
            source.converter = next(converter for converter in converters if pattern in converter.source_patterns)
            first, *others = source.converter.target_patterns
            sources.update({name.replace(first, other): source for other in others})
    return sources


def _tied_names(model: Any) -> list[str]:
    """The keys that ``from_pretrained`` fills by tying them to another."""
    params = dict(model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {}).items()
    return [name for name, source in ties if name in params and params[name] is params.get(source)]


def describe(root: nn.Module) -> dict[str, dict[str, Any]]:
    """For each model in the tree, by its key prefix, the config files that an export of it needs."""
    files = {}
    for name, model in outermost(root, lambda module: is_model(module) or is_peft_model(module)).items():
        if is_model(model):
            config = copy.deepcopy(model.config)
            config.architectures = [plain_class(model).__name__]
            texts = {"config.json": config.to_json_string(), "tied": _tied_names(model)}
            if model.can_generate():
                texts["generation_config.json"] = model.generation_config.to_json_string()
        else:
            adapter = model.active_adapter
            settings = model.peft_config[adapter].to_dict()
            text = json.dumps(settings, indent=2, default=lambda v: sorted(v) if isinstance(v, set) else str(v))
            texts = {"adapter_config.json": text, "adapter": adapter}
        files[f"{name}." if name else ""] = texts
    return files
