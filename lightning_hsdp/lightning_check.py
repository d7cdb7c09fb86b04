"""The self-check that an untested version of Lightning must pass before a run.

Each adapter has a module `assumptions.py`, whose ``ASSUMPTIONS`` map a sentence to a function that raises if the sentence
is false. Those functions run plain Trainers or Fabrics on the CPU. They do so in a subprocess, so that they leave no trace
in this process's seeds, signal handlers, logs or rank.
"""

import functools
import importlib
import inspect
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from lightning_hsdp import runtime
from lightning_hsdp.support.libraries import is_among
from lightning_hsdp.support.messages import rank_zero_warn

# Seconds. Nearly all of the check's time goes into importing torch, which a cluster's file system can make slow.
_TIMEOUT = 600
# The beginnings of environment variables that would make the subprocess take itself for a rank of this job.
_JOB_VARIABLES = (
    "SLURM_",
    "TORCHELASTIC_",
    "LSB_",
    "JSM_",
    "OMPI_",
    "PMI",
    "LT_",
    "PL_",
    "MASTER_",
    "LOCAL_",
    "NODE_RANK",
    "GROUP_RANK",
    "RANK",
    "WORLD_SIZE",
)


def check_lightning(version: str, tested: Sequence[str], assumptions: str) -> None:
    """Refuse an untested version that breaks an assumption, and warn of one that breaks none.

    ``assumptions`` is the name of their module. Each rank checks its own installation before it connects, so all ranks
    refuse without waiting for each other.
    """
    if is_among(version, tested) or assumptions in runtime.passed_self_checks:
        return
    if failures := _failures_in_subprocess(assumptions):
        lines = "".join(f"\n- {failure}" for failure in failures)
        raise RuntimeError(
            f"Lightning {version} has failed the self-check, so training with it could be wrong:{lines}"
            f"\nlightning_hsdp is tested with Lightning {', '.join(tested)}. Install one of those."
        )
    runtime.passed_self_checks.add(assumptions)
    rank_zero_warn(
        f"Lightning {version} is untested, but has passed a short self-check. lightning_hsdp is tested with Lightning {', '.join(tested)}. Compare a short run with DDP before a long one."
    )


def _failures_in_subprocess(assumptions: str) -> tuple[str, ...]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    environment["PYTHONWARNINGS"] = "ignore"
    with tempfile.TemporaryDirectory(prefix="hsdp-self-check-") as folder:
        report = Path(folder, "report.json")
        code = f"from {__name__} import write_report; write_report({assumptions!r}, {str(report)!r})"
        finished = subprocess.run(
            [sys.executable, "-c", code],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT,
        )
        if not report.exists():
            raise RuntimeError(
                f"This version of Lightning is untested, and its self-check ended with status {finished.returncode} and no result:\n{finished.stderr[-2000:]}"
            )
        return tuple(json.loads(report.read_text()))


# In the subprocess


def write_report(assumptions: str, path: str) -> None:
    Path(path).write_text(json.dumps(failures_of(assumptions)))


def failures_of(assumptions: str) -> list[str]:
    """A line for each assumption of that module which is false. The checks write files into the working directory."""
    failures = []
    for sentence, check in importlib.import_module(assumptions).ASSUMPTIONS.items():
        try:
            check()
        except Exception as error:
            failures.append(f"We assume that {sentence}, but: {type(error).__name__}: {error}")
    return failures


def expect(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"{what} should be {expected!r}, and is {found!r}.")


def expect_signatures(signatures: Mapping[str, Mapping[str, str]]) -> None:
    """For each module or class, by its import path: the parameters of its functions, without ``self``.

    More parameters may follow a list that ends in "...".
    """
    for path, functions in signatures.items():
        owner = pkgutil.resolve_name(path)
        for name, listed in functions.items():
            expected = listed.removesuffix("...").split()
            found = [each for each in inspect.signature(getattr(owner, name)).parameters if each != "self"]
            if listed.endswith("..."):
                found = found[: len(expected)]
            expect(f"the signature of `{path}.{name}`", found, expected)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of an instance, class or module as `Patches` would, which takes only the targets in its table."""
    with ExitStack() as undo:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)
        yield


@contextmanager
def expect_calls(owners: Mapping[str, object], expected: str) -> Iterator[None]:
    """Check that the block makes exactly these calls of the methods that they name, in this order.

    ``expected`` has words such as "loop.run", where "loop" is a key of ``owners``. "/loop.run" is that call's return.
    """
    events = expected.split()
    found: list[str] = []

    def spy_on(call: str) -> None:
        key, name = call.split(".")
        original = getattr(owners[key], name)

        @functools.wraps(original)
        def spy(*args: Any, **kwargs: Any) -> object:
            found.append(call)
            result = original(*args, **kwargs)
            found.append(f"/{call}")
            return result

        spies.enter_context(replaced(owners[key], name, spy))

    with ExitStack() as spies:
        for call in {event.removeprefix("/") for event in events}:
            spy_on(call)
        yield
    expect("the order of calls", " ".join(event for event in found if event in events), " ".join(events))
