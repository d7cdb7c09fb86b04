"""Running a layer on the half copies of its weights, which `sharding/half.py` has chosen."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_parameters
from lightning_hsdp.engine.whole.sources import source_of
from lightning_hsdp.sharding.half import LayerCopy
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import Patches


def give_copies(module: nn.Module, copies: dict[str, LayerCopy], patches: Patches) -> None:
    forward = functools.partial(_forward, module, copies)
    patches.replace(module, "Module.forward", functools.update_wrapper(forward, module.forward))


class _WithWeights:
    """Acts as a module that has other weights. The compiler allows no change to the module inside a checkpoint."""

    def __init__(self, module: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
        self._module = module
        self.weight = weight
        self.bias = bias

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _forward(module: Any, copies: dict[str, LayerCopy], *args: Any, **kwargs: Any) -> Any:
    layer = _WithWeights(module, _weight(module, "weight", copies), _weight(module, "bias", copies))
    return type(module).forward(layer, *args, **kwargs)


def _weight(module: nn.Module, name: str, copies: dict[str, LayerCopy]) -> Any:
    table = own_parameters(module)
    held = table[name] if name in table else getattr(module, name)
    if name not in copies or (gathered := copies[name].standing_for(held)) is None:
        return held
    if copies[name].is_too_coarse(gathered):
        return _unrounded(gathered)
    # Autograd must save a view, as it does for `nn.Linear`, since only a view can keep its values through an edit.
    return gathered if type(module) is nn.Linear else gathered.view_as(gathered)


@torch.compiler.disable
def _unrounded(gathered: Tensor) -> Tensor:
    source: Any = source_of(gathered)
    source.group.reads_in_backward = True  # A recomputation would come here again.
    rank_zero_warn(
        "A layer runs without the Trainer's autocast or under `torch.func`, so each of its calls gathers its weights again in float32."
        " If that is slow, name the layer in `ignored_modules`, or pass `mixed_precision={'param_dtype': 'fp32'}`."
    )
    return _Unrounded.apply(gathered, source)


class _Unrounded(torch.autograd.Function):
    """Gives the stored values. Their gradient is the half copy's, which keeps it in float32."""

    @staticmethod
    def forward(gathered: Tensor, source: Any) -> Tensor:
        return source.fetch()

    @staticmethod
    def setup_context(*_: Any) -> None:
        """`torch.func` needs it."""

    @staticmethod
    def vmap(*_: Any) -> NoReturn:
        raise AssertionError("A gathered copy has no batch dimension.")

    @staticmethod
    def jvp(context: Any, *tangents: Tensor) -> Tensor:
        return tangents[0]

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
