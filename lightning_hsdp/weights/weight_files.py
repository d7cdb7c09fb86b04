"""Finding the safetensors files that ``pretrained`` names, and reading rows of their tensors."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from lightning_hsdp.mesh.flat import as_bytes
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.support.libraries import require
from lightning_hsdp.support.messages import listed, rank_zero_warn

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"
_WEIGHTS = ["model*.safetensors", INDEX]
_SETTINGS = ["config.json", "generation_config.json"]
_DTYPES = {
    "BOOL": torch.bool,
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def resolve(source: str, ranks: HostGroup) -> tuple[str, Path]:
    """The source as an absolute path or as ``name@commit``, and where this rank has it.

    Rank 0 decides for all. Left to itself, a node that cannot reach the hub takes whichever revision it has cached.
    """
    path = Path(source).expanduser()
    name, _, revision = source.partition("@")
    commit = ranks.on_first(lambda: None if path.exists() else _find_commit(source, name, revision or None))
    if commit is not None:
        return f"{name}@{commit}", ranks.together(lambda: _download_model(source, name, commit))

    def check() -> None:
        if not path.exists():
            raise FileNotFoundError(f"`pretrained` must be on every node, but rank {ranks.rank} has no {source!r}.")

    ranks.together(check)
    return str(path.absolute()), path


def without_revision(source: str) -> str:
    return source if Path(source).expanduser().exists() else source.partition("@")[0]


def _download(source: str, name: str, revision: str | None, patterns: list[str]) -> Path:
    hub = require("huggingface_hub", "Loading `pretrained` by name")
    # Left to itself, version 1 of the library asks the hub for a commit's files even in offline mode.
    is_offline = hub.constants.HF_HUB_OFFLINE
    try:
        return Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=is_offline)
        )
    except Exception as error:
        at = f" at revision {revision}" if revision else ""
        raise FileNotFoundError(
            f"`pretrained` must be a folder, a safetensors file or a Hugging Face model name, but {source!r} is none of them{at}: {error}"
        ) from error


def _find_commit(source: str, name: str, revision: str | None) -> str:
    """A snapshot's folder is named for its commit. The weights are left for all nodes to fetch side by side."""
    try:
        return _download(source, name, revision, ["config.json"]).name
    except FileNotFoundError:  # Without the hub, the cache may have only the weights.
        return _download(source, name, revision, _WEIGHTS).name


def _download_model(source: str, name: str, commit: str) -> Path:
    folder = _download(source, name, commit, _WEIGHTS)
    try:
        return _download(source, name, commit, _SETTINGS)
    except FileNotFoundError as error:
        rank_zero_warn(f"The generation settings of {source!r} could not be fetched: {error.__cause__}")
        return folder


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"`pretrained` needs {path}, which is not a JSON object: {error}") from error


def _choose_files(source: str, folder: Path, config: dict[str, Any], for_transformers: bool) -> list[Path]:
    """In the order in which ``from_pretrained`` looks, and then whatever safetensors files there are."""
    named = config.get("transformers_weights")
    single = [SINGLE] if for_transformers or (folder / INDEX).is_file() else []
    for path in (folder / name for name in ([named] if named else [*single, INDEX])):
        if path.is_file() and path.suffix == ".json":
            return [folder / name for name in sorted(set(_read_json(path)["weight_map"].values()))]
        if path.is_file():
            return [path]
    files = sorted(path for path in folder.glob("*.safetensors") if path.name != ADAPTER)
    if not files and (folder / ADAPTER).is_file():
        raise ValueError(
            f"`pretrained` must name a base model, but {source!r} holds only an adapter. Load that with PEFT."
        )
    if not files:
        raise FileNotFoundError(f"`pretrained` must hold safetensors files, but {source!r} has none.")
    counts = [int(found[1]) for path in files if (found := re.search(r"-\d+-of-(\d+)\.", path.name))]
    if counts and len(counts) < max(counts):
        raise FileNotFoundError(
            f"`pretrained` must hold all {max(counts)} files of the model, but {source!r} has {len(counts)} and no index."
        )
    return files


@dataclass
class _FilePosition:
    path: Path
    offset: int


class _HeaderEntry(TypedDict):
    dtype: str
    shape: list[int]
    data_offsets: list[int]


class WeightFiles:
    """Each header is read once. Nothing stays open or mapped, so memory holds only the rows that are in use."""

    def __init__(self, source: str, path: Path, for_transformers: bool) -> None:
        self.folder = path if path.is_dir() else None
        self.config = _read_json(path / "config.json") if self.folder and (path / "config.json").is_file() else {}
        # Each tensor's shape and dtype, on the meta device.
        self.tensors: dict[str, Tensor] = {}
        self._positions: dict[str, _FilePosition] = {}
        files = _choose_files(source, path, self.config, for_transformers) if self.folder else [path]
        is_listed = (path / INDEX).is_file()
        for file in sorted(files, key=lambda file: file.name == SINGLE):
            header, start = _read_header(file)
            if not is_listed and file.name != SINGLE and (again := [key for key in header if key in self.tensors]):
                raise ValueError(
                    f"`pretrained` must hold one model, but several files of {source!r} have these keys: {listed(again, 3)}."
                    " Name one file."
                )
            for key, entry in header.items():
                if entry["dtype"] not in _DTYPES:
                    raise quantized(source, f"`{key}` is stored as {entry['dtype']}")
                self.tensors[key] = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="meta")
                self._positions[key] = _FilePosition(file, start + entry["data_offsets"][0])

    def read(self, key: str, rows: slice | None = None) -> Tensor:
        like = self.tensors[key]
        position = self._positions[key]
        result = torch.empty(
            like.shape if rows is None else (rows.stop - rows.start, *like.shape[1:]), dtype=like.dtype, device="cpu"
        )
        with position.path.open("rb") as file:
            file.seek(position.offset + (0 if rows is None else rows.start * math.prod(like.shape[1:]) * like.itemsize))
            if file.readinto(as_bytes(result).numpy()) != result.nbytes:  # type: ignore[arg-type]
                raise OSError(f"The file {position.path} was cut short while `pretrained` was reading it.")
        return result


def _read_header(path: Path) -> tuple[dict[str, _HeaderEntry], int]:
    """The entries of the file's tensors, and where their bytes begin."""
    safetensors = require("safetensors", "`pretrained`")
    try:
        with safetensors.safe_open(path, "pt"):  # It checks the header against the file.
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"`pretrained` needs {path}, which is not a whole safetensors file: {error}") from error
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header, 8 + length


def quantized(source: str, sign: str) -> ValueError:
    return ValueError(
        f"`pretrained` must hold plain weights, but {source!r} is quantized: {sign}."
        " Name the model that it was made from, or dequantize it with transformers and save that."
    )
