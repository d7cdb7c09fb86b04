"""The interface of an optimizer layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_hsdp.engine.proxy.tracker import ShardTracker
from lightning_hsdp.optim.state import mapped, parameters, replace_state
from lightning_hsdp.replica_sync.link import Link

# Runs forward and backward, and returns what the user's code returns, which is usually the loss.
Closure = Callable[[], Any]


class OptimizerLayout:
    """How one optimizer's state and work are divided among the ranks. Every rank makes each call, in this order."""

    name = ""

    def __init__(self, optimizer: Optimizer, link: Link, tracker: ShardTracker) -> None:
        self.optimizer = optimizer
        self.link = link
        self.topology = link.topology
        self.tracker = tracker
        self.coordinator = tracker.coordinator

    def describe(self) -> str:
        """The layout's line in the start-up summary."""
        raise NotImplementedError

    def placed(self, param: Tensor, state: Any) -> Any:
        """A parameter's state, from wherever its tensors lie, as this layout keeps it between steps."""
        return state

    def loaded(self, param: Tensor, state: Any) -> Any:
        """`placed`, for state from a checkpoint, whose plain tensors may be mapped from the file."""
        return self.placed(param, mapped(state, lambda _, each: each.clone() if type(each) is Tensor else each))

    def place_state(self) -> None:
        """Apply `placed` to the state of all parameters."""
        # Looking a parameter up would compare it with a key that is its `id`.
        states = {id(key): state for key, state in self.optimizer.state.items()}
        for param in parameters(self.optimizer):
            if state := states.get(id(param)):
                replace_state(self.optimizer, param, self.placed(param, state))

    def stepping(self) -> AbstractContextManager[object]:
        """A context around the whole step."""
        return nullcontext()

    def step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the optimizer's own ``step``."""
        return original(*args, **kwargs)

    def evaluate(self, closure: Closure) -> Any:
        """Run forward and backward. Returns the loss that the optimizer is to see."""
        return closure()

    def returned(self, result: Any) -> Any:
        """What the caller of the step gets."""
        return result

    def updating(self) -> AbstractContextManager[object]:
        """A context from the end of each closure to the next one, or to the end of the step."""
        return nullcontext()
