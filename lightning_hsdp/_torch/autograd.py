"""Autograd's numbering of its nodes, and the door through which every backward goes.

Each thread numbers the nodes that it makes. On one thread, a backward runs them from the highest number to the lowest.
"""

import functools
import sys
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge
from torch.overrides import has_torch_function_unary

from lightning_hsdp._torch.tensors import any_is_referenced_by_torch
from lightning_hsdp.support.libraries import is_original
from lightning_hsdp.support.patches import Patches

# What to call when a backward has come down to a number.
Actions = list[tuple[int, Callable[[], object]]]
# An end of a graph, as `backward` and `autograd.grad` take it.
Leaf = Tensor | GradientEdge
# What `autograd.grad` returns. It is empty for a `backward`.
GradTuple = tuple[Tensor | None, ...]

next_number: Callable[[], int] = torch.autograd._get_sequence_nr
_EMPTY = torch.zeros(0, device="cpu", requires_grad=True)
_AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
# The number of the nodes that fill a leaf's `grad`, and of those that only raise for want of a derivative.
_AT_ONCE = 2**64 - 1
# Where the custom functions come from that only compute gradients: the compiler, DTensor and this package.
_TRANSPARENT = ("torch._functorch.", "torch.distributed.", "lightning_hsdp.")


def skip_number() -> int:
    """A number that no node of the user's graph will have."""
    number = next_number()
    with torch.enable_grad():
        _EMPTY.view(0)
    return number


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def recomputes_for_a_node_before(number: int) -> bool:
    """Whether a node that is older than ``number`` is running, and needs the very tensors that its forward has saved.

    A reentrant checkpoint is a custom function, whose backward builds a graph of its own.
    """
    node = torch._C._current_autograd_node()
    return node is not None and not isinstance(node, BackwardCFunction) and node._sequence_nr() < number


def is_filling_a_grad() -> bool:
    """Inside the node that gives a leaf its ``grad``, or one of the leaf's hooks."""
    return isinstance(torch._C._current_autograd_node(), _AccumulateGrad)


def in_custom_function() -> bool:
    """Inside the ``forward`` of an ``autograd.Function``, such as reentrant checkpointing's. Its node already exists."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_transform() -> bool:
    """Inside one of ``torch.func``'s transforms."""
    return torch._C._are_functorch_transforms_active()


def has_kept_accumulator(leaf: Tensor) -> bool:
    """Whether Python code holds the node that fills its ``grad``, as it must for a hook on that node to last."""
    if not (any_is_referenced_by_torch([leaf]) and leaf.requires_grad):
        return False
    return _references_to_accumulator(leaf) > _references_to_accumulator(_EMPTY.detach().requires_grad_())


def _references_to_accumulator(leaf: Tensor) -> int:
    """While a graph holds the node, which newer versions of torch count as one more."""
    with torch.inference_mode(False), torch.enable_grad():
        alias = torch.ops.aten.alias(leaf)
    return sys.getrefcount(alias.grad_fn.next_functions[0][0])


class Graph(NamedTuple):
    """What a backward will run and fill, as far as its graph shows."""

    nodes: list[Any]
    # Theirs, from the lowest.
    numbers: list[int]
    leaves: list[Tensor]
    # For each leaf's identity, the numbers of the nodes that add to its gradient.
    filled_by: dict[int, list[int]]
    # Pairs of numbers, where the node with the second has to wait for that with the first, which is lower.
    inversions: list[tuple[int, int]]
    # Whether it has a node in Python, which may drop a gradient, or run a backward of its own.
    is_opaque: bool

    def has_node_in(self, start: int, end: int) -> bool:
        return bisect_left(self.numbers, start) < bisect_left(self.numbers, end)

    def keep_alive(self, key: int, token: object) -> None:
        """Each node holds the token until it is freed, or gets another under that key.

        Those that fill leaves do not, since later graphs share them.
        """
        for node in self.nodes:
            if type(node) is not _AccumulateGrad:
                node.metadata[__name__, key] = token


def survey(roots: Sequence[Leaf]) -> Graph:
    """It visits every node, and so does as little as it can for each."""
    nodes = list({_node_of(root) for root in roots} - {None})
    numbers: dict[Any, int] = {None: -1, **{node: node._sequence_nr() for node in nodes}}
    filling: dict[Any, list[int]] = {node: [] for node in nodes if type(node) is _AccumulateGrad}
    inversions = []
    for node in nodes:
        own = numbers[node]
        for following, _ in node.next_functions:
            number = numbers.get(following)
            if number is None:
                number = following._sequence_nr()
                numbers[following] = number
                nodes.append(following)
            if number < own:
                continue
            if type(following) is _AccumulateGrad:
                filling.setdefault(following, []).append(own)
            elif own < number < _AT_ONCE:
                inversions.append((own, number))
    del numbers[None]
    leaves = [node.variable for node in filling]
    functions = [cls._forward_cls for cls in set(map(type, nodes)) if hasattr(cls, "_forward_cls")]
    return Graph(
        nodes=nodes,
        numbers=sorted(numbers.values()),
        leaves=leaves,
        filled_by=dict(zip(map(id, leaves), filling.values(), strict=True)),
        inversions=inversions,
        is_opaque=not all(each.__module__.startswith(_TRANSPARENT) for each in functions),
    )


def _node_of(root: Leaf) -> Any:
    return root.grad_fn if isinstance(root, Tensor) else root.node


class _Late(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: Tensor, gradient: Callable[[], Tensor | None]) -> Tensor:
        context.gradient = gradient
        return _EMPTY.detach()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, None]:
        return context.gradient(), None


@dataclass
class BackwardCall:
    """One call of ``backward`` or ``autograd.grad``, which may still be added to."""

    start: Callable[..., GradTuple]
    roots: tuple[Leaf, ...]
    gradients: GradTuple
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Leaf, ...]
    allow_unused: bool
    fills_grads: bool

    @staticmethod
    def is_plain_loss(loss: Tensor) -> bool:
        """Whether ``loss.backward()`` would do just what `from_loss` does, with no subclass, mode or wrapper on its way."""
        if not (type(loss) is Tensor and loss.numel() == 1 and loss.is_floating_point()):
            return False
        if has_torch_function_unary(loss) or in_transform() or in_backward():
            return False
        routed = getattr(torch.autograd._engine_run_backward, "__wrapped__", None)
        return (
            is_original(loss.backward, "torch._tensor")
            and is_original(torch.autograd.backward, "torch.autograd")
            and is_original(torch.autograd._engine_run_backward, Patches.__module__)
            and routed is torch.autograd.graph._engine_run_backward
        )

    @classmethod
    def from_loss(cls, loss: Tensor) -> "BackwardCall":
        """The call that ``loss.backward()`` makes. It goes to autograd's engine directly, and not through our patch."""
        return cls(
            start=torch.autograd.graph._engine_run_backward,
            roots=(loss,),
            gradients=(torch.ones_like(loss),),
            retain_graph=False,
            create_graph=False,
            inputs=(),
            allow_unused=True,
            fills_grads=True,
        )

    def run(self) -> GradTuple:
        """A new graph is made on this thread. On a device's, its nodes would get numbers that this one has used too."""
        return self.run_in_order() if self.create_graph else self._run()

    def _run(self) -> GradTuple:
        arguments = self.roots, self.gradients, self.retain_graph, self.create_graph, self.inputs, self.allow_unused
        return self.start(*arguments, accumulate_grad=self.fills_grads)

    def run_in_order(self) -> GradTuple:
        """With a thread for each device, nodes would overtake each other."""
        with torch.autograd.set_multithreading_enabled(False):
            return self._run()

    def add_actions(self, actions: Actions) -> None:
        """Run each action in turn, when backward has come down to its number. Any ``inputs`` get one more."""
        with torch.enable_grad():
            leaf = _EMPTY.detach().requires_grad_()
            chain = leaf
            for number, action in reversed(actions):
                chain = chain.view(0)
                node: Any = chain.grad_fn
                node._set_sequence_nr(max(number, 0))
                node.register_prehook(functools.partial(_act, action))
        self._add_root(chain)
        if self.inputs:
            self.inputs += (leaf,)

    def add_last_gradient(self, leaf: Tensor, gradient: Callable[[], Tensor | None]) -> None:
        """Keep a leaf and its hooks waiting until the rest of the graph has run, and then add ``gradient()``."""
        with torch.enable_grad():
            root = _Late.apply(leaf, gradient)
        root.grad_fn._set_sequence_nr(0)
        self._add_root(root)

    def _add_root(self, root: Tensor) -> None:
        self.roots = (*self.roots, root)
        self.gradients = (*self.gradients, _EMPTY.detach())


def _act(action: Callable[[], object], _: object) -> None:
    with torch.no_grad():
        action()


def route_backwards(
    outermost: Callable[[BackwardCall], GradTuple], nested: Callable[[BackwardCall], GradTuple], patches: Patches
) -> None:
    """Hand every backward to one of these."""

    def route(original: Any, *args: Any, accumulate_grad: bool, allow_unreachable: Any = None, **kwargs: Any) -> Any:
        roots, gradients, retain, create, inputs, allow_unused = (*args, allow_unreachable)[:6]
        start = functools.partial(original, **kwargs)
        call = BackwardCall(
            start, tuple(roots), tuple(gradients), retain, create, inputs, allow_unused, accumulate_grad
        )
        if in_transform():
            return call.run()
        return nested(call) if in_backward() else outermost(call)

    patches.wrap(torch.autograd, "autograd._engine_run_backward", route)


def gradient_hooks(param: Tensor) -> tuple[Any, Any]:
    """The live tables of its hooks from before and from after ``grad`` is filled. Either may be None."""
    return param._backward_hooks, param._post_accumulate_grad_hooks


def take_over_hooks(param: Tensor, before: Any, after: Any) -> None:
    """The tables stay the same objects, so that the user's handles still remove their hooks."""
    if before:
        param._backward_hooks = before
    if after:
        param._post_accumulate_grad_hooks = after
