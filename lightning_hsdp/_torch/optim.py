"""An optimizer's hooks, and redirecting a parameter to a plain tensor during its step."""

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

from lightning_hsdp import runtime
from lightning_hsdp._torch.dtensor import hide_dtensor_slots, subclass_tables
from lightning_hsdp._torch.tensors import OpOverload, own_data, own_grad, set_own_data, set_own_grad, without_overrides
from lightning_hsdp.support.patches import Patches

# The globals of the module `torch.optim.optimizer`, which has the tables of global hooks.
_optimizer_globals: dict[str, Any] = torch.optim.Optimizer.profile_hook_step.__globals__
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def add_step_pre_hook(optimizer: Optimizer, hook: Callable[..., None], patches: Patches) -> None:
    patches.undo_with("Optimizer.register_step_pre_hook", optimizer.register_step_pre_hook(hook).remove)


def before_post_hooks(optimizer: Optimizer, callback: Callable[[], None]) -> AbstractContextManager[object]:
    """If the user has hooks for after the optimizer's step, call ``callback`` before them."""
    if not (hooks := getattr(optimizer, "_optimizer_step_post_hooks", None)):
        return nullcontext()
    patches = Patches()
    handle = optimizer.register_step_post_hook(lambda *_: callback())
    patches.undo_with("Optimizer.register_step_post_hook", handle.remove)
    hooks.move_to_end(handle.id, last=False)
    return patches


def without_step_hooks(optimizer: Optimizer) -> Patches:
    """Take away the optimizer's own hooks and the global ones, until the result is closed."""
    tables = {
        "optimizer._global_optimizer_pre_hooks": _optimizer_globals["_global_optimizer_pre_hooks"],
        "optimizer._global_optimizer_post_hooks": _optimizer_globals["_global_optimizer_post_hooks"],
        "Optimizer._optimizer_step_pre_hooks": vars(optimizer).get("_optimizer_step_pre_hooks"),
        "Optimizer._optimizer_step_post_hooks": vars(optimizer).get("_optimizer_step_post_hooks"),
    }
    patches = Patches()
    for target, table in tables.items():
        if table:
            patches.undo_with(target, table.update, dict(table))
            table.clear()
    return patches


def with_step_hooks(step: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    """``step``, which takes the optimizer first, bound to it and between its hooks."""
    has_hooks = all(hasattr(optimizer, name) for name in _HOOKS)
    return functools.partial(Optimizer.profile_hook_step(step) if has_hooks else step, optimizer)


_METADATA = {"shape", "ndim", "dtype", "device", "requires_grad", "is_cpu", "size", "dim", "numel", "nelement"}


@runtime.shared
def _redirections(patches: Patches) -> dict[int, Tensor]:
    """The plain tensor of each redirected parameter, by its identity. Each `redirected` block has a lease."""
    return {}


def _targets() -> dict[int, Tensor]:
    return _redirections.current or {}


def _target(param: object) -> Tensor:
    if (value := _targets().get(id(param))) is None:
        raise RuntimeError(
            "The optimizer uses a parameter other than through its `param_groups`, so it cannot run on owners."
            " Pass `optimizer_layout='whole'`."
        )
    return value


def _with_targets(given: Any) -> Any:
    """An operator's arguments, with the plain tensors in place. It is ten times as quick as torch's `tree_map`."""
    if type(given) is dict:
        return {key: _with_targets(each) for key, each in given.items()}
    if type(given) in (list, tuple):
        return type(given)(map(_with_targets, given))
    return _target(given) if issubclass(given.__class__, _Redirected) else given


class _Redirected:
    """Optimizers know a parameter by its identity. So the object stays, and passes every use on to a plain tensor."""

    __slots__ = ()

    @property
    def data(self) -> Tensor:
        return own_data(_target(self))

    @data.setter
    def data(self, value: Tensor) -> None:
        set_own_data(_target(self), _target(value) if isinstance(value, _Redirected) else value)

    @property
    def grad(self) -> Tensor | None:
        return own_grad(_target(self))

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        set_own_grad(_target(self), value)

    def __repr__(self) -> str:
        return repr(_targets().get(id(self), "a parameter of another call"))

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if args and isinstance(args[0], _Redirected) and id(args[0]) not in _targets():
            is_property = getattr(func, "__name__", "") == "__get__"
            if getattr(func.__self__ if is_property else func, "__name__", "") in _METADATA:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **(kwargs or {}))
        return func(*_with_targets(args), **_with_targets(kwargs or {}))


@hide_dtensor_slots
class _RedirectedShard(_Redirected, Tensor):  # type: ignore[misc]
    # Python changes an object's class only to one with the same slots.
    __slots__ = DTensor.__slots__

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*_with_targets(args), **_with_targets(kwargs or {}))


def _set_storage(shard: Tensor, storage: torch.UntypedStorage, offset: int) -> None:
    with torch.no_grad(), no_dispatch(), without_overrides():
        Tensor.set_(shard, storage, offset, shard.shape, shard.stride())


def _point_at(shard: Tensor, value: Tensor) -> torch.UntypedStorage:
    """Give the shard the storage of ``value``. Returns the shard's own storage, which has no memory."""
    with without_overrides():
        own = Tensor.untyped_storage(shard)
    _set_storage(shard, value.untyped_storage(), int(value.storage_offset()))
    return own


@contextmanager
def redirected(params: Sequence[Tensor], values: Mapping[int, Tensor]) -> Iterator[None]:
    """Each parameter acts as its entry of ``values``, gradient and all. Using one that has no entry is an error."""
    if subclass_tables.current is not None:
        subclass_tables.current.add(_RedirectedShard, is_traceable=True)
    lease = _redirections.lease()
    classes = [param.__class__ for param in params]
    # A kernel of the optimizer's own takes its pointer from the object that it is given.
    storages = {id(param): _point_at(param, values[id(param)]) for param in params if id(param) in values}
    try:
        lease.state.update(values)
        for param in params:
            param.__class__ = _RedirectedShard
        yield
    finally:
        for param, cls in zip(params, classes, strict=True):
            param.__class__ = cls
            if id(param) in storages:
                _set_storage(param, storages[id(param)], 0)
        for key in values:
            del lease.state[key]


def is_for_the_compiler() -> bool:
    """The compiler runs ``_init_group`` for real, once, and torch 2.11's ``is_compiling`` is false in that call."""
    return torch.compiler.is_compiling() or TracingContext.try_get() is not None
