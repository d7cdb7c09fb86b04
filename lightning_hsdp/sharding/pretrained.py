"""Reading pretrained weights from safetensors files, each rank only its own rows."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn

from lightning_hsdp.extras import require
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.slots import Slot, listed, plain_name

_INDEX = "model.safetensors.index.json"


def _find_files(source: str) -> list[Path]:
    path = Path(source).expanduser()
    if not path.exists():
        hub = require("huggingface_hub", "Loading `pretrained` by name")
        try:
            path = Path(hub.snapshot_download(source, allow_patterns=["model*.safetensors", _INDEX]))
        except Exception as error:
            raise FileNotFoundError(
                f"`pretrained` must be a folder, a safetensors file or a Hugging Face model name, but {source!r} is none of them: {error}"
            ) from error
    if (path / _INDEX).is_file():
        return [path / name for name in sorted(set(json.loads((path / _INDEX).read_text())["weight_map"].values()))]
    if files := [path] if path.is_file() else sorted(path.glob("*.safetensors")):
        return files
    raise FileNotFoundError(f"`pretrained` must hold safetensors files, but {source!r} has none.")


class _Files:
    """A file is opened anew for each tensor, so that the pages read from it do not stay mapped."""

    def __init__(self, source: str) -> None:
        self._open = require("safetensors", "`pretrained`").safe_open
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._paths: dict[str, Path] = {}
        for path in _find_files(source):
            with self._open(path, "pt") as file:
                for key in list(file.keys()):
                    self.shapes[key], self._paths[key] = tuple(file.get_slice(key).get_shape()), path

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        with self._open(self._paths[key], "pt") as file:
            return file.get_tensor(key) if rows is None else file.get_slice(key)[rows]

    def meta(self, key: str) -> Tensor:
        return torch.empty(self.shapes[key], device="meta")


@dataclass
class _Origin:
    files: _Files
    model: nn.Module
    name: str
    source: huggingface.Source

    def shape(self) -> tuple[int, ...]:
        if self.source.converter is None:
            return self.files.shapes[self.source.keys[0][0]]
        return tuple(self.source.convert(self.model, self.name, self.files.meta).shape)

    def read(self, rows: slice | None) -> Tensor:
        if self.source.converter is None:
            return self.files.read(self.source.keys[0][0], rows)
        return self.source.convert(self.model, self.name, self.files.read)[... if rows is None else rows]


class Pretrained:
    """Matches the files' keys with the model's tensors when it is made, and reports the differences."""

    def __init__(self, root: nn.Module, slots: list[Slot], pretrained: Mapping[str, str] | None) -> None:
        self._origins: dict[Slot, _Origin] = {}
        for name, source in (pretrained or {}).items():
            self._match(*_target(root, name), slots, source)

    def __contains__(self, slot: Slot) -> bool:
        return slot in self._origins

    def fill(self, slot: Slot, rows: slice | None, device: torch.device) -> None:
        """Install a whole tensor in which only ``rows`` are set: sharding keeps no others."""
        value = torch.empty(slot.tensor.shape, dtype=slot.tensor.dtype, device=device)
        if rows is None or rows.stop > rows.start:
            value[... if rows is None else rows] = self._origins[slot].read(rows)
        slot.put(value)

    def _match(self, prefix: str, model: Any, slots: list[Slot], source: str) -> None:
        files = _Files(source)
        persistent = {plain_name(prefix + key) for key in model.state_dict()}
        by_name: dict[str, list[Slot]] = {}
        for slot in slots:
            for name in map(plain_name, slot.names):
                if name in persistent and not huggingface.is_adapter_name(name):
                    inner = huggingface.name_without_peft(name.removeprefix(plain_name(prefix)))
                    by_name.setdefault(inner, []).append(slot)
        sources = huggingface.match_keys(model, set(by_name), list(files.shapes))
        body = {id(tensor) for tensor in getattr(model, "base_model", model).state_dict(keep_vars=True).values()}

        misshapen, fatal = {}, False
        for name in filter(sources.__contains__, by_name):
            origin = _Origin(files, model, name, sources[name])
            for slot in by_name[name]:
                if origin.shape() == tuple(slot.tensor.shape):
                    self._origins[slot] = origin
                else:
                    misshapen[name] = f"{name} ({origin.shape()} in the files, {tuple(slot.tensor.shape)} in the model)"
                    fatal |= id(slot.tensor) in body
        missing = [name for name, found in by_name.items() if found[0] not in self and name not in misshapen]
        extra = [key for name, found in sources.items() if name not in by_name for key, _ in found.keys]
        kinds = (("Missing", missing), ("Extra", extra), ("Misshapen", list(misshapen.values())))
        report = "".join(f"\n  {kind}: {listed(names, 20)}" for kind, names in kinds if names)
        if fatal or len(missing) == len(by_name):
            raise ValueError(f"`pretrained` must fit the model, but {source!r} does not.{report}")
        if missing or misshapen:
            rank_zero_warn(f"{source!r} does not cover the model. The rest starts from its own initialization.{report}")
        else:
            rank_zero_info(f"Reading pretrained weights from {source!r}.{report}")


def _target(root: nn.Module, name: str) -> tuple[str, nn.Module]:
    """The key prefix and the module that the files describe: the transformers model inside, if there is one."""
    try:
        module = root.get_submodule(name)
    except AttributeError as error:
        raise ValueError(f"The keys of `pretrained` must name submodules, but the model has no {name!r}.") from error
    models = huggingface.outermost(module, huggingface.is_model) or {"": module}
    if len(models) > 1:
        raise ValueError(
            f"`pretrained` must say which model it is for, since there are several: {', '.join(models)}."
            f" Write it as a mapping, such as {{{next(iter(models))!r}: ...}}."
        )
    ((inner, model),) = models.items()
    return "".join(f"{part}." for part in (name, inner) if part), model
