"""Learning the sequences of all-gathers that repeat, so that the ranks of a replica can follow them without a message.

A sequence is the training all-gathers between two other requests, which usually is one forward. Once the same one has
twice followed the same other, with all ranks wanting the same, its first request announces the rest. So usual training
follows a plan from its fourth forward on.
"""

from collections import deque
from typing import NamedTuple

from lightning_hsdp.engine.protocol.requests import is_training_unshard

_MOST_PLANS = 1000


class _SequenceStart(NamedTuple):
    first_key: int
    # A digest of the sequence before, which tells apart the forwards of a step that has several.
    after: int


class _Plan(NamedTuple):
    keys: list[int]
    has_repeated: bool


class GatherPlans:
    """All ranks hear the same replies, so all hold the same plans."""

    def __init__(self) -> None:
        # The keys of the all-gathers that all ranks will run next, without a message.
        self.ahead: deque[int] = deque()
        self._plans: dict[_SequenceStart, _Plan] = {}
        self._last_digest = 0
        # The sequence that is under way, and whether all ranks have wanted the same in it.
        self._start: _SequenceStart | None = None
        self._keys: list[int] = []
        self._is_unanimous = True

    def take_next(self) -> int:
        key = self.ahead.popleft()
        self._keys.append(key)
        return key

    def observe(self, agreed: int | None, has_left_plan: bool) -> None:
        """After each reply. ``agreed`` is the key that all ranks have sent, if they have sent the same."""
        if agreed is None or has_left_plan:
            self._is_unanimous = False
        if agreed is None:
            return
        if not is_training_unshard(agreed):
            self._end_sequence()
        elif self._start is None:
            self._start = _SequenceStart(agreed, self._last_digest)
            plan = self._plans.get(self._start)
            if plan is not None and plan.has_repeated:
                self.ahead.extend(plan.keys)
        else:
            self._keys.append(agreed)

    def _end_sequence(self) -> None:
        if self._start is not None:
            earlier = self._plans.pop(self._start, None)
            if len(self._plans) > _MOST_PLANS:
                self._plans.clear()
            self._last_digest = 0
            if self._is_unanimous:
                self._plans[self._start] = _Plan(self._keys, earlier is not None and earlier.keys == self._keys)
                self._last_digest = hash((self._start.first_key, *self._keys))
        self._start = None
        self._keys = []
        self._is_unanimous = True
