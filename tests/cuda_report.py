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
    workers = min(len(os.sched_getaffinity(0)) // 2, 8)
    parallel = ["-n", workers, "--dist", "worksteal"] if importlib.util.find_spec("xdist") else []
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


def main():
    if missing := [package for package in NEEDED if not importlib.util.find_spec(package)]:
        raise SystemExit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or pass PYTHON=... to make.")
    if not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} in {sys.executable} sees no GPU.")
    report, failed = ["# lightning_hsdp on CUDA"], False
    for title, part in {"Machine": machine, "Tests": tests, "Demo": demo, "Host time": host_time}.items():
        print(f"{title}...", flush=True)
        start = time.monotonic()
        try:
            verdict, lines = "", part()
        except (AssertionError, subprocess.TimeoutExpired) as error:
            failed, verdict, lines = True, ": FAILED", str(error).splitlines()
        report += ["", f"## {title}{verdict} ({time.monotonic() - start:.0f} s)", "", "```", *lines, "```"]
        REPORT.write_text("\n".join(report) + "\n")
        print(*lines, sep="\n", flush=True)
    print(f"{'Something FAILED' if failed else 'All passed'}. The report is {REPORT}.")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
