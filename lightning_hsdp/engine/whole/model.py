"""All of a model's sharded parameters: what becomes of their gathered copies, and what becomes of edits."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from lightning_hsdp._torch import aliases
from lightning_hsdp._torch.autograd import in_backward
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.modules import own_parameters
from lightning_hsdp._torch.tensors import (
    own_version,
    set_type,
    versions,
    without_overrides,
)
from lightning_hsdp.engine.gathering import ShardGroup
from lightning_hsdp.engine.visits import Visits
from lightning_hsdp.engine.whole.parameters import Parameter
from lightning_hsdp.engine.whole.showing import Showing
from lightning_hsdp.mesh.flat import as_bytes, checksum
from lightning_hsdp.mesh.placement import own_box, whole
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import Patches


class Parameters:
    """Watches the parameters of one model's units."""

    def __init__(self, units: list[Unit], names: dict[int, str], link: Link, group: ShardGroup, visits: Visits) -> None:
        self._link, self._group, self._root = link, group, units[0]
        self.of = {
            unit: [
                Parameter(each, unit, names[id(each.shard)], group, visits, self._note_copy, self._note_data_read)
                for each in unit.params
            ]
            for unit in units
        }
        self.all = [parameter for parameters in self.of.values() for parameter in parameters]
        self.showing = Showing(self.of, group)
        self._by_shard = {id(parameter.shard): parameter for parameter in self.all}
        # Parameters whose `.data` has taken an all-gather of its own: on this rank, and as all ranks have heard.
        self.data_read_here: set[Parameter] = set()
        self.data_read_anywhere: set[Parameter] = set()
        self._not_copied, self._has_warned = set(self.all), False
        self._until_half = sum(parameter.spec.shape.numel() for parameter in self.all) // 2
        for unit in units:
            unit.on_swap(partial(self._on_gather, unit), partial(self._on_free, unit))
            unit.keeping_edits = partial(self._keeping_edits, unit)

    @property
    def shards(self) -> list[torch.Tensor]:
        return [parameter.shard for parameter in self.all]

    def find(self, tensor: object) -> Parameter | None:
        """The parameter that user code knows as this object."""
        return self._by_shard.get(id(tensor))

    def held_by(self, module: nn.Module) -> list[Parameter]:
        """While it is sharded."""
        return [found for param in own_parameters(module).values() if (found := self.find(param))]

    def _on_gather(self, unit: Unit) -> None:
        if self.of[unit][0].gathered is None:
            for parameter in self.of[unit]:
                parameter.link()
        for parameter in self.of[unit]:
            parameter.has_unrounded = parameter.gathers_unrounded
            if parameter.left_memory:  # Those views count their edits together with the copy.
                (parameter.version,) = versions([parameter.gathered])  # type: ignore[list-item]
        self.showing.show_copies(unit)

    def _on_free(self, unit: Unit) -> None:
        for parameter in self.edited_in(unit):
            parameter.before_use()
            if not in_backward():
                rank_zero_warn(
                    "A forward that has no backward, as in an evaluation, has edited a weight, and each rank keeps only its own rows of its edit."
                    " That is right if all ranks make the same edit, or if it is made again at each use, as with `max_norm`."
                )
        with without_overrides():
            viewed = [parameter for parameter in self.shown[unit] if parameter.has_views()]
        if viewed:
            self._leave_memory(unit, viewed)
        self.showing.put_away(unit)
        unit.stays_gathered = False

    def _leave_memory(self, unit: Unit, viewed: list[Parameter]) -> None:
        """Autograd's views get their memory back with the unit's next gather. Those that user code holds must keep it."""
        held = aliases.is_held(
            [each.rows[0] for each in viewed], [each.data for each in viewed if each.data is not None]
        )
        for parameter, is_held in zip(viewed, held, strict=True):
            # Backward does not gather the root again, and memory that numpy has seen cannot be freed in place.
            if is_held or unit is self._root or not parameter.rows[0].untyped_storage().resizable():
                parameter.leave_memory(follows=is_held or unit is self._root)
            parameter.data = None

    @functools.cached_property
    def shown(self) -> dict[Unit, list[Parameter]]:
        """Those whose gathered copies user code can see."""
        return {unit: [each for each in own if not each.is_rounded_for_autocast] for unit, own in self.of.items()}

    @contextmanager
    def _keeping_edits(self, unit: Unit) -> Iterator[None]:
        """They wait in the gathered copies to be merged. Writing them back now would keep only this rank's rows."""
        is_shown = unit in self.showing.units
        classes = {each: type(each.gathered) for each in self.of[unit] if is_shown}
        kept = {each: (each.version, each.gathered_values().clone()) for each in self.edited_in(unit)}
        for parameter in kept:
            (parameter.version,) = versions([parameter.gathered])  # type: ignore[list-item]
        yield
        for parameter, (version, values) in kept.items():
            parameter.gathered_values().copy_(values)
            parameter.version = version
        for parameter, cls in classes.items():
            set_type(parameter.gathered, cls)
        if not is_shown:
            self.showing.put_away(unit)

    def edited_in(self, unit: Unit) -> list[Parameter]:
        if not (parameters := self.of[unit]) or not parameters[0].has_values:
            return []
        for parameter in parameters:
            if parameter.data is not None:
                parameter.count_data_edits()
        with without_overrides():
            return [each for each in parameters if own_version(each.gathered) != each.version]

    @torch.no_grad()
    def merge_edits(self, edited: list[Parameter]) -> None:
        """On all ranks, after a forward that has edited these copies. Each element takes the lowest rank's edit of it.

        So ``max_norm``, which rescales the rows that a rank has looked up, does what it does in one process.
        """
        peers, group = self._link.peers, self._link.peer_group
        for parameter in edited:
            if parameter.is_split:
                raise RuntimeError(
                    f"{parameter.label} is split, so its own layer cannot change it in a forward. Leave it out of `tensor_parallel_plan`."
                )
            copy, shard = parameter.gathered_values(), parameter.shard
            if peers.all_equal(int(checksum(copy))):
                parameter.before_use()
                continue
            (parameter.version,), stored = versions([parameter.gathered]), whole(shard)  # type: ignore[list-item]
            parameter.has_unrounded = False
            editor = torch.where(copy != stored.to(copy.dtype), peers.rank, peers.size).int()
            dist.all_reduce(editor, dist.ReduceOp.MIN, group)
            edits = torch.where(editor == peers.rank, copy.to(stored.dtype), 0)
            dist.all_reduce(edits, group=group)
            merged = torch.where(editor < peers.size, edits, stored)
            local(shard).copy_(merged[own_box(shard)])
            copy.copy_(merged)

    def refuse_different_edits(self) -> None:
        """On all ranks, before a run. Each has kept only its rows of what it wrote, so the first's value is gone."""
        topology = self._link.topology
        mine = [parameter.edits_alone for parameter in self.all]
        differ = [own != first for own, first in zip(mine, topology.shard_peers.first(mine), strict=True)]
        flags = topology.world.anywhere(differ) if mine else []
        if labels := [parameter.label for parameter, flag in zip(self.all, flags, strict=True) if flag]:
            raise RuntimeError(
                f"The ranks have made different edits to {listed(labels, 3)} since the last run, and each holds only its rows."
                " Load or assign the same values on every rank, or pass `unshard_after_run=True`."
            )

    @property
    def has_suspects(self) -> bool:
        link = self._link
        return link.topology.replicas > 1 and not link.replicas_train_alone and any(p.is_suspect for p in self.all)

    @torch.no_grad()
    def follow_first_replica(self) -> bool:
        """On all ranks: compare what random or plain values have gone into. Returns whether any of it was replaced."""
        topology = self._link.topology
        flags = topology.world.anywhere([parameter.is_suspect for parameter in self.all])
        if not (suspects := [parameter for parameter, flag in zip(self.all, flags, strict=True) if flag]):
            return False
        sums = torch.stack([checksum(local(each.shard)).to(topology.device) for each in suspects]).long()
        dist.all_reduce(bounds := torch.stack([sums, -sums]), dist.ReduceOp.MAX, topology.replicate_group)
        anywhere = topology.world.maximum(bounds.sum(0).tolist())
        differing = [parameter for parameter, gap in zip(suspects, anywhere, strict=True) if gap]
        for parameter in suspects:
            parameter.is_suspect = False
        for part in (local(parameter.shard).detach() for parameter in differing):
            if (moved := part.to(topology.device)).numel():
                dist.broadcast(as_bytes(moved), group=topology.replicate_group, group_src=0)
                part.copy_(moved)
        if differing and not self._has_warned:
            self._has_warned = True
            rank_zero_warn(
                f"An edit gave the replicas different values of {listed([each.label for each in differing], 3)}, so all take the first replica's."
                " Under DDP they would go on differing. To spare the traffic, draw the same random numbers on every rank."
            )
        return bool(differing)

    def _note_data_read(self, parameter: Parameter) -> None:
        if parameter.gathers_unrounded:  # It is edited as well, and a recomputation would read it again.
            self._group.reads_in_backward = True
        else:
            self.data_read_here.add(parameter)

    def gather_unrounded(self, patches: Patches) -> None:
        """On all ranks, with every unit sharded: let a unit's own all-gather bring what `.data` will need again."""
        for parameter in (each for each in self.data_read_anywhere if each.gathered is not None):
            parameter.inner.round_after_gather(patches)
            parameter.gathers_unrounded = True
            self.data_read_here.discard(parameter)
        self.data_read_anywhere.clear()

    def _note_copy(self, parameter: Parameter) -> None:
        if parameter in self._not_copied:
            self._not_copied.remove(parameter)
            self._until_half -= parameter.spec.shape.numel()
            if self._until_half < 0:
                self._not_copied.clear()
                rank_zero_warn(
                    "Your code keeps a plain copy of most of the weights, which takes the memory of a whole model on each rank."
                    " For an average of the weights, `lightning_hsdp.callbacks.EMA` keeps only each rank's shards."
                )
