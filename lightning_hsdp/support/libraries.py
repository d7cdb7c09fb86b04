"""Checking that a library is installed, and has the private names that we use."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Sequence
from typing import Any

# For each module or class, by its import path: its names. One that ends in "?" is there only in some versions.
Names = dict[str, str]


def check_names(library: str, version: str, tested: Sequence[str], names: Names, feature: str = "") -> None:
    wanted = [(path, name) for path, listed in names.items() for name in listed.split() if not name.endswith("?")]
    if missing := [f"{path}.{name}" for path, name in wanted if name not in _names_in(path)]:
        needs = f" {feature} needs that." if feature else ""
        raise ImportError(
            f"{library} {version} lacks {', '.join(missing)}.{needs} lightning_hsdp is tested with {library} {', '.join(tested)}. Install one of those."
        )


@functools.cache
def _names_in(path: str) -> set[str]:
    """For a class, these include the attributes that its methods give to an instance."""
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return set()
    members = [member for cls in getattr(owner, "__mro__", ()) for member in vars(cls).values()]
    functions = filter(inspect.isfunction, map(inspect.unwrap, filter(inspect.isfunction, members)))
    return {*dir(owner), *(name for function in functions for name in function.__code__.co_names)}


def require(module: str, purpose: str) -> Any:
    """Import an optional package."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"{purpose} needs the `{package}` package. Install it with `pip install {package}`."
        ) from error


def is_original(function: object, module: str) -> bool:
    """Whether a function or method is the one that ``module`` defines. A wrapper can copy its name, but not its globals."""
    function = getattr(function, "__func__", function)
    return inspect.isfunction(function) and function.__globals__.get("__name__") == module


def is_among(version: str, tested: Sequence[str]) -> bool:
    """``tested`` has major and minor numbers, such as "2.13"."""
    return ".".join(version.split(".")[:2]) in tested
