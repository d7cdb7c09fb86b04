"""Turn any checkpoint into one ordinary .ckpt file."""

import argparse
import posixpath

from lightning_hsdp.checkpoint.format import full_writer
from lightning_hsdp.checkpoint.opening import require_lightning_checkpoint
from lightning_hsdp.checkpoint.storage import commit
from lightning_hsdp.checkpoint.storage.location import Location
from lightning_hsdp.cli.common import open_from_arguments, plain, progress_bar, verify_with_bar
from lightning_hsdp.support.messages import size_text


def _output(text: str) -> Location:
    output = Location.of(text)
    if output.is_dir() or posixpath.basename(text) in ("", ".", ".."):
        raise IsADirectoryError(f"The output must be a file, but {text} is a folder. Add a file name.")
    if output.is_link() or output.kind() == "other":
        kind = "a link" if output.is_link() else "a pipe or a device"
        raise FileExistsError(f"The output must be a regular file, but {text} is {kind}. Choose another path.")
    if commit.is_part(output.name) and commit.index_of(output.parent):
        raise FileExistsError(f"The output {text} would become a part of a sharded checkpoint. Choose another path.")
    return output


def run(arguments: argparse.Namespace) -> None:
    output = _output(arguments.output)
    with open_from_arguments(arguments) as stored:
        verify_with_bar(stored)
        with progress_bar("Reading", stored.size) as progress:
            checkpoint = require_lightning_checkpoint(
                stored.load(None, None, optimizers=True, progress=progress), stored.location
            )
        with progress_bar("Writing", stored.size) as progress:
            full_writer.write(checkpoint, output, progress)
    print(f"Wrote {plain(output)} ({size_text(output.size())}).")
