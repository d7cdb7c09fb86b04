"""The one way to change an object of another library, and to undo the change."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from torch import nn

from lightning_hsdp.support.patch_table import TABLE

# Set on a module, to a `_Replaced` for each attribute that is patched.
UNPATCHED = "_hsdp_unpatched"
_ABSENT = object()


class _Replaced(NamedTuple):
    before: object
    patch: object


class _Attributes(dict[str, Any]):
    """The ``__dict__`` of a patched module. Code that copies or lists it sees no patches, which act on this module alone."""

    def copy(self) -> dict[str, Any]:
        return without_patches(self)

    def items(self) -> Any:
        return self.copy().items()

    def keys(self) -> Any:
        return self.copy().keys()

    def values(self) -> Any:
        return self.copy().values()

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def clear(self) -> None:
        """The patches stay, for code that goes on to restore a copy."""
        for name in self.keys() - _in_place(self).keys():
            del self[name]


def _in_place(attributes: dict[str, Any]) -> dict[str, _Replaced]:
    """The patches that the user has not replaced in turn."""
    return {name: each for name, each in attributes.get(UNPATCHED, {}).items() if attributes.get(name) is each.patch}


def without_patches(attributes: dict[str, Any]) -> dict[str, object]:
    """A copy of a module's ``__dict__``."""
    plain = {name: value for name, value in dict.items(attributes) if name != UNPATCHED}
    for name, replaced in _in_place(attributes).items():
        _put(plain, name, replaced.before)
    return plain


class Patches(ExitStack):
    """Changes that are undone together, the latest first. Each names its row of `TABLE`."""

    def undo_with(self, target: str, undo: Callable[..., object], *args: object) -> None:
        assert target in TABLE, f"{target} needs a row in the table of patches."
        self.callback(undo, *args)

    def replace(self, owner: object, target: str, value: object) -> None:
        name = target.rpartition(".")[2]
        if isinstance(owner, nn.Module):  # A compiled one would hand the attribute on to the module inside it.
            self.undo_with(target, _patch_module(owner, name, value))
            return
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.undo_with(target, _restore, owner, name, value, before)

    def wrap(self, owner: object, target: str, wrapper: Callable[..., object]) -> None:
        """Send calls through ``wrapper(original, ...)``. The owner is an object, a class or a module."""
        original = getattr(owner, target.rpartition(".")[2])
        if not isinstance(owner, type | ModuleType):
            self.replace(owner, target, partial(wrapper, original))
            return
        # Another library may have wrapped the patch in turn, or kept it. Once undone, it only passes calls on.
        # The compiler can follow this closure into a plain function, but not into a `partial`.
        current = [wrapper]
        self.callback(current.__setitem__, 0, _pass_on)

        @functools.wraps(original)
        def patch(*args: object, **kwargs: object) -> object:
            return current[0](original, *args, **kwargs)

        self.replace(owner, target, patch)

    def ignore_warning(self, pattern: str) -> None:
        """Unlike ``catch_warnings``, undoing this keeps the filters that other code has added since."""
        before = list(warnings.filters)
        warnings.filterwarnings("ignore", pattern)
        added = warnings.filters[0]
        if added not in before:
            self.undo_with("warnings.filters", _remove_filter, added)

    def before(self, owner: object, target: str, callback: Callable[[], object]) -> None:
        def wrapper(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            callback()
            return original(*args, **kwargs)

        self.wrap(owner, target, wrapper)

    def after(self, owner: object, target: str, callback: Callable[[], object]) -> None:
        def wrapper(original: Callable[..., object], *args: object, **kwargs: object) -> object:
            result = original(*args, **kwargs)
            callback()
            return result

        self.wrap(owner, target, wrapper)


def for_good(target: str) -> None:
    """Marks a change that must outlast the package's use, such as the address that later process groups need."""
    assert target in TABLE, f"{target} needs a row in the table of patches."


def _pass_on(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


def _remove_filter(added: object) -> None:
    warnings.filters = [each for each in warnings.filters if each != added]


def _restore(owner: object, name: str, patch: object, before: object) -> None:
    if isinstance(owner, type | ModuleType) and vars(owner).get(name) is not patch:
        return  # Another library has patched it since, and would lose its patch.
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)


def _put(state: dict[str, object], name: str, value: object) -> None:
    if value is _ABSENT:
        state.pop(name, None)
    else:
        state[name] = value


def _patch_module(module: nn.Module, name: str, patch: object) -> Callable[[], None]:
    """Returns what undoes it."""
    # One that is shared with another module must stay so. The count includes that of the argument.
    if type(vars(module)) is dict and sys.getrefcount(vars(module)) == 2:
        object.__setattr__(module, "__dict__", _Attributes(vars(module)))
    before = vars(module).get(name, _ABSENT)
    earlier = _in_place(vars(module)).get(name)
    record = _Replaced(earlier.before if earlier else before, patch)
    vars(module).update({name: patch, UNPATCHED: {**vars(module).get(UNPATCHED, {}), name: record}})

    def undo() -> None:
        state = vars(module)
        if state.get(name) is patch:
            _put(state, name, before)
        others = {key: each for key, each in state.pop(UNPATCHED, {}).items() if key != name}
        if left := others | ({name: earlier} if earlier else {}):
            state[UNPATCHED] = left
        elif type(state) is _Attributes:
            object.__setattr__(module, "__dict__", state.copy())

    return undo


@contextmanager
def suspended(module: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Inside the block, the module has these attributes as they were before they were replaced."""
    state = vars(module)
    in_place = _in_place(state)
    patched = {name: state[name] for name in names if name in in_place}
    for name in patched:
        _put(state, name, in_place[name].before)
    try:
        yield
    finally:
        vars(module).update(patched)


@contextmanager
def temporarily(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
