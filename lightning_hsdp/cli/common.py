"""What the commands share: sizes, progress bars and opening a checkpoint."""

import argparse
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tqdm import tqdm

from lightning_hsdp.checkpoint import reading
from lightning_hsdp.checkpoint.storage.integrity import Progress
from lightning_hsdp.mesh.host import HostGroup


def plain(text: object) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*) *(?:([kmgt])(i?))?(b?)", text.strip().lower())
    if not found or not (found[2] or found[4]) or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a size with a unit, such as 80GB or 500MiB, but is {text!r}")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Progress]:
    with tqdm(desc=title, total=total, unit="B", unit_scale=True, delay=1, leave=False) as bar:
        yield bar.update


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a file, a folder or a URL")
    parser.add_argument(
        "--trust", action="store_true", help="load with weights_only=False, which lets the checkpoint run code"
    )


def open_checkpoint(arguments: argparse.Namespace) -> AbstractContextManager[reading.Stored]:
    return reading.opened(arguments.checkpoint, not arguments.trust, HostGroup())


def verify_with_bar(stored: reading.Stored) -> int:
    """Returns the bytes that had a checksum."""
    total = sum(block.size for block in stored.blocks())
    with progress_bar("Verifying", total) as progress:
        reading.verify(stored, HostGroup(), progress)
    return total
