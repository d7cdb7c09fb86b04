"""Building a model on the meta device from a LightningCLI config, an import path or a Hugging Face config."""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import yaml
from jsonargparse import ArgumentParser, Namespace
from torch import nn

from lightning_hsdp.base_strategy import BaseStrategy
from lightning_hsdp.config.yaml_limits import check_limits
from lightning_hsdp.planning.inputs import ConfiguredModel
from lightning_hsdp.strategy import HSDPStrategy
from lightning_hsdp.support.libraries import require

T = TypeVar("T")
_MAX_DEPTH = 64


def load_model(text: str, model_class: str | None, init_args: dict[str, object]) -> ConfiguredModel:
    """``text`` is the path of a YAML file, an import path, or the name or path of a Hugging Face config."""
    path = Path(text).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_config(path, model_class, init_args)
    if not path.exists() and "/" not in text:
        factory = _imported(text)
        if factory is not None:
            return _with_default_settings(_build(text, lambda: factory(**init_args)))
    return _with_default_settings(_from_transformers(text, path, init_args))


def _from_transformers(text: str, path: Path, init_args: dict[str, object]) -> nn.Module:
    transformers = require(
        "transformers", f"{text!r} is neither a YAML file nor an import path, and a Hugging Face config"
    )
    try:
        config = transformers.AutoConfig.from_pretrained(str(path) if path.exists() else text, **init_args)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{text!r} must be a YAML file, an import path or a Hugging Face config, but is none: {error}"
        ) from error
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    return _build(text, lambda: cls(config) if cls else transformers.AutoModelForCausalLM.from_config(config))


def _with_default_settings(model: nn.Module) -> ConfiguredModel:
    is_old_style = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(model).__mro__)
    package = "lightning_hsdp.pytorch_lightning" if is_old_style else "lightning_hsdp"
    return ConfiguredModel(model, HSDPStrategy().settings, f"{package}.HSDPStrategy")


def _imported(text: str) -> Callable[..., object] | None:
    """What the import path names, or None if there is no such module."""
    module, _, name = text.replace(":", ".").rpartition(".")
    try:
        return getattr(importlib.import_module(module), name) if module else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # The module is there, but something that it imports is not.
            raise
        return None


def instantiate(parser: ArgumentParser, config: Namespace) -> Namespace:
    """jsonargparse 4.49 renamed the method."""
    if hasattr(parser, "instantiate"):
        return parser.instantiate(config)
    return parser.instantiate_classes(config)


def _instantiate(kind: type[T], value: dict[str, object]) -> T:
    """An object from its ``class_path`` and ``init_args``, as LightningCLI builds it."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    return instantiate(parser, parser.parse_object({"value": value})).value


def _from_config(path: Path, model_class: str | None, init_args: dict[str, object]) -> ConfiguredModel:
    with path.open("rb") as file:
        check_limits(yaml.parse(file, yaml.SafeLoader), path, _MAX_DEPTH)
        file.seek(0)
        config = yaml.safe_load(file)
    if not isinstance(config, dict):
        raise ValueError(f"{path} must be a LightningCLI config, with `model` and `trainer` sections.")
    config = config.get("fit", config)
    model = _section(config, "model")
    trainer = _section(config, "trainer")
    if "class_path" not in model:
        if model_class is None:
            raise ValueError(f"{path} does not name the model's class. Add `--model-class package.module.Class`.")
        model = {"class_path": model_class.replace(":", "."), "init_args": model}
    model["init_args"] = {**(model.get("init_args") or {}), **init_args}
    built = _build(model["class_path"], lambda: _instantiate(nn.Module, model))
    configured = _with_default_settings(built)
    configured.trainer = trainer
    configured.optimizer = _section(config, "optimizer")
    strategy = _section(trainer, "strategy")
    name = str(strategy.get("class_path", ""))
    arguments = {**(strategy.get("init_args") or {}), **(strategy.get("dict_kwargs") or {})}
    if "HSDP" in name or name.endswith("FSDPStrategy"):  # Ours takes the arguments of FSDPStrategy.
        cls = name if "HSDP" in name and "." in name else configured.strategy_class
        configured.settings = _instantiate(BaseStrategy, {"class_path": cls, "init_args": arguments}).settings
        configured.strategy_args = arguments
    elif arguments:
        configured.notes.append(f"The arguments of the config's {name} are LEFT OUT: {', '.join(arguments)}.")
    return configured


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    section = config.get(name) or {}
    if not isinstance(section, str | dict):
        raise ValueError(f"The config's `{name}` must be a mapping, but is {section!r}.")
    return {"class_path": section} if isinstance(section, str) else section


def _build(name: str, factory: Callable[[], object]) -> nn.Module:
    try:
        with torch.device("meta"):
            model = factory()
            if hasattr(model, "configure_model"):
                model.configure_model()
    except Exception as error:
        raise ValueError(
            f"{name} cannot be built on the meta device without a Trainer: {error}"
            "\nGive its arguments with `--init-args`. If it calls `from_pretrained`, plan with that model's name instead."
        ) from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must give a torch module, but gives a {type(model).__name__}.")
    return model
