"""Learning the runs of gathers that repeat, so that the ranks of a shard group can follow them without a message."""

from collections import deque
from collections.abc import Callable

_MOST_PLANS = 1000


class Plans:
    """All ranks hear the same, so all hold the same plans."""

    def __init__(self, is_training_gather: Callable[[int], bool]) -> None:
        self._is_training_gather = is_training_gather
        self.ahead: deque[int] = deque()
        # By a run's first gather and the run before it: its gathers, and whether they have come twice.
        self._known: dict[tuple[int, int], tuple[list[int], bool]] = {}
        self._start: tuple[int, int] | None = None
        self._run: list[int] = []
        self._before = 0
        self._is_clean = True

    def take_next(self) -> int:
        self._run.append(self.ahead.popleft())
        return self._run[-1]

    def hear(self, agreed: int | None, strayed: bool) -> None:
        """``agreed`` is what all ranks want, if they want the same."""
        self._is_clean &= agreed is not None and not strayed
        if agreed is None:
            return
        if not self._is_training_gather(agreed):
            self._end_run()
        elif self._start is None:
            self._start = agreed, self._before
            run, is_trusted = self._known.get(self._start, ([], False))
            self.ahead.extend(run if is_trusted else ())
        else:
            self._run.append(agreed)

    def _end_run(self) -> None:
        if self._start is not None:
            earlier, _ = self._known.pop(self._start, (None, False))
            if len(self._known) > _MOST_PLANS:
                self._known.clear()
            if self._is_clean:
                self._known[self._start] = self._run, self._run == earlier
            self._before = hash((self._start[0], *self._run)) if self._is_clean else 0
        self._start = None
        self._run = []
        self._is_clean = True
