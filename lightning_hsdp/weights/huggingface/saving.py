"""The files that ``save_pretrained`` would write, from a checkpoint's description of a model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_hsdp.support.libraries import require
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights.huggingface import adapter_files, conversions
from lightning_hsdp.weights.huggingface.conversions import Conversion, Tensors


@dataclass
class ExportFolder:
    """One model or one adapter, as a folder holds it."""

    conversions: list[Conversion]
    # The text of each config file, by its name.
    configs: dict[str, str] = field(default_factory=dict)
    is_adapter: bool = False
    subfolder: str = ""
    # What the user should know about it.
    remarks: list[str] = field(default_factory=list)


def folders_of(entry: Mapping[str, Any], stored: Tensors, dtype: torch.dtype | None) -> list[ExportFolder]:
    """``stored`` are the checkpoint's tensors of this model, on the meta device. Without an entry, they stay as they are."""
    if "error" in entry:
        raise ValueError(
            f"This model cannot be exported as `save_pretrained` would write it ({entry['error']})."
            " Open the checkpoint with `lightning_hsdp.load_from_checkpoint`, and call that on the model."
        )
    if "adapter" in entry:
        return _adapters(entry, stored)
    if "config.json" in entry:
        return [_model(entry, stored, dtype)]
    return [ExportFolder([Conversion([name], {name: tensor}) for name, tensor in stored.items()])]


def _model(entry: Mapping[str, Any], stored: Tensors, dtype: torch.dtype | None) -> ExportFolder:
    left_out = {*entry.get("tied", ()), *entry.get("skipped", ())}
    names = [name for name in stored if name not in left_out]
    if missing := [key for key in entry.get("keys", ()) if key not in stored and key not in left_out]:
        raise ValueError(
            f"The checkpoint must hold the whole model, but lacks: {listed(missing, 5)}."
            " Open it with `lightning_hsdp.load_from_checkpoint` and call `save_pretrained`, or choose a part with `--prefix`."
        )
    settings = json.loads(entry["config.json"])
    first = next((stored[name].dtype for name in names if stored[name].is_floating_point()), torch.float32)
    _set_dtype(settings, str(dtype or entry.get("dtype") or first).removeprefix("torch."))
    configs = {"config.json": json.dumps(settings, indent=2, sort_keys=True) + "\n", **_generation(entry)}
    if transforms := entry.get("transforms", []):
        require("transformers", "Exporting a model whose files have other names than it has in memory")
    folder = ExportFolder(conversions.for_saving(transforms, entry["config.json"], stored, names), configs)
    if any("--" not in str(cls) for cls in settings.get("auto_map", {}).values()):
        folder.remarks.append("The model's code is not in the checkpoint. Copy its .py files beside the config.")
    return folder


def _set_dtype(settings: dict[str, Any], name: str) -> None:
    settings["dtype"] = name
    for inner in settings.values():
        if isinstance(inner, dict) and "model_type" in inner and inner.get("dtype"):
            _set_dtype(inner, name)


def _generation(entry: Mapping[str, Any]) -> dict[str, str]:
    return {name: entry[name] for name in ["generation_config.json"] if name in entry}


def _adapters(entry: Mapping[str, Any], stored: Tensors) -> list[ExportFolder]:
    """PEFT keeps the adapter named "default" in the folder itself, and each other one in a subfolder."""
    active = entry["adapter"]
    text = entry["adapter_config.json"]
    adapters = entry.get("adapters") or {
        active: {"config": text, **adapter_files.key_map_by_names(stored, active, text)}
    }
    by_name = {}
    for name, found in adapters.items():
        is_absent = not any(key in stored for keys in (found["encoder"], *found["keys"].values()) for key in keys)
        if is_absent and name != active:  # The checkpoint was filtered down to the adapter in training.
            continue
        if name != "default" and (name.startswith(".") or "/" in name or not name):
            raise ValueError(f"An adapter's name must do as the name of a folder, but one is {name!r}.")
        made = adapter_files.conversions_of(name, found, found["config"], stored)
        folder = ExportFolder(made, {"adapter_config.json": found["config"]}, is_adapter=True)
        by_name[name] = folder
        if unsaved := found["unsaved"]:
            folder.remarks.append(
                f"These were trained, but PEFT does not save them with an adapter: {listed(unsaved, 5)}."
                " Name their modules in `modules_to_save`."
            )
    if entry.get("injected"):
        return [_as_transformers_saves(by_name[active], entry)]
    in_folder = by_name.get("default", by_name[active])
    others = [replace(each, subfolder=name, remarks=[]) for name, each in by_name.items() if name != "default"]
    return [in_folder, *others]


def _as_transformers_saves(adapter: ExportFolder, entry: Mapping[str, Any]) -> ExportFolder:
    """The files of a model with ``add_adapter`` have the keys that a ``PeftModel`` around it would have."""

    def renamed(tensors: Tensors) -> Tensors:
        return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}

    def with_prefix(old: Conversion) -> Conversion:
        function = None if old.function is None else lambda inputs: renamed(old.run(inputs))
        return Conversion(old.inputs, renamed(old.outputs), function)

    configs = adapter.configs | _generation(entry)
    return replace(adapter, conversions=list(map(with_prefix, adapter.conversions)), configs=configs)
