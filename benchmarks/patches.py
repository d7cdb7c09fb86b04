"""What each patch that is there only for speed saves, on the model of `benchmarks.host`.

python -m benchmarks.patches

A run without the patch takes turns with one that has it.
"""

import argparse
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch

from benchmarks import fake_mesh, host, measure
from benchmarks.turns import WARM_UP, Run
from lightning_hsdp.support.patches import Patches

# A patch that saves less should go.
LEAST_RATIO = 1.02


class WithSGD(host.Llama):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-4, momentum=0.9, foreach=True)


def without(row):
    replace = Patches.replace

    def unless_skipped(patches, owner, target, value):
        if target != row:
            replace(patches, owner, target, value)

    return mock.patch.object(Patches, "replace", unless_skipped)


CASES = {
    "FSDP2's profiler labels are skipped": (host.Llama, partial(without, "_fsdp_param_group.record_function")),
    "AdamW gets local shards": (host.Llama, partial(without, "Optimizer._init_group")),
    "SGD gets local shards": (WithSGD, partial(without, "torch.optim.sgd.sgd")),
}


class RunInside(Run):
    def __init__(self, context, *arguments):
        self._context = context
        super().__init__(*arguments)

    def advance(self):
        with self._context():
            super().advance()


def ratio(device, build, switched_off, steps):
    train = partial(host.ours, device, build, host.batches(device, WARM_UP + steps), 1, "32-true")
    runs = [RunInside(context, device.type, train) for context in (nullcontext, switched_off)]
    (found,) = host.take_turns(runs, steps)
    for run in runs:
        run.advance()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    device = fake_mesh.first_device("cpu")
    torch.set_num_threads(1)
    measure.hush()
    with fake_mesh.joined(device=device):
        ratios = {name: ratio(device, *case, steps) for name, case in CASES.items()}
    rows = [[name, f"{found:.2f}", "keep" if found >= LEAST_RATIO else "drop"] for name, found in ratios.items()]
    measure.table(f"A step without each patch, medians of {steps} turns", ["Patch", "Ratio", "Verdict"], rows)


if __name__ == "__main__":
    main()
