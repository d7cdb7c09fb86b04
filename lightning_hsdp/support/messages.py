"""Saying things once for the whole job, and listing names and ranks."""

import sys
from collections.abc import Iterable

from lightning_utilities.core.rank_zero import rank_zero_info, rank_zero_warn

__all__ = ["rank_zero_info", "rank_zero_warn"]

RIGHT_IMPORTS = "Import from `lightning_hsdp` for `lightning.pytorch`, from `lightning_hsdp.pytorch_lightning` for `pytorch_lightning`, and from `lightning_hsdp.fabric` for `lightning.fabric`."
WHOLE_MODEL = "Enter `with strategy.unsharded():` on every rank, or pass `unshard_after_run=True` to get the whole model back from a run that ends without an exception."


def say(message: str) -> None:
    """From any rank and any thread."""
    print(message, file=sys.stderr, flush=True)


def listed(names: list[str], limit: int = 12) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def size_text(size: float) -> str:
    power = sum(size >= 1000**n for n in range(1, 5))
    return f"{size / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 3", or "ranks 0-2, 5"."""
    ordered = sorted(ranks)
    spans = []
    start = 0
    for end, rank in enumerate(ordered):
        if ordered[end + 1 : end + 2] != [rank + 1]:
            spans.append(str(rank) if start == end else f"{ordered[start]}-{rank}")
            start = end + 1
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}"


def who_says_what(answers: list[str], ranks: Iterable[int] = ()) -> str:
    """Such as "ranks 0-2: one answer; rank 3: another". ``ranks`` are needed if they do not count from 0."""
    sayers: dict[str, list[int]] = {}
    for rank, answer in zip(ranks or range(len(answers)), answers, strict=True):
        sayers.setdefault(answer, []).append(rank)
    return "; ".join(f"{name_ranks(ranks)}: {answer}" for answer, ranks in sayers.items())
