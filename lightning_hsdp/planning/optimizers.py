"""What a run's optimizers hold, send and compute, in the layouts that the run would give them."""

import operator
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_hsdp._torch.tensors import tree_leaves
from lightning_hsdp.optim.costs import Cost, Costs, assign_owners, bytes_in
from lightning_hsdp.optim.known import layout_for, look_up
from lightning_hsdp.optim.owners import BUCKET
from lightning_hsdp.optim.state import innermost, parameters
from lightning_hsdp.planning.weights import Weight

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": torch.optim.Adam,
    "fused-adam": partial(torch.optim.Adam, fused=True),
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "sgd": torch.optim.SGD,
}


@dataclass(frozen=True)
class Needs:
    """What one optimizer needs, on the rank that has most. A wrapper has no layout, and its state is sharded."""

    name: str
    layout: str | None
    costs: list[tuple[Weight, Cost]]
    # Whether its step needs no temporary copy of what it updates.
    works_in_place: bool = True
    # Whether it is a known one, whose owners step once for each bucket, and whether they send the gradients back.
    takes_buckets: bool = True
    edits_gradients: bool = True

    @property
    def _is_whole(self) -> bool:
        """On demand, an optimizer may come to need as much."""
        return self.layout in ("whole", "on demand")

    def for_weights(self, weights: list[Weight]) -> "Needs":
        """The same tensors, as another tensor axis splits them."""
        by_tensor = {id(weight.tensor): weight for weight in weights}
        return replace(self, costs=[(by_tensor[id(weight.tensor)], cost) for weight, cost in self.costs])

    def _replica_size(self, shards: int) -> int:
        return shards * max((weight.tensor_size for weight, _ in self.costs), default=1)

    def _loads(self, shards: int) -> list[Cost]:
        """Each rank's load, or only one if all ranks have the same."""
        state = 0.0
        work = 0.0
        owned = []
        for weight, cost in self.costs:
            if self.layout == "owners" and weight.sharded:
                owned.append(cost)
            else:
                size = max(weight.tensor.numel(), 1)
                share = size if self._is_whole else weight.share(shards)
                state += cost.state * share / size
                work += cost.work * share / size
        loads = [Cost(0, 0)] * (self._replica_size(shards) if owned else 1)
        assign_owners(owned, loads)
        return [Cost(load.state + round(state), load.work + round(work)) for load in loads]

    def state(self, shards: int) -> int:
        return max(load.state for load in self._loads(shards))

    def work(self, shards: int) -> int:
        return max(load.work for load in self._loads(shards))

    def _bytes(self, shards: int | None = None) -> int:
        """The bytes of its parameters on one rank, or by default in full."""
        return sum((w.share(shards) if shards else w.tensor.numel()) * w.stored for w, _ in self.costs)

    def temporary(self, shards: int, on_cpu: bool) -> int:
        """The further bytes that it takes during its step. On CPU, torch's optimizers take one parameter at a time."""
        copies = 0 if self.works_in_place or on_cpu else 1
        ranks = self._replica_size(shards)
        if self.layout == "owners" and ranks > 1:
            # Weights and gradients, each as they leave, as they arrive and whole.
            bucket = max((max(BUCKET, w.tensor.numel()) * w.stored for w, _ in self.costs), default=0)
            largest = max((w.tensor.numel() * w.stored for w, _ in self.costs), default=0)
            all_owned = 0 if self.takes_buckets else 2 * (self._bytes() // ranks + largest)
            return 6 * min(bucket, max(largest, self._bytes(shards))) + all_owned
        if not self._is_whole:
            return copies * self._bytes(shards)
        if ranks > 1:
            copies += 2  # The weights and the gradients are gathered.
        return copies * self._bytes()

    def moved(self, shards: int) -> float:
        """The bytes that one rank's collectives carry in a step, with the part that stays where it is."""
        if self.layout == "owners":
            transfers = 4 if self.edits_gradients else 3
            return transfers * self._bytes() / self._replica_size(shards)
        return 2 * self._bytes() if self._is_whole else 0


def find_optimizers(model: nn.Module, flag: str | None, config: dict[str, Any]) -> tuple[list[Optimizer], list[str]]:
    """The optimizers of the flag, the config or the module, whichever comes first, and notes for the plan."""
    params = [param for param in model.parameters() if param.requires_grad]
    if not params:
        return [], []
    if flag:
        try:
            return [_factory(flag)(params)], []
        except Exception as error:
            raise ValueError(
                f"`--optimizer` must be {', '.join(OPTIMIZERS)} or the import path of an optimizer that takes all parameters and needs no arguments, but is {flag!r}: {error}"
            ) from error
    try:
        if config:
            arguments = {**(config.get("init_args") or {}), **(config.get("dict_kwargs") or {})}
            return [_factory(config["class_path"])(params, **{k: _number(v) for k, v in arguments.items()})], []
        configure = operator.methodcaller("configure_optimizers")
        found = [leaf for leaf in tree_leaves(configure(model)) if isinstance(leaf, Optimizer)]
        if found:
            return found, []
        cause = "the module returns none"
    except Exception as error:  # It may be missing, or need a Trainer.
        cause = str(error)[:200]
    note = f"The optimizer is assumed to be torch's default Adam, since none could be built ({cause}). Give --optimizer for another."
    return [torch.optim.Adam(params)], [note]


def _factory(name: str) -> Callable[..., Optimizer]:
    """LightningCLI knows torch's optimizers by their names alone."""
    return OPTIMIZERS.get(name) or pkgutil.resolve_name(name if "." in name or ":" in name else f"torch.optim.{name}")


def _number(value: object) -> object:
    """YAML reads 1e-3 as a string, and LightningCLI as a number."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def needs_of(optimizers: list[Optimizer], weights: list[Weight], wanted: str) -> list[Needs]:
    """``wanted`` is the `optimizer_layout` argument."""
    trained = {id(weight.tensor): weight for weight in weights if weight.reduced}

    def costs(optimizer: Optimizer, cost_of: Callable[[Tensor], Cost]) -> list[tuple[Weight, Cost]]:
        """The state is scaled to the dtype in which the run stores each weight."""
        pairs = [(trained[id(param)], cost_of(param)) for param in parameters(optimizer) if id(param) in trained]
        return [(w, cost._replace(state=cost.state * w.stored // w.tensor.itemsize)) for w, cost in pairs]

    def of_wrapper(wrapper: Optimizer, inner: list[Optimizer]) -> Needs:
        own_state = {} if any(wrapper.state is each.state for each in inner) else wrapper.state
        own_costs = costs(wrapper, lambda param: Cost(bytes_in(own_state.get(param)), 0))
        return Needs(type(wrapper).__name__, None, own_costs)

    def of_innermost(optimizer: Optimizer) -> Needs:
        known = look_up(optimizer)
        return Needs(
            type(optimizer).__name__,
            layout_for(optimizer) if wanted == "auto" else wanted,
            costs(optimizer, Costs(optimizer).of),
            works_in_place=type(optimizer) is torch.optim.SGD or bool(optimizer.defaults.get("fused")),
            takes_buckets=bool(known),
            edits_gradients=known is None or known.edits_gradients,
        )

    found = []
    for optimizer in optimizers:
        inner = innermost(optimizer)
        if inner != [optimizer]:
            found.append(of_wrapper(optimizer, inner))
        found.extend(map(of_innermost, inner))
    return found
