"""Check that a checkpoint is whole and can be loaded."""

import argparse

from lightning_hsdp.checkpoint.reading import lightning_only
from lightning_hsdp.cli.common import open_checkpoint, plain, verify_with_bar
from lightning_hsdp.support.messages import size_text


def run(arguments: argparse.Namespace) -> None:
    with open_checkpoint(arguments) as stored:
        size = verify_with_bar(stored)
        lightning_only(stored.outline(), stored.location)
    extent = (
        f"{size_text(size)} match their checksums" if size else "it has no checksums, so only its structure was checked"
    )
    print(f"OK: {plain(stored.location)}: {extent}.")
