"""The API reference, the Makefile and the workflows agree with the code and with pyproject.toml."""

import re

import pytest

from docs import generate_api
from tests.ranks import ROOT

MAKEFILE = (ROOT / "Makefile").read_text()


@pytest.mark.quick
def test_the_api_reference_is_up_to_date():
    assert generate_api.PAGE.read_text() == generate_api.render(), "Run `make api`."


def test_the_floors_that_make_installs_are_those_that_the_package_declares():
    project = (ROOT / "pyproject.toml").read_text()
    dependencies = re.search(r"^dependencies = (.*)", project, re.M)[1]
    declared = dict(re.findall(r'"([\w-]+)(?:\[\w+\])?>=([\d.]+)', dependencies))
    pins = re.search(r"^FLOORS := (.*)", MAKEFILE, re.M)[1]
    assert {name: version.removesuffix(".0") for name, version in re.findall(r"([\w-]+)==([\d.]+)", pins)} == declared
    python = re.search(r'^requires-python = ">=(.*)"', project, re.M)[1]
    assert f"\nFLOOR_PYTHON ?= {python}\n" in MAKEFILE


def test_the_workflows_name_make_targets_that_exist():
    text = "".join(path.read_text() for path in (ROOT / ".github/workflows").glob("*.yml"))
    named = set(re.findall(r"(?:run: make|- target:) ([\w-]+)", text))
    for matrix in re.findall(r"target: \[(.*)\]", text):
        named.update(matrix.split(", "))
    assert {"lint", "test-floors", "test-newest-all"} <= named <= set(re.findall(r"^([\w-]+):", MAKEFILE, re.M))
