"""Small hooks that make ordinary modules safe inside FSDP2."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from lightning_hsdp import runtime
from lightning_hsdp._torch.fsdp2.modules import hide_from_transformers
from lightning_hsdp._torch.fsdp2.unit import Unit
from lightning_hsdp.support.patches import Patches
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.slots import Slot


def checkpoint_activations(
    module: nn.Module, device: torch.device, patches: Patches, is_repeatable: Callable[[], bool] = lambda: True
) -> None:
    """Recompute the module in backward, for each call that ``is_repeatable`` there."""
    forward = module.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and (torch.compiler.is_compiling() or is_repeatable())):
            return forward(*args, **kwargs)
        # Running twice would append to a key-value cache twice.
        args = tuple(None if huggingface.is_cache(value) else value for value in args)
        kwargs = {key: None if huggingface.is_cache(value) else value for key, value in kwargs.items()}
        # Torch replays random and autocast state only for the devices of positional tensors, so give it one.
        marker = torch.empty(0, device=device)
        return checkpoint(lambda _, *args: forward(*args, **kwargs), marker, *args, use_reentrant=False)

    patches.replace(module, "Module.forward", checkpointed)


@runtime.shared
def _ignore_rnn_warning(patches: Patches) -> None:
    patches.ignore_warning("RNN module weights are not part of single contiguous chunk")


def keep_weights_apart(module: nn.RNNBase, patches: Patches) -> None:
    """Stop an RNN from moving its gathered weights into cuDNN's buffer, where later gathers would not reach them.

    cuDNN then copies them in each call, which costs the same as flattening after each gather.
    """
    _ignore_rnn_warning.keep_for(patches)
    patches.replace(module, "RNNBase.flatten_parameters", lambda: None)


def keep_dtypes(root: nn.Module, slots: list[Slot], units: list[Unit]) -> None:
    """With a ``param_dtype``, do not cast what the model has marked to stay in float32, or what is stored in a byte."""
    marks = {id(module): huggingface.float32_patterns(module) for module in root.modules()}

    def is_marked(slot: Slot) -> bool:
        parts = slot.name.split(".")
        below = [(marks[id(module)], ".".join(parts[depth:])) for depth, module in enumerate(slot.paths[0])]
        return any(pattern.search(name) for patterns, name in below for pattern in patterns)

    kept = {id(s.tensor) for s in slots if is_marked(s) or s.tensor.itemsize == 1 or not s.tensor.is_floating_point()}
    for unit in units:
        for param in unit.params:
            if id(param.shard) in kept:
                param.gather_in(None)
                unit.has_mixed_dtypes = True


def keep_layer_drop(root: nn.Module) -> bool:
    """Whether the model has LayerDrop, which transformers would turn off once it saw FSDP."""
    dropping = list(filter(huggingface.drops_layers, root.modules()))
    for module in dropping:
        hide_from_transformers(module)
    return bool(dropping)


def match_input_dtype(module: nn.Module) -> RemovableHandle:
    """Autocast on CPU, unlike on CUDA, leaves norms alone, and they reject float32 input to half weights."""

    def hook(module: nn.Module, args: tuple[object, ...]) -> tuple[object, ...]:
        dtype = next(module.parameters(recurse=False)).dtype
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32:
            return (args[0].to(dtype), *args[1:])
        return args

    return module.register_forward_pre_hook(hook)
