"""The arguments and the entry point of the `lightning-hsdp` command. The commands are in `lightning_hsdp.cli`.

This module stands beside the package, because importing any part of the package imports torch and Lightning, which
takes seconds. `--help`, `--version` and a mistyped argument need neither.
"""

import argparse
import re
import runpy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import yaml

# The keys of `lightning_hsdp.planning.optimizers.OPTIMIZERS`, for the help text. A test compares the two.
OPTIMIZERS = ("adam", "fused-adam", "momentum", "sgd")


def main() -> int:
    """Runs the command that `sys.argv` gives, and returns its exit status."""
    arguments = parse_arguments(None)
    from lightning_hsdp.cli.main import run

    return run(arguments)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """The arguments, with the command's name as ``command``. Help and usage errors raise `SystemExit`."""
    parser = argparse.ArgumentParser(
        "lightning-hsdp", description="Work with checkpoints and plan runs, without a GPU."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary, add_arguments in [
        ("inspect", "Show a checkpoint's step, mesh and sizes.", _add_inspect_arguments),
        ("verify", "Check that a checkpoint is whole and can be loaded.", _add_checkpoint),
        ("consolidate", "Turn any checkpoint into one ordinary .ckpt file.", _add_consolidate_arguments),
        ("export", "Write a checkpoint's weights as safetensors, for from_pretrained or PEFT.", _add_export_arguments),
        (
            "plan",
            "Estimate memory and traffic for each possible shard_size and tensor_parallel_size, and recommend one.",
            _add_plan_arguments,
        ),
    ]:
        add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser.parse_args(argv)


def _version() -> str:
    """`lightning_hsdp.__version__`, read without importing the package."""
    return runpy.run_path(str(Path(__file__).parent / "lightning_hsdp" / "version.py"))["__version__"]


def _add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a folder or a URL")
    parser.add_argument(
        "--trust", action="store_true", help="load with weights_only=False, which lets the checkpoint run code"
    )


def _add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with every tensor of the model")


def _add_consolidate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser)
    parser.add_argument("output", help="the file to write")


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_checkpoint(parser)
    parser.add_argument("output", help="the local folder to write")
    parser.add_argument(
        "--prefix", help="export only keys that begin with this, without it (default: the Hugging Face model inside)"
    )
    parser.add_argument("--dtype", help="convert floating-point tensors: bfloat16, float16, float32 or float64")
    parser.add_argument("--max-shard-size", type=_size, default="5GB", help="of each file (default: 5GB)")


def _add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a LightningCLI config, an import path (package.module.Class), or a Hugging Face name or config")
    add("--nodes", type=int, help="default: the config's, or 1")
    add("--devices", type=int, help="for each node (default: the config's)")
    add("--memory", type=_size, required=True, help="of one device, such as 80GB")
    add("--link", type=_speed, help="between nodes, such as 25Gbit")
    add(
        "--step-time",
        type=_seconds,
        help="of an optimizer step on one node, such as 1.5s; with it and --link, a replica_sync is recommended",
    )
    add("--batch-shape", type=_shape, help="of one rank's input, such as 4,2048; without it, activations are left out")
    add("--precision", help="default: the config's, or 32-true")
    add("--accumulate", type=int, help="micro-batches in an optimizer step (default: the config's, or 1)")
    add(
        "--optimizer",
        help=f"{', '.join(OPTIMIZERS)} or an import path (default: the config's or the module's, or adam)",
    )
    add("--zero2", action="store_true", help="keep weights gathered from forward to backward")
    add("--activation-checkpointing", action="store_true", help="recompute each unit")
    add("--replica-sync", type=_replica_sync, help="fp32, bf16, int8, int4, diloco, or such as '{every: 50, delay: 5}'")
    add("--tensor-parallel-size", type=int, help="default: the config's, or the smallest that fits")
    add("--backend", choices=["nccl", "gloo"], help="default: nccl, or gloo if the config trains on CPU")
    add("--model-class", help="for a config that does not name it")
    add("--init-args", type=_mapping, default={}, help="the model's arguments, such as '{width: 512}'")
    add("--json", action="store_true", help="print JSON, in bytes and seconds")


def _size(text: str) -> int:
    """A size such as 80GB or 500MiB, in bytes."""
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if not found or not (found[2] or found[4]) or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a size with a unit, such as 80GB or 500MiB, but is {text!r}")
    base = 1024 if found[3] else 1000
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))


def _speed(text: str) -> float:
    """A speed such as 25Gbit or 3GB/s, in bytes per second."""
    found = re.fullmatch(r"(\d+\.?\d*) *([kKmMgGtT])(bit|bit/s|bps|b/s|B/s|Bps)", text.strip())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a speed with a unit, such as 25Gbit or 3GB/s, but is {text!r}")
    speed = float(found[1]) * 1000 ** " kmgt".index(found[2].lower())
    return speed if "B" in found[3] else speed / 8


def _seconds(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(m?s)?", text.strip())
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a time above 0, such as 1.5s or 300ms, but is {text!r}")
    return float(found[1]) / (1000 if found[2] == "ms" else 1)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*( *[,x] *[1-9]\d*)*", text.strip()):
        raise argparse.ArgumentTypeError(f"must be sizes such as 4,2048, but is {text!r}")
    return tuple(map(int, re.findall(r"\d+", text)))


def _mapping(text: str) -> dict[str, object]:
    with suppress(yaml.YAMLError):
        value = yaml.safe_load(text)
        if isinstance(value, dict):
            return value
    raise argparse.ArgumentTypeError(f"must be a YAML mapping, such as '{{width: 512}}', but is {text!r}")


def _replica_sync(text: str) -> str | dict[str, object]:
    """A mode's name, or a mapping of `DiLoCo`'s arguments."""
    if ":" not in text:
        return text
    given = _mapping(text)
    from lightning_hsdp import DiLoCo

    unknown = given.keys() - {field.name for field in fields(DiLoCo)}
    if unknown:
        raise argparse.ArgumentTypeError(f"must have only DiLoCo's arguments, but has {unknown.pop()!r}")
    return given
