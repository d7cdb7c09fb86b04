"""The styles that a plan may name. Transformers' plans use the same names."""

from torch import nn

from lightning_hsdp._torch.modules import own_parameters, plain_class
from lightning_hsdp.parallel.tensor.layers import Embedding, Layer, Linear, RowwiseLora, SharedKeys, Summed
from lightning_hsdp.weights.huggingface import adapters

# For a linear layer: the dimension of its weight that is split, and whether its input and its output are whole.
_LINEAR = {
    "colwise": (0, True, False),
    "rowwise": (1, False, True),
    "colwise_gather_output": (0, True, True),
    "rowwise_split_input": (1, True, True),
}
_EMBEDDING = {"embedding_rowwise": 0, "embedding_colwise": 1}
SUMMED = "replicated_with_grad_allreduce"
_SHARED_KEYS = "mla_kv_a_proj"
_UNSPLIT = "replicate"
STYLES = (*_LINEAR, *_EMBEDDING, SUMMED, _SHARED_KEYS, _UNSPLIT)
_OTHER_SPELLINGS = {
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
    # A parameter's own entry does all that is needed.
    "local_params": _UNSPLIT,
}


def checked(style: str, pattern: str) -> str:
    if (name := _OTHER_SPELLINGS.get(style, style)) not in STYLES:
        raise ValueError(
            f"A style in a tensor-parallel plan must be one of {', '.join(STYLES)}, but `{pattern}` has {style!r}."
            " Pass a `tensor_parallel_plan` that has only those, or torch's styles."
        )
    return name


def layers_for(style: str, name: str, module: nn.Module, parent: nn.Module) -> list[Layer]:
    """One, unless PEFT has wrapped the module, or it has parts."""
    if style == _UNSPLIT:
        return []
    if style == SUMMED:
        inside = [(key, inner) for key, inner in module.named_modules(prefix=name) if own_parameters(inner)]
        return [Summed(inner, key) for key, inner in inside]
    if style == _SHARED_KEYS:
        if not isinstance(width := getattr(parent, "qk_rope_head_dim", None), int):
            raise ValueError(
                f"The style {style!r} needs a module whose parent has `qk_rope_head_dim`, but `{name}`'s has not."
            )
        return [SharedKeys(module, name, width=width)]
    if adapters.is_from_peft(module) and (inner := adapters.layers_to_split(name, module, _split_side(style))):
        layers = [layer for key, each in inner.items() for layer in layers_for(style, key, each, module)]
        has_dropout = style == "rowwise" and hasattr(module, "lora_dropout")
        return [*layers, RowwiseLora(module, name)] if has_dropout else layers
    if isinstance(module, nn.Embedding) and (kind := f"embedding_{style.removeprefix('embedding_')}") in _EMBEDDING:
        return [_embedding(module, name, _EMBEDDING[kind])]
    if isinstance(module, nn.Linear) and style in _LINEAR and "weight" in own_parameters(module):
        return [_linear(module, name, *_LINEAR[style])]
    raise ValueError(
        f"The style {style!r} needs a plain `{'nn.Linear' if style in _LINEAR else 'nn.Embedding'}`, but `{name}` is a {plain_class(module).__name__}."
        " Leave it out of `tensor_parallel_plan`."
    )


def _split_side(style: str) -> str | None:
    return {"colwise": "output", "rowwise": "input"}.get(style)


def for_parameter(style: str, name: str, module: nn.Module, key: str) -> list[Layer]:
    """A parameter with a row or a column for each head, which the module's own code uses."""
    if style == _UNSPLIT:
        return []
    if _split_side(style) is None or isinstance(module, nn.Linear | nn.Embedding):
        raise ValueError(
            f"`{name}.{key}` is a parameter, which can have only the style 'colwise' or 'rowwise', and only outside a linear layer or an embedding."
            " Name its module in `tensor_parallel_plan`."
        )
    return [Layer(module, name, {key: 0 if style == "colwise" else own_parameters(module)[key].ndim - 1})]


def sharing(module: nn.Module, name: str, dim: int) -> Layer | None:
    """For a module whose weight is tied to one that is split along ``dim``. Its input and output stay whole."""
    if isinstance(module, nn.Embedding):
        return _embedding(module, name, dim)
    return _linear(module, name, dim, True, True) if isinstance(module, nn.Linear) else None


def _linear(module: nn.Linear, name: str, dim: int, takes_whole: bool, gives_whole: bool) -> Layer:
    dims = {"weight": dim, **({"bias": 0} if dim == 0 and own_parameters(module).get("bias") is not None else {})}
    return Linear(module, name, dims, takes_whole=takes_whole, gives_whole=gives_whole)


def _embedding(module: nn.Embedding, name: str, dim: int) -> Layer:
    if module.max_norm is not None or module.scale_grad_by_freq or "weight" not in own_parameters(module):
        raise ValueError(
            f"`{name}` cannot be split, since it has `max_norm`, `scale_grad_by_freq` or a computed weight. Leave it out of `tensor_parallel_plan`."
        )
    return Embedding(module, name, {"weight": dim})
