"""Before a run on an untested torch: finding out whether FSDP2 and autograd still work as the engine assumes.

Importing the package has checked that the private names exist. This trains a tiny model on the job's own mesh and device,
beside a plain copy, and compares what happens. It takes a fraction of a second.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from lightning_hsdp import runtime
from lightning_hsdp._torch import names
from lightning_hsdp._torch.fsdp2.group import HSDPParamGroup
from lightning_hsdp._torch.fsdp2.parameter import HSDPParam
from lightning_hsdp._torch.fsdp2.state import HSDPState
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.config.options import Dtypes
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine import step
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.engine.precision import ShardedPrecision
from lightning_hsdp.engine.protocol.barriers import Barriers, Progress, Waiting
from lightning_hsdp.engine.protocol.gathers import GatherCoordinator
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.unit_hooks import EngineHooks
from lightning_hsdp.mesh.placement import whole
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.random_state import random_states, set_random_states
from lightning_hsdp.weights.init.initialization import Initialization

_WIDTH = 16
_STEPS = 2
_MICRO_BATCHES = 2
# Of a gradient's norm. It leaves room for TF32 and half precision, and a lost micro-batch or a stale weight is far beyond it.
_TOLERANCE = 0.05
# What FSDP2 must tell the engine of a unit, in one forward and backward.
_FORWARD = ["before_all_gather", "after_all_gather", "before_forward", "after_forward", "before_reshard"]
_BACKWARD = ["before_all_gather", "after_all_gather", "reduce_gradients", "before_reshard"]


class BrokenAssumptionError(RuntimeError):
    """This version of torch does something in another way than the engine relies on."""


class _PassedDtypes(set[Dtypes]):
    """Those with which the ranks have passed."""


def check_untested_torch(topology: Topology, dtypes: Dtypes) -> None:
    """On all ranks. It does nothing on a tested version, or if these ranks have passed with these dtypes before."""
    passed = runtime.for_this_world(_PassedDtypes)
    if names.is_tested() or dtypes in passed:
        return
    advice = f"lightning_hsdp is tested with torch {', '.join(names.TESTED)}."
    try:
        run_self_check(topology, dtypes)
    except Exception as error:
        raise RuntimeError(
            f"torch {torch.__version__} has failed the self-check, so training with it could be wrong: {error}\n{advice} Install one of those."
        ) from error
    passed.add(dtypes)
    rank_zero_warn(
        f"torch {torch.__version__} is untested, but has passed a short self-check. {advice} Compare a short run with DDP before a long one."
    )


def run_self_check(topology: Topology, dtypes: Dtypes) -> None:
    if changed := _changed_signatures():
        raise BrokenAssumptionError(f"FSDP2 has changed the arguments of {', '.join(changed)}.")
    states = random_states(topology.device)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            _compare_training(topology, Dtypes())
            if dtypes.autocast is not None and dtypes.param is None:  # Some weights are then gathered in half.
                _compare_training(topology, dtypes)
    finally:
        set_random_states(states, topology.device)


def _changed_signatures() -> list[str]:
    """The methods whose arguments are no longer those of the override. One that takes ``**kwargs`` passes any on."""
    changed = []
    for cls in (HSDPState, HSDPParamGroup, HSDPParam):
        (base,) = cls.__bases__
        for name, ours in vars(cls).items():
            theirs = getattr(base, name, None)
            if inspect.isfunction(ours) and inspect.isfunction(theirs) and not _takes_same_arguments(ours, theirs):
                changed.append(f"`{base.__name__}.{name}`")
    return changed


def _takes_same_arguments(ours: Callable[..., object], theirs: Callable[..., object]) -> bool:
    own = inspect.signature(ours).parameters
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in own.values())
    return takes_any or list(own) == list(inspect.signature(theirs).parameters)


class _Probe(nn.Module):
    """The root has a layer before the units and one after them. A step calls the last unit twice."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(_WIDTH, _WIDTH)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.Tanh()) for _ in range(2))
        self.last = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, batch: Tensor) -> Tensor:
        hidden = self.first(batch)
        for block in (*self.blocks, self.blocks[-1]):
            hidden = hidden + block(hidden)
        return self.last(hidden).to(batch.dtype).square().mean()


def _compare_training(topology: Topology, dtypes: Dtypes) -> None:
    device = topology.device
    torch.default_generator.manual_seed(0)
    with torch.device("cpu"):
        plain = _Probe().float()
        batches = torch.randn(_STEPS, _MICRO_BATCHES, topology.data_parallel.size, 4, _WIDTH, dtype=torch.float32).to(
            device
        )
    module = copy.deepcopy(plain)
    params = list(module.parameters())
    plain.to(device)

    def autocast() -> AbstractContextManager[object]:
        return torch.autocast(device.type, dtypes.autocast, cache_enabled=False) if dtypes.autocast else nullcontext()

    problems: list[str] = []
    with _sharded(module, topology, dtypes) as model:
        hooks = _RecordingHooks(model.units[1], model)
        for micro_batches in batches:
            for index, by_rank in enumerate(micro_batches):
                with autocast():
                    expected = plain(by_rank)
                expected.backward()
                model.barriers.before_training_call("the self-check", starts_step=index == 0)
                batch = by_rank[topology.data_parallel.rank]
                with step.forward(model, True, [batch]), autocast():
                    loss = module(batch)
                if any(param.has_gathered_memory for unit in model.units[1:] for param in unit.params):
                    problems.append("A unit's weights were not freed after its forward.")
                # The first backward of a step is started as user code would, and the other directly.
                with model.accumulating(index < _MICRO_BATCHES - 1):
                    step.backward([model], ShardedPrecision(), loss, Tensor.backward, has_hooks=index == 0)
            model.coordinator.serve_until_all_arrive()
            model.finish_reductions()
            problems += _update_and_compare(params, plain)
        if hooks.calls != (_FORWARD + _BACKWARD) * _STEPS * _MICRO_BATCHES:
            problems.append(f"FSDP2 has called the overrides of a unit in another order: {hooks.calls[:12]}.")

    def raise_problems() -> None:
        if problems:
            raise BrokenAssumptionError(" ".join(dict.fromkeys(problems)))

    topology.world.together(raise_problems)


@torch.no_grad()
def _update_and_compare(params: list[nn.Parameter], plain: nn.Module) -> list[str]:
    """Take a step of SGD through the references that were made before sharding."""
    problems = []
    for param, reference in zip(params, plain.parameters(), strict=True):
        assert reference.grad is not None
        if param.grad is None:
            problems.append("A parameter has got no gradient.")
            continue
        if not (whole(param.grad) - reference.grad).norm() <= _TOLERANCE * reference.grad.norm():
            problems.append("The gradients differ from those of a plain model.")
        param.sub_(param.grad)
        reference.sub_(reference.grad)
        param.grad = None
        reference.grad = None
    return problems


class _Healthy:
    """The job's own barriers report a failure of the self-check."""

    is_interrupted = False
    save_has_failed = False

    def have_all_failed_here(self) -> bool:
        return False

    def raise_failed_save(self) -> None:
        pass

    def absent_ranks(self) -> list[int]:
        return []

    def waiting_at(self, barrier: Waiting) -> AbstractContextManager[None]:
        return nullcontext()


@contextmanager
def _sharded(module: nn.Module, topology: Topology, dtypes: Dtypes) -> Iterator[ShardedModel]:
    """With a protocol of its own, so that the job's counts and plans do not change."""
    link = Link(topology, None)
    coordinator = GatherCoordinator(topology.replica.host)
    coordinator.start_run(topology.world, topology.same_batch.size)
    options = ShardingOptions(wrap_policy=[nn.Sequential], dtypes=dtypes)
    with coordinator.spmd_region():
        model = ShardedModel(module, link, ShardTracker(coordinator), options, Initialization(None, None))
    ranks = topology.world, topology.replica.host
    model.barriers = Barriers(coordinator, *ranks, link, None, _Healthy(), Progress(), runtime.PendingSignals())
    try:
        yield model
    finally:
        coordinator.end_run()
        model.take_apart()


class _RecordingHooks(EngineHooks):
    def __init__(self, unit: Unit, model: ShardedModel) -> None:
        super().__init__(unit, model.schedule, model.gradients)
        self.calls: list[str] = []
        unit.attach(self)

    def __getattribute__(self, name: str) -> object:
        if name in _FORWARD or name in _BACKWARD:
            self.calls.append(name)
        return super().__getattribute__(name)
