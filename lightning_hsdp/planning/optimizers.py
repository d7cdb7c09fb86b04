"""What a run's optimizers hold, send and compute, in the layouts that the run would give them."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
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
    """Of one optimizer, on the rank that has most. A wrapper has no layout, and its state is sharded."""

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

    def _ranks(self, shards: int) -> int:
        """Of a replica."""
        return shards * max((weight.tensor_size for weight, _ in self.costs), default=1)

    def _loads(self, shards: int) -> list[Cost]:
        """Of the ranks that differ."""
        state, work, owned = 0.0, 0.0, []
        for weight, cost in self.costs:
            if self.layout == "owners" and weight.sharded:
                owned.append(cost)
            else:
                size = max(weight.tensor.numel(), 1)
                share = size if self._is_whole else weight.share(shards)
                state, work = state + cost.state * share / size, work + cost.work * share / size
        assign_owners(owned, loads := [Cost(0, 0)] * (self._ranks(shards) if owned else 1))
        return [Cost(load.state + round(state), load.work + round(work)) for load in loads]

    def state(self, shards: int) -> int:
        return max(load.state for load in self._loads(shards))

    def work(self, shards: int) -> int:
        return max(load.work for load in self._loads(shards))

    def _bytes(self, shards: int | None = None) -> int:
        """On one rank, or by default whole."""
        return sum((w.share(shards) if shards else w.tensor.numel()) * w.stored for w, _ in self.costs)

    def temporary(self, shards: int, on_cpu: bool) -> int:
        """During its step. On CPU, torch's optimizers take one parameter at a time."""
        copies, ranks = not (self.works_in_place or on_cpu), self._ranks(shards)
        if self.layout == "owners" and ranks > 1:
            # Weights and gradients, each as they leave, as they arrive and whole.
            bucket = max((max(BUCKET, w.tensor.numel()) * w.stored for w, _ in self.costs), default=0)
            largest = max((w.tensor.numel() * w.stored for w, _ in self.costs), default=0)
            all_owned = 0 if self.takes_buckets else 2 * (self._bytes() // ranks + largest)
            return 6 * min(bucket, max(largest, self._bytes(shards))) + all_owned
        return self._bytes() * (copies + 2 * (ranks > 1)) if self._is_whole else self._bytes(shards) * copies

    def moved(self, shards: int) -> float:
        """The bytes that one rank's collectives carry in a step, with the part that stays where it is."""
        if self.layout == "owners":
            return (3 + self.edits_gradients) * self._bytes() / self._ranks(shards)
        return 2 * self._bytes() * self._is_whole


def find_optimizers(model: Any, flag: str | None, config: dict[str, Any]) -> tuple[list[Optimizer], list[str]]:
    """From the flag, the config or the module, whichever comes first. The second result is for the plan's notes."""
    if not (params := [param for param in model.parameters() if param.requires_grad]):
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
        if found := [leaf for leaf in tree_leaves(model.configure_optimizers()) if isinstance(leaf, Optimizer)]:
            return found, []
        cause = "the module returns none"
    except Exception as error:  # It may be missing, or need a Trainer.
        cause = str(error)[:200]
    note = f"The optimizer is assumed to be torch's default Adam, since none could be built ({cause}). Give --optimizer for another."
    return [torch.optim.Adam(params)], [note]


def _factory(name: str) -> Callable[..., Optimizer]:
    """LightningCLI knows torch's optimizers by their names alone."""
    return OPTIMIZERS.get(name) or pkgutil.resolve_name(name if "." in name or ":" in name else f"torch.optim.{name}")


def _number(value: Any) -> Any:
    """YAML reads 1e-3 as a string, and LightningCLI as a number."""
    try:
        return float(value) if isinstance(value, str) else value
    except ValueError:
        return value


def needs_of(optimizers: list[Optimizer], weights: list[Weight], wanted: str) -> list[Needs]:
    trained, found = {id(weight.tensor): weight for weight in weights if weight.reduced}, []

    def costs(optimizer: Optimizer, of: Callable[[Any], Cost]) -> list[tuple[Weight, Cost]]:
        pairs = [(trained[id(param)], of(param)) for param in parameters(optimizer) if id(param) in trained]
        return [(w, cost._replace(state=cost.state * w.stored // w.tensor.itemsize)) for w, cost in pairs]

    for optimizer in optimizers:
        if (inner := innermost(optimizer)) != [optimizer]:
            own = {} if any(optimizer.state is each.state for each in inner) else optimizer.state
            held = costs(optimizer, lambda param, own=own: Cost(bytes_in(own.get(param)), 0))  # type: ignore[misc]
            found.append(Needs(type(optimizer).__name__, None, held))
        for each in inner:
            in_place = type(each) is torch.optim.SGD or bool(each.defaults.get("fused"))
            known, layout = look_up(each), layout_for(each) if wanted == "auto" else wanted
            edits = known is None or known.edits_gradients
            found.append(Needs(type(each).__name__, layout, costs(each, Costs(each).of), in_place, bool(known), edits))
    return found
