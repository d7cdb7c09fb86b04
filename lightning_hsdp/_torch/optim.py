"""An optimizer's hooks, and letting a parameter stand for another tensor during its step."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.utils._mode_utils import no_dispatch

from lightning_hsdp._torch.dtensor import hide_dtensor_slots, subclass_tables
from lightning_hsdp._torch.tensors import own_data, own_grad, set_own_data, set_own_grad, without_overrides
from lightning_hsdp.support.patches import Patches

_module: Any = torch.optim.Optimizer.profile_hook_step.__globals__
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def before_post_hooks(optimizer: Optimizer, callback: Callable[[], object]) -> AbstractContextManager[object]:
    """If the user has hooks for after the optimizer's step, call ``callback`` before them."""
    if not (hooks := getattr(optimizer, "_optimizer_step_post_hooks", None)):
        return nullcontext()
    handle = optimizer.register_step_post_hook(lambda *_: callback())  # type: ignore[arg-type]
    hooks.move_to_end(handle.id, last=False)
    return handle


def without_step_hooks(optimizer: Optimizer) -> Patches:
    patches = Patches()
    own = [vars(optimizer).get(name) for name in _HOOKS]
    for table in filter(None, [_module["_global_optimizer_pre_hooks"], _module["_global_optimizer_post_hooks"], *own]):
        patches.undo_with("Optimizer._optimizer_step_pre_hooks", table.update, dict(table))
        table.clear()
    return patches


def with_step_hooks(step: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    """``step`` takes the optimizer first."""
    has_hooks = all(hasattr(optimizer, name) for name in _HOOKS)
    return functools.partial(Optimizer.profile_hook_step(step) if has_hooks else step, optimizer)


# By the identity of each parameter that is open, the plain tensor that it stands for.
_values: dict[int, Tensor] = {}
_DESCRIBING = {"shape", "ndim", "dtype", "device", "requires_grad", "is_cpu", "size", "dim", "numel", "nelement"}


def _value(param: Tensor) -> Tensor:
    if (value := _values.get(id(param))) is None:
        raise RuntimeError(
            "The optimizer uses a parameter other than through its `param_groups`, so it cannot run on owners."
            " Pass `optimizer_layout='whole'`."
        )
    return value


def _closed(given: Any) -> Any:
    """An operator's arguments, with the plain tensors in place. It is ten times as quick as torch's `tree_map`."""
    if type(given) is dict:
        return {key: _closed(each) for key, each in given.items()}
    if type(given) in (list, tuple):
        return type(given)(map(_closed, given))
    return _value(given) if issubclass(given.__class__, _Open) else given


class _Open:
    """Optimizers know a parameter by its identity. So the object stays, and passes every use on to a plain tensor."""

    __slots__ = ()

    @property
    def data(self: Any) -> Tensor:
        return own_data(_value(self))

    @data.setter
    def data(self: Any, value: Tensor) -> None:
        set_own_data(_value(self), _value(value) if isinstance(value, _Open) else value)

    @property
    def grad(self: Any) -> Tensor | None:
        return own_grad(_value(self))

    @grad.setter
    def grad(self: Any, value: Tensor | None) -> None:
        set_own_grad(_value(self), value)

    def __repr__(self) -> str:
        return repr(_values.get(id(self), "a parameter of another call"))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], _Open) and id(args[0]) not in _values:
            is_property = getattr(func, "__name__", "") == "__get__"
            if getattr(func.__self__ if is_property else func, "__name__", "") in _DESCRIBING:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
        return func(*_closed(args), **_closed(kwargs or {}))


@hide_dtensor_slots
class _OpenShard(_Open, Tensor):  # type: ignore[misc]
    # Python changes an object's class only to one with the same slots.
    __slots__ = DTensor.__slots__

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_closed(args), **_closed(kwargs or {}))


def _set_storage(shard: Tensor, storage: torch.UntypedStorage, offset: int) -> None:
    with torch.no_grad(), no_dispatch(), without_overrides():
        Tensor.set_(shard, storage, offset, shard.shape, shard.stride())


def _point_at(shard: Tensor, value: Tensor) -> torch.UntypedStorage:
    """Returns its own storage, which has no memory."""
    with without_overrides():
        own = Tensor.untyped_storage(shard)
    _set_storage(shard, value.untyped_storage(), int(value.storage_offset()))
    return own


@contextmanager
def opened(params: Sequence[Tensor], values: Mapping[int, Tensor]) -> Iterator[None]:
    """Each parameter acts as its entry of ``values``, gradient and all. Using one that has no entry is an error."""
    if subclass_tables.current is not None:
        subclass_tables.current.add(_OpenShard, is_traceable=True)
    classes = [param.__class__ for param in params]
    # A kernel of the optimizer's own takes its pointer from the object that it is given.
    storages = {id(param): _point_at(param, values[id(param)]) for param in params if id(param) in values}
    try:
        _values.update(values)
        for param in params:
            param.__class__ = _OpenShard
        yield
    finally:
        for param, cls in zip(params, classes, strict=True):
            param.__class__ = cls
            if id(param) in storages:
                _set_storage(param, storages[id(param)], 0)
        for key in values:
            del _values[key]


def is_for_the_compiler() -> bool:
    """The compiler runs ``_init_group`` for real, once, and torch 2.11's ``is_compiling`` is false in that call."""
    return torch.compiler.is_compiling() or TracingContext.try_get() is not None
