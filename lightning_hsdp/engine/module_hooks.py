"""The hooks and patches that the modules of a sharded model have, until it is unsharded."""

from functools import partial
from typing import TYPE_CHECKING

from torch import nn
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.fsdp2.modules import (
    state_of,
)
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp._torch.modules import is_scripted, own_buffers, own_parameters
from lightning_hsdp.engine.proxy.assignments import follow_conversions, refuse_replacements
from lightning_hsdp.engine.proxy.copies import allow_copies
from lightning_hsdp.engine.proxy.loading import accept_any_layout
from lightning_hsdp.engine.proxy.tracing import allow_tracing
from lightning_hsdp.engine.schedule import Phase
from lightning_hsdp.engine.unsharding import unsharded_for_tracing
from lightning_hsdp.sharding import hooks
from lightning_hsdp.sharding.units import UnitPlan
from lightning_hsdp.support.patches import Patches

if TYPE_CHECKING:
    from lightning_hsdp.engine.model import ShardedModel


def install_module_hooks(model: "ShardedModel", plan: UnitPlan, patches: Patches) -> None:
    model.parallel_layers.install(patches)
    # Units come from the outside in, so each module ends up with the innermost one around it.
    unit_around = {module: unit for unit in model.units for module in unit.module.modules()}
    for module in model.checkpointed:
        is_repeatable = partial(_is_repeatable, model, unit_around[module])
        hooks.checkpoint_activations(module, model.topology.device, patches, is_repeatable)

    units = {module for module in model.module.modules() if state_of(module) is not None}
    for handle in model.schedule.install({model.module, *plan.above_root_parameters(), *units}, model.joined):
        patches.undo_with("Module.register_hook", handle.remove)
    for module in model.module.modules():
        _adapt_to_shards(model, module, unit_around[module] if module in units else None, patches)
    model.parallel_layers.note_own_changes()

    sharded = [slot for slot in model.slots if isinstance(slot.tensor, DTensor)]
    above_shards = {model.module, *(module for slot in sharded for path in slot.paths for module in path)}
    allow_copies(model.module, above_shards, model.coordinator, patches)
    allow_tracing(above_shards, partial(unsharded_for_tracing, model), patches)
    refuse_replacements(above_shards, patches)


def _adapt_to_shards(model: "ShardedModel", module: nn.Module, unit: Unit | None, patches: Patches) -> None:
    """``unit`` is the one that the module is, if any."""
    if (own_parameters(module) or own_buffers(module)) and not is_scripted(module):
        patches.undo_with("Module.register_hook", accept_any_layout(module, model.coordinator).remove)
    records = model.schedule.parameters.of_module(module)
    if records or unit is not None:
        follow_conversions(module, records, unit, patches)
    if isinstance(module, nn.RNNBase) and any(isinstance(param, DTensor) for param in module.parameters()):
        hooks.keep_weights_apart(module, patches)
    is_norm = "Norm" in type(module).__name__ and any(True for _ in module.parameters(recurse=False))
    if is_norm and model.options.dtypes.param is not None and model.topology.device.type == "cpu":
        patches.undo_with("Module.register_hook", hooks.match_input_dtype(module).remove)


def _is_repeatable(model: "ShardedModel", unit: Unit) -> bool:
    """Outside its unit's call, as in ``block.forward(x)``, a module has stored weights, and in backward rounded ones."""
    return model.options.dtypes.param is None or unit.in_forward or model.phase in (Phase.BACKWARD, Phase.UNSHARDED)
