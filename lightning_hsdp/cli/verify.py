"""Check that a checkpoint is whole and can be loaded."""

import argparse

from lightning_hsdp.checkpoint.opening import require_lightning_checkpoint
from lightning_hsdp.cli.common import open_from_arguments, plain, verify_with_bar
from lightning_hsdp.support.messages import size_text


def run(arguments: argparse.Namespace) -> None:
    with open_from_arguments(arguments) as stored:
        size = verify_with_bar(stored)
        require_lightning_checkpoint(stored.outline(), stored.location)
    extent = (
        f"{size_text(size)} match their checksums" if size else "it has no checksums, so only its structure was checked"
    )
    print(f"OK: {plain(stored.location)}: {extent}.")
