"""What the commands share: safe text, progress bars and opening a checkpoint."""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tqdm import tqdm

from lightning_hsdp.checkpoint import opening
from lightning_hsdp.checkpoint.storage.integrity import ReportProgress
from lightning_hsdp.mesh.host import HostGroup


def plain(text: object) -> str:
    """The text with control characters escaped. Names come from files, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[ReportProgress]:
    """A bar over ``total`` bytes, which appears only if the work takes more than a second."""
    with tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=1, leave=False) as bar:
        yield bar.update


def open_from_arguments(arguments: argparse.Namespace) -> AbstractContextManager[opening.CheckpointReader]:
    """Open the command's checkpoint, which can run code only with ``--trust``."""
    return opening.open_checkpoint(arguments.checkpoint, not arguments.trust, HostGroup())


def verify_with_bar(reader: opening.CheckpointReader) -> int:
    """Check all checksums, and return the number of bytes that had a checksum."""
    total = sum(block.size for block in reader.blocks())
    with progress_bar("Verifying", total) as progress:
        opening.verify(reader, HostGroup(), progress)
    return total
