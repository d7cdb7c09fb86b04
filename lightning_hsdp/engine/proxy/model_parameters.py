"""All of a model's sharded parameters around each all-gather and reshard, and the merging of their edits."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lightning_hsdp._torch.aliases import alias_watch
from lightning_hsdp._torch.autograd import in_backward
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.modules import own_parameters
from lightning_hsdp._torch.tensors import (
    own_version,
    set_type,
    without_overrides,
)
from lightning_hsdp.engine.protocol import agreements
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.swapping import ParameterSwapper
from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.engine.unit_uses import UnitUses
from lightning_hsdp.mesh.flat import checksum
from lightning_hsdp.mesh.placement import own_box, whole
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import Patches


class ModelParameters:
    """The records of one model's parameters: `of` has them by unit, and `all` in one list."""

    def __init__(
        self,
        units: list[Unit],
        names: dict[int, str],
        link: Link,
        tracker: ShardTracker,
        uses: UnitUses,
        patches: Patches,
    ) -> None:
        self._link = link
        self._tracker = tracker
        self._root = units[0]
        self._aliases = alias_watch.keep_for(patches)
        self.of = {
            unit: [
                ParameterRecord(
                    each,
                    unit,
                    names[id(each.shard)],
                    tracker,
                    self._aliases,
                    uses,
                    self._note_copy,
                    self._note_data_read,
                )
                for each in unit.params
            ]
            for unit in units
        }
        self.all = [parameter for parameters in self.of.values() for parameter in parameters]
        self.swapper = ParameterSwapper(self.of, tracker.coordinator, patches)
        self._by_shard = {id(parameter.shard): parameter for parameter in self.all}
        # Parameters whose `.data` has taken an all-gather of its own: on this rank, and on any rank.
        self.data_read_here: set[ParameterRecord] = set()
        self.data_read_anywhere: set[ParameterRecord] = set()
        self._has_warned = False
        # For the warning that user code keeps plain copies of more than half of the weights.
        self._not_copied = set(self.all)
        self._elements_until_half = sum(parameter.spec.shape.numel() for parameter in self.all) // 2

    @property
    def shards(self) -> list[torch.Tensor]:
        return [parameter.shard for parameter in self.all]

    def find(self, tensor: object) -> ParameterRecord | None:
        """The parameter that user code knows as this object."""
        return self._by_shard.get(id(tensor))

    def of_module(self, module: nn.Module) -> list[ParameterRecord]:
        """The records of the module's own parameters. Its shards must be swapped in."""
        return [found for param in own_parameters(module).values() if (found := self.find(param))]

    def after_all_gather(self, unit: Unit) -> None:
        if self.of[unit][0].gathered is None:
            for parameter in self.of[unit]:
                parameter.link()
        for parameter in self.of[unit]:
            parameter.has_unrounded = parameter.gathers_unrounded
            if parameter.left_memory:  # Those views count their edits together with the copy.
                parameter.mark_unedited()
        self.swapper.swap_in_gathered(unit)

    def before_reshard(self, unit: Unit) -> None:
        """Save what would be lost with the gathered copies: their edits, and the memory of their views."""
        for parameter in self.edited_in(unit):
            parameter.before_use()
            if not in_backward():
                rank_zero_warn(
                    "A forward that has no backward, as in an evaluation, has edited a weight, and each rank keeps only its own rows of its edit."
                    " That is right if all ranks make the same edit, or if it is made again at each use, as with `max_norm`."
                )
        with without_overrides():
            viewed = [parameter for parameter in self.visible[unit] if parameter.has_views()]
        if viewed:
            self._leave_memory(unit, viewed)
        self.swapper.end_use(unit)
        unit.stays_gathered = False

    def _leave_memory(self, unit: Unit, viewed: list[ParameterRecord]) -> None:
        """Autograd's views get their memory back with the unit's next all-gather. User code's views must keep it."""
        referenced = self._aliases.is_referenced(
            [each.gathered_rows for each in viewed], [each.data for each in viewed if each.data is not None]
        )
        for parameter, is_referenced in zip(viewed, referenced, strict=True):
            # Backward does not gather the root again, and memory that numpy has seen cannot be freed in place.
            if is_referenced or unit is self._root or not parameter.gathered_rows.untyped_storage().resizable():
                parameter.leave_memory(follows=is_referenced or unit is self._root)
            parameter.data = None

    @functools.cached_property
    def visible(self) -> dict[Unit, list[ParameterRecord]]:
        """The parameters whose gathered copies user code can see."""
        return {unit: [each for each in own if not each.is_rounded_for_autocast] for unit, own in self.of.items()}

    @contextmanager
    def keeping_edits(self, unit: Unit) -> Iterator[None]:
        """Keep unmerged edits through a reshard and an all-gather. Writing them back would keep only this rank's rows."""
        is_swapped_in = unit in self.swapper.units
        classes = {each: type(each.gathered) for each in self.of[unit] if is_swapped_in}
        kept = {each: (each.version, each.gathered_values().clone()) for each in self.edited_in(unit)}
        for parameter in kept:
            parameter.mark_unedited()
        yield
        for parameter, (version, values) in kept.items():
            parameter.gathered_values().copy_(values)
            parameter.version = version
        for parameter, cls in classes.items():
            set_type(parameter.gathered, cls)
        if not is_swapped_in:
            self.swapper.end_use(unit)

    def edited_in(self, unit: Unit) -> list[ParameterRecord]:
        if not (parameters := self.of[unit]) or not parameters[0].has_values:
            return []
        for parameter in parameters:
            if parameter.data is not None:
                parameter.count_data_edits()
        with without_overrides():
            return [each for each in parameters if own_version(each.gathered) != each.version]

    @torch.no_grad()
    def merge_edits(self, edited: list[ParameterRecord]) -> None:
        """All ranks call this after a forward has edited these copies. Each element takes the lowest rank's edit of it.

        So ``max_norm``, which rescales the rows that a rank has looked up, does what it does in one process.
        """
        for parameter in edited:
            if parameter.is_split:
                raise RuntimeError(
                    f"{parameter.label} is split, so its own layer cannot change it in a forward. Leave it out of `tensor_parallel_plan`."
                )
            copy = parameter.gathered_values()
            shard = parameter.shard
            if agreements.same_forward_edit(self._link.averaging_ranks, int(checksum(copy))):
                parameter.before_use()
                continue
            parameter.mark_unedited()
            stored = whole(shard)
            parameter.has_unrounded = False
            merged = self._link.merge_edits(copy, stored)
            local(shard).copy_(merged[own_box(shard)])
            copy.copy_(merged)

    def refuse_different_edits(self) -> None:
        """All ranks call this before a run. Each has kept only its rows of what it wrote, so no rank's value can win."""
        flags = agreements.differently_edited(self._link.topology, [each.edits_after_run for each in self.all])
        if labels := [parameter.label for parameter, flag in zip(self.all, flags, strict=True) if flag]:
            raise RuntimeError(
                f"The ranks have made different edits to {listed(labels, 3)} since the last run, and each holds only its rows."
                " Load or assign the same values on every rank, or pass `unshard_after_run=True`."
            )

    @property
    def may_differ_across_replicas(self) -> bool:
        link = self._link
        return link.topology.replicas > 1 and not link.local_sgd and any(p.may_differ_across_replicas for p in self.all)

    @torch.no_grad()
    def follow_first_replica(self) -> bool:
        """All ranks call this to compare the weights that may differ between replicas. Returns whether any changed."""
        topology = self._link.topology
        flags = agreements.edited_on_any_rank(topology.world, [each.may_differ_across_replicas for each in self.all])
        if not (suspects := [parameter for parameter, flag in zip(self.all, flags, strict=True) if flag]):
            return False
        sums = torch.stack([checksum(local(each.shard)).to(topology.device) for each in suspects]).long()
        anywhere = agreements.edited_on_any_rank(topology.world, self._link.differ_across_replicas(sums))
        differing = [parameter for parameter, gap in zip(suspects, anywhere, strict=True) if gap]
        for parameter in suspects:
            parameter.may_differ_across_replicas = False
        self._link.copy_from_first_replica([local(parameter.shard).detach() for parameter in differing])
        if differing and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"An edit gave the replicas different values of {listed([each.label for each in differing], 3)}, so all take the first replica's."
                " Under DDP they would go on differing. To spare the traffic, draw the same random numbers on every rank."
            )
        return bool(differing)

    def _note_data_read(self, parameter: ParameterRecord) -> None:
        if parameter.gathers_unrounded:  # It is edited as well, and a recomputation would read it again.
            self._tracker.reads_in_backward = True
        else:
            self.data_read_here.add(parameter)

    def gather_unrounded(self) -> None:
        """Let a unit's own all-gather bring what ``.data`` will need again. All ranks call it, with all units sharded."""
        for parameter in self.data_read_anywhere:
            if parameter.gathered is None:
                continue
            parameter.fsdp_param.round_after_gather()
            parameter.gathers_unrounded = True
            self.data_read_here.discard(parameter)
        self.data_read_anywhere.clear()

    def _note_copy(self, parameter: ParameterRecord) -> None:
        if parameter in self._not_copied:
            self._not_copied.remove(parameter)
            self._elements_until_half -= parameter.spec.shape.numel()
            if self._elements_until_half < 0:
                self._not_copied.clear()
                rank_zero_warn(
                    "Your code keeps a plain copy of most of the weights, which takes the memory of a whole model on each rank."
                    " For an average of the weights, `lightning_hsdp.callbacks.EMA` keeps only each rank's shards."
                )
