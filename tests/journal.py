"""What a run of `make test-cuda` has done so far, so that the next one goes on from there.

As a pytest plugin, it notes each test when that ends, and leaves out those that need not run again.
"""

import functools
import hashlib
import json
import os
from pathlib import Path

VARIABLE = "TEST_JOURNAL"
_ROOT = Path(__file__).parent.parent


@functools.cache
def code_version():
    files = sorted((_ROOT / "lightning_hsdp").rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


def note(name, outcome, seconds, lines=(), stage=None):
    entry = {"name": name, "outcome": outcome, "seconds": seconds, "lines": list(lines), "stage": stage}
    with open(os.environ[VARIABLE], "a") as file:
        print(json.dumps({**entry, "code": code_version()}), file=file)


def read():
    """The latest entry for each name. A line that a kill has cut short has no end, and does not count."""
    path = Path(os.environ[VARIABLE])
    lines = path.read_text().splitlines() if path.exists() else []
    entries = [json.loads(line) for line in lines if line.count('{"name"') == 1 and line.endswith('"}')]
    return {entry["name"]: entry for entry in entries}


def done():
    return {name for name, entry in read().items() if entry["outcome"] != "failed"}


def pytest_collection_modifyitems(config, items):
    finished = done()
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in finished])
    items[:] = [item for item in items if item.nodeid not in finished]


def pytest_runtest_logreport(report):
    is_news = report.when == "call" or not report.passed
    if is_news and "PYTEST_XDIST_WORKER" not in os.environ:
        lines = report.longreprtext.splitlines()[-120:] if report.failed else []
        note(report.nodeid, report.outcome, report.duration, lines, os.environ["TEST_STAGE"])
