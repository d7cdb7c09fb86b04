"""Show a checkpoint's step, mesh and sizes."""

import argparse
import json
from typing import Any

from torch import Tensor

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.checkpoint.format.layout import SECTION
from lightning_hsdp.checkpoint.format.sharded_reader import ShardedReader
from lightning_hsdp.checkpoint.opening import require_lightning_checkpoint
from lightning_hsdp.checkpoint.storage.integrity import check_files
from lightning_hsdp.cli.common import open_from_arguments, plain
from lightning_hsdp.mesh.axes import AXES, shape_text
from lightning_hsdp.support.messages import size_text


def _bytes(tree: Any) -> int:
    return sum(leaf.numel() * leaf.itemsize for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


def run(arguments: argparse.Namespace) -> None:
    with open_from_arguments(arguments) as stored:
        check_files(stored.blocks())
        checkpoint = require_lightning_checkpoint(stored.outline(), stored.location)
    section = checkpoint.get(SECTION, {})
    weights = {str(key): value for key, value in checkpoint["state_dict"].items() if isinstance(value, Tensor)}
    facts = {
        "path": str(stored.location),
        "type": "sharded" if isinstance(stored, ShardedReader) else "full",
        "format": section.get("format"),
        "step": checkpoint.get("global_step"),
        "epoch": checkpoint.get("epoch"),
        "mesh": dict(zip(AXES, section["mesh"], strict=False)) if "mesh" in section else None,
        "elements": sum(tensor.numel() for tensor in weights.values()),
        "model_bytes": _bytes(weights),
        "optimizer_bytes": [_bytes(optimizer.get("state")) for optimizer in checkpoint.get("optimizer_states", [])],
        "files": stored.file_count,
        "disk_bytes": stored.size,
        "tensors": {
            key: {"shape": list(t.shape), "dtype": str(t.dtype).removeprefix("torch.")} for key, t in weights.items()
        },
    }
    print(json.dumps(facts, indent=2, default=str) if arguments.json else _text(facts, weights))


def _text(facts: dict[str, Any], weights: dict[str, Tensor]) -> str:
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
