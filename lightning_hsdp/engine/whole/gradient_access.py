"""Leading a gathered copy's ``grad`` and hooks to its shard.

In its module's forward, a copy must have the very class ``nn.Parameter``, for the compiler and for other libraries. So this
is done on that class, and changes nothing for any other parameter.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lightning_hsdp._torch.tensors import compiled_only_inline, own_grad, set_own_grad
from lightning_hsdp.sharding.slots import SOURCE
from lightning_hsdp.support.patches import PERMANENT


@compiled_only_inline
def _shard_behind(param: Tensor) -> Tensor | None:
    """In backward, the spare object keeps the gradient that FSDP2 is about to reduce."""
    parameter = vars(param).get(SOURCE)
    if parameter is None or param is not parameter.gathered:
        return None
    return None if parameter.group.in_backward and param is not parameter.public else parameter.shard


@compiled_only_inline
def _get_grad(param: Tensor) -> Tensor | None:
    return own_grad(param) if (shard := _shard_behind(param)) is None else shard.grad


@compiled_only_inline
def _set_grad(param: Tensor, value: Tensor | None = None) -> None:
    if (shard := _shard_behind(param)) is None:
        set_own_grad(param, value)
    else:
        shard.grad = value


def _register(original: Callable[..., Any], param: Tensor, hook: Callable[..., Any]) -> Any:
    shard = _shard_behind(param)
    return original(param, hook) if shard is None else getattr(shard, original.__name__)(hook)


@functools.cache
def lead_gradients_to_shards() -> None:
    PERMANENT.replace(nn.Parameter, "Parameter.grad", property(_get_grad, _set_grad, _set_grad))
    PERMANENT.wrap(nn.Parameter, "Parameter.register_hook", _register)
    PERMANENT.wrap(nn.Parameter, "Parameter.register_post_accumulate_grad_hook", _register)
