"""Which weights are gathered in half under autocast, and who sees those copies.

Autocast rounds a weight only for the operators on its list. So a weight travels in half only if its layer's class is
known to pass it to such an operator, and only that layer's ``forward`` gets the copy. The module keeps the
shard, from which any other code gets the stored values.
"""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType

import torch
from torch import nn

from lightning_hsdp.config.settings import ShardingOptions
from lightning_hsdp.parallel import Layer
from lightning_hsdp.sharding.units import UnitPlan
from lightning_hsdp.weights.slots import Slot

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
# GPT-2's linear layer.
_CONV1D = "transformers.pytorch_utils", "Conv1D"
_PARAMETERS = ("weight", "bias")


def gathered_in_half(plan: UnitPlan, options: ShardingOptions, layers: Sequence[Layer] = ()) -> set[Slot]:
    """None of the root's, which any code in a step may use, and none with offload, whose shards are on the host."""
    if options.dtypes.autocast is None or options.dtypes.param is not None or options.cpu_offload:
        return set()
    found = set()
    # A split layer has its own way to compute with the parameters that it does not slice.
    unsliced = {(layer.module, name) for layer in layers for name in _PARAMETERS if name not in layer.slices}
    for unit, slots in list(plan.units.items())[:-1]:
        named = {name for module in unit.modules() for name in _layers_reached_into(module)}
        for slot in slots:
            is_shard = slot.is_parameter and slot not in plan.replicated and slot.tensor.dtype == torch.float32
            is_named = any(named.intersection(name.split(".")[-2:-1]) for name in slot.names)
            is_only_rounded = all(holder not in unsliced and _is_only_rounded(*holder) for holder in slot.holders)
            if is_shard and is_only_rounded and not is_named:
                found.add(slot)
    return found


def _is_only_rounded(module: nn.Module, attribute: str) -> bool:
    cls = type(module)
    is_known = cls in _LAYERS or (cls.__module__, cls.__name__) == _CONV1D
    return is_known and attribute in _PARAMETERS and "forward" not in vars(module)


def _layers_reached_into(module: nn.Module) -> Iterator[str]:
    """Each ``name`` for which its ``forward``, or a method that this calls, has the words ``name.weight``.

    Only speed depends on this. Such a weight would otherwise take an all-gather of its own at each use.
    """
    waiting = ["forward"]
    seen = {"forward"}
    while waiting:
        method = inspect.getattr_static(module, waiting.pop(), None)
        if not isinstance(method, FunctionType | MethodType):
            continue
        code = getattr(inspect.unwrap(method), "__code__", None)
        if code is not None:
            layers, names = _read(code)
            yield from layers
            waiting += names - seen
            seen |= names


@functools.cache
def _read(code: CodeType) -> tuple[set[str], set[str]]:
    """The attributes whose parameters a function takes, and all names that it uses."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    layers = {a.argval for a, b in pairs if a.opname == b.opname == "LOAD_ATTR" and b.argval in _PARAMETERS}
    names = set(code.co_names)
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        inner_layers, inner_names = _read(inner)
        layers |= inner_layers
        names |= inner_names
    return layers, names
