"""Write a checkpoint's weights as safetensors, for from_pretrained or PEFT."""

import argparse
import sys
from pathlib import Path

from lightning_hsdp.checkpoint.export import Export
from lightning_hsdp.checkpoint.opening import require_lightning_checkpoint
from lightning_hsdp.cli import common
from lightning_hsdp.config import options
from lightning_hsdp.support.messages import size_text


def run(arguments: argparse.Namespace) -> None:
    if "://" in arguments.output:
        raise ValueError(f"The output must be a local folder, but is {arguments.output}. Upload it afterwards.")
    dtype, folder = options.dtype("--dtype", arguments.dtype), Path(arguments.output).expanduser()
    with common.open_from_arguments(arguments) as stored:
        common.verify_with_bar(stored)
        export = Export(
            stored,
            require_lightning_checkpoint(stored.outline(), stored.location),
            arguments.prefix,
            dtype,
            arguments.max_shard_size,
        )
        with common.progress_bar("Writing", export.size) as progress:
            export.write(folder, progress)
    for remark in export.remarks:
        print(f"warning: {common.plain(remark)}", file=sys.stderr)
    print(f"Wrote {export.count} tensors ({size_text(export.size)}) to {common.plain(folder)}.")
