"""The transformers code that is known to keep a tensor group's slices apart, under its own plan."""

import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_hsdp._torch.modules import own_parameters
from lightning_hsdp._torch.tensors import tree_leaves

# Each `model_type` that `python -m benchmarks.tensor_families` has shown to match one process on plain slices.
_NAMES = """
afmoe arcee aria_text axk1 axk2 bamba beam codegen cohere cohere2 cohere2_moe cwm deepseek_v2 deepseek_v3 deepseek_v32
deepseek_v4 diffllama dory dots1 emu3 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo flint gemma gemma2
gemma3 gemma3_text gemma4 gemma4_text gemma4_unified gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa
gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text
hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling2_loop_text inkling2_text inkling_text internlm3
iquestcoder jais2 jamba kolibri1 lara_mini lfm2 lfm2_moe lfm3 llama longcat_flash mellum minicpm3 minicpm5_moe minimax
minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral nanochat nemotron nemotron_h olmo olmo2 olmo3
olmo_hybrid olmoe param2moe phi phi3 phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text
qwen3_5_text qwen3_moe qwen3_next qwen4 qwen4_moe qwen4_moe_text qwen4_text sarvam_mla sarvam_moe seed_oss smollm3
solar_open starcoder2 vaultgemma youtu
"""
SHOWN = frozenset(_NAMES.split())
_ATTENTION = {None, "eager", "sdpa", "flash_attention_2", "flash_attention_3", "flex_attention"}
_LIBRARIES = {"torch", "transformers", "kernels", "lightning_hsdp"}
_LAYERS = {nn.Linear, nn.Identity, nn.Dropout, nn.ModuleDict, nn.ModuleList, nn.ParameterDict, nn.LayerNorm}
_ACTIVATIONS = {nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh}
_TORCHS_FUNCTIONS = [name for name, value in vars(F).items() if callable(value) and name.islower() and name[0] != "_"]


def is_shown(model: Any, block: nn.Module) -> bool:
    """``block`` is the model's layer around an attention or an MLP, and gets the attention's weights."""
    config = model.config
    is_listed = config.model_type in SHOWN and getattr(config, "_attn_implementation", None) in _ATTENTION
    return is_listed and _home_of(block).startswith("transformers.models.")


def calls_only_its_own_functions(model: Any, region: nn.Module) -> bool:
    """Patching one, such as the rotary embedding or the attention, is a usual way to change a family."""
    registry = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    file = sys.modules[type(region).__module__]
    called = [registry.get(model.config._attn_implementation), *map(vars(file).get, _functions_defined_in(file))]
    called += [value for name, value in vars(region).items() if name != "forward"]
    if not _are_from_the_libraries(tuple(map(vars(F).get, _TORCHS_FUNCTIONS))):
        return False
    return all(_is_from_the_libraries(each) for each in called if callable(each))


@functools.lru_cache(maxsize=1)
def _are_from_the_libraries(functions: tuple[object, ...]) -> bool:
    return all(map(_is_from_the_libraries, functions))


@functools.cache
def _functions_defined_in(file: Any) -> list[str]:
    definitions = filter(inspect.iscode, file.__loader__.get_code(file.__name__).co_consts)
    return [code.co_name for code in definitions if not inspect.isclass(vars(file).get(code.co_name))]


def _is_from_the_libraries(function: object) -> bool:
    if isinstance(function, functools.partial):
        return _is_from_the_libraries(function.func)
    home = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", None) or ""
    return home.partition(".")[0] in _LIBRARIES


def has_dropout(region: nn.Module) -> bool:
    """It would give each plain slice the same mask. Eval mode counts too, since training may use its key-value cache."""
    layers = [each for name, each in region.named_modules() if type(each) is nn.Dropout and "lora_dropout" not in name]
    chances = [value for name, value in vars(region).items() if "drop" in name]
    return any(each.p for each in layers) or any(chances)


def has_usual_inputs(arguments: dict[str, object]) -> bool:
    """A mask for each head would have to be cut, and of a gradient for a mask or a position each rank has only a term."""
    mask = arguments.get("attention_mask")
    positions = arguments.get("position_embeddings")
    tensors = [each for each in tree_leaves([mask, positions]) if isinstance(each, Tensor)]
    is_for_each_head = isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1
    return not (is_for_each_head or any(each.requires_grad for each in tensors))


def is_known_part(module: nn.Module, region: nn.Module) -> bool:
    """Whether it is of a kind that the family puts into this attention or MLP, or that LoRA does."""
    home = _home_of(module)
    if type(module) in _LAYERS or type(module) in _ACTIVATIONS:
        return _is_from_the_libraries(type(module).forward)
    if home == "transformers.activations":
        return not own_parameters(module)
    return home == "peft.tuners.lora.layer" or (home.startswith("transformers.") and home == type(region).__module__)


def _home_of(module: nn.Module) -> str:
    """Where its class and that class's ``forward`` are both from, or else "". A library of kernels may replace either."""
    cls = type(module)
    outer, inner = (
        getattr(f, "__globals__", {}).get("__name__", "") for f in (cls.forward, inspect.unwrap(cls.forward))
    )
    is_decorated_by_its_package = outer.partition(".")[0] in (inner.partition(".")[0], "torch", "kernels")
    return inner if inner == cls.__module__ and is_decorated_by_its_package else ""
