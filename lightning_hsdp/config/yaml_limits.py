"""Refusing YAML that is small as a file but would exhaust memory or time once it is read."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

# What all aliases together may stand for, in characters. Each value counts as ten more than it has.
MAX_REPEATED = 1_000_000
_PER_VALUE = 10


@dataclass
class _Extent:
    """How large and deep a value is with its aliases written out."""

    size: int = _PER_VALUE
    depth: int = 0
    is_open: bool = False


def check_limits(events: Iterable[yaml.Event], path: Path, max_depth: int) -> None:
    """Takes the events of ``yaml.parse``, and stops at the first that goes too far."""
    anchors: dict[str | None, _Extent] = {}
    # The collections that are open, from the document inwards.
    around = [_Extent()]
    repeated = 0

    def refuse(event: yaml.Event, reason: str) -> ValueError:
        assert event.start_mark is not None
        return ValueError(f"{path}, line {event.start_mark.line + 1}: {reason}")

    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            value = _Extent(depth=1, is_open=True)
            anchors[event.anchor] = value
        elif isinstance(event, yaml.CollectionEndEvent):
            value = around.pop()
            value.is_open = False
        elif isinstance(event, yaml.ScalarEvent):
            value = _Extent(_PER_VALUE + len(event.value))
            anchors[event.anchor] = value
        elif isinstance(event, yaml.AliasEvent):
            value = anchors.get(event.anchor, _Extent())  # PyYAML reports an unknown one.
            if value.is_open:
                raise refuse(event, f"the alias `*{event.anchor}` must not be inside the value that it stands for.")
            repeated += value.size
            if repeated > MAX_REPEATED:
                raise refuse(
                    event,
                    f"aliases must stand for at most {MAX_REPEATED:,} characters in all, but with `*{event.anchor}` they stand for more."
                    " Use fewer aliases, or smaller anchors.",
                )
        else:
            continue
        if len(around) - 1 + value.depth > max_depth:
            raise refuse(event, f"nesting must be at most {max_depth} deep.")
        if value.is_open:
            around.append(value)
        else:
            around[-1].size += value.size
            around[-1].depth = max(around[-1].depth, value.depth + 1)
