"""The console script answers without torch unless it runs a command."""

import subprocess
import sys

import pytest

import lightning_hsdp
import lightning_hsdp_cli
from lightning_hsdp.planning.optimizers import OPTIMIZERS
from tests.ranks import ROOT

SCRIPT = """
import sys

from lightning_hsdp_cli import main

try:
    main()
finally:
    print("imported:", sorted({"torch", "lightning", "lightning_hsdp"} & sys.modules.keys()))
"""


def output_of(*arguments):
    command = [sys.executable, "-c", SCRIPT, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=60).stdout


@pytest.mark.parametrize("command", [[], ["inspect"], ["verify"], ["consolidate"], ["export"], ["plan"]], ids=str)
def test_help_imports_neither_torch_nor_lightning(command):
    output = output_of(*command, "--help")
    assert output.startswith(" ".join(["usage: lightning-hsdp", *command]))
    assert output.endswith("imported: []\n")


def test_version_is_the_packages_and_is_read_without_importing_it():
    assert output_of("--version") == f"lightning-hsdp {lightning_hsdp.__version__}\nimported: []\n"


def test_the_console_script_runs_a_command_and_returns_its_status(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "argv", ["lightning-hsdp", "verify", str(tmp_path / "missing.ckpt")])
    assert lightning_hsdp_cli.main() == 1
    assert "missing.ckpt" in capsys.readouterr().err


def test_the_help_names_the_optimizers_that_plan_knows():
    assert tuple(OPTIMIZERS) == lightning_hsdp_cli.OPTIMIZERS
