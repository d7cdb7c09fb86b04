"""A sharded LightningModule and the parts that run it. It stays with the module from one Trainer to the next."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from lightning_hsdp import _compat
from lightning_hsdp._compat import Unit, local
from lightning_hsdp.buffers import Buffers
from lightning_hsdp.gradients import Gradients
from lightning_hsdp.mesh import Topology
from lightning_hsdp.options import ShardingOptions
from lightning_hsdp.ranks import name_ranks
from lightning_hsdp.replica_sync.modes import build_sync
from lightning_hsdp.scope import Scope
from lightning_hsdp.sharding import hooks
from lightning_hsdp.sharding.apply import make_whole, shard_model
from lightning_hsdp.sharding.origins import Origins
from lightning_hsdp.sharding.pretrained import warn_if_other_source
from lightning_hsdp.sharding.slots import plain_name, slots_of
from lightning_hsdp.sharding.units import select
from lightning_hsdp.tensors import own_box, whole

_ATTRIBUTE = "_hsdp_model"


class ShardedModel:
    def __init__(self, module: LightningModule, topology: Topology, options: ShardingOptions, origins: Origins) -> None:
        self.module, self.topology, self.options = module, topology, options
        policy = options.checkpointing_policy
        named = [] if policy == "auto" else select("activation_checkpointing_policy", policy, module)
        layout, self.mesh = shard_model(module, topology, options, origins)

        root = Unit(module, "")
        inner = [Unit(m, name) for name, m in module.named_modules() if isinstance(m, FSDPModule) and m is not module]
        self.units = [root, *(unit for unit in inner if unit.params)]
        root.become_root()
        self.slots = [slot for slot in slots_of(module) if slot.is_parameter]
        self.params = {plain_name(slot.name): slot.tensor for slot in self.slots}
        self.names = {id(param): name for name, param in self.params.items()}
        self.replicated: list[Any] = [param for param in self.params.values() if not isinstance(param, DTensor)]

        self._devices_at_first = self._devices()

        self.sync = build_sync(options.replica_sync, topology, self.params)
        self.scope = Scope(self.units, topology, self.names, options)
        self.gradients = Gradients(self.scope, self.replicated, self.names, topology, options, self.sync)
        self.replicas_differ = self.sync is not None and self.sync.replicas_train_alone
        # While the weights are not fit to resume from, the reason. No checkpoint is saved on an exception then.
        self.flaw: str | None = None
        self.buffers = Buffers(module, topology, self.replicas_differ)

        self.checkpointed = [unit.module for unit in self.units[1:]] if policy == "auto" else named
        if policy == "auto" and not self.checkpointed:
            rank_zero_warn("`activation_checkpointing_policy='auto'` has no effect, since the model is a single unit.")
        self._undo: list[Callable[[], None]] = [
            hooks.checkpoint_activations(m, topology.device) for m in self.checkpointed
        ]
        in_root = [slot for slot in layout.units[module] if slot.is_parameter and slot not in layout.replicated]
        self._install_hooks({holder for slot in in_root for path in slot.paths for holder in path} | {module})
        self._set_prefetch()
        vars(module)[_ATTRIBUTE] = self

    @staticmethod
    def of(module: nn.Module | None) -> "ShardedModel | None":
        return vars(module).get(_ATTRIBUTE) if module is not None else None

    @classmethod
    def ensure(
        cls,
        module: LightningModule,
        topology: Topology,
        options: ShardingOptions,
        origins: Origins,
        layer_sync: LayerSync | None,
    ) -> "ShardedModel":
        """Reuse the module's shards if they fit this run. If not, make it whole and shard it again."""
        options = replace(options, syncs_layers=layer_sync is not None)
        if model := cls.of(module):
            if model.scope.suspended:
                raise RuntimeError("A Trainer cannot run inside `strategy.unsharded()`. Call it after the block.")
            model.scope.reshard()
            model.flaw = None
            same_place = topology.mesh.get_all_groups() == model.topology.mesh.get_all_groups()
            # A parameter may have been replaced or moved, as by `model.cpu()`, and on only some ranks.
            fits = same_place and options == model.options and model._devices() == model._devices_at_first
            if topology.world.maximum([not fits]) == [0]:
                warn_if_other_source(module, origins.pretrained, origins.restored)
                model._return_to_device()
                return model
            for undo in model._undo:
                undo()
            make_whole(module)
            del vars(module)[_ATTRIBUTE]
        if layer_sync is not None:
            layer_sync.apply(module)
        return cls(module, topology, options, origins)

    def _devices(self) -> dict[int, torch.device | None]:
        """Each parameter's identity, and where it lies if it is a shard."""
        return {id(p): local(p).device if isinstance(p, DTensor) else None for p in self.module.parameters()}

    def _return_to_device(self) -> None:
        """Between runs, Lightning moves logged metrics to the host, and users may add buffers there."""
        for slot in slots_of(self.module):
            if not isinstance(slot.tensor, DTensor) and slot.tensor.device != self.topology.device:
                slot.tensor.grad = None
                slot.tensor.data = slot.tensor.data.to(self.topology.device)
        _compat.place_modules(self.module, self.topology.device)

    def _install_hooks(self, above_root_params: set[nn.Module]) -> None:
        handles = [hooks.guard_outputs(unit) for unit in self.units[1:]]
        handles += self.scope.install(above_root_params)
        for module in self.module.modules():
            if _compat.own_parameters(module) or _compat.own_buffers(module):
                handles.append(hooks.accept_any_layout(module))
            if isinstance(module, nn.RNNBase) and any(isinstance(p, DTensor) for p in module.parameters()):
                self._undo.append(hooks.keep_weights_apart(module))
            is_norm = "Norm" in type(module).__name__ and any(True for _ in module.parameters(recurse=False))
            if is_norm and self.options.dtypes.param is not None and self.topology.device.type == "cpu":
                handles.append(hooks.match_input_dtype(module))
        self._undo += [handle.remove for handle in handles]

    def _set_prefetch(self) -> None:
        for unit, following in zip(self.units, [*self.units[1:], None], strict=True):
            # Not from the root, which is gathered before `training_step` has had its chance to edit weights.
            if self.options.forward_prefetch and following is not None and unit is not self.units[0]:
                unit.module.set_modules_to_forward_prefetch([following.module])
            if not self.options.backward_prefetch:  # An empty list would mean the default. Itself is already there.
                unit.module.set_modules_to_backward_prefetch([unit.module])

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        if self.scope.suspended:
            yield
            return
        self.scope.reshard()
        shards = {slot: slot.tensor for slot in self.slots if isinstance(slot.tensor, DTensor)}
        restore_hooks = _compat.detach_fsdp_hooks(self.module)
        self.scope.suspended = True
        try:
            for slot, shard in shards.items():
                with torch.no_grad():
                    slot.put(whole(shard).clone())
                if shard.requires_grad:
                    slot.tensor.register_hook(_refuse_gradient)
            yield
            with torch.no_grad():
                for slot, shard in shards.items():
                    local(shard).copy_(slot.tensor[own_box(shard)])
        finally:
            for slot, shard in shards.items():
                slot.put(shard)
            restore_hooks()
            self.scope.suspended = False
        if self.scope.in_step:
            self.scope.enter()

    def describe(self) -> str:
        topology = self.topology
        rows = [name_ranks(row) for row in topology.mesh.mesh.tolist()]
        kinds = Counter(_compat.plain_class(unit.module).__name__ for unit in self.units[1:])
        units = [f"{count} x {name}" for name, count in kinds.items()]
        in_root = sum(param.shard.numel() for param in self.units[0].params)
        total = sum(param.numel() for param in self.params.values())
        held = sum(local(param).numel() for param in self.params.values())
        lines = [
            f"HSDP mesh: {topology.replicas} x {topology.shards} (replicate x shard) on {topology.device.type}",
            f"  Shard groups: {' | '.join(rows if len(rows) <= 4 else [*rows[:2], '...', rows[-1]])}",
            f"  Units: {', '.join([*units, f'the root ({in_root:,} parameters)'])}",
            f"  Parameters per rank: {held:,} of {total:,}",
        ]
        if self.checkpointed:
            lines.append(f"  Activation checkpointing: {len(self.checkpointed)} modules")
        if self.options.replica_sync is not None:
            effect = "" if self.sync else ", which does nothing with one replica"
            lines.append(f"  Replica sync: {self.options.replica_sync}{effect}")
        return "\n".join(lines)


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "Gradients cannot reach the weights through `strategy.unsharded()`, whose weights are copies."
        " Compute the loss outside it. To use whole weights in a loss, pass `auto_wrap_policy=None`."
    )
