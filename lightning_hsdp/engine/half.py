"""Deciding who sees each gathered copy, and running a layer on the half copies that `sharding/half.py` has chosen."""

import functools
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from lightning_hsdp._torch.autograd import in_custom_function
from lightning_hsdp._torch.modules import own_parameters
from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.engine.proxy.model_parameters import ModelParameters
from lightning_hsdp.engine.proxy.records import ShardRecord, record_of
from lightning_hsdp.parallel import ParallelLayers
from lightning_hsdp.sharding.half import gathered_in_half
from lightning_hsdp.sharding.units import UnitPlan
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.layer_copy import LayerCopy


def route_copies(
    parameters: ModelParameters, layout: UnitPlan, options: ShardingOptions, split: ParallelLayers, patches: Patches
) -> None:
    """A gathered copy goes into its modules, or only to their ``forward`` if it is a slice or rounded for autocast."""
    slots = [slot for owned in layout.units.values() for slot in owned if slot.is_parameter]
    copies: dict[int, LayerCopy] = {id(slot.tensor): own for slot in slots if (own := split.slice_of(slot))}
    by_layer: dict[nn.Module, dict[str, LayerCopy]] = {}
    for slot in gathered_in_half(layout, options, split.layers):
        parameter = parameters.find(slot.tensor)
        if parameter is None or parameter.unit.is_by_hand:
            continue
        if id(slot.tensor) not in copies:
            copies[id(slot.tensor)] = LayerCopy(shard=slot.tensor)
            for module, name in slot.holders:
                by_layer.setdefault(module, {})[name] = copies[id(slot.tensor)]
        copies[id(slot.tensor)].rounded_for = options.dtypes.autocast
        parameter.round_for_autocast(options.dtypes.autocast)
    for module, own_copies in by_layer.items():
        _give_copies(module, own_copies, patches)
    for unit in {parameter.unit for parameter in parameters.all if parameter.is_rounded_for_autocast}:
        unit.keep_gradient_dtypes()
    for parameter in parameters.all:
        parameter.fsdp_param.after_conversion = parameter.link
        if copy := copies.get(id(parameter.shard)):
            parameter.fsdp_param.receive_copy = functools.partial(setattr, copy, "gathered")
            parameter.is_for_its_layer = True
        else:  # `ParameterSwapper` gives the modules the copy, in the object that they already have.
            parameter.fsdp_param.receive_copy = lambda _: None


def _give_copies(module: nn.Module, copies: dict[str, LayerCopy], patches: Patches) -> None:
    forward = functools.partial(_forward, module, copies)
    patches.replace(module, "Module.forward", functools.update_wrapper(forward, module.forward))


class _WithWeights:
    """Acts as a module that has other weights. The compiler allows no change to the module inside a checkpoint."""

    def __init__(self, module: nn.Module, weight: Tensor | None, bias: Tensor | None) -> None:
        self._module = module
        self.weight = weight
        self.bias = bias

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)


def _forward(module: nn.Module, copies: dict[str, LayerCopy], *args: object, **kwargs: object) -> object:
    layer = _WithWeights(module, _weight(module, "weight", copies), _weight(module, "bias", copies))
    return type(module).forward(layer, *args, **kwargs)


def _weight(module: nn.Module, name: str, copies: dict[str, LayerCopy]) -> Tensor | None:
    table = own_parameters(module)
    in_module = table[name] if name in table else getattr(module, name)
    if name not in copies or (gathered := copies[name].gathered_for(in_module)) is None:
        return in_module
    if copies[name].is_too_coarse(gathered):
        return _unrounded(gathered)
    # Autograd must save a view, as it does for `nn.Linear`, since only a view can keep its values through an edit.
    return gathered if type(module) is nn.Linear else gathered.view_as(gathered)


@torch.compiler.disable
def _unrounded(gathered: Tensor) -> Tensor:
    record = record_of(gathered)
    assert record is not None
    if torch.is_grad_enabled() or in_custom_function():  # A recomputation would come here again.
        record.tracker.reads_in_backward = True
    rank_zero_warn(
        "A layer runs without the Trainer's autocast or under `torch.func`, so each of its calls gathers its weights again in float32."
        " If that is slow, call it under `torch.autocast`, name it in `ignored_modules`, or pass `mixed_precision={'param_dtype': 'fp32'}`."
    )
    return _Unrounded.apply(gathered, record)


class _Unrounded(torch.autograd.Function):
    """Gives the stored values. Their gradient is the half copy's, which keeps it in float32."""

    @staticmethod
    def forward(gathered: Tensor, record: ShardRecord) -> Tensor:
        return record.fetch()

    @staticmethod
    def setup_context(*_: object) -> None:
        """`torch.func` needs it."""

    @staticmethod
    def vmap(*_: object) -> NoReturn:
        raise AssertionError("A gathered copy has no batch dimension.")

    @staticmethod
    def jvp(context: FunctionCtx, *tangents: Tensor) -> Tensor:
        return tangents[0]

    @staticmethod
    def backward(context: FunctionCtx, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
