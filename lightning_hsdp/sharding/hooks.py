"""Small hooks that make ordinary modules safe inside FSDP2."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.hooks import RemovableHandle

from lightning_hsdp._torch.fsdp2 import Unit
from lightning_hsdp._torch.modules import own_buffers, own_parameters
from lightning_hsdp._torch.tensors import is_view, tree_leaves, tree_map_only
from lightning_hsdp.mesh.placement import conform
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.support.patches import Patches


def checkpoint_activations(module: nn.Module, device: torch.device, patches: Patches) -> None:
    """Recompute the module in backward."""
    forward = module.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # Running twice would append to a key-value cache twice.
        args = tuple(None if huggingface.is_cache(value) else value for value in args)
        kwargs = {key: None if huggingface.is_cache(value) else value for key, value in kwargs.items()}
        # Torch replays random and autocast state only for the devices of positional tensors, so give it one.
        marker = torch.empty(0, device=device)
        return checkpoint(lambda _, *args: forward(*args, **kwargs), marker, *args, use_reentrant=False)

    patches.replace(module, "Module.forward", checkpointed)


def keep_weights_apart(module: nn.RNNBase, patches: Patches) -> None:
    """Stop an RNN from moving its gathered weights into cuDNN's buffer, where later gathers would not reach them.

    cuDNN then copies them in each call, which costs the same as flattening after each gather.
    """
    warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
    patches.replace(module, "RNNBase.flatten_parameters", lambda: None)


def tensors_within(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, nn.Module | type):
        seen.add(id(value))
        members = list(getattr(value, "__dict__", {}).values())
        members += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        if isinstance(value, Mapping | list | tuple | set):
            members += value.values() if isinstance(value, Mapping) else value
        for member in members:
            yield from tensors_within(member, seen)


def guard_outputs(unit: Unit) -> RemovableHandle:
    """FSDP2 gathers a unit for backward from a hook on its outputs. Make sure that they all keep one.

    It does not look inside objects such as a ``Distribution``, and an in-place edit of a view drops the view's hooks.
    """

    def refuse_second_order() -> None:
        if torch.is_grad_enabled():  # The graph being built would read the weights after they are freed.
            raise RuntimeError(
                f"A backward of a backward (`create_graph=True`) cannot pass through the unit `{unit.name}`."
                " Choose an `auto_wrap_policy` that leaves it in the root, or None."
            )

    @torch.compiler.disable
    def hook(module: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled() or not unit.in_forward:
            return None
        if isinstance(output, Tensor):
            return output.clone() if _is_live_view(output) else None
        leaves = tree_leaves(output)
        if hidden := [t for leaf in leaves if not isinstance(leaf, Tensor) for t in tensors_within(leaf, set())]:
            unit.gather_before_backward_of([tensor for tensor in hidden if tensor.requires_grad])
        if any(isinstance(leaf, Tensor) and _is_live_view(leaf) for leaf in leaves):
            return tree_map_only(Tensor, lambda t: t.clone() if _is_live_view(t) else t, output)
        return None

    unit.before_backward(refuse_second_order)
    return unit.module.register_forward_hook(hook, prepend=True)


def _is_live_view(tensor: Tensor) -> bool:
    return tensor.requires_grad and is_view(tensor)


def match_input_dtype(module: nn.Module) -> RemovableHandle:
    """Autocast on CPU, unlike on CUDA, leaves norms alone, and they reject float32 input to half weights."""

    def hook(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        dtype = next(module.parameters(recurse=False)).dtype
        if args and isinstance(args[0], Tensor) and args[0].dtype == torch.float32:
            return (args[0].to(dtype), *args[1:])
        return args

    return module.register_forward_pre_hook(hook)


def accept_any_layout(module: nn.Module) -> RemovableHandle:
    """Let ``load_state_dict`` take whole tensors, and shards for tensors that are whole here."""

    def hook(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, own in (own_parameters(module) | own_buffers(module)).items():
            value = state.get(prefix + name)
            if own is not None and isinstance(value, Tensor) and value.shape == own.shape:
                state[prefix + name] = conform(value, own)

    return module.register_load_state_dict_pre_hook(hook)
