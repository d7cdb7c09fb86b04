"""The owner of all process-wide state. Elsewhere, a global is a constant or the cache of a pure function.

Apart from two facts about the process itself, at the end of this file, state has one of two lifetimes:

- `shared` state, with the patches that come with it, lasts while any object has a `Lease` on it. A sharded model has
  leases on all that the engine changes in torch, so torch is as it was once the last model is gone.
- State from `for_this_world` lasts as long as torch's default process group. It is for what all ranks must keep alike,
  which the garbage collector would end at different moments on different ranks.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist

from lightning_hsdp.support.patches import Patches

T = TypeVar("T")

# The garbage collector may end a lease on any thread.
_lock = threading.RLock()
_by_world: WeakKeyDictionary[dist.ProcessGroup, dict[Hashable, object]] = WeakKeyDictionary()


class Lease(Generic[T]):
    """Keeps shared state alive. All users refer to the same lease, so Python's reference count is their number."""

    def __init__(self, shared: "Shared[T]", state: T) -> None:
        self._shared = shared
        self.state = state

    def __reduce__(self) -> tuple[Callable[[], "Lease[T]"], tuple[()]]:
        """A copy of its user, in this process or another, needs the patches too."""
        return self._shared.lease, ()


class Shared(Generic[T]):
    """Patches and state that are made for the first lease, and undone after the last."""

    def __init__(self, install: Callable[[Patches], T]) -> None:
        self._install = install
        self._lease: Callable[[], Lease[T] | None] = lambda: None
        self._patches = Patches()
        # None while nobody has a lease.
        self.current: T | None = None
        functools.update_wrapper(self, install)  # type: ignore[arg-type]

    def __reduce__(self) -> str:
        return self._install.__qualname__

    def lease(self) -> Lease[T]:
        """Keep the result for as long as the patches are needed. The state itself must not refer to it."""
        with _lock:
            lease = self._lease()
            if lease is None:
                self._end(self._patches)  # The last lease may be dead although its finalizer has not run yet.
                with Patches() as patches:
                    self.current = self._install(patches)
                    self._patches = patches.pop_all()
                lease = Lease(self, self.current)
                self._lease = weakref.ref(lease)
                weakref.finalize(lease, self._end, self._patches).atexit = False
            return lease

    def keep_for(self, owner: Patches) -> T:
        """The state, with a lease that lasts until ``owner`` is closed or collected."""
        lease = self.lease()
        owner.callback(lambda: lease)
        return lease.state

    def _end(self, patches: Patches) -> None:
        with _lock:
            if patches is self._patches:
                self.current = None
                patches.close()


def shared(install: Callable[[Patches], T]) -> Shared[T]:
    """Decorates a module-level function that makes process-wide patches, and returns the state that goes with them."""
    return Shared(install)


def for_this_world(make: Callable[..., T], *arguments: Hashable) -> T:
    """The one result of ``make(*arguments)`` for the default process group, or a new one if there is no such group."""
    world = dist.group.WORLD
    if world is None:
        return make(*arguments)
    known = _by_world.setdefault(world, {})
    key = make, arguments
    if key not in known:
        known[key] = make(*arguments)
    return cast(T, known[key])


@dataclass
class PendingSignals:
    """What signal handlers have noted, as bits. They are cleared when a run stops for them."""

    bits: int = 0


# A signal comes to the process, so one that is too late for a run stops the next.
pending_signals = PendingSignals()
# The adapters whose assumptions an untested Lightning has kept. The installed one does not change while a process runs.
passed_self_checks: set[str] = set()
