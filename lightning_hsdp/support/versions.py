"""Checking at start-up that a library has the private names that we use."""

import functools
import inspect
import pkgutil
from collections.abc import Sequence

from lightning_hsdp.support.messages import rank_zero_warn

# For each module or class, by its import path: its names. One that ends in "?" is there only in some versions.
Names = dict[str, str]
_warn_once = functools.cache(rank_zero_warn)


def check_names(library: str, version: str, tested: Sequence[str], names: Names, feature: str = "") -> None:
    wanted = [(path, name) for path, listed in names.items() for name in listed.split() if not name.endswith("?")]
    if missing := [f"{path}.{name}" for path, name in wanted if name not in _names_in(path)]:
        needs = f" {feature} needs that." if feature else ""
        raise ImportError(
            f"{library} {version} lacks {', '.join(missing)}.{needs} lightning_hsdp is tested with {library} {', '.join(tested)}. Install one of those."
        )


def check_library(library: str, version: str, tested: Sequence[str], names: Names) -> None:
    check_names(library, version, tested, names)
    if ".".join(version.split(".")[:2]) not in tested:
        advice = f"lightning_hsdp is tested with {library} {', '.join(tested)}."
        _warn_once(f"{library} {version} is untested. {advice} Compare a short run with DDP before a long one.")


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
