"""The usual workflow of libraries that are built on Lightning, on two CPU ranks, under DDP and with one line changed.

python -m benchmarks.libraries [--split] [--logs FOLDER] [NAME ...]

It needs the environment of `make bench-libraries`, and tests the lightning_hsdp of the checkout that it is run from.
"""

import argparse
import importlib.metadata
import multiprocessing
import os
import pkgutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.libraries import workflows

# A workflow's file has the name of its library on PyPI.
LIBRARIES = [module.name.replace("_", "-") for module in pkgutil.iter_modules(workflows.__path__)]
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "MPLBACKEND": "agg",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYANNOTE_METRICS_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def compare(*arguments):
    """Runs in a process of its own, so that no library meets another's patches or settings."""
    from benchmarks.libraries.comparison import outcomes

    return outcomes(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(LIBRARIES)}")
    parser.add_argument(
        "--split", action="store_true", help="run once more, with small blocks as units, like large ones"
    )
    parser.add_argument("--deadline", type=float, default=120, help="seconds after which a run counts as a hang")
    parser.add_argument("--logs", type=Path, help="keep each run's files and each rank's output in this folder")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.names) - set(LIBRARIES)):
        parser.error(f"There is no workflow for {', '.join(unknown)}. Choose from {', '.join(LIBRARIES)}.")

    os.environ.update(ENVIRONMENT)
    names = arguments.names or LIBRARIES
    modes = ["default", "split"] if arguments.split else ["default"]
    equal = dict.fromkeys(modes, 0)
    with tempfile.TemporaryDirectory() as temporary:
        for name in names:
            folder = Path(arguments.logs or temporary).resolve() / name
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                found = pool.submit(compare, name, modes, folder, arguments.deadline).result()
            for mode, outcome in found.items():
                print(f"{name} {importlib.metadata.version(name)}, {mode}: {outcome}", flush=True)
            for mode in modes:
                equal[mode] += found[mode].startswith("equals DDP")
    for mode, count in equal.items():
        print(f"{mode}: {count} of {len(names)} equal DDP.")
    raise SystemExit(any(count < len(names) for count in equal.values()))


if __name__ == "__main__":
    main()
