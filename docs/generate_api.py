"""Writes api.md from the docstrings and signatures of the package's public names. `make api` runs this.

Types are spelled here and not by `repr`, whose text differs between versions of Python and of torch.
"""

import importlib
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = ["lightning_hsdp", "lightning_hsdp.callbacks", "lightning_hsdp.fabric", "lightning_hsdp.pytorch_lightning"]
# The strategies' members that have no underscore because other modules of the package use them, but are not for users.
INTERNAL = {"job", "topology", "on_exception", "refuse_foreign_step"}
HEADER = """# API reference

<!-- `make api` writes this page from the docstrings. Edit those, and not this file. -->

This page lists every public name, and the methods that the strategies add to Lightning's. [Options](options.md)
explains the strategy's arguments at more length. `lightning_hsdp.__version__` is the package's version."""


def render() -> str:
    blocks = [HEADER]
    # The name under which each definition first appeared. The `pytorch_lightning` classes come from the same files.
    first_names: dict[tuple[str, str], str] = {}
    for module in map(importlib.import_module, MODULES):
        blocks += [f"## `{module.__name__}`", docstring(module).partition("\n\n")[0]]
        repeated = []
        entries = []
        # The strategy comes first.
        for name in sorted(module.__all__, key=lambda name: (name != "HSDPStrategy", name)):
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            first = first_names.setdefault((inspect.getfile(inspect.unwrap(value)), value.__qualname__), path)
            if first == path:
                entries += entry(path, value)
            else:
                repeated.append(f"- `{name}`: see [`{first}`](#{first.replace('.', '').lower()}).")
        if repeated:
            blocks.append("\n".join(repeated))
        blocks += entries
    return "\n\n".join(blocks) + "\n"


def entry(path: str, value: typing.Any) -> Iterator[str]:
    """The blocks of Markdown for a class or a function."""
    name = path.rpartition(".")[2]
    yield f"### `{path}`"
    if inspect.isclass(value):
        yield code(signature(f"class {name}", value.__init__, is_method=True))
    else:
        yield code(signature(f"def {name}", value, is_method=False))
    yield docstring(value)
    if name == "HSDPStrategy":
        for member_name, member in added_members(value):
            decorator, function = undecorated(member)
            yield f"#### `{name}.{member_name}`"
            yield code(decorator + signature(f"def {member_name}", function, is_method=True))
            yield docstring(member)


def undecorated(member: typing.Any) -> tuple[str, Callable[..., object]]:
    """The line of a member's decorator, if it has one that changes how it is used, and its function."""
    if isinstance(member, property):
        return "@property\n", member.fget
    if isinstance(member, classmethod):
        return "@classmethod\n", member.__func__
    if inspect.isgeneratorfunction(inspect.unwrap(member)) and not inspect.isgeneratorfunction(member):
        return "@contextmanager\n", member
    return "", member


def added_members(cls: type) -> list[tuple[str, object]]:
    """The public methods and properties that none of Lightning's base classes has."""
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("lightning_hsdp")]
    names = [name for name in dir(cls) if not name.startswith("_") and name not in INTERNAL]
    added = [(name, inspect.getattr_static(cls, name)) for name in names if not any(name in vars(b) for b in foreign)]
    return [(name, member) for name, member in added if isinstance(member, types.FunctionType | property | classmethod)]


def code(text: str) -> str:
    """The language is "py", because the manual's tests run every block that is marked "python"."""
    return f"```py\n{text}\n```"


def signature(start: str, function: Callable[..., object], is_method: bool) -> str:
    found = inspect.signature(function)
    parameters = list(found.parameters.values())
    parts = []
    for parameter in parameters[1:] if is_method else parameters:
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        part = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name
        if parameter.annotation is not parameter.empty:
            part += f": {type_text(parameter.annotation)}"
        if parameter.default is not parameter.empty:
            part += f" = {parameter.default!r}"
        parts.append(part)
    end = "" if start.startswith("class") else f" -> {type_text(found.return_annotation)}"
    line = f"{start}({', '.join(parts)}){end}"
    if len(line) <= 100:
        return line
    return "\n".join([f"{start}(", *(f"    {part}," for part in parts), f"){end}"])


def type_text(annotation: object) -> str:
    """A type without the modules of its classes, which torch moves between versions."""
    if annotation is None or annotation is types.NoneType:
        return "None"
    if annotation is Ellipsis:
        return "..."
    if isinstance(annotation, str):
        return annotation
    if isinstance(annotation, typing.ForwardRef):
        return annotation.__forward_arg__
    if isinstance(annotation, list):
        return f"[{', '.join(map(type_text, annotation))}]"
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(map(type_text, arguments))
    if origin is typing.Literal:
        return f"Literal[{', '.join(map(repr, arguments))}]"
    if origin is not None:
        return type_text(origin) + type_text(list(arguments))
    if isinstance(annotation, type | typing.TypeVar):
        return annotation.__name__
    return repr(annotation).rpartition(".")[2]


def docstring(value: object) -> str:
    """A docstring in Google's style as Markdown. A section such as "Args:" becomes a list or a paragraph."""
    if not value.__doc__:
        raise ValueError(f"{value!r} is public, so it needs a docstring. If it is not for users, add it to INTERNAL.")
    lines = []
    section = None
    for line in inspect.cleandoc(value.__doc__).replace("``", "`").splitlines():
        if re.fullmatch(r"(Args|Returns|Raises):", line):
            section = line
            lines += [f"**{line.replace('Args', 'Arguments')}**", ""]
        elif section is None or not line.startswith("    "):
            section = None
            lines.append(line)
        elif section == "Returns:":
            lines.append(line.strip())
        else:
            lines.append(re.sub(r"^    (\S+):", r"- `\1`:", line).replace(8 * " ", "  ", 1))
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
