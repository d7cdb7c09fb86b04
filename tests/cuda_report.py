"""`make test-cuda`: the tests, the demo and the benchmarks on GPUs, with a report to attach to a bug.

The most valuable parts come first, the report is written as they end, and a second run goes on where the first stopped.
It installs nothing and needs no network. Arguments that it does not know go to pytest.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import TorchElasticEnvironment

from lightning_hsdp.mesh.connection import connect
from lightning_hsdp.mesh.groups import own_group
from tests import devices, journal
from tests.ranks import ROOT, command, run

NEEDED = ("lightning", "jsonargparse", "docstring_parser", "psutil", "pytest", "cloudpickle")
OPTIONAL = ("transformers", "peft", "torchdata", "pytest-xdist")
PROBE = "Collectives between ranks"


def version(package):
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def machine(device):
    lines = [
        f"{len(os.sched_getaffinity(0))} cores, Python {platform.python_version()}, torch {torch.__version__}",
        ", ".join(f"{package} {version(package)}" for package in ("lightning", *OPTIONAL)),
    ]
    if device == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        lines.append(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
        lines.append(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}")
    return lines


def _reduce_on_two_groups(device):
    rank = int(os.environ["RANK"])
    own = devices.accelerator_class(device).get_parallel_devices(4)[rank]
    torch.get_device_module(device).set_device(own)
    connect(TorchElasticEnvironment(), dist.Backend.default_device_backend_map[device], own, None, offload=False)
    total = torch.ones(2**16, device=own)
    dist.all_reduce(total)
    dist.all_reduce(total, group=own_group("probe", [[0, 1], [2, 3]], None))
    assert total.eq(8).all()
    return dist.get_backend()


def probe(device):
    """If it fails where ranks share a GPU, they use gloo."""
    backend = run(partial(_reduce_on_two_groups, device), deadline=60)[0]
    shared = devices.shares_gpus(device, 4)
    return [f"Four ranks use {backend}{', each as a host of its own, over loopback' * shared}."]


def tests(device, arguments, stage, selection):
    """NCCL's kernels spin while they wait, so ranks that share a GPU slow each other. Few tests run at once."""
    on_nccl = devices.shares_gpus(device, 4) and not devices.backend(device, 4)
    workers = max(min(len(os.sched_getaffinity(0)) * 3 // 4, 3 if on_nccl else 12), 2)
    parallel = ["-n", workers, "--maxschedchunk", 1] if importlib.util.find_spec("xdist") else []
    options = ["--device", device, "-q", "--disable-warnings", "-p", "tests.journal", "-m", selection, *parallel]
    # An empty selection is no failure, since an earlier run may have passed it all.
    fine = pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED
    command("-m", "pytest", *options, *arguments, deadline=7200, check=fine, cwd=ROOT, TEST_STAGE=stage)
    return []


def demo(device):
    """`make demo`, with its four ranks on however many GPUs there are. The simulator takes only a few batches."""
    shared = [f"--config={ROOT}/configs/laptop.yaml", "--trainer.enable_progress_bar=false"]
    shared += [f"--trainer.limit_train_batches={30 if device == 'cuda' else 3}", "--trainer.limit_val_batches=2"]
    stages = [
        ("fit", 4, "--trainer.max_epochs=1"),
        ("fit", 2, "--ckpt_path=last", "--data.batch_size=16"),
        ("predict", 1, "--ckpt_path=last", "--trainer.strategy.shard_size=1"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [
            command("-m", "examples.gpt", stage, *shared, *devices.cli_flags(device, ranks), *rest, cwd=folder)
            for stage, ranks, *rest in stages
        ]
    return re.findall(r"HSDP mesh: .*|step \d+: validation loss [\d.]+|Sample: .{,100}", "".join(outputs))


def benchmark(device, name, *arguments):
    steps = 20 if device == "cuda" else 1
    output = command(
        "-m", f"benchmarks.{name}", "--device", device, "--steps", steps, *arguments, deadline=900, cwd=ROOT
    )
    return re.findall(r"^(?:.*medians of .*|\|.*)$", output, re.M)


def stages(device, arguments):
    """By their titles, in the order of their value."""
    selections = {"The main paths": "essential", "What only a GPU shows": "gpu", "The other tests": "not gpu"}
    essential, gpu_only, others = (
        {title: partial(tests, device, arguments, title, m)} for title, m in selections.items()
    )
    return {
        "Machine": partial(machine, device),
        PROBE: partial(probe, device),
        **essential,
        "A Llama of 1B parameters, eager": partial(benchmark, device, "llama", "--modes", "eager"),
        "A Llama of 1B parameters, compiled": partial(benchmark, device, "llama", "--modes", "compiled"),
        **gpu_only,
        "The demo, under Lightning's launcher": partial(demo, device),
        "Host time": partial(benchmark, device, "host"),
        **others,
    }


def carry_out(title, stage):
    print(f"{title}...", flush=True)
    start = time.monotonic()
    try:
        outcome, lines = "passed", stage()
    except (AssertionError, subprocess.TimeoutExpired) as error:
        outcome, lines = "failed", str(error).splitlines()[-40:]
    journal.note(title, outcome, time.monotonic() - start, lines)
    print(*lines, f"{title}: {outcome}", sep="\n", flush=True)


def section(title, entries):
    own, results = entries.get(title), [entry for entry in entries.values() if entry["stage"] == title]
    failures = [entry for entry in results if entry["outcome"] == "failed"]
    counts = Counter(entry["outcome"] for entry in results)
    lines = [", ".join(f"{count} {outcome}" for outcome, count in counts.items())] if counts else []
    for failure in failures:
        lines += ["", f"FAILED {failure['name']}", *failure["lines"]]
    lines += own["lines"] if own and not failures else []
    if older := [entry for entry in results or [own] if entry and entry["code"] != journal.code_version()]:
        lines.append(f"Results from before the package's code last changed: {len(older)}.")
    state = f"{own['outcome']} in {own['seconds']:.0f} s" if own else "not finished" if results else "not reached"
    return "\n".join([f"## {title}: {state}", *(["", "```", *lines, "```"] if lines else [])])


def write(report, device, titles):
    entries, parts = journal.read(), [f"# lightning_hsdp on {device}"]
    if os.environ.get("TEST_SHARED_BACKEND"):
        parts.append("**NCCL could not run between ranks on one GPU, so ranks that share one have used gloo.**")
    report.write_text("\n\n".join([*parts, *(section(title, entries) for title in titles)]) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--device", default="cuda", choices=["cuda", "sim"], help="the simulator rehearses the command")
    parser.add_argument("--folder", type=Path, default=Path(), help="for the report and its journal")
    parser.add_argument("--afresh", action="store_true", help="forget what earlier runs have done")
    options, arguments = parser.parse_known_args()
    device = os.environ["TEST_DEVICE"] = options.device
    if missing := [package for package in NEEDED if not importlib.util.find_spec(package)]:
        raise SystemExit(f"{sys.executable} lacks {', '.join(missing)}. Install them, or pass PYTHON=... to make.")
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} in {sys.executable} sees no GPU.")
    devices.prepare()
    options.folder.mkdir(parents=True, exist_ok=True)
    report = (options.folder / f"{device}-report.md").resolve()
    os.environ[journal.VARIABLE] = str(report.with_suffix(".jsonl"))
    if options.afresh:
        report.with_suffix(".jsonl").unlink(missing_ok=True)

    planned, over = stages(device, arguments), threading.Event()

    def keep_writing():
        while not over.wait(2):
            write(report, device, planned)

    (writer := threading.Thread(target=keep_writing, daemon=True)).start()
    for title, stage in planned.items():
        # Pytest's arguments may have left tests out before, and the journal tells it which are done.
        if title not in journal.done() or stage.func in (machine, tests):
            carry_out(title, stage)
        if title == PROBE and title not in journal.done() and devices.shares_gpus(device, 4):
            os.environ["TEST_SHARED_BACKEND"] = "gloo"
    over.set()
    writer.join()
    write(report, device, planned)
    failed = planned.keys() - journal.done()
    print(f"{'Something FAILED' if failed else 'All passed'}. The report is {report}.")
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
