"""The layout "shards", in which each rank updates its own local shards."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from lightning_hsdp._torch.dtensor import (
    after_slicing,
    handle_random_operators,
    local,
    run_fused_optimizers_on_local_shards,
)
from lightning_hsdp._torch.optim import is_for_the_compiler
from lightning_hsdp._torch.tensors import OpOverload, own_grad
from lightning_hsdp.engine.protocol.gathers import UNNAMED
from lightning_hsdp.engine.proxy.operators import run_random_operator
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.records import number_of, record_of
from lightning_hsdp.engine.proxy.sharded import as_dtensors, refusing_edits
from lightning_hsdp.mesh.placement import laid_out_alike, with_part
from lightning_hsdp.optim.layout import OptimizerLayout
from lightning_hsdp.optim.state import leaves, parameters
from lightning_hsdp.support.patches import Patches

# Their `step` collects lists of tensors in `_init_group`, and then only updates those, element by element.
_LISTING_OPTIMIZERS = {
    getattr(torch.optim, name)
    for name in ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
}
ELEMENTWISE = {*_LISTING_OPTIMIZERS, torch.optim.SGD}


class ShardsLayout(OptimizerLayout):
    """The optimizer gets torch's own ``DTensor``s, whose rules hold for any operator that they know."""

    name = "shards"

    def describe(self) -> str:
        return "on shards, with no traffic of its own"

    def place_state(self) -> None:
        adopt_state(self.optimizer)

    def stepping(self) -> Patches:
        """Let torch's own optimizers work on the local shards, since ``DTensor``'s dispatch is slow.

        Their state is still made, and kept, as sharded tensors. A subclass, or a compiled step, still passes ``DTensor``s to
        the fused kernels, and torch has no rule for some of those.
        """
        patches = Patches()
        run_fused_optimizers_on_local_shards(patches)
        if type(self.optimizer) in _LISTING_OPTIMIZERS:
            patches.wrap(self.optimizer, "Optimizer._init_group", _list_local_shards)
        elif type(self.optimizer) is torch.optim.SGD:
            patches.wrap(sys.modules["torch.optim.sgd"], "torch.optim.sgd.sgd", _sgd_on_local_shards)
        return patches

    def updating(self) -> Patches:
        optimizer = self.optimizer
        params = parameters(optimizer)
        patches = Patches()

        def draw(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
            for record in filter(None, map(record_of, params)):
                record.may_differ_across_replicas = True
            return run_random_operator(operator, args, kwargs)

        # Foreach and fused optimizers put plain and sharded parameters in one call.
        if not all(isinstance(param, DTensor) for param in params):
            patches.enter_context(implicit_replication())
        states = [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
        patches.callback(adopt_state, optimizer)
        patches.enter_context(as_dtensors([*params, *map(own_grad, params), *states]))
        handle_random_operators(patches, draw)
        after_slicing(patches, refusing_edits)
        return patches


def _list_local_shards(original: Callable[..., Any], group: dict[str, Any], *lists: list[Tensor]) -> Any:
    result = original(group, *lists)
    # The compiler would keep the first step's local shards for good. The first two lists are parameters and gradients.
    if not is_for_the_compiler() and all(map(laid_out_alike, *lists[:2])):
        for tensors in lists:
            tensors[:] = map(local, tensors)
    return result


def _sgd_on_local_shards(
    original: Callable[..., None],
    params: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor | None],
    **settings: Any,
) -> None:
    """SGD makes its momentum in the update, and then stores what it finds in the list."""
    if torch.compiler.is_compiling() or not all(map(laid_out_alike, params, grads)):
        original(params, grads, momenta, **settings)
        return
    local_momenta = [None if momentum is None else local(momentum) for momentum in momenta]
    original(list(map(local, params)), list(map(local, grads)), local_momenta, **settings)
    for index, local_momentum in enumerate(local_momenta):
        if momenta[index] is None:
            momenta[index] = with_part(params[index], local_momentum)  # type: ignore[arg-type]


def adopt_state(optimizer: Optimizer) -> None:
    """Make state that is sharded like its parameter a `ShardedTensor`, so that one rank can read it between steps."""
    for param, state in getattr(optimizer, "state", {}).items():
        if not isinstance(state, dict):
            continue
        for key, entry in state.items():
            values = (entry,) if isinstance(entry, Tensor) else leaves(entry).values()
            for value in values:
                if not isinstance(value, DTensor) or number_of(value) != UNNAMED:
                    continue
                record = record_of(param) if isinstance(param, DTensor) else None
                if isinstance(record, ParameterRecord) and value.shape == param.shape and laid_out_alike(value, param):
                    record.adopt_state(value, key)
