"""Noting which tensors modules create, and which of them ``load_state_dict`` fills.

Values do not show whether a constructor drew them or somebody loaded them. So a strategy that needs to know turns on
this watch. It sees every module in the process, and keeps its notes outside them.
"""

import copy
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_hsdp import runtime
from lightning_hsdp._torch.modules import has_own_loader, own_buffers, own_parameters
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights.init.late_writes import is_recorded
from lightning_hsdp.weights.registration import on_new_buffer, on_new_parameter
from lightning_hsdp.weights.slots import walk

T = TypeVar("T")

# "lost" is a load into a meta tensor, which keeps no values. They are strings, so that a pickle does not need our code.
TensorEvent = Literal["created", "loaded", "lost"]
# Set on a module that has been in a run, to the last `TensorEvent` of each of its tensors by name. It outlasts the watch.
_EVENTS = "_hsdp_given"


class LoadWatch:
    """The last `TensorEvent` of each tensor since the watch began."""

    def __init__(self) -> None:
        # Modules go by their identity, because a metric's hash changes with its tensors.
        self._events: dict[int, dict[str, TensorEvent]] = {}
        self._references: dict[int, weakref.ref[nn.Module]] = {}

    def events_of(self, module: nn.Module) -> Mapping[str, TensorEvent]:
        return self._events.get(id(module), {})

    def note(self, module: nn.Module, events: Mapping[str, TensorEvent]) -> None:
        key = id(module)
        if key not in self._events:
            self._events[key] = {}
            self._references[key] = weakref.ref(module, lambda _: self._forget(key))
        self._events[key].update(events)

    def _forget(self, key: int) -> None:
        del self._events[key]
        del self._references[key]

    def on_registration(self, module: nn.Module, name: str, tensor: Tensor | None) -> Tensor | None:
        """Only a new name counts. A tensor that replaces another is often made from it, as by a cast."""
        if not torch.compiler.is_compiling() and not hasattr(module, name) and last_event(module, name) is None:
            self.note(module, {name: "created"})
        return tensor

    def load_module(
        self,
        original: Callable[..., T],
        module: nn.Module,
        /,
        state_dict: Mapping[str, object],
        prefix: str,
        *args: Any,
        **kwargs: Any,
    ) -> T:
        """Around the load of one module's own tensors. After it, wrappers and hooks have given the keys their last names."""
        with Patches() as patches:
            if any(map(is_recorded, own_parameters(module).values())):  # The recording keeps the values.
                patches.ignore_warning("for .*: copying from a non-meta parameter")
            result = original(module, state_dict, prefix, *args, **kwargs)
        self._note_load(module, state_dict, prefix)
        return result

    def load_state_dict(
        self,
        original: Callable[..., T],
        root: nn.Module,
        /,
        state_dict: Mapping[str, object],
        *args: Any,
        **kwargs: Any,
    ) -> T:
        """A class with a loader of its own may not call torch's, and so miss `load_module`."""
        result = original(root, state_dict, *args, **kwargs)
        for prefix, path in walk(root):
            if has_own_loader(path[-1]):
                self._note_load(path[-1], state_dict, prefix)
        return result

    def _note_load(self, module: nn.Module, state_dict: Mapping[str, object], prefix: str) -> None:
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and _fills(state_dict.get(prefix + name), tensor):
                self.note(module, {name: _load_into(tensor)})

    def make_copy(self, original: Callable[..., T], source: object, /, *args: Any, **kwargs: Any) -> T:
        """A copy of a module has the history of its source. Many models build their layers with ``deepcopy``."""
        result = original(source, *args, **kwargs)
        if id(source) in self._events and isinstance(result, nn.Module):
            self.note(result, self._events[id(source)])
        return result

    def get_state(self, original: Callable[[nn.Module], dict[str, object]], module: nn.Module) -> dict[str, object]:
        """A pickle takes the notes along only to a spawned rank, or if a load was lost, which set-up must still refuse."""
        state = original(module)
        events = self.events_of(module)
        if events and (get_spawning_popen() is not None or "lost" in events.values()):
            state[_EVENTS] = {**vars(module).get(_EVENTS, {}), **events}
        return state


@runtime.shared
def watch_loads(patches: Patches) -> LoadWatch:
    watch = LoadWatch()
    on_new_parameter(watch.on_registration, patches)
    on_new_buffer(watch.on_registration, patches)
    patches.wrap(nn.Module, "Module._load_from_state_dict", watch.load_module)
    patches.wrap(nn.Module, "Module.load_state_dict", watch.load_state_dict)
    patches.wrap(nn.Module, "Module.__getstate__", watch.get_state)
    patches.wrap(copy, "copy._reconstruct", watch.make_copy)
    return watch


def last_event(module: nn.Module, name: str) -> TensorEvent | None:
    """None if the tensor is older than the watch, and has been in no run."""
    watch = watch_loads.current
    noted = None if watch is None else watch.events_of(module).get(name)
    return noted or vars(module).get(_EVENTS, {}).get(name)


def mark_loaded(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Note on the module itself that the tensor holds the user's weights."""
    events = {name: _load_into(tensor)}
    vars(module).setdefault(_EVENTS, {}).update(events)
    if (watch := watch_loads.current) is not None:
        watch.note(module, events)


def _fills(value: object, tensor: Tensor) -> bool:
    """Torch skips a value of another shape, and a script may catch the error that follows."""
    if not isinstance(value, Tensor) or value.is_meta or is_lazy(value) or is_lazy(tensor):
        return False
    return value.shape == tensor.shape or (tensor.ndim, value.ndim) == (0, 1)


def _load_into(tensor: Tensor) -> TensorEvent:
    return "lost" if tensor.is_meta else "loaded"
