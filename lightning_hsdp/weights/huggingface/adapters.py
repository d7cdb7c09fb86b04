"""Telling a PEFT adapter's tensors from its base model's, and having PEFT start an adapter again."""

import copy
import itertools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.modules import own_buffers, own_modules, own_parameters, plain_class
from lightning_hsdp.weights.huggingface.models import ancestors, is_model, is_peft_model, outermost
from lightning_hsdp.weights.slots import ModulePath

# Set on a model, to the seed of its adapters' start. A start may rewrite the base, which a resume must do alike.
SEED = "_hsdp_adapter_seed"

# Where each kind of PEFT's wrappers keeps the module that it took the place of.
_WRAPPED = {
    "BaseTunerLayer": "base_layer",
    "AuxiliaryTrainingWrapper": "original_module",
    "_BaseAdaptedAttention": "model",
    "AdaptedAttention": "model",
}
_WRAPPERS_IN_NAME = re.compile(r"(?<![^.])(base_layer|original_module|token_adapter|modules_to_save\.[^.]+)\.")


def _wrapped(module: nn.Module) -> nn.Module | None:
    kinds = ancestors(module, "peft")
    return next((getattr(module, name, None) for kind, name in _WRAPPED.items() if kind in kinds), None)


def _in_adapter(path: ModulePath) -> bool:
    return any(
        "BaseTunerLayer" in ancestors(layer, "peft") and child is not getattr(layer, "base_layer", None)
        for layer, child in itertools.pairwise(path)
    )


def is_from_peft(module: nn.Module) -> bool:
    return bool(ancestors(module, "peft"))


def belongs_to_adapter(path: ModulePath) -> bool:
    """Whether the tensors of the module at the end of the path are PEFT's own, and in no base model's files."""
    in_table = any(
        isinstance(child, nn.ParameterDict | nn.ModuleDict) and "AuxiliaryTrainingWrapper" not in kinds
        for module, child in itertools.pairwise(path)
        if (kinds := ancestors(module, "peft"))
    )
    return in_table or _in_adapter(path) or is_from_peft(path[-1])


def layers_to_split(name: str, layer: Any, split_side: str | None) -> dict[str, nn.Module]:
    """Inside one of PEFT's wrappers, those that take its style. ``split_side`` is its "input" or "output", or None."""
    if (base := _wrapped(layer)) is None:
        return {}
    if "ParamWrapper" in ancestors(layer, "peft"):
        raise ValueError(
            f"`{name}` cannot be split, since LoRA's `target_parameters` computes its weight. Use `target_modules`."
        )
    inner = [base, *getattr(layer, "modules_to_save", {}).values()]
    if split_side and "BaseTunerLayer" in ancestors(layer, "peft") and not hasattr(base, "num_embeddings"):
        if "LoraLayer" not in ancestors(layer, "peft") or layer.lora_variant:
            raise ValueError(
                f"Of PEFT's methods, only plain LoRA can adapt `{name}`, whose {split_side} is split."
                " Give the layers of its block the styles 'colwise_gather_output' and 'rowwise_split_input', which work with any."
            )
        inner += (layer.lora_B if split_side == "output" else layer.lora_A).values()
    return {key: module for key, module in layer.named_modules(prefix=name) if module in inner}


def was_read_from_file(tensor: Tensor) -> bool:
    """transformers' ``load_adapter`` marks what it has read, and does not go through ``load_state_dict``."""
    return getattr(tensor, "_is_hf_initialized", False)


def base_name(name: str, path: ModulePath) -> str:
    """The name that a tensor had before PEFT wrapped its layers. ``path`` leads from where the name begins."""
    parts = name.split(".")
    if len(parts) == len(path):
        parts = [part for part, module in zip(parts, path, strict=True) if part != "model" or _wrapped(module) is None]
    return _WRAPPERS_IN_NAME.sub("", ".".join(parts))


def is_trainable_copy(name: str) -> bool:
    return "modules_to_save." in name


def initializes(path: ModulePath) -> bool:
    """Whether a transformers model's own scheme applies to the module at the end of the path."""
    return any(map(is_model, path)) and not _in_adapter(path)


def reset_adapters(path: ModulePath) -> bool:
    """Give a LoRA layer its usual start. Returns whether the module is PEFT's business and not the model's."""
    layer: Any = path[-1]
    if "LoraLayer" in ancestors(layer, "peft"):
        for adapter in layer.r:
            layer.reset_lora_parameters(adapter, True)
        return True
    return _in_adapter(path)


def has_adapters(module: nn.Module) -> bool:
    """Whether it is a ``PeftModel``, or a model that ``add_adapter`` or its like has put adapters into."""
    if is_peft_model(module):
        return True
    injected = vars(module).get("peft_config") and not is_from_peft(module)
    return bool(injected) and any(_wrapped(inner) is not None for inner in module.modules())


def beyond_plain_lora(root: nn.Module) -> dict[str, Any]:
    """The models with adapters, by name, apart from those with plain LoRA, whose start is known to be random."""

    def is_plain(config: Any) -> bool:
        is_lora = type(config).__name__ == "LoraConfig" and config.init_lora_weights in (True, False, "gaussian")
        return is_lora and not (getattr(config, "trainable_token_indices", None) or config.layer_replication)

    return {
        name: model
        for name, model in outermost(root, has_adapters).items()
        if not all(map(is_plain, model.peft_config.values()))
        or any(vars(inner).get("lora_variant") for inner in model.modules())
    }


def refuse_renumbered_layers(model: Any) -> None:
    if any(getattr(config, "layer_replication", None) for config in model.peft_config.values()):
        raise ValueError(
            "`pretrained` cannot fill a model whose layers PEFT's `layer_replication` has renumbered."
            " Load the base model with `from_pretrained` before you add the adapter, and leave `pretrained` out."
        )


def hollow_copy(module: nn.Module, replace: Callable[[Tensor], Tensor], without_adapters: bool = False) -> Any:
    """A copy of the tree of modules, unsharded, in which ``replace`` has given each tensor. Ties are kept."""
    copies: dict[int, Any] = {}
    configs: dict[int, object] = {}

    def copy_tensor(tensor: Tensor | None) -> Tensor | None:
        if tensor is not None and id(tensor) not in copies:
            new = replace(tensor)
            copies[id(tensor)] = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
        return copies.get(id(tensor))

    def copy_module(old: nn.Module | None) -> nn.Module | None:
        while without_adapters and old is not None and (inner := _wrapped(old)) is not None:
            old = inner
        if old is not None and id(old) not in copies:
            new: nn.Module = object.__new__(plain_class(old))
            copies[id(old)] = new
            for key, value in vars(old).items():
                if key not in ("peft_config", "_peft_config"):
                    vars(new)[key] = copy.copy(value) if isinstance(value, dict | list | set) else value
                elif not without_adapters:
                    vars(new)[key] = copy.deepcopy(value, configs)
            for table in (own_parameters(new), own_buffers(new)):
                table.update({key: copy_tensor(tensor) for key, tensor in table.items()})
            children = own_modules(new)
            children.update({key: copy_module(child) for key, child in children.items()})
        return copies.get(id(old))

    return copy_module(module)


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft_model(model) else model


def adapt_like(model: Any, bare: nn.Module) -> nn.Module:
    """Put the model's adapters into a copy of its base, so that the result has the same names."""
    import peft

    if "config" in vars(bare):  # PEFT may edit it.
        vars(bare)["config"] = copy.deepcopy(bare.config)
    torch.default_generator.manual_seed(vars(model).setdefault(SEED, int(torch.randint(2**31, ()))))
    result: Any = bare
    for name, config in copy.deepcopy(model.peft_config).items():
        if not is_peft_model(model):
            peft.inject_adapter_in_model(config, bare, name)
        elif result is bare:
            result = peft.get_peft_model(bare, config, name)
        else:
            result.add_adapter(name, config)
    return result
