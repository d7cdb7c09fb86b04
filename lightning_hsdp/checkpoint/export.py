"""Writing a checkpoint's weights as a folder that ``from_pretrained`` or PEFT reads, one file at a time."""

import json
import re
import shutil
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_hsdp.checkpoint.opening import CheckpointReader
from lightning_hsdp.checkpoint.schema import Section
from lightning_hsdp.checkpoint.storage.integrity import ReportProgress
from lightning_hsdp.checkpoint.storage.swapping import scratch_in, swap_files
from lightning_hsdp.support.libraries import require
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights.huggingface.saving import ExportFolder, folders_of
from lightning_hsdp.weights.slots import plain_name
from lightning_hsdp.weights.weight_files import ADAPTER, INDEX, SINGLE

_MODEL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# The files by which a loader finds that a folder holds a model or an adapter.
_ENTRANCES = (SINGLE, INDEX, "adapter_config.json")


class Export:
    """Plans the files from shapes alone, and reads the values only as it writes them."""

    def __init__(
        self,
        reader: CheckpointReader,
        checkpoint: dict[str, Any],
        prefix: str | None,
        dtype: torch.dtype | None,
        file_size: int,
    ) -> None:
        self._reader = reader
        self._dtype = dtype
        self._file_size = file_size
        weights = {key: value for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor)}
        models = {plain_name(key): entry for key, entry in (Section.of(checkpoint).models or {}).items()}
        prefix = _choose_prefix(prefix, models)
        self._prefix = prefix
        chosen = {
            key.removeprefix(prefix): torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            for key, tensor in weights.items()
            if key.startswith(prefix)
        }
        if not chosen:
            starts = sorted({key.partition(".")[0] + "." for key in weights})
            raise ValueError(
                f"`--prefix` must begin some keys, but {prefix!r} begins none. They begin with: {listed(starts)}"
            )
        self._parts = folders_of(models.get(prefix, {}), chosen, dtype)
        sizes = [size for part in self._parts for size in self._sizes(part)]
        self.size = sum(sizes)
        self.count = len(sizes)
        self.remarks = [remark for part in self._parts for remark in part.remarks]

    def _dtype_of(self, tensor: Tensor) -> torch.dtype:
        return self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype

    def _sizes(self, part: ExportFolder) -> list[int]:
        tensors = [tensor for conversion in part.conversions for tensor in conversion.outputs.values()]
        return [tensor.numel() * self._dtype_of(tensor).itemsize for tensor in tensors]

    def write(self, folder: Path, progress: ReportProgress) -> None:
        """A model replaces a model, and an adapter an adapter. Whatever else is in the folder stays."""
        is_model = not self._parts[0].is_adapter
        with scratch_in(folder) as scratch:
            for part in self._parts:
                self._write_part(part, scratch / part.subfolder, progress)
            obsolete = [path.name for path in folder.iterdir() if is_model and _MODEL_FILE.fullmatch(path.name)]
            swap_files(scratch, folder, obsolete, _ENTRANCES)
        if is_model and (folder / "adapter_config.json").exists():
            self.remarks.append("The folder also holds an adapter, which `from_pretrained` will apply to this model.")

    def _files(self, part: ExportFolder) -> dict[str, int]:
        """The number of tensors in each file, by its name."""
        counts = [0]
        filled = 0
        for size in self._sizes(part):
            if counts[-1] and filled + size > self._file_size and not part.is_adapter:
                counts.append(0)
                filled = 0
            counts[-1] += 1
            filled += size
        if len(counts) == 1:
            return {ADAPTER if part.is_adapter else SINGLE: counts[0]}
        return {f"model-{n:05}-of-{len(counts):05}.safetensors": count for n, count in enumerate(counts, start=1)}

    def _tensors(self, part: ExportFolder, progress: ReportProgress) -> Iterator[tuple[str, Tensor]]:
        inputs = self._reader.weights([self._prefix + name for each in part.conversions for name in each.inputs])
        for conversion in part.conversions:
            read = islice(inputs, len(conversion.inputs))
            results = conversion.run({key.removeprefix(self._prefix): tensor for key, tensor in read})
            for name in conversion.outputs:
                tensor = results.pop(name)
                progress(tensor.numel() * self._dtype_of(tensor).itemsize)
                yield name, tensor.detach().to(self._dtype_of(tensor))

    def _write_part(self, part: ExportFolder, folder: Path, progress: ReportProgress) -> None:
        save_file = require("safetensors.torch", "`export`").save_file
        folder.mkdir(exist_ok=True)
        tensors = self._tensors(part, progress)
        files = self._files(part)
        weight_map: dict[str, str] = {}
        for file, count in files.items():
            found = _unshared(islice(tensors, count))
            save_file(found, folder / file, metadata={"format": "pt"})
            weight_map.update(dict.fromkeys(found, file))
            del found
        texts = dict(part.configs)
        if not part.is_adapter:
            index = {"metadata": {"total_size": sum(self._sizes(part))}, "weight_map": weight_map}
            texts[INDEX] = json.dumps(index, indent=2)
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
        for file in files:  # safetensors lets only the owner read its files, whatever the umask is.
            shutil.copymode(folder / next(iter(texts)), folder / file)


def _unshared(tensors: Iterator[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share memory, as tied ones and the parts of a fused one do."""
    found = {}
    storages = set()
    for name, tensor in tensors:
        is_part = tensor.untyped_storage().nbytes() != tensor.nbytes or not tensor.is_contiguous()
        if is_part or tensor.data_ptr() in storages:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        found[name] = tensor
        storages.add(tensor.data_ptr())
    return found


def _choose_prefix(given: str | None, models: Collection[str]) -> str:
    if given is not None:
        return given if given.endswith(".") or not given else f"{given}."
    if len(models) > 1:
        raise ValueError(f"`--prefix` must choose one of the checkpoint's models: {', '.join(models)}")
    return next(iter(models), "")
