"""Turn any checkpoint into one ordinary .ckpt file."""

import argparse

from lightning_hsdp.checkpoint import full
from lightning_hsdp.checkpoint.location import Location
from lightning_hsdp.checkpoint.reading import checked
from lightning_hsdp.cli.common import add_checkpoint, open_checkpoint, plain, progress_bar, size_text, verify_with_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint(parser)
    parser.add_argument("output", help="the file to write")


def run(arguments: argparse.Namespace) -> None:
    output = Location.of(arguments.output)
    if output.is_dir():
        raise IsADirectoryError(f"The output must be a file, but {output} is a folder. Add a file name.")
    with open_checkpoint(arguments) as stored:
        verify_with_bar(stored)
        size = sum(file.size() for file in stored.files)
        with progress_bar("Reading", size) as progress:
            checkpoint = checked(stored.load(None, None, optimizers=True, progress=progress), stored.location)
        with progress_bar("Writing", size) as progress:
            full.write(checkpoint, output, progress)
    print(f"Wrote {plain(output)} ({size_text(output.size())}).")
