"""Measuring a step's activations by running it on fake tensors, which have shapes but no memory."""

import inspect
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.modules import RunningStatsNorm
from lightning_hsdp._torch.tensors import TorchDispatchMode, fake_tensors, storage_id, tree_leaves
from lightning_hsdp.config.options import HALF, Dtypes
from lightning_hsdp.parallel import Axis, ParallelLayers, SplitTensor
from lightning_hsdp.sharding.hooks import checkpoint_activations
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.slots import slots_of


@dataclass(frozen=True)
class Activations:
    """Bytes at the peaks of forward and of backward. Weights and their gradients are not counted."""

    forward: int = 0
    backward: int = 0
    method: str = ""
    # The bytes that a rank sends to its tensor group, over rings.
    sent: float = 0


@dataclass
class CountingAxis(Axis):
    sent: float = 0

    def all_reduce(self, tensor: Tensor) -> None:
        self.sent += 2 * (1 - 1 / self.size) * tensor.nbytes

    def all_gather(self, parts: list[Tensor], tensor: Tensor, user: str) -> None:
        self.sent += (self.size - 1) * tensor.nbytes


class _Meter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self._total = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if SplitTensor in types:  # What it does with its slice comes here again.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        inputs = {storage_id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        for leaf in tree_leaves(result):
            if (
                isinstance(leaf, Tensor)
                and leaf.device.type != "meta"
                and (key := storage_id(leaf)) not in inputs
                and key not in self._live
            ):
                self._live[key] = leaf.untyped_storage().nbytes()
                self._total += self._live[key]
                weakref.finalize(leaf.untyped_storage(), self._free, key)
        self.peak = max(self.peak, self._total)
        return result

    def _free(self, key: int) -> None:
        self._total -= self._live.pop(key)


@contextmanager
def _quietly() -> Iterator[None]:
    """Fake tensors log a traceback for each error that they also raise."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _without_dropout(attention: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """With dropout, attention on CPU keeps the whole matrix of scores, which the kernels for GPUs do not."""
    return (
        attention(*args[:4], 0.0, *args[5:], **kwargs) if args[4:] else attention(*args, **kwargs | {"dropout_p": 0.0})
    )


def measure(
    model: nn.Module,
    shape: tuple[int, ...],
    dtypes: Dtypes,
    in_half: set[str],
    checkpointed: list[nn.Module],
    gpu: bool,
    split: ParallelLayers,
) -> Activations:
    """This uses the model up: its tensors are replaced by fake ones, in the dtype that a step would gather."""
    with fake_tensors(), _quietly(), Patches() as patches:
        if gpu:
            patches.wrap(nn.functional, "functional.scaled_dot_product_attention", _without_dropout)
        for slot in slots_of(model):
            dtype = dtypes.autocast if slot.name in in_half else dtypes.param or dtypes.stored
            cast = dtype and slot.is_parameter and not isinstance(slot.module, RunningStatsNorm)
            slot.put(torch.empty(slot.tensor.shape, dtype=dtype if cast else slot.tensor.dtype, device="cpu"))
            used = slot.tensor
            if own := split.slice_of(slot):
                own.shard, used = used, nn.Parameter(split.axis.take(used.detach(), own.dim), used.requires_grad)
                own.gathered = used
            if used.requires_grad:
                used.register_post_accumulate_grad_hook(lambda param: setattr(param, "grad", None))
        split.install(patches)
        for module in checkpointed:
            checkpoint_activations(module, torch.device("cpu"), patches)
        for region in split.regions:
            region.note_own_changes()
        half = dtypes.compute in HALF
        with _Meter() as meter:
            with torch.autocast("cpu", dtypes.compute, cache_enabled=False) if half else nullcontext():
                loss, method = _loss(model.train(), shape, None if half else dtypes.compute)
            forward, meter.peak = meter.peak, 0
            loss.backward()
    return Activations(forward, meter.peak, method, getattr(split.axis, "sent", 0))


def _loss(model: Any, shape: tuple[int, ...], dtype: torch.dtype | None) -> tuple[Tensor, str]:
    first = next(module for module in model.modules() if any(p.ndim for p in module.parameters(recurse=False)))
    inner = list(huggingface.outermost(model, huggingface.is_model).values())
    takes_tokens = inner[0].main_input_name == "input_ids" if inner else isinstance(first, nn.Embedding)
    batch = torch.zeros(shape, dtype=torch.long if takes_tokens else dtype)
    if inner:
        accepted = inspect.signature(inner[0].forward).parameters
        arguments = {inner[0].main_input_name: batch, **({"use_cache": False} if "use_cache" in accepted else {})}
        if (
            "labels" in accepted
            and takes_tokens
            and not type(inner[0]).__name__.endswith(("SequenceClassification", "Choice"))
        ):
            return inner[0](**arguments, labels=batch).loss, "the transformers model with its own loss"
        output = inner[0](**arguments)
    else:
        if hasattr(model, "training_step"):
            with suppress(Exception):  # The batch that a step expects can only be guessed.
                loss: Any = model.training_step((batch, batch), 0)
                return (loss["loss"] if isinstance(loss, dict) else loss).mean(), "`training_step`"
        output = model(batch)
    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    return outputs[0].mean(), "`forward` alone, without the loss"
