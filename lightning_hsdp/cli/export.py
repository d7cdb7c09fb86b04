"""Write a checkpoint's weights as safetensors, for from_pretrained or PEFT."""

import argparse
import sys
from pathlib import Path

from lightning_hsdp.checkpoint.export import Export
from lightning_hsdp.checkpoint.reading import lightning_only
from lightning_hsdp.cli import common
from lightning_hsdp.config import options
from lightning_hsdp.support.messages import size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_checkpoint(parser)
    parser.add_argument("output", help="the local folder to write")
    parser.add_argument(
        "--prefix", help="export only keys that begin with this, without it (default: the Hugging Face model inside)"
    )
    parser.add_argument("--dtype", help="convert floating-point tensors: bfloat16, float16, float32 or float64")
    parser.add_argument("--max-shard-size", type=common.parse_size, default="5GB", help="of each file (default: 5GB)")


def run(arguments: argparse.Namespace) -> None:
    if "://" in arguments.output:
        raise ValueError(f"The output must be a local folder, but is {arguments.output}. Upload it afterwards.")
    dtype, folder = options.dtype("--dtype", arguments.dtype), Path(arguments.output).expanduser()
    with common.open_checkpoint(arguments) as stored:
        common.verify_with_bar(stored)
        export = Export(
            stored, lightning_only(stored.outline(), stored.location), arguments.prefix, dtype, arguments.max_shard_size
        )
        with common.progress_bar("Writing", export.size) as progress:
            export.write(folder, progress)
    for remark in export.remarks:
        print(f"warning: {common.plain(remark)}", file=sys.stderr)
    print(f"Wrote {export.count} tensors ({size_text(export.size)}) to {common.plain(folder)}.")
