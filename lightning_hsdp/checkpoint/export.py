"""Writing a checkpoint's weights as a folder that ``from_pretrained`` or PEFT reads."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_hsdp.checkpoint.integrity import Progress
from lightning_hsdp.checkpoint.layout import SECTION
from lightning_hsdp.checkpoint.reading import Stored
from lightning_hsdp.extras import require
from lightning_hsdp.sharding.slots import listed

_WEIGHT_FILE = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Export:
    def __init__(
        self,
        stored: Stored,
        checkpoint: dict[str, Any],
        prefix: str | None,
        dtype: torch.dtype | None,
        file_size: int,
    ) -> None:
        self._stored, self._dtype = stored, dtype
        weights = {key: value for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor)}
        models = checkpoint.get(SECTION, {}).get("models", {})
        prefix = _choose_prefix(prefix, models)
        self._model = models.get(prefix, {})
        # From each key of the checkpoint to its name in the files.
        self._names = {key: key.removeprefix(prefix) for key in weights if key.startswith(prefix)}
        if not self._names:
            starts = sorted({key.partition(".")[0] + "." for key in weights})
            raise ValueError(
                f"`--prefix` must begin some keys, but {prefix!r} begins none. They begin with: {listed(starts)}"
            )
        if adapter := self._model.get("adapter"):
            self._names = _adapter_names(self._names, adapter)
        self._names = {key: name for key, name in self._names.items() if name not in self._model.get("tied", ())}
        self._sizes = {key: weights[key].numel() * self._dtype_of(weights[key]).itemsize for key in self._names}
        self._groups: list[list[str]] = [[]]
        for key, size in self._sizes.items():
            if (
                not adapter
                and self._groups[-1]
                and sum(map(self._sizes.__getitem__, self._groups[-1])) + size > file_size
            ):
                self._groups.append([])
            self._groups[-1].append(key)
        self.size, self.count = sum(self._sizes.values()), len(self._sizes)

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype

    def write(self, folder: Path, progress: Progress) -> None:
        """Everything is written aside first, so a failure leaves an earlier export whole."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".export-") as scratch:
            self._write_files(Path(scratch), progress)
            for old in filter(lambda path: _WEIGHT_FILE.fullmatch(path.name), list(folder.iterdir())):
                old.unlink()
            for name in sorted(os.listdir(scratch), key=lambda name: name.endswith(".json")):
                os.replace(Path(scratch, name), folder / name)

    def _write_files(self, folder: Path, progress: Progress) -> None:
        save_file = require("safetensors.torch", "`export`").save_file
        is_adapter = "adapter" in self._model
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._groups, start=1):
            file = (
                "adapter_model.safetensors"
                if is_adapter
                else f"model-{number:05}-of-{len(self._groups):05}.safetensors"
            )
            tensors: dict[str, Tensor] = {}
            for key, tensor in self._stored.weights(keys):
                # Tied tensors would share memory, which safetensors refuses.
                repeated = any(tensor.data_ptr() == other.data_ptr() for other in tensors.values())
                tensors[self._names[key]] = tensor.to(self._dtype_of(tensor), copy=repeated).contiguous()
                progress(self._sizes[key])
            save_file(tensors, folder / file, metadata={"format": "pt"})
            weight_map.update(dict.fromkeys(tensors, file))
        if not is_adapter:
            index = {"metadata": {"total_size": self.size}, "weight_map": weight_map}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        for name in ("config.json", "generation_config.json", "adapter_config.json"):
            if name in self._model:
                settings = json.loads(self._model[name])
                if name == "config.json" and self._dtype:
                    settings["dtype"] = str(self._dtype).removeprefix("torch.")
                (folder / name).write_text(json.dumps(settings, indent=2))


def _choose_prefix(given: str | None, models: dict[str, Any]) -> str:
    if given is not None:
        return given if given.endswith(".") or not given else f"{given}."
    if len(models) > 1:
        raise ValueError(f"`--prefix` must choose one of the checkpoint's models: {', '.join(models)}")
    return next(iter(models), "")


def _adapter_names(names: dict[str, str], adapter: str) -> dict[str, str]:
    """PEFT's files hold one adapter's tensors, without the adapter's name."""
    pattern = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
    return {key: pattern.sub("", name) for key, name in names.items() if pattern.search(name)}
