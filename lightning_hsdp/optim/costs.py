"""What an optimizer needs for a parameter, found by stepping a copy of it on a meta tensor of that shape."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp._torch.optim import without_step_hooks
from lightning_hsdp._torch.tensors import (
    OpOverload,
    TorchDispatchMode,
    operator_name,
    refuse_pointers,
    storage_id,
    tree_leaves,
)
from lightning_hsdp.optim.seeds import OptimizerSeeds
from lightning_hsdp.optim.state import SCALARS, leaves, mapped, settings_of

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_FACTORIZATIONS = ("eig", "svd", "qr", "inv", "cholesky", "solve", "_lu")
# Without values, a loop that runs until it converges may never end.
_MOST_OPERATORS = 5000


class Cost(NamedTuple):
    """Bytes of state, and floating-point operations in a step."""

    state: int
    work: int
    is_measured: bool = True


class _WorkCounter(TorchDispatchMode):
    """Estimates the floating-point operations of what runs on meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.work = 0
        self._operators = 0

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = operator_name(operator)
        self._operators += 1
        if self._operators > _MOST_OPERATORS:
            raise RuntimeError("The optimizer's step does not end on tensors without values.")
        # Meta tensors have no values, so each number reads as 1, and no two tensors are equal.
        if name == "_local_scalar_dense" and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        if name == "equal" and args[0].is_meta:
            return 0
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and leaf.is_meta:
                refuse_pointers(leaf)
        given = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        if name in _PRODUCTS:
            self.work += 2 * result.numel() * given[-1].shape[-2]
        elif "linalg" in name and any(kind in name for kind in _FACTORIZATIONS):
            self.work += 10 * given[0].numel() * min(given[0].shape[-2:])
        elif not operator.is_view:
            self.work += max((tensor.numel() for tensor in given), default=0)
        return result


def like_adam(param: Tensor) -> Cost:
    return Cost(2 * param.numel() * param.itemsize, 10 * param.numel(), is_measured=False)


class Costs:
    """Parameters of one shape, in groups with the same switches, are measured once."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = {id(param): group for group in optimizer.param_groups for param in group["params"]}
        self._by_kind: dict[Hashable, Cost] = {}

    def of(self, param: Tensor) -> Cost:
        settings = settings_of(self._groups[id(param)])
        # A rate matters only in whether it is 0. A group may also have a name or a number of its own.
        switches = tuple(bool(value) for value in settings.values() if isinstance(value, SCALARS))
        key = tuple(settings), switches, param.shape, param.dtype
        if key not in self._by_kind:
            self._by_kind[key] = like_adam(param)
            with suppress(Exception):
                self._by_kind[key] = self._measure(param, settings)
        return self._by_kind[key]

    def _measure(self, param: Tensor, settings: dict[str, Any]) -> Cost:
        """The cost of the second step, since the first may only set up."""
        with torch.inference_mode(False), torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            value = torch.empty(param.shape, dtype=param.dtype, device="meta", requires_grad=True)
            refuse_pointers(value)
            trial: Any = self._copy_for(value, settings)
            with without_step_hooks(trial), OptimizerSeeds(0, torch.device("cpu")).seeded():
                for _ in range(2):
                    value.grad = torch.empty_like(value)
                    refuse_pointers(value.grad)
                    with _WorkCounter() as counted:
                        type(trial).step(trial, closure=lambda: torch.ones(()))
        return Cost(bytes_in(trial.state.get(value)), counted.work)

    def _copy_for(self, value: Tensor, settings: dict[str, Any]) -> Optimizer:
        """A copy of the optimizer with no state, whose only parameter is ``value``."""

        def cloned(_: object, leaf: object) -> object:
            return leaf.clone() if type(leaf) is Tensor else leaf

        attributes = {**vars(self._optimizer), "state": defaultdict(dict), "param_groups": [settings]}
        trial = object.__new__(type(self._optimizer))
        vars(trial).update(mapped(attributes, cloned))
        group = trial.param_groups[0]
        group["params"] = [value]
        if group.get("fused"):
            group["fused"] = False  # Those kernels refuse the meta device.
        return trial


def bytes_in(state: object) -> int:
    """The bytes of its tensors, also of those inside helper objects such as a preconditioner. Counters are left out."""
    sizes = {}
    waiting = [state]
    seen = set()
    while waiting:
        for leaf in leaves(waiting.pop()).values():
            if isinstance(leaf, Tensor):
                sizes[storage_id(leaf)] = leaf.numel() * leaf.itemsize if leaf.ndim else 0
            elif hasattr(leaf, "__dict__") and not callable(leaf) and id(leaf) not in seen:
                seen.add(id(leaf))
                waiting.append(vars(leaf))
    return sum(sizes.values())


def assign_owners(costs: list[Cost], loads: list[Cost]) -> list[int]:
    """An owner for each cost, beside what the ranks already have. ``loads`` is brought up to date.

    The most work goes first, to the rank with the least among those that hold at most 1.25 of an even share of the state.
    """
    limit = 1.25 * sum(cost.state for cost in (*costs, *loads)) / len(loads)
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index].work):
        with_room = (rank for rank, load in enumerate(loads) if load.state <= limit)
        owner = min(with_room, key=lambda rank: (loads[rank].work, loads[rank].state))
        owners[index] = owner
        loads[owner] = Cost(loads[owner].state + costs[index].state, loads[owner].work + costs[index].work)
    return owners
