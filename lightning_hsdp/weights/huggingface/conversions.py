"""Between a model's names and shapes and those of its files, by transformers' own conversions."""

import copy
import inspect
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_hsdp.weights.huggingface.models import is_model

Tensors = dict[str, Tensor]


@dataclass(eq=False)
class Conversion:
    """Some tensors that become others. Most often one tensor changes only its name, and there is no function."""

    inputs: list[str]
    # On the meta device.
    outputs: Tensors
    function: Callable[[Tensors], Tensors] | None = None

    def run(self, inputs: Tensors) -> Tensors:
        return self.function(inputs) if self.function else dict.fromkeys(self.outputs, inputs[self.inputs[0]])


class _ModelForConversion:
    """What a conversion asks of a model. The real one may be wrapped by PEFT, or be in another process."""

    def __init__(
        self, tensors: Mapping[str, Tensor], config: Callable[[], object], transforms: Sequence[object]
    ) -> None:
        self.get_parameter = tensors.__getitem__
        self._config = config
        self._weight_conversions = transforms

    @cached_property
    def config(self) -> object:
        return self._config()


def for_loading(model: Any, wanted: Tensors, stored: Tensors) -> tuple[list[Conversion], list[object]]:
    """What ``from_pretrained`` makes of the stored keys, leaving out those that it has no use for.

    Also returns the transforms that took part, which are the ones that ``save_pretrained`` would undo.
    """
    if not is_model(model):
        return [Conversion([key], {key: stored[key]}) for key in stored if key in wanted], []
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    groups: dict[str, dict[str, str | None]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, wanted)
        if name in wanted:
            groups.setdefault(name, {})[key] = pattern
    model_view = _ModelForConversion(wanted, lambda: model.config, [])

    def convert(name: str, converter: Any, tensors: Tensors) -> Tensors:
        converter = copy.deepcopy(converter)
        for key, tensor in tensors.items():
            converter.add_tensor(name, key, groups[name][key], tensor)
        results = converter.convert(name, model=model_view, config=model.config)
        return {target: value[0] if isinstance(value, list) else value for target, value in results.items()}

    conversions = []
    for name, patterns in groups.items():
        key, pattern = next(iter(patterns.items()))
        if pattern is None:
            conversions.append(Conversion([key], {name: stored[key]}))
            continue
        function = partial(convert, name, by_pattern[pattern])
        try:
            conversions.append(Conversion(list(patterns), function({key: stored[key] for key in patterns}), function))
        except Exception as error:
            raise ValueError(f"transformers cannot make `{name}` from `{key}` and its like: {error}") from error
    return conversions, [transform for transform in transforms if _was_used(transform)]


def _was_used(transform: Any) -> bool:
    """Early versions of transformers 5 do not say, and undo every transform."""
    return not hasattr(transform, "was_used") or transform.was_used()


def remember_transforms(model: nn.Module, transforms: Sequence[object]) -> None:
    vars(model)["_weight_conversions"] = transforms


def used_transforms(model: nn.Module) -> list[dict[str, Any]]:
    """What ``save_pretrained`` undoes for a model that was loaded, as plain data."""
    return json.loads(json.dumps(list(map(_as_data, vars(model)["_weight_conversions"]))))


def default_transforms(model: nn.Module) -> list[dict[str, Any]]:
    """The same for any other. transformers goes by the names of the model's classes, which sharding changes."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    return json.loads(json.dumps([_as_data(each) for each in transforms if type(each).__name__ != "PrefixChange"]))


def _as_data(part: Any) -> dict[str, Any]:
    """A transform or one of its operations, as its class and the arguments that it was made with."""
    arguments = {}
    for name in inspect.signature(type(part)).parameters:
        value = getattr(part, f"_original_{name}", None) or getattr(part, name)
        arguments[name] = list(map(_as_data, value)) if name == "operations" else value
    scope = {name: getattr(part, name) for name in ("scope_prefix", "base_model_prefix") if hasattr(part, name)}
    return {"class": type(part).__name__, "arguments": arguments, "scope": scope}


def _from_data(data: dict[str, Any]) -> Any:
    """A checkpoint is not trusted, so it can name only transformers' conversions."""
    from transformers import core_model_loading as loading

    cls = getattr(loading, data["class"], None)
    if not (isinstance(cls, type) and issubclass(cls, loading.WeightTransform | loading.ConversionOps)):
        raise ValueError(
            f"The model's files need the conversion `{data['class']}`, which the installed transformers does not have."
        )
    arguments = copy.deepcopy(data["arguments"])
    if "operations" in arguments:
        arguments["operations"] = list(map(_from_data, arguments["operations"]))
    part = cls(**arguments)
    for name in {"scope_prefix", "base_model_prefix"} & set(data["scope"]):
        setattr(part, name, data["scope"][name])
    return part


def config_from(text: str) -> object:
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    family = json.loads(text).get("model_type")
    cls = CONFIG_MAPPING[family] if family in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    with tempfile.TemporaryDirectory() as folder:  # Only the reader of files knows how infinities are written.
        Path(folder, "config.json").write_text(text, "utf-8")
        return cls.from_json_file(Path(folder, "config.json"))


def for_saving(
    transforms: list[dict[str, Any]], config: str, outlines: Tensors, names: Iterable[str]
) -> list[Conversion]:
    """What ``save_pretrained`` makes of the named tensors, in groups that can be converted one at a time.

    ``outlines`` has a meta tensor of its own for each of the model's names.
    """
    if not transforms:
        return [Conversion([name], {name: outlines[name]}) for name in names]
    from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion

    built = list(map(_from_data, transforms))
    revert = partial(revert_weight_conversion, _ModelForConversion(outlines, partial(config_from, config), built))
    converters = [each.reverse_transform() for each in reversed(built) if isinstance(each, WeightConverter)]
    groups: dict[str, Tensors] = {}
    renamed: Tensors = {}
    for name in names:
        target, pattern = rename_source_key(name, [], converters)
        if pattern is None:
            renamed[name] = outlines[name]
        else:
            groups.setdefault(target, {})[name] = outlines[name]
    # All in one call, since a renaming may depend on which other names there are.
    old_names = {id(tensor): name for name, tensor in renamed.items()}
    conversions = [Conversion([old_names[id(tensor)]], {name: tensor}) for name, tensor in revert(renamed).items()]
    return conversions + [Conversion(list(group), revert(group), revert) for group in groups.values()]
