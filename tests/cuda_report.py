"""`make test-cuda`: the GPU tests, the demo and the host-time benchmark, with a report to attach to a bug.

It installs nothing and needs no network. Its arguments go to pytest.
"""

import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from tests.devices import cli_flags
from tests.ranks import ROOT, command

REPORT = Path("cuda-report.md").resolve()
NEEDED = ("lightning", "jsonargparse", "docstring_parser", "psutil", "pytest", "cloudpickle")
OPTIONAL = ("transformers", "peft", "torchdata", "pytest-xdist")


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def machine():
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    return [
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores",
        f"Python {platform.python_version()}, torch {torch.__version__}",
        f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}",
        ", ".join(f"{package} {version(package)}" for package in ("lightning", *OPTIONAL)),
    ]


def tests():
    """Each test starts up to four ranks, and they all take turns on the GPU."""
    workers = min(len(os.sched_getaffinity(0)) * 3 // 4, 12)
    parallel = ["-n", workers, "--maxschedchunk", 1] if importlib.util.find_spec("xdist") else []
    arguments = ["--device", "cuda", "-q", "-rfEs", "--disable-warnings", *parallel, *sys.argv[1:]]
    output = command("-m", "pytest", *arguments, deadline=3600, cwd=ROOT)
    return output.rpartition("short test summary info")[2].splitlines()[1:][-20:]


def demo():
    """`make demo`, with its four ranks on however many GPUs there are."""
    shared = [f"--config={ROOT}/configs/laptop.yaml", "--trainer.enable_progress_bar=false"]
    stages = [
        ("fit", 4, "--trainer.max_epochs=1"),
        ("fit", 2, "--ckpt_path=last", "--data.batch_size=16"),
        ("predict", 1, "--ckpt_path=last", "--trainer.strategy.shard_size=1"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [
            command("-m", "examples.gpt", stage, *shared, *cli_flags("cuda", ranks), *rest, cwd=folder)
            for stage, ranks, *rest in stages
        ]
    return re.findall(r"HSDP mesh: .*|step \d+: validation loss [\d.]+|Sample: .{,100}", "".join(outputs))


def host_time():
    output = command("-m", "benchmarks.host", "--device", "cuda", "--steps", 20, cwd=ROOT)
    return output[output.index("Host time") :].splitlines()


def section(title, part):
    """Whether the part passed, and its text."""
    print(f"{title}...", flush=True)
    start = time.monotonic()
    try:
        passed, lines = True, part()
    except (AssertionError, subprocess.TimeoutExpired) as error:
        passed, lines = False, str(error).splitlines()[-40:]
    heading = f"## {title}{'' if passed else ': FAILED'} ({time.monotonic() - start:.0f} s)"
    print(text := "\n".join([heading, "", "```", *lines, "```"]), flush=True)
    return passed, text


def write(sections):
    REPORT.write_text("\n\n".join(["# lightning_hsdp on CUDA", *(text for _, text in sections)]) + "\n")


def main():
    if missing := [package for package in NEEDED if not importlib.util.find_spec(package)]:
        raise SystemExit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or pass PYTHON=... to make.")
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} in {sys.executable} sees no GPU.")
    sections = [section("Machine", machine)]
    with ThreadPoolExecutor() as pool:  # The demo mostly waits for its processes to start. The benchmark runs alone.
        sections += pool.map(section, ("Tests", "Demo"), (tests, demo))
    write(sections)
    write(sections := [*sections, section("Host time", host_time)])
    failed = not all(passed for passed, _ in sections)
    print(f"{'Something FAILED' if failed else 'All passed'}. The report is {REPORT}.")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
