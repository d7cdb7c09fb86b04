"""What is noted about a model while it is built, for when it is sharded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp.wrap import enable_wrap

from lightning_hsdp import runtime
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import temporarily
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.late_writes import late_writes_paused
from lightning_hsdp.weights.init.recording import Recording
from lightning_hsdp.weights.load_watch import LoadWatch, watch_loads

# Set on a module that the user has made a unit. It stays for later runs, in which `configure_model` builds nothing.
_UNIT = "_hsdp_unit"
_in_empty_init = ContextVar("in_empty_init", default=False)


@dataclass
class Initialization:
    """Where a model's first values come from."""

    param_init_fn: Callable[[nn.Module], None] | None
    pretrained: dict[str, str] | None
    recording: Recording = field(default_factory=Recording)
    # Names that a checkpoint is about to set, which need no values from us.
    restored: set[str] = field(default_factory=set)
    # A script may load weights at any time before its model is set up.
    _awaits_model: bool = True
    _is_building: bool = False
    # The watch is on only while this strategy needs it. A pickle or a copy of the strategy takes a lease of its own.
    _load_watch: runtime.Lease[LoadWatch] | None = None

    def __post_init__(self) -> None:
        self._update_watch()

    def _update_watch(self) -> None:
        """``pretrained`` must spare loaded weights, and a load into a meta model must not be lost in silence."""
        is_needed = self._awaits_model or self.pretrained or self._is_building or not self.recording.is_empty
        self._load_watch = watch_loads.lease() if is_needed else None

    def await_model(self, is_awaited: bool) -> None:
        self._awaits_model = is_awaited
        self._update_watch()

    @contextmanager
    def building(self) -> Iterator[None]:
        """Around code that builds a model: record what it does on the meta device, and where it calls ``wrap``."""
        with ExitStack() as stack:
            if not self._is_building:
                stack.callback(self._update_watch)
                stack.enter_context(temporarily(self, "_is_building", True))
                self._update_watch()
                stack.enter_context(late_writes_paused(then_record=self.recording))
                stack.enter_context(self.recording.running())
                stack.enter_context(enable_wrap(wrapper_cls=_wrap))
            yield

    def restoring(self, module: nn.Module, keys: Iterable[str], models: Mapping[str, Any]) -> None:
        """A checkpoint with these keys, and with this description of its models, is about to be loaded."""
        self.restored = set(keys)
        huggingface.restore(module, models, self.restored)

    def used(self) -> None:
        """Forget what was noted for the model that has just been set up."""
        self.recording = Recording()
        self.restored = set()
        self.await_model(False)


class RecordingWithLoads(Recording):
    """For a model that is built without a strategy. The watch on loads is on for as long as this recording exists."""

    def __init__(self) -> None:
        super().__init__()
        self._load_watch = watch_loads.lease()


@contextmanager
def empty_init_if(is_wanted: bool | None) -> Iterator[None]:
    """Around an ``init_module`` block: with ``empty_init=True``, modules are built on the meta device."""
    with ExitStack() as stack:
        if is_wanted:
            stack.enter_context(torch.device("meta"))
            stack.callback(_in_empty_init.reset, _in_empty_init.set(True))
        yield


def building_on_host() -> AbstractContextManager[object]:
    """Around code that builds a model and loads it at once. It builds on the host, also under ``empty_init=True``."""
    return torch.device("cpu") if _in_empty_init.get() else nullcontext()


def _wrap(module: nn.Module, **overrides: object) -> nn.Module:
    if overrides:
        rank_zero_warn(f"`wrap` makes the module a unit, but its options have no effect: {', '.join(overrides)}.")
    vars(module)[_UNIT] = True
    return module


def units_by_hand(root: nn.Module, fully_sharded: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules that the user has given to ``wrap`` or ``fully_shard``, for this run or an earlier one."""
    for module in fully_sharded:
        vars(module)[_UNIT] = True
    return [module for module in root.modules() if _UNIT in vars(module)]
