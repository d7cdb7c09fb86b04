"""Giving each unit's tensors their first values on the device, the same on all ranks, just before it is sharded."""

import functools

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.mesh.placement import box_along
from lightning_hsdp.parallel import ParallelLayers, parameter_mesh
from lightning_hsdp.replica_sync.link import Link
from lightning_hsdp.support.messages import listed, rank_zero_info, rank_zero_warn
from lightning_hsdp.weights import loaded
from lightning_hsdp.weights.init.adapter_start import AdapterStart
from lightning_hsdp.weights.init.comparing import differing, own_buffers_of
from lightning_hsdp.weights.init.initialization import Initialization
from lightning_hsdp.weights.init.materialize import Materializer
from lightning_hsdp.weights.init.pretrained import Pretrained
from lightning_hsdp.weights.init.recording import Recording
from lightning_hsdp.weights.slots import Slot, plain_name, slots_of


class FirstValues:
    """Made on all ranks at once, for the ``slots`` of all units."""

    def __init__(
        self,
        root: nn.Module,
        slots: list[Slot],
        link: Link,
        options: ShardingOptions,
        initialization: Initialization,
        pretrained: Pretrained,
        parallel_layers: ParallelLayers,
        aliased: set[str],
    ) -> None:
        world = link.topology.world
        self._link = link
        self._device = link.topology.device
        self._options = options
        self._pretrained = pretrained
        self._parallel_layers = parallel_layers
        # The names of the parameters that must keep their memory.
        self._aliased = aliased
        self._materializer = Materializer(
            root, slots, initialization.recording, initialization.param_init_fn, self._device
        )
        world.together(self._materializer.fill_attributes)
        self._adapter_start = AdapterStart(root, slots, pretrained, self._materializer.fill, world)

        restored = set(map(plain_name, initialization.restored))
        not_restored = [slot for slot in slots if plain_name(slot.name) not in restored]
        # Each rank reads these for itself. All others come from rank 0.
        self._read = {slot for slot in slots if slot in pretrained and slot not in self._adapter_start}
        _warn_of_lost_edits([slot for slot in not_restored if slot in self._read], initialization.recording)
        self._not_broadcast = self._read | own_buffers_of(slots, options, world)

        empty_on_first = set(world.first([slot.name for slot in slots if slot.tensor.is_meta]))
        # These get their values from the model's own initialization.
        self._to_materialize = {
            slot
            for slot in not_restored
            if slot.name in empty_on_first and slot not in self._read and slot not in self._adapter_start
        }
        if any(s.is_parameter and s.name in empty_on_first and s not in pretrained for s in not_restored):
            rank_zero_info(
                "The empty model gets its values a unit at a time, so a seed gives other numbers than under DDP."
            )

    def give(self, slots: list[Slot], to_shard: set[Slot]) -> None:
        """On all ranks, for one unit. Of a parameter that is about to be sharded, only this rank's rows may be set."""
        world = self._link.topology.world
        world.together(functools.partial(self._fill, slots, to_shard))
        for slot in differing([slot for slot in slots if slot not in self._not_broadcast], world):
            self._take_first_ranks_value(slot)

    def _fill(self, slots: list[Slot], to_shard: set[Slot]) -> None:
        self._materializer.fill([slot for slot in slots if slot.tensor.is_meta and slot in self._to_materialize])
        for slot in slots:
            if slot in self._adapter_start:
                self._adapter_start.fill(slot, self._device)
            elif slot in self._read:
                self._pretrained.fill(slot, self._own_rows(slot) if slot in to_shard else None, self._device)
            elif slot.tensor.is_meta:  # Rank 0 or a checkpoint has its values.
                slot.put(torch.zeros_like(slot.tensor, device=self._device))
            elif not isinstance(slot.tensor, DTensor) and slot.name not in self._aliased:
                dtype = self._options.dtypes.stored if slot.tensor.is_floating_point() else None
                value = slot.tensor.detach().to(self._device, dtype).contiguous()
                if slot in to_shard:  # Something may still refer to the original, which must not hold the device.
                    slot.put(value)
                else:
                    slot.tensor.data = value

    def _own_rows(self, slot: Slot) -> slice:
        mesh = parameter_mesh(self._link.topology, self._options)
        return box_along(mesh, self._parallel_layers.divided_dims(slot), slot.tensor.shape)[0]

    def _take_first_ranks_value(self, slot: Slot) -> None:
        """``fully_shard`` keeps each rank's own values, and so would train a patchwork of differently seeded models."""
        self._link.broadcast_in_place(local(slot.tensor).detach(), is_shard=isinstance(slot.tensor, DTensor))


def _warn_of_lost_edits(read: list[Slot], recording: Recording) -> None:
    if edited := [slot.name for slot in read if slot.is_parameter and recording.took_real_values(slot.tensor)]:
        rank_zero_warn(
            f"`pretrained` replaces what was copied or merged into these on the meta device: {listed(edited, 3)}."
            " To keep a merged adapter, merge it into real weights, save them, and name those files."
        )


def recover_lost_weights(root: nn.Module, recording: Recording, restored: set[str]) -> None:
    """On rank 0: take from the recording what was loaded into meta tensors, and refuse if it does not have that."""
    for slot in filter(loaded.was_lost, slots_of(root)):
        value = recording.replay(slot.tensor, torch.device("cpu"), 0)
        if value is not None and recording.took_real_values(slot.tensor):
            slot.put(value)
            loaded.mark([slot])
    not_restored = [slot for slot in slots_of(root) if plain_name(slot.name) not in restored]
    if lost := [slot.name for slot in not_restored if loaded.was_lost(slot)]:
        raise ValueError(
            f"Weights were loaded into tensors on the meta device, which keep no values: {listed(lost, 3)}."
            " Use `lightning_hsdp.load_from_checkpoint`, the Trainer's `ckpt_path`, or `load_state_dict(..., assign=True)`."
            " To go on from a saved adapter, load it onto real weights on rank 0."
        )
    if moved := [slot.name for slot in not_restored if loaded.may_be_lost_adapter(slot)]:
        raise ValueError(
            f"These adapter weights were moved to the meta device, which has lost any values that you loaded into them: {listed(moved, 3)}."
            " Add or load the adapter in `configure_model` or under `trainer.init_module(empty_init=True)`."
            ' A new adapter may also be added inside the `torch.device("meta")` block.'
        )
