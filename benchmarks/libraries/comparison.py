"""Running one library's workflow under each strategy, and judging the results."""

import gc
import importlib
import math
import pkgutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import lightning as L
import numpy as np
import torch
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.libraries import ranks
from benchmarks.libraries.workflows import Result

TOLERANCE = 1e-5
# How far training must move the weights, so that a fault in it would show.
LEAST_MOVEMENT = 50 * TOLERANCE


@dataclass
class Record:
    """What one rank has seen."""

    # For each field of the workflow's `Result`, its arrays by name.
    arrays: dict = field(default_factory=dict)
    # Under DDP, the trained parameters before the first optimizer step.
    first_weights: list = field(default_factory=list)
    # Under HSDP, the number of units whose parameters were sharded over all ranks at an optimizer step.
    units: int = 0

    def note_first_weights(self, optimizer, *_):
        if not self.first_weights:
            params = [param for group in optimizer.param_groups for param in group["params"]]
            self.first_weights = [to_array(param) for param in params if param.requires_grad]

    def note_units(self, *_):
        if not self.units:
            # A library may hide its Trainer and its model, so FSDP2's objects are looked for on the heap.
            groups = [each for each in gc.get_objects() if issubclass(type(each), FSDPParamGroup)]
            self.units = sum(group.mesh_info.shard_mesh_size == ranks.WORLD_SIZE for group in groups)


def to_array(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().numpy()
    return np.array(value, dtype=np.float64)


def flatten(value, name=""):
    """The arrays in nested dicts and lists, by their paths."""
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {name: to_array(value)}
    return {path: array for key, item in value.items() for path, array in flatten(item, f"{name}/{key}").items()}


def make_strategy(name):
    """A registered name as it is, or an instance of the class at that path with default options."""
    return pkgutil.resolve_name(name)() if "." in name else name


def skip_all_reduce():
    """Break DDP, so that each rank trains on its own gradients."""
    construct = DistributedDataParallel.__init__

    def construct_with_hook(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.register_comm_hook(None, noop_hook)

    DistributedDataParallel.__init__ = construct_with_hook


def on_rank(workflow, entry, mode):
    record = Record()
    if mode == "ddp":
        strategy = workflow.DDP
        register_optimizer_step_pre_hook(record.note_first_weights)
    elif mode == "control":
        strategy = workflow.DDP
        skip_all_reduce()
    else:
        # DDP's ranks never import the package, so that its patches cannot change the reference.
        from lightning_hsdp.sharding import units

        strategy = workflow.HSDP
        register_optimizer_step_pre_hook(record.note_units)
        if mode == "split":
            units.SMALL_BLOCK = 0
    L.seed_everything(0, verbose=False)
    result = entry(partial(make_strategy, strategy))
    record.arrays = {part: flatten(value) for part, value in result._asdict().items()}
    return record


def distance(found, expected):
    """The largest difference, relative to the largest value if that is above 1. A NaN equals only a NaN."""
    if found is None or expected is None or found.shape != expected.shape:
        return math.inf
    differ = (found != expected) & ~(np.isnan(found) & np.isnan(expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    largest = np.abs(found[differ] - expected[differ]).max(initial=0) / scale
    return math.inf if np.isnan(largest) else largest


def worst(records, reference, part):
    """The largest distance from the same rank of the reference, and the array that has it."""
    pairs = [(ours.arrays[part], theirs.arrays[part]) for ours, theirs in zip(records, reference, strict=True)]
    return max(
        (distance(found.get(name), expected.get(name)), name)
        for found, expected in pairs
        for name in found.keys() | expected.keys()
    )


def movement(record, part):
    """How far the parameters started from the nearest array of the result: the median, weighted by their sizes."""
    arrays = record.arrays[part].values()
    distances = [min(distance(array, first) for array in arrays) for first in record.first_weights]
    return np.median(np.repeat(distances, [first.size for first in record.first_weights]))


def flaw(reference, control):
    """Why equality with the reference would prove nothing, if that is so. The control is DDP without its all-reduce."""
    for record in reference:
        if not record.first_weights:
            return "no optimizer has stepped"
        for part in ("weights", "reloaded"):
            if any(np.isnan(array).any() for array in record.arrays[part].values()):
                return f"`{part}` holds a NaN"
            if not LEAST_MOVEMENT <= (moved := movement(record, part)) < math.inf:
                return f"`{part}` must hold trained weights, but they have moved by {moved:.0e}"
    for part in Result._fields:
        if worst(control, reference, part)[0] <= TOLERANCE:
            return f"`{part}` is the same without the all-reduce"
    return None


def verdict(records, reference):
    units = min(record.units for record in records)
    if not units:
        return "NOT SHARDED"
    found = {part: worst(records, reference, part) for part in Result._fields}
    distances = ", ".join(f"{part} {value:.0e}" for part, (value, _) in found.items())
    details = f"{distances}; training moved {movement(reference[0], 'weights'):.0e}; units: {units}"
    largest, name = max(found.values())
    return f"equals DDP ({details})" if largest <= TOLERANCE else f"DIFFERS most in {name or 'predictions'} ({details})"


def outcomes(name, modes, folder, deadline):
    """A line of text for each mode, and one more for each if the workflow has a `run_as_advised`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        workflow = importlib.import_module(f"benchmarks.libraries.workflows.{name.replace('-', '_')}")
    # This leaves what the imports have made out of the search for units.
    gc.freeze()
    found = judge(workflow, workflow.run, modes, folder, deadline)
    if hasattr(workflow, "run_as_advised"):
        advised = judge(workflow, workflow.run_as_advised, modes, folder / "advised", deadline)
        found |= {f"{mode}, as advised": outcome for mode, outcome in advised.items()}
    return found


def judge(workflow, entry, modes, folder, deadline):
    def run(mode):
        return ranks.run(partial(on_rank, workflow, entry, mode), folder / mode, deadline)

    try:
        reference = run("ddp")
        control = run("control")
    except (ranks.RankError, TimeoutError) as error:
        return dict.fromkeys(modes, f"NO REFERENCE, since DDP fails: {error}")
    if reason := flaw(reference, control):
        return dict.fromkeys(modes, f"NO REFERENCE, since under DDP {reason}")
    found = {}
    for mode in modes:
        try:
            found[mode] = verdict(run(mode), reference)
            if found[mode].startswith("DIFFERS") and worst(run("ddp"), reference, "weights")[0] > TOLERANCE:
                found[mode] = "NO REFERENCE, since two runs under DDP differ"
        except ranks.RankError as error:
            found[mode] = f"error: {error}"
        except TimeoutError as error:
            found[mode] = f"HANG: {error}"
    return found
