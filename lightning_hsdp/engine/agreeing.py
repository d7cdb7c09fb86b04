"""Finding, before a backward, the units that the ranks cannot pass through in one order."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from lightning_hsdp._torch.fsdp2 import Unit
from lightning_hsdp.engine.visits import Event, Visit
from lightning_hsdp.engine.whole.parameters import Parameter
from lightning_hsdp.support.messages import listed, name_ranks, rank_zero_warn

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


class Intent(NamedTuple):
    """What one rank's backward needs. Units and parameters are given by their numbers."""

    events: tuple[tuple[int, bool], ...]
    held: tuple[int, ...]
    # Units that have gradients from an earlier backward, which have not been reduced yet.
    unreduced: tuple[int, ...]
    gathered: tuple[int, ...]
    # Parameters whose shards are in the graph, and those whose gathered copies the forward has edited.
    borrowed: tuple[int, ...]
    edited: tuple[int, ...]
    # Split parameters whose hooks must see the whole gradient.
    hooked: tuple[int, ...]
    is_careful: bool

    @classmethod
    def of(
        cls, models: Sequence["ShardedModel"], events: list[Event], visits: list[Visit], borrowed: list[Parameter]
    ) -> "Intent":
        entered, units = {event.unit for event in events}, [(m, unit) for m in models for unit in m.units]
        reducing = [(m, u) for m, u in units if u not in entered and not m.gradients.keeps_whole_gradients]
        edited = [p for model, unit in units if unit.is_gathered for p in model.schedule.parameters.edited_in(unit)]
        held = {visit.unit for visit in visits if not visit.is_call} | {each.unit for each in (*borrowed, *edited)}
        hooked = [parameter for model in models for parameter in model.schedule.parameters.all if parameter.has_hooks]
        return cls(
            tuple((event.unit.number, event.enters) for event in events),
            tuple(sorted(unit.number for unit in held)),
            tuple(
                u.number for m, u in reducing if u is not m.units[0] and any(p.has_gathered_grad() for p in u.params)
            ),
            tuple(unit.number for _, unit in units if unit.is_gathered or unit.is_prefetched),
            tuple(sorted({parameter.number for parameter in borrowed})),
            tuple(parameter.number for parameter in edited),
            tuple(parameter.number for parameter in hooked if parameter.needs_whole_gradient),
            bool(hooked) or models[0].schedule.group.reads_in_backward,
        )


class Plan(NamedTuple):
    """What all ranks will do."""

    held: set[Unit]
    # Those that are reduced when backward ends.
    last: set[Unit]
    borrowed: list[Parameter]
    # Whether a rank may ask for a tensor in the middle of backward, so that the others must listen at each unit.
    is_careful: bool


def agree(models: Sequence["ShardedModel"], mine: Intent) -> Plan:
    """Also gathers the units that are held, and merges edits. It takes one small message if all ranks intend the same."""
    peers, group, digest = models[0].link.peers, models[0].schedule.group, hash(mine)
    models[0].topology.world.count_collective()
    highest, negated_lowest = peers.maximum([digest, -digest])
    intents = [mine] if highest == -negated_lowest else peers.gather(mine)
    units = {unit.number: unit for model in models for unit in model.units[1:]}
    differing = _used_differently([intent.events for intent in intents])
    if differing and not any(model.expects_unused for model in models):
        _refuse_skipped(models, mine, [units[number] for number in sorted(differing)])

    def anywhere(field: str) -> set[int]:
        return {number for intent in intents for number in getattr(intent, field)}

    held = [units[number] for number in sorted((differing | anywhere("held")) & units.keys())]
    unreduced = [units[number] for number in sorted(anywhere("unreduced"))]
    if len({intent.gathered for intent in intents}) > 1:
        for unit in filter(lambda unit: unit not in held, units.values()):
            unit.reshard()
    if held or unreduced:
        for unit in (*held, *(unit for unit in unreduced if unit.params[0].gathered is None)):
            unit.gather()
            unit.stays_gathered = True
        group.settle()
    borrowed, edited, hooked = anywhere("borrowed"), anywhere("edited"), anywhere("hooked")
    for model in models:
        for parameter in (each for each in model.schedule.parameters.all if each.number in hooked) if hooked else ():
            parameter.serve_hooks()
        if edited:
            model.schedule.parameters.merge_edits([p for p in model.schedule.parameters.all if p.number in edited])
        if held:
            _say_what_it_costs(model, [unit for unit in held if unit in model.units])
    shards = [p for model in models for p in model.schedule.parameters.all if p.number in borrowed] if borrowed else []
    return Plan(set(held), {*held, *unreduced}, shards, any(intent.is_careful for intent in intents))


def _used_differently(orders: list[tuple[tuple[int, bool], ...]]) -> set[int]:
    """Units without which the orders are all the same."""
    if len(distinct := set(orders)) == 1:
        return set()
    counts = [Counter(number for number, _ in order) for order in distinct]
    found = {number for count in counts for number in count if any(other[number] != count[number] for other in counts)}
    while len(left := {tuple(event for event in order if event[0] not in found) for order in distinct}) > 1:
        found |= {number for number, _ in next(place for place in zip(*left, strict=True) if len(set(place)) > 1)}
    return found


def _refuse_skipped(models: Sequence["ShardedModel"], mine: Intent, differing: list[Unit]) -> None:
    unused = {number for model in models for number in model.schedule.visits.units_called_in_this_step()}
    called = models[0].link.peers.gather({*unused, *mine.held, *(number for number, _ in mine.events)})
    for unit in differing:
        skipping = [rank for rank, numbers in enumerate(called) if unit.number not in numbers]
        if skipping and any(param.shard.requires_grad for param in unit.params):
            raise RuntimeError(
                f"The ranks called different units in this step: {name_ranks(skipping)} skipped `{unit.name}`."
                " If that is intended, as with LayerDrop, pass `find_unused_parameters=True`."
            )


def _say_what_it_costs(model: "ShardedModel", held: list[Unit]) -> None:
    if held and not model.has_warned_of_holding:
        model.has_warned_of_holding = True
        size = sum(param.shard.numel() for unit in held for param in unit.params)
        rank_zero_warn(
            f"These units are used outside their `forward`, are edited in it, or are used differently by the ranks: {listed([unit.name for unit in held], 4)}."
            f" Each rank holds such units and their gradients whole until backward ends, now {size:,} parameters."
        )
