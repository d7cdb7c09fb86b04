"""What PEFT's ``save_pretrained`` writes: asked of PEFT while there is a model, and carried out from a checkpoint."""

import inspect
import json
import os
import re
import warnings
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_hsdp._torch.modules import plain_class
from lightning_hsdp.support.libraries import require
from lightning_hsdp.support.messages import listed
from lightning_hsdp.weights.huggingface.adapters import base_of, belongs_to_adapter, hollow_copy
from lightning_hsdp.weights.huggingface.conversions import Conversion, Tensors
from lightning_hsdp.weights.huggingface.models import is_model, is_peft_model
from lightning_hsdp.weights.slots import plain_name, slots_of

_PROMPT = "prompt_embeddings"


def active_adapters(model: Any) -> list[str]:
    if is_peft_model(model):
        return [model.active_adapter]
    return model.active_adapters() if getattr(model, "_hf_peft_config_loaded", False) else list(model.peft_config)


def config_text(model: Any, adapter: str) -> str:
    settings = model.peft_config[adapter].to_dict()
    base = base_of(model)
    settings["base_model_name_or_path"] = _base_name(model, adapter) or settings["base_model_name_or_path"]
    if is_peft_model(model):
        settings["inference_mode"] = True
        if settings["task_type"] is None:
            cls = plain_class(base)
            settings["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    return json.dumps(settings, indent=2, default=lambda value: sorted(value) if isinstance(value, set) else str(value))


def _base_name(model: Any, adapter: str) -> str | None:
    name = model.peft_config[adapter].base_model_name_or_path or vars(base_of(model)).get("name_or_path")
    return os.fspath(name) if name else None


def _was_resized(model: Any, adapter: str) -> bool:
    """PEFT asks the hub this. A save must not wait for the network, and the base's config is in the cache anyway."""
    base = base_of(model)
    name = _base_name(model, adapter)
    if name and is_model(base) and getattr(base.config, "vocab_size", None):
        config: Any = base.config
        with suppress(OSError, ValueError):
            revision = getattr(config, "_commit_hash", None) or "main"
            return (
                type(config).from_pretrained(name, revision=revision, local_files_only=True).vocab_size
                != config.vocab_size
            )
    return False


def key_map(model: Any, adapter: str) -> dict[str, Any]:
    """Which of the model's keys PEFT saves for the adapter, and under which names.

    PEFT gets a copy without values, so that it can neither gather a shard nor change the model.
    """
    from peft import get_peft_model_state_dict

    hollow = hollow_copy(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    config = hollow.peft_config[adapter]
    computes_prompt = config.is_prompt_learning and not config.inference_mode
    config.base_model_name_or_path = None
    config.inference_mode = True
    slots = {plain_name(name): slot for slot in slots_of(hollow) for name in slot.names}
    state = {key: slots[key].tensor for key in map(plain_name, model.state_dict()) if key in slots}
    resized = _was_resized(model, adapter)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        saved = get_peft_model_state_dict(hollow, state, adapter, save_embedding_layers=resized or "auto")

    aliases: dict[int, list[str]] = {}
    for key, tensor in state.items():
        aliases.setdefault(id(tensor), []).append(key)
    computed = [name for name, tensor in saved.items() if tensor.is_meta and id(tensor) not in aliases]
    computes_prompt |= _PROMPT in computed
    if computed := [name for name in computed if name != _PROMPT]:
        raise ValueError(f"PEFT computes these from the live model when it saves: {listed(computed, 3)}")

    def is_unchanged_base(key: str) -> bool:
        slot = slots[key]
        return not (resized or slot.tensor.requires_grad or belongs_to_adapter(slot.paths[0]))

    keys = {name: aliases[id(tensor)] for name, tensor in saved.items() if id(tensor) in aliases}
    encoder = [key for key in state if computes_prompt and key.startswith(f"prompt_encoder.{adapter}.")]
    used = {key for names in keys.values() for key in names} | set(encoder)
    return {
        "keys": keys,
        # Tensors that are in no `state_dict`, such as SHiRA's indices.
        "constants": {name: tensor.detach().cpu() for name, tensor in saved.items() if not tensor.is_meta},
        "encoder": encoder,
        # What a checkpoint of only the trained weights may lack.
        "optional": [name for name, names in keys.items() if is_unchanged_base(names[0])],
        "unsaved": [key for key in state if key not in used and state[key].requires_grad],
    }


def key_map_by_names(stored: Tensors, adapter: str, config: str) -> dict[str, Any]:
    """For the first checkpoints, which have no key map. An adapter's keys have its name, which its files leave out."""
    own = re.compile(rf"(\.modules_to_save)?\.{re.escape(adapter)}(?=\.|$)")
    bias = json.loads(config).get("bias") or "none"
    ending = {"none": (), "all": ("bias",)}.get(bias, (".base_layer.bias",))
    encoder = [key for key in stored if key.startswith(f"prompt_encoder.{adapter}.")]
    keys = {own.sub("", key): [key] for key in stored if own.search(key) or key.endswith(ending)}
    if encoder:
        keys = {
            name.removeprefix("prompt_encoder."): aliases
            for name, aliases in keys.items()
            if "prefix_task" in name or aliases[0] not in encoder
        }
    return {"keys": keys, "constants": {}, "encoder": encoder, "optional": [], "unsaved": []}


def conversions_of(adapter: str, found: dict[str, Any], config: str, stored: Tensors) -> list[Conversion]:
    """What makes the adapter's file from the checkpoint's tensors, which ``stored`` has on the meta device."""
    conversions = []
    optional = set(found["optional"])
    missing = [key for key in found["encoder"] if key not in stored]
    for name, aliases in found["keys"].items():
        if (key := next(filter(stored.__contains__, aliases), None)) is None:
            if name not in optional:
                missing += aliases[:1]
        elif not (name == _PROMPT and found["encoder"]):
            conversions.append(Conversion([key], {name: stored[key]}))
    if missing or not (conversions or found["encoder"]):
        raise ValueError(
            f"The checkpoint must hold all that the adapter {adapter!r} needs, but lacks: {listed(missing) or 'all of it'}."
            " If `on_save_checkpoint` filters `state_dict`, keep these too."
        )
    if constants := found["constants"]:
        conversions.append(Conversion([], {name: t.to("meta") for name, t in constants.items()}, lambda _: constants))
    if found["encoder"]:
        encode = partial(_encode_prompt, adapter, config)
        inputs = {key: torch.zeros_like(stored[key], device="cpu") for key in found["encoder"]}
        conversions.append(Conversion(found["encoder"], {_PROMPT: encode(inputs)[_PROMPT].to("meta")}, encode))
    return conversions


class _NoWords(nn.Embedding):
    """In place of the base model's embeddings, from which a prompt encoder takes a start that is then replaced."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(torch.zeros_like(input))


def _encode_prompt(adapter: str, config_text: str, tensors: Tensors) -> Tensors:
    """PEFT saves what a prompt encoder computes, and not the encoder."""
    peft = require("peft", "Exporting a learned prompt")
    settings = json.loads(config_text)
    config = peft.PeftConfig.from_peft_type(**settings)
    config.token_dim = settings["token_dim"]  # CPT's config drops it.
    config.inference_mode = False
    config.prompt_tuning_init = "RANDOM"
    cls = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
    takes_words = "word_embeddings" in inspect.signature(cls).parameters
    encoder = cls(config, _NoWords(1, config.token_dim)) if takes_words else cls(config)
    encoder.load_state_dict({key.split(f".{adapter}.", 1)[1]: value for key, value in tensors.items()}, assign=True)
    model = SimpleNamespace(
        prompt_encoder={adapter: encoder.eval()},
        prompt_tokens={adapter: torch.arange(config.num_virtual_tokens * config.num_transformer_submodules)},
        peft_config={adapter: config},
    )
    with torch.no_grad():
        return {_PROMPT: peft.PeftModel.get_prompt_embedding_to_save(model, adapter)}
