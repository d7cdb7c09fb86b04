"""Checking a plan against the model's own code.

A plan is right only if what lies between a "colwise" and a "rowwise" layer treats the slices apart, as attention does
with heads. So before its first call, each module around such layers runs twice without gradients: once with whole
weights, and once split. A difference is an error.
"""

import contextvars
import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.modules import MODULE_TABLES, own_buffers, own_parameters
from lightning_hsdp._torch.tensors import tree_leaves, tree_map_only
from lightning_hsdp.engine.optimizers.draws import random_states, set_random_states
from lightning_hsdp.engine.verdicts import OutOfStepError
from lightning_hsdp.mesh.topology import Topology
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.slots import plain_name, walk
from lightning_hsdp.sharding.tensor.by_hand import ByHand
from lightning_hsdp.sharding.tensor.layers import Layer, holding
from lightning_hsdp.sharding.tensor.split import JOINED, SPLIT, Split
from lightning_hsdp.support.messages import listed, rank_zero_warn
from lightning_hsdp.support.patches import temporarily

_SIDES = ("gives_whole", "takes_whole")
_ADVICE = (
    "Between 'colwise' and 'rowwise' layers, each rank has a slice of the features, so the code there must treat heads or features apart, and find their number from the shape, as `view(batch, length, -1, head_dim)` does."
    " For a fused projection, or a norm over all features, use 'colwise_gather_output' and 'rowwise_split_input', or leave the layers out of `tensor_parallel_plan`."
)


class Rehearsals:
    """For one model."""

    def __init__(self, root: nn.Module, units: set[nn.Module], split: Split, topology: Topology) -> None:
        self._split, self._topology, self._is_running = split, topology, False
        paths = {path[-1]: (plain_name(prefix).rstrip("."), path) for prefix, path in walk(root)}
        ends = [[paths[each.module][1] for each in split.layers if not getattr(each, side)] for side in _SIDES]
        around_pairs = set.intersection(*({id(module) for path in side for module in path[:-1]} for side in ends))
        # The modules that have not been rehearsed yet, with their names.
        self._due: dict[nn.Module, str] = {}
        for path in (path for side in ends for path in side):
            choices = [m for m in path[:-1] if id(m) in around_pairs and type(m).forward is not nn.Module.forward]
            # A unit's hooks are outside the compiler already, so one more there costs nothing.
            chosen = ([module for module in choices[1:] if module in units] or choices or [root])[-1]
            self._due[chosen] = paths[chosen][0] or type(root).__name__
        for layer in (layer for layer in split.layers if isinstance(layer, ByHand)):
            self._due = {module: name for module, name in self._due.items() if module not in paths[layer.module][1]}
        # The layers that open a split region which no rehearsal has seen yet.
        opening = [layer for layer in split.layers if not layer.gives_whole]
        self._unseen = [layer for layer in opening if not self._due.keys().isdisjoint(paths[layer.module][1])]

    def install(self) -> list[RemovableHandle]:
        hook = torch.compiler.disable(self._before_call)
        return [module.register_forward_pre_hook(hook, with_kwargs=True) for module in self._due]

    def _before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module in self._due and self._split.mode == SPLIT and not self._is_running:
            with temporarily(self, "_is_running", True), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                self._rehearse(module, self._due[module], partial(_call, module, args, kwargs, self._topology.device))
            del self._due[module]
            inside = set(module.modules())
            self._unseen = [layer for layer in self._unseen if layer.module not in inside]

    def warn_of_missed(self) -> None:
        if missed := [f"`{layer.name}`" for layer in self._unseen if layer.has_run]:
            self._unseen = [layer for layer in self._unseen if not layer.has_run]
            rank_zero_warn(
                f"`tensor_parallel_plan` could not be checked for {listed(missed, 3)}, which ran outside the call of any module that also holds its 'rowwise' layer."
                " If the code between the two mixes features, the result is wrong. Move it into a module's `forward`, and call that module."
            )

    def _rehearse(self, module: nn.Module, name: str, call: Callable[[], tuple[Any, bool]]) -> None:
        inside = set(map(id, module.modules()))
        found = [layer for layer in self._split.layers if id(layer.module) in inside and "weight" in layer.slices]
        layers, opening = ([layer for layer in found if layer.gives_whole == side] for side in (True, False))
        seen: dict[Layer, list[tuple[Any, Tensor]]] = {layer: [] for layer in layers}
        wrong: list[str] = []

        def note(layer: Layer, _: nn.Module, args: Any, output: Tensor) -> None:
            seen[layer].append((_copied(args[:1]), output.clone()))

        def compare(layer: Layer, _: nn.Module, args: Any, output: Tensor) -> Tensor:
            """What follows gets the whole run's output, so that rounding does not add up."""
            inputs, expected = seen[layer].pop(0)
            inputs = inputs if layer.takes_whole else [self._split.axis.take(each, -1) for each in inputs]
            wrong.extend([f"`{layer.name}` gets another input"] * self._differ(args[:1], inputs))
            return expected

        try:
            with temporarily(self._split, "mode", JOINED), _hooked(layers, note), _hooked(opening, self._tilt):
                expected, draws = call()
        except OutOfStepError:
            raise
        except Exception:  # It needs what an earlier module has left split, so there is nothing to compare with.
            return
        try:
            with _hooked(layers, compare), _hooked(opening, self._tilt):
                output, _ = call()
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if isinstance(error, torch.OutOfMemoryError | torch.distributed.DistError):
                raise
            raise ValueError(
                f"`{name}` runs with whole weights, but not when it is split ({error}). {_ADVICE}"
            ) from error
        wrong += ["it gives another output"] * self._differ(output, expected)
        assert self._topology.tensor is not None
        if (causes := [each for theirs in self._topology.tensor.peers.gather(wrong) for each in theirs]) and not draws:
            raise ValueError(f"`{name}` computes something else when it is split: {causes[0]}. {_ADVICE}")

    def _tilt(self, layer: Layer, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        """Make the slices unlike each other. In a wide or newly made layer, they are too alike to show a mistake."""
        length = layer.slices["weight"].length
        places = torch.arange(length, device=output.device) / length
        places = places if self._split.mode == JOINED else places[self._split.axis.span(length)]
        return (output * (1 - places / 2) + 0.05 * (40 * places).sin()).to(output.dtype)

    def _differ(self, found: Any, expected: Any) -> bool:
        """Attention's weights are an output that stays split, so only a first tensor must have the same shape."""
        tensors = ([t for t in tree_leaves(each) if isinstance(t, Tensor)] for each in (found, expected))
        for index, (one, other) in enumerate(zip(*tensors, strict=False)):
            if one.shape != other.shape:
                if index == 0:
                    return True
            elif one.is_floating_point():
                is_exact = one.is_cpu and one.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
                if (one.double() - other).norm() > (1e-3 if is_exact else 0.03) * other.double().norm():
                    return True
        return False


@contextmanager
def _hooked(layers: list[Layer], hook: Callable[..., Any]) -> Iterator[None]:
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.module.register_forward_hook(partial(hook, layer), prepend=True))
        yield


def _copied(value: Any) -> Any:
    """Its forward may change its arguments. A key-value cache has room for only one rank's heads."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf if isinstance(leaf, nn.Parameter) else leaf.clone()
        return None if huggingface.is_cache(leaf) else copy.copy(leaf) if isinstance(leaf, Mapping) else leaf

    return tree_map_only(object, copy_leaf, value)


def _protect(owner: Any, undo: ExitStack, depth: int) -> None:
    """Give an object copies of its tensors, lists and dicts for now, and the objects that it holds too."""
    attributes = vars(owner)
    undo.callback(_restore, attributes, dict(dict.items(attributes)))  # With our patches, which a copy leaves out.
    own = {key: value for key, value in attributes.items() if key not in MODULE_TABLES}
    is_module = isinstance(owner, nn.Module)
    attributes.update({key: value.copy() for key, value in own.items() if type(value) in (list, dict)})
    attributes.update({key: value.clone() for key, value in own.items() if type(value) is Tensor and not is_module})
    for inner in _objects_in(own) if depth else ():
        _protect(inner, undo, depth - 1)


def _objects_in(value: Any) -> list[Any]:
    """Those of the user's own kinds, such as a cache or a collector of losses."""
    found = [leaf for leaf in tree_leaves(value) if type(getattr(leaf, "__dict__", None)) is dict]
    return [each for each in found if not (callable(each) or isinstance(each, Tensor | Enum | ModuleType))]


def _call(module: nn.Module, args: Any, kwargs: Any, device: torch.device) -> tuple[Any, bool]:
    """In eval mode, and without a trace. The second result says whether it has drawn random numbers all the same."""
    with ExitStack() as undo:
        undo.callback(set_random_states, before := random_states(device), device)
        for inner in module.modules():
            _protect(inner, undo, depth=0)
            vars(inner)["training"] = False
            _lend_small_parameters(own_parameters(inner), undo)
            undo.enter_context(holding(inner, _copied(dict(own_buffers(inner)))))
        args, kwargs = _copied((args, kwargs))
        for each in _objects_in((args, kwargs)):
            _protect(each, undo, depth=1)
        # Transformers collects hidden states and router logits in a context variable.
        output = contextvars.Context().run(module.forward, *args, **kwargs)
        return output, not all(map(torch.equal, before[2:], random_states(device)[2:]))


def _lend_small_parameters(table: dict[str, Any], undo: ExitStack) -> None:
    """Code that initializes itself from its first batch edits scales and shifts, so it gets copies of those."""

    def take_back(key: str, param: Tensor, lent: Tensor) -> None:
        if table[key] is lent:  # Or else its unit has been freed meanwhile.
            table[key] = param

    for key, param in table.items():
        if param is not None and not isinstance(param, DTensor) and param.numel() == max(param.shape, default=1):
            table[key] = param.clone()
            undo.callback(take_back, key, param, table[key])


def _restore(attributes: dict[str, Any], before: dict[str, Any]) -> None:
    attributes.clear()
    attributes.update(before)
