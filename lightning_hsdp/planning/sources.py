"""Building a model on the meta device from a LightningCLI config, an import path or a Hugging Face config."""

import importlib
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import Strategy
from torch import nn

from lightning_hsdp.extras import require
from lightning_hsdp.strategy import HSDPStrategy


@dataclass
class Source:
    model: nn.Module
    strategy: HSDPStrategy = field(default_factory=HSDPStrategy)
    # The config's `trainer` section, whose values stand in for flags that are not given.
    trainer: dict[str, Any] = field(default_factory=dict)


def load_source(text: str, model_class: str | None, init_args: dict[str, Any]) -> Source:
    if os.getcwd() not in sys.path:  # As `python -m` would have it, so that the user's own modules are found.
        sys.path.append(os.getcwd())
    path = Path(text).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        return _from_config(path, model_class, init_args)
    if not path.exists() and "/" not in text and (factory := _imported(text)) is not None:
        return Source(_build(text, lambda: factory(**init_args)))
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
    return Source(_build(text, lambda: cls(config) if cls else transformers.AutoModelForCausalLM.from_config(config)))


def _imported(text: str) -> Any:
    module, _, name = text.replace(":", ".").rpartition(".")
    try:
        return getattr(importlib.import_module(module), name) if module else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # The module is there, but something that it imports is not.
            raise
        return None


def _instantiate(kind: Any, value: Any) -> Any:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    return parser.instantiate_classes(parser.parse_object({"value": value})).value


def _from_config(path: Path, model_class: str | None, init_args: dict[str, Any]) -> Source:
    config = yaml.safe_load(path.read_bytes())
    if not isinstance(config, dict):
        raise ValueError(f"{path} must be a LightningCLI config, with `model` and `trainer` sections.")
    config = config.get("fit", config)
    model, trainer = config.get("model") or {}, config.get("trainer") or {}
    model = {"class_path": model} if isinstance(model, str) else model
    if "class_path" not in model:
        if model_class is None:
            raise ValueError(f"{path} does not name the model's class. Add `--model-class package.module.Class`.")
        model = {"class_path": model_class.replace(":", "."), "init_args": model}
    model["init_args"] = {**(model.get("init_args") or {}), **init_args}
    strategy = trainer.get("strategy")
    strategy = _instantiate(Strategy, strategy) if isinstance(strategy, dict) else None
    built = _build(model["class_path"], lambda: _instantiate(nn.Module, model))
    return Source(built, strategy if isinstance(strategy, HSDPStrategy) else HSDPStrategy(), trainer)


def _build(name: str, factory: Any) -> nn.Module:
    try:
        with torch.device("meta"):
            model = factory()
            if isinstance(model, LightningModule):
                model.configure_model()
    except Exception as error:
        raise ValueError(
            f"{name} cannot be built on the meta device without a Trainer: {error}"
            "\nGive its arguments with `--init-args`. If it calls `from_pretrained`, plan with that model's name instead."
        ) from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{name} must give a torch module, but gives a {type(model).__name__}.")
    return model
