"""The entry point."""

import argparse
import sys
from collections.abc import Sequence

from lightning_hsdp.cli import consolidate, export, inspect, plan, verify
from lightning_hsdp.cli.common import plain


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "lightning-hsdp", description="Work with checkpoints and plan runs, without a GPU."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (inspect, verify, consolidate, export, plan):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        arguments.run(arguments)
    except Exception as error:
        print("\n".join(map(plain, f"error: {error or type(error).__name__}".split("\n"))), file=sys.stderr)
        return 1
    return 0
