"""A parameter is two leaves to autograd, its shard and its gathered copy. This finds both, and adds up their gradients."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_hsdp._torch.autograd import BackwardCall, GradTuple, Leaf
from lightning_hsdp._torch.dtensor import SubclassDispatch
from lightning_hsdp.engine.proxy.parameters import ParameterRecord
from lightning_hsdp.engine.proxy.records import record_of


def parameters_among(leaves: Iterable[Leaf]) -> list[ParameterRecord]:
    """Those whose shard or gathered copy is among the leaves. A detached alias of either is a leaf of its own."""
    found = []
    for leaf in leaves:
        record = record_of(leaf) if isinstance(leaf, Tensor) else None
        if isinstance(record, ParameterRecord) and (leaf is record.shard or leaf is record.gathered):
            found.append(record)
    return found


def both_leaves(given: Leaf) -> list[Leaf]:
    """For one of a backward's ``inputs``: the gathered copy and the shard if it is a parameter, and otherwise itself."""
    both = [leaf for parameter in parameters_among([given]) for leaf in (parameter.gathered, parameter.shard)]
    return [leaf for leaf in both if leaf is not None and leaf.requires_grad] or [given]


def dispatching_shards(may_have_shards: bool) -> AbstractContextManager[object]:
    """Around a backward whose nodes may compute with shards."""
    return SubclassDispatch() if may_have_shards and SubclassDispatch.IS_NEEDED else nullcontext()


@contextmanager
def moving_gradient_to_copy(call: BackwardCall, parameter: ParameterRecord) -> Iterator[None]:
    """What reaches a shard is this rank's full gradient. It joins the gathered copy's, and is reduced with that."""
    arrived: list[Tensor] = []

    def take(grads: GradTuple) -> tuple[None] | None:
        if grads[0] is None or isinstance(grads[0], DTensor):  # From `to_local()`, and so already this rank's part.
            return None
        arrived.append(grads[0])
        return (None,)

    def total() -> Tensor | None:
        if not arrived:
            return None
        return sum(arrived[1:], arrived[0])[parameter.box].to(parameter.gathered_values().device)

    if not parameter.shard.requires_grad:
        yield
        return
    assert parameter.gathered is not None
    with torch.enable_grad():
        accumulator = torch.ops.aten.alias(parameter.shard).grad_fn.next_functions[0][0]
    call.add_last_gradient(parameter.gathered, total)
    with accumulator.register_prehook(take):
        yield


def through_both_leaves(call: BackwardCall, run: Callable[[BackwardCall], GradTuple]) -> GradTuple:
    """Differentiate by each parameter's shard and by its gathered copy, and add the two up."""
    groups = [both_leaves(each) for each in call.inputs]
    results = run(replace(call, inputs=tuple(itertools.chain(*groups)), allow_unused=True))
    if call.fills_grads:
        return ()
    found = iter(results)
    grads = tuple(_sum([next(found) for _ in group], group[-1]) for group in groups)
    if not call.allow_unused and any(grad is None for grad in grads):
        raise RuntimeError(
            "One of the differentiated tensors appears to not have been used in the graph. Set allow_unused=True if this is the desired behavior."
        )
    return grads


def _sum(grads: list[Tensor | None], leaf: Leaf) -> Tensor | None:
    terms = [grad for grad in grads if grad is not None]
    for parameter in parameters_among([leaf]):
        terms = [parameter.full_gradient(term).to(parameter.local_shard.dtype) for term in terms]
    if not terms:
        return None
    return sum((term.to(terms[0].device) for term in terms[1:]), terms[0])
