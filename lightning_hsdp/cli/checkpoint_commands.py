"""The commands that read a checkpoint: ``inspect``, ``verify``, ``consolidate`` and ``export``."""

import argparse
import json
import posixpath
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.export import Export
from lightning_hsdp.checkpoint.format import full_writer
from lightning_hsdp.checkpoint.format.sharded_reader import ShardedReader
from lightning_hsdp.checkpoint.opening import require_lightning_checkpoint
from lightning_hsdp.checkpoint.schema import Section
from lightning_hsdp.checkpoint.storage import commit
from lightning_hsdp.checkpoint.storage.integrity import check_files
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.cli.common import open_from_arguments, plain, progress_bar, verify_with_bar
from lightning_hsdp.config import options
from lightning_hsdp.mesh.axes import shape_text
from lightning_hsdp.support.messages import size_text


def inspect(arguments: argparse.Namespace) -> None:
    """Show a checkpoint's step, mesh and sizes."""
    with open_from_arguments(arguments) as reader:
        check_files(reader.blocks())
        checkpoint = require_lightning_checkpoint(reader.outline(), reader.location)
    section = Section.of(checkpoint)
    weights = {str(key): value for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor)}
    facts = {
        "path": str(reader.location),
        "type": "sharded" if isinstance(reader, ShardedReader) else "full",
        "format": section.format,
        "step": checkpoint.get("global_step"),
        "epoch": checkpoint.get("epoch"),
        "mesh": section.mesh.by_axis if section.mesh is not None else None,
        "elements": sum(tensor.numel() for tensor in weights.values()),
        "model_bytes": _bytes(weights),
        "optimizer_bytes": [_bytes(optimizer.get("state")) for optimizer in checkpoint.get("optimizer_states", [])],
        "files": reader.file_count,
        "disk_bytes": reader.size,
        "tensors": {
            key: {"shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")} for key, t in weights.items()
        },
    }
    print(json.dumps(facts, indent=2, default=str) if arguments.json else _summary(facts, weights))


def _bytes(tree: object) -> int:
    return sum(leaf.numel() * leaf.itemsize for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def _summary(facts: dict[str, Any], weights: dict[str, Tensor]) -> str:
    written = f"format {facts['format']}" if facts["format"] else "written by another strategy"
    rows = {
        "Checkpoint": f"{facts['path']} ({facts['type']}, {written})",
        "Step": f"{facts['step']} (epoch {facts['epoch']})",
        "Mesh": shape_text(list(facts["mesh"].values())) if facts["mesh"] else "not recorded",
        "Model": f"{facts['elements']:,} elements in {len(weights)} tensors, {size_text(facts['model_bytes'])}",
        "Key prefixes": ", ".join(dict.fromkeys(key.partition(".")[0] for key in weights)),
        "Optimizers": ", ".join(map(size_text, facts["optimizer_bytes"])) or "none",
        "On disk": f"{size_text(facts['disk_bytes'])} in {facts['files']} file{'s' * (facts['files'] > 1)}",
    }
    return "\n".join(f"{title:<14}{plain(value)}" for title, value in rows.items())


def verify(arguments: argparse.Namespace) -> None:
    """Check that a checkpoint is whole and can be loaded."""
    with open_from_arguments(arguments) as reader:
        size = verify_with_bar(reader)
        require_lightning_checkpoint(reader.outline(), reader.location)
    if size:
        extent = f"{size_text(size)} match their checksums"
    else:
        extent = "it has no checksums, so only its structure was checked"
    print(f"OK: {plain(reader.location)}: {extent}.")


def consolidate(arguments: argparse.Namespace) -> None:
    """Turn any checkpoint into one ordinary .ckpt file."""
    output = _output_file(arguments.output)
    with open_from_arguments(arguments) as reader:
        verify_with_bar(reader)
        with progress_bar("Reading", reader.size) as progress:
            checkpoint = reader.load(None, None, optimizers=True, progress=progress)
        require_lightning_checkpoint(checkpoint, reader.location)
        with progress_bar("Writing", reader.size) as progress:
            full_writer.write(checkpoint, output, progress)
    print(f"Wrote {plain(output)} ({size_text(output.size())}).")


def _output_file(text: str) -> Location:
    output = Location.of(text)
    if output.is_dir() or posixpath.basename(text) in ("", ".", ".."):
        raise IsADirectoryError(f"The output must be a file, but {text} is a folder. Add a file name.")
    if output.is_link() or output.kind() == "other":
        kind = "a link" if output.is_link() else "a pipe or a device"
        raise FileExistsError(f"The output must be a regular file, but {text} is {kind}. Choose another path.")
    if commit.is_part(output.name) and commit.index_of(output.parent):
        raise FileExistsError(f"The output {text} would become a part of a sharded checkpoint. Choose another path.")
    return output


def export(arguments: argparse.Namespace) -> None:
    """Write a checkpoint's weights as safetensors, for ``from_pretrained`` or PEFT."""
    if "://" in arguments.output:
        raise ValueError(f"The output must be a local folder, but is {arguments.output}. Upload it afterwards.")
    dtype = options.dtype("--dtype", arguments.dtype)
    folder = Path(arguments.output).expanduser()
    with open_from_arguments(arguments) as reader:
        verify_with_bar(reader)
        checkpoint = require_lightning_checkpoint(reader.outline(), reader.location)
        plan = Export(reader, checkpoint, arguments.prefix, dtype, arguments.max_shard_size)
        with progress_bar("Writing", plan.size) as progress:
            plan.write(folder, progress)
    for remark in plan.remarks:
        print(f"warning: {plain(remark)}", file=sys.stderr)
    print(f"Wrote {plan.count} tensors ({size_text(plan.size)}) to {plain(folder)}.")
