"""Running a command. The module `lightning_hsdp_cli`, beside the package, defines the arguments."""

import argparse
import sys
from collections.abc import Sequence

from lightning_hsdp.cli import checkpoint_commands, plan
from lightning_hsdp.cli.common import plain
from lightning_hsdp_cli import parse_arguments

_COMMANDS = {
    "inspect": checkpoint_commands.inspect,
    "verify": checkpoint_commands.verify,
    "consolidate": checkpoint_commands.consolidate,
    "export": checkpoint_commands.export,
    "plan": plan.run,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `lightning-hsdp` in this process with ``argv``, or else with `sys.argv`, and returns its exit status."""
    return run(parse_arguments(argv))


def run(arguments: argparse.Namespace) -> int:
    """Runs the parsed command and returns its exit status. A failure is printed without a traceback."""
    try:
        _COMMANDS[arguments.command](arguments)
    except Exception as error:
        for line in f"error: {error or type(error).__name__}".split("\n"):
            print(plain(line), file=sys.stderr)
        return 1
    return 0
