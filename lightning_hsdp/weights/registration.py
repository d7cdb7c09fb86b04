"""Hooks that run when any module registers a parameter or a buffer.

Torch has such hooks, but it iterates over their live table. Ours end with a lease, which the garbage collector may end
during that iteration, and torch would then raise an error in the user's constructor.
"""

from collections.abc import Callable

from torch import Tensor, nn

from lightning_hsdp import runtime
from lightning_hsdp.support.patches import Patches

# It is called before the module has the tensor, and returns the tensor to register.
RegistrationHook = Callable[[nn.Module, str, Tensor | None], Tensor | None]


class _HookList:
    """The tuple is replaced and never edited, so a hook may be removed while the hooks run."""

    def __init__(self) -> None:
        self._hooks: tuple[RegistrationHook, ...] = ()

    def add(self, hook: RegistrationHook, patches: Patches) -> None:
        self._hooks = (*self._hooks, hook)
        patches.callback(self._remove, hook)

    def _remove(self, hook: RegistrationHook) -> None:
        self._hooks = tuple(each for each in self._hooks if each is not hook)

    def run(self, module: nn.Module, name: str, tensor: Tensor | None) -> Tensor | None:
        for hook in self._hooks:
            tensor = hook(module, name, tensor)
        return tensor


@runtime.shared
def _parameter_hooks(patches: Patches) -> _HookList:
    patches.wrap(nn.Module, "Module.register_parameter", _register_parameter)
    return _HookList()


@runtime.shared
def _buffer_hooks(patches: Patches) -> _HookList:
    patches.wrap(nn.Module, "Module.register_buffer", _register_buffer)
    return _HookList()


# These find their hooks through a global. In a closure, they would stop the compiler at code that builds a module.


def _register_parameter(original: Callable[..., None], self: nn.Module, name: str, param: Tensor | None) -> None:
    hooks = _parameter_hooks.current
    original(self, name, param if hooks is None else hooks.run(self, name, param))


def _register_buffer(
    original: Callable[..., None], self: nn.Module, name: str, tensor: Tensor | None, persistent: bool = True
) -> None:
    hooks = _buffer_hooks.current
    original(self, name, tensor if hooks is None else hooks.run(self, name, tensor), persistent)


def on_new_parameter(hook: RegistrationHook, patches: Patches) -> None:
    """Run ``hook`` for every module in the process, until ``patches`` is closed."""
    _parameter_hooks.keep_for(patches).add(hook, patches)


def on_new_buffer(hook: RegistrationHook, patches: Patches) -> None:
    """The same as `on_new_parameter`, for buffers."""
    _buffer_hooks.keep_for(patches).add(hook, patches)
