"""Measuring a step's activations by running it on fake tensors, which have shapes but no memory."""

import inspect
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """A tensor axis that sends nothing, and counts the bytes that a rank would send."""

    sent: float = 0

    def all_reduce(self, tensor: Tensor) -> None:
        self.sent += 2 * (1 - 1 / self.size) * tensor.nbytes

    def all_gather(self, parts: list[Tensor], tensor: Tensor, user: str) -> None:
        self.sent += (self.size - 1) * tensor.nbytes


class _Meter(TorchDispatchMode):
    """Tracks the bytes of the storages that operators make, and their peak."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self._total = 0
        self.peak = 0

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if SplitTensor in types:  # What it does with its slice comes here again.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        inputs = {storage_id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        for leaf in tree_leaves(result):
            if not isinstance(leaf, Tensor) or leaf.device.type == "meta":
                continue
            key = storage_id(leaf)
            if key not in inputs and key not in self._live:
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
    with Patches() as patches, warnings.catch_warnings():
        patches.undo_with("logging.disable", logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
        yield


def _without_dropout(attention: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """With dropout, attention on CPU keeps the whole matrix of scores, which the kernels for GPUs do not."""
    if len(args) > 4:
        return attention(*args[:4], 0.0, *args[5:], **kwargs)
    return attention(*args, **kwargs | {"dropout_p": 0.0})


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
            own = split.slice_of(slot)
            if own:
                own.shard = used
                used = nn.Parameter(split.axis.take(used.detach(), own.dim), used.requires_grad)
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
            forward = meter.peak
            meter.peak = 0
            loss.backward()
    return Activations(forward, meter.peak, method, getattr(split.axis, "sent", 0))


def _loss(model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype | None) -> tuple[Tensor, str]:
    """A loss for a batch of zeros, and the words for how it was computed."""
    inner = next(iter(huggingface.outermost(model, huggingface.is_model).values()), None)
    if inner is not None:
        return _transformers_loss(inner, shape, dtype)
    first = next(module for module in model.modules() if any(p.ndim for p in module.parameters(recurse=False)))
    batch = torch.zeros(shape, dtype=torch.long if isinstance(first, nn.Embedding) else dtype)
    training_step = getattr(model, "training_step", None)
    if training_step is not None:
        with suppress(Exception):  # The batch that a step expects can only be guessed.
            result = training_step((batch, batch), 0)
            loss = result["loss"] if isinstance(result, dict) else result
            return loss.mean(), "`training_step`"
    return _without_loss(model(batch))


def _transformers_loss(model: nn.Module, shape: tuple[int, ...], dtype: torch.dtype | None) -> tuple[Tensor, str]:
    input_name = str(model.main_input_name)
    takes_tokens = input_name == "input_ids"
    batch = torch.zeros(shape, dtype=torch.long if takes_tokens else dtype)
    accepted = inspect.signature(model.forward).parameters
    arguments: dict[str, object] = {input_name: batch}
    if "use_cache" in accepted:
        arguments["use_cache"] = False
    labels_each_token = takes_tokens and not type(model).__name__.endswith(("SequenceClassification", "Choice"))
    if "labels" in accepted and labels_each_token:
        return model(**arguments, labels=batch).loss, "the transformers model with its own loss"
    return _without_loss(model(**arguments))


def _without_loss(output: object) -> tuple[Tensor, str]:
    outputs = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    return outputs[0].mean(), "`forward` alone, without the loss"
