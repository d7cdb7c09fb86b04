"""Which models a backward's graph reaches, and which uses of their units.

The nodes' numbers say so, but only those that one thread has given, and autograd does not tell whose a number is. So
they are checked against the graph's edges, and a unit for which they do not hold gets a use that pins it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from lightning_hsdp._torch.autograd import BackwardCall, Graph, Leaf, has_kept_accumulator, next_number, survey
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.tensors import any_is_referenced_by_torch
from lightning_hsdp.engine.backward.leaves import parameters_among
from lightning_hsdp.engine.unit_uses import UnitUse, is_in_order, reached_in
from lightning_hsdp.support.messages import listed

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


def reached_by(loss: Tensor, models: Sequence["ShardedModel"]) -> list["ShardedModel"]:
    return search(survey([loss]), [], models)[0]


def search(
    graph: Graph, trained: Sequence["ShardedModel"], others: Sequence["ShardedModel"]
) -> tuple[list["ShardedModel"], list[UnitUse]]:
    """The models that take part, of which the ``trained`` always do, and their uses that the graph reaches."""
    uses = _uses_in(graph, [*trained, *others])
    if not is_in_order(graph, uses):
        others = [model for model in others if _may_be_in(graph, model)]
        uses = _uses_in(graph, [*trained, *others])
    if not others:  # A trained model's root is unsharded in any case.
        roots = {model.root for model in trained}
        uses = [use for use in uses if use.unit not in roots or use.shard_in_graph is not None]
    with_shards_in_graphs = [model for model in trained if any_is_referenced_by_torch(model.schedule.parameters.shards)]
    if with_shards_in_graphs:
        _refuse_hooks_on_nodes(with_shards_in_graphs, graph.leaves)

    models = [*trained, *_reached(others, uses, graph.leaves)]
    unordered = [unit for model in models for unit in model.units[1:]]
    if is_in_order(graph, uses):
        unordered = _filled_outside_their_uses(unordered, graph, uses)
    return models, uses + [UnitUse(unit, start=0, end=next_number(), step=0, is_call=False) for unit in unordered]


def _uses_in(graph: Graph, models: Sequence["ShardedModel"]) -> list[UnitUse]:
    return reached_in(graph, (use for model in models for use in model.schedule.uses))


def _may_be_in(graph: Graph, model: "ShardedModel") -> bool:
    """Judging by the leaves alone. A frozen model has none, and reentrant checkpointing hides them."""
    is_frozen = not any(param.requires_grad for param in model.params.values())
    return is_frozen or graph.is_opaque or bool(_reached([model], [], graph.leaves))


def _filled_outside_their_uses(units: list[Unit], graph: Graph, uses: list[UnitUse]) -> list[Unit]:
    """As by a thread that a unit's ``forward`` has started, or by a part of a call that an earlier backward has left."""
    outside = {
        unit: [number for param in unit.params for number in graph.filled_by.get(id(param.gathered), ())]
        for unit in units
    }
    for use in uses:
        numbers = outside.get(use.unit, ()) if use.is_call else ()
        outside[use.unit] = [number for number in numbers if not use.start <= number < use.end]
    return [unit for unit, numbers in outside.items() if numbers]


def _reached(models: Sequence["ShardedModel"], uses: Sequence[UnitUse], leaves: Sequence[Leaf]) -> list["ShardedModel"]:
    if not models:
        return []
    units = {use.unit for use in uses} | {parameter.unit for parameter in parameters_among(leaves)}
    ids = set(map(id, leaves))
    return [model for model in models if not (units.isdisjoint(model.units) and ids.isdisjoint(model.names))]


def fills_parameters(
    call: BackwardCall, models: Sequence["ShardedModel"], uses: list[UnitUse], leaves: list[Tensor]
) -> bool:
    if call.inputs:
        return bool(_reached(models, [], call.inputs))
    # Under reentrant checkpointing, the graph does not show the parameters.
    hidden = [use.unit for use in uses if use.is_call or use.shard_in_graph is not None]
    return bool(_reached(models, [], leaves)) or any(p.shard.requires_grad for unit in hidden for p in unit.params)


def _refuse_hooks_on_nodes(models: Sequence["ShardedModel"], leaves: list[Tensor]) -> None:
    reached = set(map(id, leaves))
    parameters = [p for model in models for p in model.schedule.parameters.all if id(p.shard) not in reached]
    if hooked := [parameter.label for parameter in parameters if has_kept_accumulator(parameter.shard)]:
        raise RuntimeError(
            f"A hook on a parameter's node in autograd, such as `register_multi_grad_hook` makes, would never run for {listed(hooked, 3)}, since the gradient reaches a gathered copy."
            " Use `register_post_accumulate_grad_hook`, or register it before the run, which keeps the parameter whole."
        )
