"""Running a backward through sharded models.

Ranks first agree on the order in which it enters and leaves units. A unit that they use differently, or whose weights
are used outside its forward, has no place in that order. It is *pinned*, like the root: unsharded before the backward
starts, and reduced when that ends.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.autograd import Actions, BackwardCall, GradTuple, Graph, next_number, survey
from lightning_hsdp._torch.fsdp2.unit import Unit, without_profiler_labels
from lightning_hsdp.engine.backward.leaves import (
    both_leaves,
    dispatching_shards,
    moving_gradient_to_copy,
    parameters_among,
    through_both_leaves,
)
from lightning_hsdp.engine.backward.planning import BackwardPlan, plan_backward
from lightning_hsdp.engine.backward.search import fills_parameters, search
from lightning_hsdp.engine.backward.streams import joining_forward_streams
from lightning_hsdp.engine.unit_uses import UnitUse, events_of, reached_in
from lightning_hsdp.support.patches import temporarily

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


@torch.compiler.disable
def run_backward(call: BackwardCall, trained: Sequence["ShardedModel"], others: Sequence["ShardedModel"]) -> GradTuple:
    """The ``trained`` models' gradients are reduced on all ranks, whether this rank's graph reaches them or not.

    They are the ones that the strategy runs this backward for. The ``others`` take part if the graph reaches them.
    """
    others = [model for model in others if model not in trained and model.is_in_use]
    if not (trained or others):
        return call.run()
    graph = survey(call.roots)
    models, uses = search(graph, trained, others)
    if not models:
        return call.run()
    if not call.retain_graph:
        for model in models:
            if call.inputs:
                model.schedule.uses.keep_while_alive(uses, graph)
            else:
                model.schedule.uses.remove(uses)
    with without_profiler_labels():
        if not trained:
            if not (call.fills_grads and fills_parameters(call, models, uses, graph.leaves)):
                return _differentiate(call, models, uses)
            models[0].barriers.before_training_call("a backward that the strategy has not started")
        _train(call, graph, models, uses)
    return ()


def _train(call: BackwardCall, graph: Graph, models: Sequence["ShardedModel"], uses: list[UnitUse]) -> None:
    coordinator = models[0].coordinator
    owners = {unit: model for model in models for unit in model.units}
    events = events_of([use for use in uses if use.is_call])
    if call.create_graph and events:
        raise RuntimeError(
            f"`backward(create_graph=True)` cannot pass through the unit `{events[0].unit.name}`, since sharded gradients keep no graph."
            " Use `torch.autograd.grad(..., create_graph=True)`."
        )
    shards = parameters_among(leaf for leaf in graph.leaves if isinstance(leaf, DTensor))
    shards += parameters_among(use.shard_in_graph for use in uses if use.shard_in_graph is not None)

    for model in models:
        model.schedule.enter()
    coordinator.serve_until_all_arrive()
    plan = plan_backward(models, call, graph, events, uses, [each for each in shards if each.unit in owners])

    with ExitStack() as running:
        reduced = {*plan.reduced_last, *(event.unit for event in plan.events)}
        for model in models:
            due = {model.root, *reduced.intersection(model.units)}
            running.enter_context(model.gradients.backward(due, plan))
        call.inputs = tuple(leaf for given in call.inputs for leaf in both_leaves(given))
        for parameter in plan.shards_in_graph:
            running.enter_context(moving_gradient_to_copy(call, parameter))
        call.add_actions(joining_forward_streams(_training_actions(models, plan), uses, models[0].topology.device))
        with coordinator.running_backward(plan.may_gather_in_backward), dispatching_shards(plan.may_gather_in_backward):
            call.run_in_order()  # At its end, FSDP2's final callback reduces the roots and the pinned units.
            if plan.may_gather_in_backward:
                coordinator.serve_until_all_arrive()

    for model in models:
        if model.gradients.has_late_gradients:  # A nested backward has added to a unit after it was reduced.
            with model.gradients.expecting_unused():
                reduce_what_is_left(model)


def _training_actions(models: Sequence["ShardedModel"], plan: BackwardPlan) -> Actions:
    """Unshard each unit where the backward enters it, and reduce it where the backward leaves it for the last time."""
    roots = [model.root for model in models]
    actions: Actions = [(next_number(), root.begin_backward) for root in roots]
    if plan.events:
        actions += [(plan.events[0].number, model.gradients.early.reduce) for model in models]
    last_event = {event.unit: event for event in plan.events}
    depth = Counter[Unit]()
    for event in plan.events:
        unit = event.unit
        depth[unit] += 1 if event.enters else -1
        if event.enters:
            if plan.may_gather_in_backward:
                actions.append((event.number, models[0].coordinator.serve_until_all_arrive))
            actions.append((event.number, unit.begin_backward))
        elif depth[unit] == 0:
            actions.append((event.number, partial(unit.end_backward, reduce=event is last_event[unit])))
    for unit in [*reversed([event.unit for event in plan.events if event.enters]), *roots]:
        unit.expect_backward()
    return actions


def reduce_what_is_left(model: "ShardedModel") -> None:
    """On all ranks: end an accumulation window with a backward that computes nothing."""
    nothing = torch.zeros((), device=model.topology.device, requires_grad=True)
    with temporarily(model.gradients, "deferred", False):
        run_backward(BackwardCall.from_loss(nothing), [model], others=[])


def _differentiate(call: BackwardCall, models: Sequence["ShardedModel"], uses: list[UnitUse]) -> GradTuple:
    """A backward that leaves the parameters' ``grad`` alone, as for a gradient penalty. One rank may run it alone."""
    start = next_number()
    sharded = {unit for model in models for unit in model.units[1:] if not unit.is_gathered}
    pinned = {use.unit for use in uses if not use.is_call}
    actions: Actions = []
    depth = Counter[Unit]()
    for event in events_of([use for use in uses if use.is_call and use.unit not in pinned]):
        depth[event.unit] += 1 if event.enters else -1
        if event.enters:
            actions.append((event.number, event.unit.gather))
        elif event.unit in sharded and depth[event.unit] == 0:
            actions.append((event.number, event.unit.reshard))

    def run(widened: BackwardCall) -> GradTuple:
        widened.add_actions(joining_forward_streams(actions, uses, models[0].topology.device))
        return widened.run_in_order()

    with ExitStack() as running:
        for model in models:
            running.enter_context(model.schedule.using_root())
            for unit in model.units:
                if unit in pinned:
                    unit.gather()
        running.enter_context(dispatching_shards(models[0].tracker.reads_in_backward))
        grads = through_both_leaves(call, run)
        used = {use.unit for use in uses}
        for model in models:
            for unit in model.units:
                if unit in sharded:
                    unit.reshard()
                if call.create_graph and unit in used:  # The new graph reads its weights too.
                    model.schedule.uses.add_use(unit, start)
    return grads


@torch.compiler.disable
def run_nested_backward(call: BackwardCall, models: Sequence["ShardedModel"]) -> GradTuple:
    """As from an adjoint solver, which calls a module again, or from a hook that differentiates a graph on the side."""
    if uses := [use for model in models for use in model.schedule.uses if not use.unit.is_gathered]:
        for use in reached_in(survey(call.roots), uses):
            use.unit.gather()
    return through_both_leaves(call, BackwardCall.run) if parameters_among(call.inputs) else call.run()
