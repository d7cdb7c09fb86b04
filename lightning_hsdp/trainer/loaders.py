"""Resuming at the end of an epoch, where the unbroken run starts each loader exactly once for the next one."""

import copy
from collections.abc import Iterator, Sized
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import rank_zero_warn

from lightning_hsdp.trainer import internals

_NOTHING = object()


class UnstartedLoader:
    """An empty replacement for a loader, while Lightning would start it too early and so take data out of a stream."""

    def __init__(self, loader: Sized) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[object]:
        return iter(())

    def __len__(self) -> int:
        return len(self._loader)


def restore_after_epoch(loader: Any, state: object, is_limited: bool) -> None:
    """Load a state from an epoch's last batch, so that the next iterator begins the following epoch.

    ``is_limited`` says whether the Trainer ends epochs before their data runs out.
    """
    loader.load_state_dict(copy.deepcopy(state))
    has_ended = internals.iterator_has_ended(state)
    if getattr(loader, "persistent_workers", False) and hasattr(loader.dataset, "load_state_dict"):
        rank_zero_warn(
            "With `persistent_workers`, a resumed loader drops the items that its workers have read ahead."
            " If the dataset goes on from one epoch to the next and does not rewind, the resumed run skips those."
        )
    if has_ended or (has_ended is None and sized_len(loader) is None and not is_limited):
        loader.state_dict()  # Torchdata takes up a state only when it is next used.
    elif has_ended is not None:
        iter(loader)
    elif next(iter(loader), _NOTHING) is not _NOTHING:  # That was not the old epoch's end, so it must be undone.
        loader.load_state_dict(copy.deepcopy(state))
