"""Redirects a gathered copy's ``grad`` and hooks to its shard.

In its module's forward, a copy must have the exact class ``nn.Parameter``, for the compiler and for other libraries. So we
patch that class. Any other parameter, and the compiler, get what they would get without the patch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lightning_hsdp import runtime
from lightning_hsdp._torch.optim import is_for_the_compiler
from lightning_hsdp._torch.tensors import compiled_only_inline
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.parallel import unsplit
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.slots import RECORD


@compiled_only_inline
def _shard_behind(param: Tensor) -> Tensor | None:
    """The shard, if ``param`` is a gathered copy whose gradient belongs there."""
    if torch.compiler.is_compiling():
        return None
    parameter = vars(param).get(RECORD)
    if parameter is None or param is not parameter.gathered:
        return None
    if parameter.coordinator.in_backward and not parameter.has_swapped_contents:
        return None  # FSDP2 is about to reduce the copy's own gradient.
    return _shard_unless_compiling(parameter)


@torch.compiler.disable
def _shard_unless_compiling(parameter: ParameterRecord) -> Tensor | None:
    return None if is_for_the_compiler() else parameter.shard


@compiled_only_inline
def _get_grad(param: nn.Parameter) -> Tensor | None:
    shard = _shard_behind(param)
    return super(nn.Parameter, param).grad if shard is None else shard.grad


@compiled_only_inline
def _set_grad(param: Any, value: Tensor | None = None) -> None:
    if (shard := _shard_behind(param)) is None:
        super(nn.Parameter, type(param)).grad.__set__(param, value if value is None else unsplit(value))
    else:
        shard.grad = value


def _redirected_method(name: str) -> Callable[..., RemovableHandle]:
    @torch.compiler.disable
    def register(param: nn.Parameter, hook: Callable[[Tensor], object]) -> RemovableHandle:
        shard = _shard_behind(param)
        return getattr(super(nn.Parameter, param) if shard is None else shard, name)(hook)

    return register


@runtime.shared
def gradients_of_shards(patches: Patches) -> None:
    patches.replace(nn.Parameter, "Parameter.grad", property(_get_grad, _set_grad, _set_grad))
    for target in ("Parameter.register_hook", "Parameter.register_post_accumulate_grad_hook"):
        patches.replace(nn.Parameter, target, _redirected_method(target.partition(".")[2]))
