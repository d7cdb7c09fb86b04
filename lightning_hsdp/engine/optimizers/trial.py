"""Finding out what an optimizer needs, by letting twins of it train a few small tensors.

One twin trains them all together, as one process would. Beside it, each tensor gets a call of its own, as it might on
its owner. A difference shows that the optimizer couples its parameters. The gradients are of very different sizes, so
that a global clip or a guard comes into play, and the step counters jump to each number in the optimizer's code and
settings, and far ahead, so that whatever waits for a certain step does too.

A kernel may round a stack of matrices otherwise than one. So a small difference is let pass if each tensor, trained
beside the others, comes out the same to the last bit whatever their values are.
"""

import inspect
import math
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hsdp._torch.optim import OutOfReach, opened, without_step_hooks
from lightning_hsdp._torch.tensors import TorchDispatchMode, operator_name, tree_leaves
from lightning_hsdp.engine.optimizers.contents import leaves, mapped, parameters
from lightning_hsdp.engine.optimizers.draws import Draws
from lightning_hsdp.engine.optimizers.reading import thresholds
from lightning_hsdp.engine.optimizers.twins import fingerprint, fingerprints, holders, switches, twin_of
from lightning_hsdp.engine.whole.operators import is_elementwise

# The longest side of a small tensor. Some optimizers treat a matrix as one only from this size on.
_SIDE = 128
# For each step, the sizes of every other tensor's gradient.
_SCALES = [(1.0, 1.0), (1e3, 1e-3), (1e-4, 1e-4), (1e-3, 1e3), (1.0, 1.0), (1e3, 1.0), (torch.nan, 1.0)]
# After so many steps, the counters jump to just below a multiple of most round numbers.
_FIRST_STEPS, _FAR_AHEAD = 3, 504_000 - 2
# The most numbers that the counters jump to after that.
_MOST_JUMPS = 12
# What rounding in bfloat16 may change of an update.
_ROUNDING = 0.1
_DEPENDS = "one's update depends on the others"
_OUT_OF_REACH = "it reaches them other than through its `param_groups`"
_KEEPING_ELEMENTS = {"detach", "alias", "view_as_real", "view_as_complex", "normal_", "uniform_", "bernoulli_"}


@dataclass
class Findings:
    """The defaults are for an optimizer of which nothing is known."""

    # Why the twins could not run, or how they differed.
    failure: str | None = None
    coupling: str | None = None
    is_elementwise: bool = False
    reads_loss: bool = False
    # Whether its state is in a tensor class of its own, as quantized state is.
    has_own_tensors: bool = False
    draws: bool = True
    edits_gradients: bool = True
    # Whether it does anything with a parameter that has no gradient.
    uses_idle: bool = True


def small_shape(shape: Collection[int]) -> tuple[int, ...]:
    return tuple(min(side, _SIDE) for side in shape)


def samples(optimizer: Optimizer) -> list[Tensor]:
    """Of each kind of parameter: the first two, from a large group, the last, and two that have one shape.

    An optimizer that knows their names may pair them, so it gets all that a block is likely to have.
    """
    first = 10 if any("param_names" in group for group in optimizer.param_groups) else 2
    kinds: dict[Any, list[Tensor]] = {}
    settings = switches(optimizer)
    for index, group in sorted(enumerate(optimizer.param_groups), key=lambda each: -len(each[1]["params"])):
        own = str([value for name, value in settings if name.startswith(f"param_groups[{index}]")])
        for param in group["params"]:
            if param.is_floating_point() or param.is_complex():
                kinds.setdefault((own, param.ndim, param.dtype), []).append(param)
    chosen: set[int] = set()
    for kind in kinds.values():
        common = Counter(small_shape(param.shape) for param in kind).most_common(1)[0][0]
        chosen.update(map(id, (*kind[:first], kind[-1], *[p for p in kind if small_shape(p.shape) == common][:2])))
    return [param for param in parameters(optimizer) if id(param) in chosen]


def trial_twin(optimizer: Optimizer, members: Collection[int], state: Mapping[Tensor, Any]) -> Any:
    """One that is ready to move its parameters, even during a scheduler's warm-up or in a schedule-free eval mode."""
    twin: Any = twin_of(optimizer, members, state)
    for group in twin.param_groups:
        if isinstance(group.get("lr"), int | float) and group["lr"] == 0:
            group["lr"] = group.get("initial_lr") or 1e-3
    if callable(getattr(twin, "train", None)):
        twin.train()
    return twin


def take_step(twin: Optimizer, closure: Callable[[], Any]) -> None:
    if {"closure", "kwargs"} & inspect.signature(twin.step).parameters.keys():
        twin.step(closure=closure)
    else:
        closure()
        twin.step()


def small_state(optimizer: Optimizer, params: Sequence[Tensor], make: Callable[[Tensor, Tensor], Tensor]) -> dict:
    """For an optimizer that makes its state when it is built. ``make`` gets a parameter and a tensor of its state."""

    def small(param: Tensor) -> Any:
        return mapped(optimizer.state[param], lambda _, each: make(param, each) if isinstance(each, Tensor) else each)

    return {param: small(param) for param in params if param in optimizer.state}


@contextmanager
def quietly(optimizer: Optimizer, draws: Draws) -> Iterator[None]:
    """Nothing of a trial shows: no hook, warning, random number, compilation, or attribute of a parameter."""
    with ExitStack() as stack:
        for attributes in map(vars, parameters(optimizer)):
            stack.callback(attributes.update, dict(attributes))
            stack.callback(attributes.clear)
            attributes.update({key: value.clone() for key, value in attributes.items() if type(value) is Tensor})
        for context in (without_step_hooks(optimizer), draws.seeded(), warnings.catch_warnings()):
            stack.enter_context(context)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.inference_mode(False))
        warnings.simplefilter("ignore")
        yield


def try_out(optimizer: Optimizer, device: torch.device) -> Findings:
    """It starts no collective, and leaves the optimizer and its parameters as they are."""
    params, draws, failure = samples(optimizer), Draws(0, device), None

    def filled(param: Tensor, like: Tensor) -> Tensor:
        where = "cpu" if like.is_cpu and not like.ndim else device
        return torch.full(small_shape(like.shape), 0.1 if like.ndim else 0, dtype=like.dtype, device=where)

    def trial() -> _Trial:
        states = [small_state(optimizer, params, filled) if has_state else {} for _ in range(2)]
        return _Trial(optimizer, params, draws, device, *states)

    for has_state in (False, True) if optimizer.state else (False,):  # noqa: B007
        try:
            with quietly(optimizer, draws):
                findings = (first := trial()).run()
                if first.differs_slightly and not findings.coupling:
                    usual = trial().outcomes(None)
                    if any(trial().outcomes(param)[index] != usual[index] for index, param in enumerate(params)):
                        findings.coupling = _DEPENDS
                return findings
        except OutOfReach:
            return Findings(failure=_OUT_OF_REACH, coupling=_OUT_OF_REACH)
        except Exception as error:
            failure = failure or f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    return Findings(failure)


class _Watching(TorchDispatchMode):
    """Notes the kinds of operator, and gives every random one the same seed, so that their order does not matter."""

    def __init__(self, findings: Findings, draws: Draws, loss: Tensor) -> None:
        super().__init__()
        self._findings, self._draws, self._loss = findings, draws, loss

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise RuntimeError("It starts collectives of its own.")
        name, tensors = operator_name(operator), [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self._findings.draws = True
            self._draws.seed_torch(0)
        if any(tensor is self._loss for tensor in tensors) and name != "detach":
            self._findings.coupling, self._findings.reads_loss = "it reads the loss", True
        if not (is_elementwise(operator) or name in _KEEPING_ELEMENTS or name.endswith("_like")):
            self._findings.is_elementwise &= all(tensor.numel() <= 1 for tensor in tensors)
        return operator(*args, **(kwargs or {}))


class _Trial:
    def __init__(
        self, optimizer: Optimizer, params: list[Tensor], draws: Draws, device: torch.device, *states: dict
    ) -> None:
        self._everything, self._params, self._draws, self._device = parameters(optimizer), params, draws, device
        self._generator, self._loss = torch.Generator().manual_seed(0), torch.ones((), device=device)
        self._findings = Findings(is_elementwise=True, draws=False, edits_gradients=False)
        self._joint = {id(param): self._random(param).mul_(0.1).requires_grad_() for param in params}
        self._single = {key: value.detach().clone() for key, value in self._joint.items()}
        with opened(self._everything, self._joint):
            self._together = trial_twin(optimizer, self._joint, states[0])
        # The second twin has only the common state, and each parameter's lies beside it.
        self._common, self._states = trial_twin(optimizer, (), {}), states[1]
        self._optimizer, self.differs_slightly = optimizer, False

    def _random(self, like: Tensor) -> Tensor:
        wide = torch.randn(small_shape(like.shape), generator=self._generator, device="cpu")
        return wide.to(self._device, like.dtype)

    def _steps(self, usual: Tensor | None = None) -> Iterator[tuple[dict[int, Tensor], dict[int, Tensor]]]:
        """Train them together, and give each step's noise and updates. All but ``usual`` get other gradients."""
        counted = list[dict[tuple[int, Any], float]]()
        # Each jump is followed by two steps, since a counter may go up before it is read or after.
        numbers = [number for number in thresholds(self._optimizer, int) if number > _FIRST_STEPS][:_MOST_JUMPS]
        jumps = {_FIRST_STEPS: _FAR_AHEAD} | {len(_SCALES) - 1 + 2 * i: n - 1 for i, n in enumerate(numbers)}
        for step, scales in enumerate([*_SCALES[:-1], *[(1e3, 1.0), (1.0, 1e3)] * len(numbers), _SCALES[-1]]):
            noise = {id(p): self._random(p) * scales[index % 2] for index, p in enumerate(self._params)}
            noise |= {id(p): -30 * noise[id(p)] for p in self._params if usual is not None and p is not usual}
            before = {key: value.detach().clone() for key, value in self._joint.items()}
            self._draws.steps, counted = step, [self._counters(), *counted[:1]] if step <= _FIRST_STEPS else counted
            if step in jumps:
                self._jump(jumps[step], *counted)
            try:
                self._step_together(noise)
            except Exception:
                if step < _FIRST_STEPS:
                    raise
                return  # It may well refuse a NaN, or a step beyond its schedule.
            yield noise, {key: value.detach() - before[key] for key, value in self._joint.items()}

    def outcomes(self, usual: Tensor | None) -> list[list[Any]]:
        """For each parameter, what it and its state are after each step."""
        found, twin = [list[Any]() for _ in self._params], self._together
        for _ in self._steps(usual):
            for param, history in zip(self._params, found, strict=True):
                history.append(fingerprint([self._joint[id(param)], twin.state.get(param)], twin, True))
        return found

    def run(self) -> Findings:
        findings = self._findings
        for noise, updates in self._steps():
            try:
                findings.coupling = findings.coupling or self._step_apart(noise, updates)
            except Exception as error:
                findings.coupling = f"it fails on a part of them ({type(error).__name__}: {str(error)[:100]})"
        tensors = [leaf for leaf in leaves(list(self._together.state.values())).values() if isinstance(leaf, Tensor)]
        findings.has_own_tensors = any(
            type(leaf) is not Tensor and not isinstance(leaf, nn.Parameter) for leaf in tensors
        )
        findings.uses_idle = self._uses_idle()
        return findings

    @contextmanager
    def _call(self, values: dict[int, Tensor]) -> Iterator[None]:
        draws = Draws(self._draws.steps, self._device)
        with opened(self._everything, values), draws.seeded(), _Watching(self._findings, draws, self._loss):
            yield

    def _step_together(self, noise: dict[int, Tensor]) -> None:
        """The gradients depend on the weights, so it shows if the optimizer moves those before its closure."""
        given = {}

        def closure() -> Tensor:
            for key, value in self._joint.items():
                value.grad = noise[key] * (1 + value.detach())
                given[key] = value.grad.clone()
            return self._loss

        with self._call(self._joint):
            take_step(self._together, closure)
        for key, value in self._joint.items():
            self._findings.edits_gradients |= value.grad is not None and not _equal(value.grad, given[key])

    def _step_apart(self, noise: dict[int, Tensor], updates: dict[int, Tensor]) -> str | None:
        """Returns the first difference."""
        expected = fingerprints(self._together, reads_device=True)
        for members in [*([param] for param in self._params), []]:
            values = {id(param): self._single[id(param)].clone().requires_grad_() for param in members}
            for key, value in values.items():
                value.grad = noise[key] * (1 + value.detach())
            twin = self._twin_with(members)
            with self._call(values):
                take_step(twin, lambda: self._loss)
            found = fingerprints(twin, reads_device=True)
            if names := [name for name in (*expected, *found) if found.get(name) != expected.get(name)]:
                return f"its `{names[0]}` depends on them all"
            for param in members:
                update = values[id(param)].detach() - self._single[id(param)]
                self._single[id(param)], self._states[param] = values[id(param)].detach(), twin.state[param]
                states = (fingerprint(each.state[param], each, True) for each in (twin, self._together))
                if not _equal(self._single[id(param)], self._joint[id(param)]) or len(set(states)) > 1:
                    self.differs_slightly = True
                    if not _is_near(update, updates[id(param)]):
                        return _DEPENDS
        self._common = twin
        return None

    def _twin_with(self, members: list[Tensor]) -> Optimizer:
        twin = twin_of(self._common, (), {param: self._states[param] for param in members if param in self._states})
        lists = twin_of(self._optimizer, set(map(id, members)), {}).param_groups
        for group, other in zip(twin.param_groups, lists, strict=True):
            group.update({key: other[key] for key in ("params", "param_names") if key in other})
        return twin

    def _counters(self) -> dict[tuple[int, Any], float]:
        states = [*(self._together.state.get(p) for p in self._params), *map(self._states.get, self._params)]
        self._holders = [*holders(self._together), *holders(self._common), *(each or {} for each in states)]
        return {
            (index, key): float(value)
            for index, holder in enumerate(self._holders)
            for key, value in (holder.items() if isinstance(holder, dict) else ())
            if type(value) in (int, float) or (type(value) is Tensor and value.numel() == 1 and not value.is_complex())
        }

    def _jump(self, target: int, later: dict[tuple[int, Any], float], earlier: dict[tuple[int, Any], float]) -> None:
        """A counter is a number that went up by one between those two steps."""
        for (index, key), count in self._counters().items():
            if later.get((index, key)) == earlier.get((index, key), math.nan) + 1 and math.isfinite(count):
                self._holders[index][key] = self._holders[index][key] + (target - int(count))

    def _uses_idle(self) -> bool:
        """Whether a step without gradients changes a weight or its state."""
        values = {id(param): self._random(param).requires_grad_() for param in self._params}
        before, twin = [value.detach().clone() for value in values.values()], self._together
        states = [fingerprint(twin.state.get(param), twin, True) for param in self._params]
        try:
            with self._call(values):
                take_step(twin, lambda: self._loss)
        except Exception:
            return False  # Then leaving them out is the one way to run.
        after = [fingerprint(twin.state.get(param), twin, True) for param in self._params]
        return states != after or not all(map(_equal, before, values.values()))


def _is_near(one: Tensor, other: Tensor) -> bool:
    is_near = (one - other).nan_to_num().norm() <= _ROUNDING * other.nan_to_num().norm()
    return bool(is_near) and torch.equal(one.isnan(), other.isnan())


def _equal(one: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(one, other, rtol=0, atol=0, equal_nan=True).all())
