"""The manual's snippets run, and the links, commands and messages that it quotes exist."""

import ast
import importlib.util
import inspect
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import lightning as L
import pytest
import torch
import yaml
from jsonargparse import ArgumentParser
from lightning.pytorch.strategies import Strategy

from lightning_hsdp import HSDPStrategy
from lightning_hsdp.cli.main import main
from lightning_hsdp.cli.models import instantiate
from tests.ranks import ROOT, run_fresh
from tests.support import QUIET, Net, batches, fit, hsdp, loader

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CONTRIBUTING = ROOT / "CONTRIBUTING.md"
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", CONTRIBUTING]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def snippets(language, pages=MANUAL):
    return [text for page in pages for text in re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)]


def prose(page):
    """The page without its code blocks, in which a comment looks like a heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub gives the page's headings. A repeated heading gets a number."""
    found = set()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        name = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        anchor = name
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{name}-{repeats}"
        found.add(anchor)
    return found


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

    # A snippet registers a strategy's name, which must not reach other tests.
    run_fresh(body, deadline=300)
    commands = [line for text in snippets("sh") for line in text.splitlines() if line.startswith("lightning-hsdp ")]
    assert [main(shlex.split(line)[1:]) for line in commands] == [0] * 6


def test_the_sample_test_for_contributors_passes():
    (text,) = snippets("python", [CONTRIBUTING])
    names = {"__name__": "__main__"}
    exec(text, names)
    (test,) = (value for name, value in names.items() if name.startswith("test_"))
    test("cpu")


def test_yaml_snippets_give_a_strategy():
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--trainer.strategy", type=Strategy)
    built = [instantiate(parser, parser.parse_object(yaml.safe_load(text))) for text in snippets("yaml")]
    assert {type(config.trainer.strategy) for config in built} == {HSDPStrategy}


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_links_every_page():
    linked = {ROOT / link for link in re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md"))}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@each_page
def test_commands_name_make_targets_modules_and_files_that_exist(page):
    text = page.read_text()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.M)) <= set(targets)
    modules = re.findall(r"-m ((?:benchmarks|examples|tests)(?:\.\w+)+)", text)
    assert [module for module in modules if importlib.util.find_spec(module) is None] == []
    files = re.findall(r"\b(?:benchmarks|configs|examples|tests)/[\w/]+\.\w+", text)
    assert [file for file in files if not (ROOT / file).exists()] == []


def test_the_troubleshooting_table_quotes_real_messages():
    nodes = (node for path in (ROOT / "lightning_hsdp").rglob("*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    table = prose(ROOT / "docs/clusters.md").partition("## Error messages")[2]
    cells = re.findall(r"^\| (`.*?) \|", table, re.M)
    messages = [message.strip("`") for cell in cells for message in cell.split("` or `")]
    # The code fills in a rank's name for "rank N", and other text for "...".
    fragments = [part.strip() for message in messages for part in re.split(r"[Rr]ank N|\.\.\.", message)]
    assert fragments
    assert [fragment for fragment in fragments if fragment not in strings] == []


def test_every_option_is_documented():
    # The API reference is generated from the signature, so it would name every option by itself.
    text = "".join(page.read_text() for page in MANUAL if page.name != "api.md")
    plumbing = {"accelerator", "parallel_devices", "cluster_environment", "precision_plugin"}
    assert [
        name for name in inspect.signature(HSDPStrategy).parameters if f"`{name}`" not in text and name not in plumbing
    ] == []


def test_the_architecture_page_names_only_code_that_exists():
    package = ROOT / "lightning_hsdp"
    text = (ROOT / "docs/architecture.md").read_text()
    words = set(re.findall(r"\w+", " ".join(f"{path.stem} {path.read_text()}" for path in package.rglob("*.py"))))
    for path in re.findall(r"`([\w/]+(?:\.py|/))`", text):
        assert (ROOT / path).exists() or any(package.rglob(path)), path
    spans = re.findall(r"`([\w.]+)`", text) + re.findall(r"^```mermaid\n(.*?)^```", text, re.M | re.S)
    names = set(re.findall(r"\b(?:\w+_\w+|[A-Z]+[a-z]+[A-Z]\w+)\b", " ".join(spans))) - {"sequenceDiagram"}
    assert len(names) > 50 and names <= words
