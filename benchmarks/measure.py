"""What the benchmarks share: starting ranks, quiet Trainers, peak memory and tables."""

import gc
import logging
import os
import subprocess
import sys
import warnings
from unittest import mock

import lightning as L
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

from lightning_hsdp.replica_sync import overlapped


def run_ranks(module, ranks, arguments=()):
    """Outside a launcher, run the module under torchrun and exit."""
    if "RANK" not in os.environ:
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
        ]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        raise SystemExit(subprocess.run([*launcher, "-m", module, *arguments], env=env, check=False).returncode)


def start(device):
    warnings.simplefilter("ignore")
    os.environ["KINETO_LOG_LEVEL"] = "6"
    for name in ("lightning.pytorch", "lightning.fabric", "torch.distributed"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")


def layout():
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    return dist.get_world_size() // per_node, per_node


def quiet_trainer(device, strategy, **arguments):
    nodes, per_node = layout()
    off = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return L.Trainer(
        accelerator=device,
        devices=per_node,
        num_nodes=nodes,
        strategy=strategy,
        num_sanity_val_steps=0,
        **{**off, **arguments},
    )


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def peak_tensor_bytes(device, work):
    """The most bytes of tensors alive at once while ``work`` runs, beyond those alive before, on the fullest rank."""
    gc.collect()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return max(from_all_ranks(torch.cuda.max_memory_allocated() - before))
    # The profiler sees no thread of ours but this one, so `replica_sync` does its work here.
    inline = mock.patch.object(overlapped._Thread, "run", lambda _, exchange, *__: exchange())
    with inline, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
        gc.collect()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return max(from_all_ranks(peak))


def _status(field):
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) * 1024 for line in file if line.startswith(field))


def peak_resident_bytes(work):
    """How far this process's resident set rises while ``work`` runs. It counts mapped files too. Linux only."""
    gc.collect()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = _status("VmRSS")
    work()
    return _status("VmHWM") - before


def verdict(value, at_most=None, at_least=None, digits=2):
    if at_most is None and at_least is None:
        return f"{value:.{digits}f}"
    met = value <= at_most if at_least is None else value >= at_least
    return (
        f"{value:.{digits}f} ({'' if met else 'MISSED: '}{f'<= {at_most}' if at_least is None else f'>= {at_least}'})"
    )


def table(title, header, rows):
    if not dist.is_initialized() or dist.get_rank() == 0:
        lines = [header, ["---"] * len(header), *rows]
        print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
