"""What the benchmarks share: starting ranks, quiet Trainers, peak memory and tables."""

import gc
import itertools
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

from lightning_hsdp.replica_sync import executors

QUIET = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)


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


def hush():
    warnings.simplefilter("ignore")
    os.environ["KINETO_LOG_LEVEL"] = "6"
    for name in ("lightning.pytorch", "lightning.fabric", "torch.distributed"):
        logging.getLogger(name).setLevel(logging.ERROR)


def start(device):
    hush()
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")


def layout():
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    return dist.get_world_size() // per_node, per_node


def quiet_trainer(device, strategy, **arguments):
    nodes, per_node = layout()
    return L.Trainer(
        accelerator=device,
        devices=per_node,
        num_nodes=nodes,
        strategy=strategy,
        num_sanity_val_steps=0,
        **{**QUIET, **arguments},
    )


class AfterStep(L.Callback):
    def __init__(self, call):
        self.call = call

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            self.call()


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def peak_tensor_bytes(device, work, mapped_file=None):
    """The most bytes of tensors alive at once while ``work`` runs, beyond those alive before, on the fullest rank.

    The profiler reports mapping a file as an allocation of its size, so `mapped_file` gives a size to leave out.
    """
    gc.collect()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return max(from_all_ranks(torch.cuda.max_memory_allocated() - before))
    # The profiler sees no thread of ours but this one, so `replica_sync` does its work here.
    inline = mock.patch.object(executors.ThreadExecutor, "run", lambda _, exchange, *__: exchange())
    with inline, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
        gc.collect()
    changes = _allocations(profiler.profiler.kineto_results.experimental_event_tree())
    return max(from_all_ranks(max(itertools.accumulate(size for size in changes if abs(size) != mapped_file))))


def _allocations(tree):
    """Sizes in order, negative for a free.

    The profiler misses the odd free on one of gloo's threads. Such a buffer shows when its memory is handed out again,
    and is taken as freed right away.
    """
    events = []
    while tree:
        tree += (event := tree.pop()).children
        if event.name == "[memory]":
            events.append((event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size))
    changes, live = [], {}
    for _, start, size in sorted(events):
        if size < 0:
            live.pop(start, None)
        elif size > 2**16:
            for other in [other for other, (end, _) in live.items() if other < start + size and start < end]:
                _, index = live.pop(other)
                changes[index].append(-changes[index][0])
            live[start] = start + size, len(changes)
        changes.append([size])
    return itertools.chain.from_iterable(changes)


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
