"""What one GPU can show of a large job: a Llama of 1.1B parameters, beside a hand-written FSDP2 loop.

python -m benchmarks.llama [--device cuda]

Each is rank 0 of a 4x8 mesh on the fake backend, in bf16-mixed. Kernels, copies, streams and memory are real, and no
bytes travel. On the simulator, a tiny model rehearses the command.
"""

import argparse
import gc
import statistics
from functools import partial

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks import fake_mesh, host, measure
from benchmarks.turns import WARM_UP, Run

FULL = host.Shape(blocks=16, width=2048, heads=32, key_heads=8, hidden=8192, vocabulary=32768, tokens=2048)
BATCH, PROFILED_STEPS, AT_LEAST = 4, 2, 0.98
# The hand-written loop gathers every weight in half. By default, the strategy computes what DDP would.
ROWS = {
    "Hand-written FSDP2": host.by_hand,
    "HSDPStrategy, `param_dtype`": partial(host.ours, mixed_precision={"param_dtype": "bf16", "reduce_dtype": "fp32"}),
    "HSDPStrategy": host.ours,
}


def build(device, shape, compiled):
    with device:
        model = host.Llama(**shape._asdict())
    for block in model.blocks if compiled else ():
        block.compile(backend="inductor" if device.type == "cuda" else "aot_eager")
    return model


def idle_share(spans):
    """Of the time from the first start to the last end, the share that no span covers."""
    spans = sorted(spans)
    idle, end = 0.0, spans[0][0]
    for start, finish in spans:
        idle += max(start - end, 0)
        end = max(end, finish)
    return idle / (end - spans[0][0])


def idle_time(device, run):
    """The profiler slows the host, so this errs on the high side."""
    activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
    with profile(activities=[activity]) as profiler:
        for _ in range(PROFILED_STEPS):
            run.advance()
        torch.get_device_module(device).synchronize()
    kernels = [event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA]
    return f"{idle_share([(each.start, each.end) for each in kernels]):.1%}" if kernels else "no kernels seen"


def start(device, train):
    """A run, and its peak of memory in a steady step, without what was there before it."""
    module = torch.get_device_module(device)
    gc.collect()
    before = module.memory_allocated()
    run = Run(device.type, train)
    module.reset_peak_memory_stats()
    run.advance()
    return run, module.max_memory_allocated() - before


def compare(device, compiled, steps):
    shape = FULL if device.type == "cuda" else host.Shape(blocks=2)
    data = host.batches(device, WARM_UP + 1 + steps + PROFILED_STEPS, shape, BATCH)
    arguments = device, partial(build, device, shape, compiled), data, 1, "bf16-mixed"
    runs, peaks = zip(*(start(device, partial(train, *arguments)) for train in ROWS.values()), strict=True)
    in_half, by_default = host.take_turns(runs, steps)
    speeds = "", measure.verdict(1 / in_half, at_least=AT_LEAST), f"{1 / by_default:.2f}"
    rows = []
    for name, run, peak, speed in zip(ROWS, runs, peaks, speeds, strict=True):
        tokens = BATCH * shape.tokens / statistics.median(run.seconds)
        rows.append([name, f"{tokens:,.0f}", speed, f"{peak / 1e9:.2f}", idle_time(device, run)])
        run.advance()
    measure.table(
        f"A Llama on {device.type}, {'compiled' if compiled else 'eager'}, medians of {steps} turns",
        ["", "Tokens a second", "Speed over hand-written", "Peak GB", "Idle"],
        rows,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cuda", "sim"])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    arguments = parser.parse_args()
    device = fake_mesh.first_device(arguments.device)
    measure.hush()
    with fake_mesh.joined(device=device):
        for mode in arguments.modes:
            compare(device, mode == "compiled", arguments.steps)


if __name__ == "__main__":
    main()
