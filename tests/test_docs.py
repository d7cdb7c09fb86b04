"""The README's and the docs' snippets run, and their links lead somewhere."""

import inspect
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.strategies import Strategy

from lightning_hsdp import HSDPStrategy
from lightning_hsdp.cli.main import main
from lightning_hsdp.cli.models import instantiate
from tests.ranks import ROOT, run
from tests.support import QUIET, Net, batches, fit, hsdp, loader

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language):
    return [text for page in PAGES for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)]


def test_python_and_command_snippets_run():
    Path("accelerate.yaml").write_text("fsdp_config: {fsdp_version: 2}")
    Path("configs").symlink_to(ROOT / "configs")

    def scaled_down(**arguments):
        return L.Trainer(**{**arguments, **QUIET, "accelerator": "cpu", "devices": 4, "num_nodes": 1, "max_epochs": 1})

    def body():
        fit(trainer := hsdp("cpu"), model := Net(), 1)
        lightning = SimpleNamespace(Trainer=scaled_down, Callback=L.Callback, LightningModule=L.LightningModule)
        given = {
            "L": lightning,
            "torch": torch,
            "HSDPStrategy": HSDPStrategy,
            "MyModule": Net,
            "loader": loader(batches(1)),
        }
        for text in snippets("python"):
            trains = ".fit(" in text
            exec(
                text.replace("import lightning as L\n", ""),
                {**given, "trainer": trainer, "model": Net() if trains else model},
            )

    run(body, deadline=300)
    commands = [line for text in snippets("sh") for line in text.splitlines() if line.startswith("lightning-hsdp ")]
    assert [main(shlex.split(line)[1:]) for line in commands] == [0] * 5


def test_yaml_snippets_give_a_strategy():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--trainer.strategy", type=Strategy)
    built = [instantiate(parser, parser.parse_object(yaml.safe_load(text))) for text in snippets("yaml")]
    assert {type(config.trainer.strategy) for config in built} == {HSDPStrategy}


def test_links_and_make_targets_exist():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for page in PAGES:
        text = page.read_text()
        assert all((page.parent / link).exists() for link in re.findall(r"\]\((?!http)([^)#]+)", text)), page
        assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.M)) <= set(targets), page


def test_every_option_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    plumbing = {"accelerator", "parallel_devices", "cluster_environment", "precision_plugin"}
    assert [
        name for name in inspect.signature(HSDPStrategy).parameters if f"`{name}`" not in text and name not in plumbing
    ] == []
