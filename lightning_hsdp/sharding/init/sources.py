"""What is noted about a model while it is built, for when it is sharded."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.distributed.fsdp.wrap import enable_wrap

from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.init.recording import Recording
from lightning_hsdp.support.messages import rank_zero_warn
from lightning_hsdp.support.patches import temporarily


@dataclass
class InitSources:
    """Where a model's first values and its hand-made units come from."""

    param_init_fn: Callable[[nn.Module], None] | None
    pretrained: dict[str, str] | None
    recording: Recording = field(default_factory=Recording)
    marked: list[nn.Module] = field(default_factory=list)
    # Names that a checkpoint is about to set, which need no values from us.
    restored: set[str] = field(default_factory=set)
    _building: bool = False

    @contextmanager
    def building(self) -> Iterator[None]:
        """Around code that builds a model: record what it does on the meta device, and where it calls ``wrap``."""
        with ExitStack() as stack:
            if not self._building:
                stack.enter_context(temporarily(self, "_building", True))
                stack.enter_context(self.recording.running())
                stack.enter_context(enable_wrap(wrapper_cls=self._mark))
            yield

    def restoring(self, module: nn.Module, keys: Iterable[str], models: Mapping[str, Any]) -> None:
        """A checkpoint with these keys, and with this description of its models, is about to be loaded."""
        self.restored = set(keys)
        huggingface.restore(module, models, self.restored)

    def used(self) -> None:
        """Forget what was noted for the model that has just been set up."""
        self.recording, self.marked, self.restored = Recording(), [], set()

    def _mark(self, module: nn.Module, **overrides: Any) -> nn.Module:
        if overrides:
            rank_zero_warn(f"`wrap` makes the module a unit, but its options have no effect: {', '.join(overrides)}.")
        self.marked.append(module)
        return module
