"""From one rank's graph to the plan that all ranks follow in a backward. `protocol/backward.py` has the message."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from lightning_hsdp._torch.autograd import BackwardCall, Graph
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.engine.protocol.backward import (
    BackwardAgreement,
    BackwardNeeds,
    GradientForecast,
    agree_on_backward,
    ranks_that_skipped,
)
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.unit_uses import UnitEvent, UnitUse
from lightning_hsdp.support.messages import listed, name_ranks, rank_zero_warn

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


class BackwardPlan(NamedTuple):
    """What all ranks will do."""

    # The order in which units are entered and left. Pinned ones are not in it.
    events: list[UnitEvent]
    # Those that are reduced when backward ends: the pinned ones, and those with gradients from an earlier backward.
    reduced_last: set[Unit]
    shards_in_graph: list[ParameterRecord]
    # Whether a rank may ask for a tensor in the middle of backward, so that all must serve at each unit.
    may_gather_in_backward: bool
    # The roots' parameters that are reduced before the first unit.
    early: list[ParameterRecord]
    # Whether the ranks need not ask each other afterwards which parameters have got a gradient.
    fills_all_gradients: bool


def plan_backward(
    models: Sequence["ShardedModel"],
    call: BackwardCall,
    graph: Graph,
    events: list[UnitEvent],
    uses: list[UnitUse],
    shards_in_graph: list[ParameterRecord],
) -> BackwardPlan:
    """On all ranks, in lock step. It also unshards the pinned units, and merges the edits that forwards have made."""
    averaging = [model for model in models if not model.gradients.deferred]
    mine = _needs(models, averaging, call, graph, events, uses, shards_in_graph)
    models[0].topology.world.mark_progress()
    agreed = agree_on_backward(models[0].barriers, mine, averages=bool(averaging))

    units = {unit.number: unit for model in models for unit in model.units[1:]}
    if agreed.differing and not any(model.expects_unused for model in models):
        _refuse_skipped_units(models, units, mine, agreed)
    pinned = [units[number] for number in sorted(agreed.pinned & units.keys())]
    unreduced = [units[number] for number in sorted(agreed.unreduced)]
    if not agreed.have_same_units_unsharded:
        for unit in units.values():
            if unit not in pinned:
                unit.reshard()
    if pinned or unreduced:
        _pin([*pinned, *(unit for unit in unreduced if unit.params[0].gathered is None)])
        models[0].coordinator.serve_until_all_arrive()

    for model in models:
        _follow_other_ranks(model, agreed, is_averaging=model in averaging)
        _warn_of_pinned_units(model, [unit for unit in pinned if unit in model.units])
    events = [event for event in events if event.unit not in pinned]
    return BackwardPlan(
        events=events,
        reduced_last={*pinned, *unreduced},
        shards_in_graph=[each for model in models for each in _numbered(model, agreed.shards_in_graph)],
        may_gather_in_backward=agreed.may_gather_in_backward,
        # Without units there is no compute for an early reduction to overlap.
        early=[each for model in averaging for each in _numbered(model, agreed.early)] if events else [],
        fills_all_gradients=agreed.fills_all_gradients,
    )


def _needs(
    models: Sequence["ShardedModel"],
    averaging: Sequence["ShardedModel"],
    call: BackwardCall,
    graph: Graph,
    events: list[UnitEvent],
    uses: list[UnitUse],
    shards_in_graph: list[ParameterRecord],
) -> BackwardNeeds:
    entered = {event.unit for event in events}
    unsharded: list[Unit] = []
    unreduced: list[Unit] = []
    edited: list[ParameterRecord] = []
    hooked: list[ParameterRecord] = []
    data_read: list[ParameterRecord] = []
    for model in models:
        records = model.schedule.parameters
        unsharded += [unit for unit in model.units if unit.is_gathered or unit.is_prefetched]
        edited += [each for unit in model.units if unit.is_gathered for each in records.edited_in(unit)]
        hooked += [each for each in records.all if each.hooks.exist]
        data_read += records.data_read_here
        if not model.gradients.keeps_whole_gradients:
            passed_by = [unit for unit in model.units[1:] if unit not in entered]
            unreduced += [unit for unit in passed_by if any(param.has_gathered_grad() for param in unit.params)]
    pinned = {use.unit for use in uses if not use.is_call}
    pinned |= {each.unit for each in (*shards_in_graph, *edited)}
    may_read = models[0].tracker.reads_in_backward or any(model.same_batch.has_backward_hooks for model in models)
    return BackwardNeeds(
        order=tuple((event.unit.number, event.enters) for event in events),
        pinned=tuple(sorted(unit.number for unit in pinned)),
        unreduced=tuple(unit.number for unit in unreduced),
        unsharded=tuple(unit.number for unit in unsharded),
        shards_in_graph=tuple(sorted({each.number for each in shards_in_graph})),
        edited=tuple(each.number for each in edited),
        hooked=tuple(each.number for each in hooked if each.hooks.need_full_gradient),
        data_read=tuple(sorted(each.number for each in data_read)),
        may_gather_in_backward=bool(hooked or data_read or shards_in_graph) or may_read,
        forecast=_forecast(averaging, call, graph, events, pinned) if averaging else GradientForecast(),
    )


def _forecast(
    models: Sequence["ShardedModel"], call: BackwardCall, graph: Graph, events: list[UnitEvent], pinned: set[Unit]
) -> GradientForecast:
    used = {*pinned, *(event.unit for event in events), *(model.root for model in models)}
    shows_everything = not (graph.is_opaque or call.inputs or any(model.expects_unused for model in models))
    in_roots = [each for model in models for each in model.schedule.parameters.of[model.root]]
    early = []
    if events and not call.inputs:
        last_numbers = {each: min(graph.filled_by.get(id(each.gathered), ()), default=-1) for each in in_roots}
        early = [each for each, number in last_numbers.items() if number > events[0].number]
    return GradientForecast(
        early=tuple(each.number for each in early),
        fills_all_gradients=shows_everything
        and all(model.gradients.are_all_filled_by(graph.filled_by, used) for model in models),
        unsent=tuple(each.number for model in models for each in model.gradients.unsent()),
        buffers=tuple(model.buffers.offer() for model in models),
    )


def _pin(units: list[Unit]) -> None:
    for unit in units:
        unit.gather()
        unit.stays_gathered = True


def _follow_other_ranks(model: "ShardedModel", agreed: BackwardAgreement, is_averaging: bool) -> None:
    """Prepare for what any rank needs, also if this one does not."""
    for parameter in _numbered(model, agreed.hooked):
        parameter.hooks.attach_for_peers()
    model.schedule.parameters.data_read_anywhere.update(_numbered(model, agreed.data_read))
    model.schedule.parameters.merge_edits(_numbered(model, agreed.edited))
    if is_averaging and not agreed.is_unanimous:
        model.gradients.send_too(_numbered(model, agreed.unsent))
    if is_averaging and not agreed.have_same_buffers:
        model.buffers.forget_offer()


def _numbered(model: "ShardedModel", numbers: set[int]) -> list[ParameterRecord]:
    return [each for each in model.schedule.parameters.all if each.number in numbers] if numbers else []


def _refuse_skipped_units(
    models: Sequence["ShardedModel"], units: dict[int, Unit], mine: BackwardNeeds, agreed: BackwardAgreement
) -> None:
    called = {number for model in models for number in model.schedule.uses.units_called_in_this_step()}
    called |= {*mine.pinned, *(number for number, _ in mine.order)}
    for number, ranks in ranks_that_skipped(agreed, called).items():
        unit = units[number]
        if ranks and any(param.shard.requires_grad for param in unit.params):
            raise RuntimeError(
                f"The ranks called different units in this step: {name_ranks(ranks)} skipped `{unit.name}`."
                " If that is intended, as with LayerDrop, pass `find_unused_parameters=True`."
            )


def _warn_of_pinned_units(model: "ShardedModel", pinned: list[Unit]) -> None:
    if pinned and not model.has_warned_of_pinning:
        model.has_warned_of_pinning = True
        size = sum(param.shard.numel() for unit in pinned for param in unit.params)
        rank_zero_warn(
            f"These units are used outside their `forward`, are edited in it, are used differently by the ranks, or share a graph with another thread's work: {listed([unit.name for unit in pinned], 4)}."
            f" Each rank holds such units and their gradients whole until backward ends, now {size:,} parameters."
        )
