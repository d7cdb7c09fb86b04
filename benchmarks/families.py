"""Every model family of transformers and every method of PEFT, at a tiny size, through `pretrained` and `export`.

python -m benchmarks.families [--results FILE] [NAME...]

A name is a `model_type`, or "peft:" and a method; "peft" stands for all methods. Each runs on one rank, in a process of
its own, which is ended if it takes too much time or memory. With `--results`, outcomes are kept in that file, and what
has already passed there, or could not be built, is not run again unless it is named.
"""

import argparse
import contextlib
import copy
import gc
import io
import itertools
import json
import multiprocessing
import os
import re
import socket
import tempfile
import time
import traceback
from collections import Counter
from functools import partial
from pathlib import Path

import huggingface_hub
import lightning as L
import peft
import psutil
import torch
import torch._dynamo  # Imported once here, and not in each process.
import transformers
from safetensors.torch import load_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto

from benchmarks.measure import QUIET, hush, table
from lightning_hsdp import HSDPStrategy
from lightning_hsdp.cli.main import main as command
from lightning_hsdp.mesh.placement import whole

SECONDS, BYTES, PARAMETERS = 120, 6e9, 120e6
EQUAL, REFUSED, FAILED, NOT_BUILT = "equal", "refused", "FAILED", "not built"
HEADS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "OBJECT_DETECTION")

# Patterns for the names of a config's numbers, and the most that each may be.
DEPTHS = {r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|depth": 2}
COUNTS = {
    r"\w*vocab\w*size\w*": 128,
    r"(moe_)?(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|n_inner|mlp_dim": 48,
    r"max_position_embeddings|n_positions": 512,
}
WIDTHS = {
    r"\w*hidden_(size|dim)|d_model|n_embd|\w*embed(ding)?_(dim|size)|dim|projection_dim": 64,
    r"\w*(attention|key_value|query|kv)_heads|n_heads?|num_heads": 4,
    r"head_dim|d_kv": 16,
    r"mamba_(n|num)_heads": 8,
    r"hidden_size_per_layer_input|codebook_dim": 64,
    r"mamba_(d_head|head_dim)": 16,
}


class NotBuilt(Exception):
    """transformers or PEFT cannot do this by itself, so there is nothing to compare with."""


class Refused(Exception):
    pass


def shrunk(settings, limits):
    """A config's dict with smaller numbers. Lists with an item for each layer keep one of each kind where they can."""
    result = {key: shrunk(value, limits) if isinstance(value, dict) else value for key, value in settings.items()}
    for key, value in settings.items():
        limit = next((most for pattern, most in limits.items() if re.fullmatch(pattern, str(key))), None)
        if limit and type(value) is int:
            result[key] = min(value, limit)
        elif type(value) is int and re.search(r"token_(id|index)$|^pad", str(key)) and COUNTS.keys() <= limits.keys():
            result[key] = min(value, 100)
    before, after = (each.get("num_hidden_layers") for each in (settings, result))
    for key, value in settings.items():
        if isinstance(value, list) and before != after and len(value) == before:
            kinds = list({str(item): item for item in value}.values())
            result[key] = (kinds + value)[:after]
        elif key == "per_layer_config" and value and after:
            result[key] = {layer: each for layer, each in result[key].items() if int(layer) < after}
    return result


def default_settings(config_class):
    """Some configs have no default for these."""
    needed = {"prediction_length": 4, "vocabulary_map": {"<image>": 1}}
    return config_class(**{key: value for key, value in needed.items() if hasattr(config_class, key)}).to_dict()


def completed(settings):
    """Others leave numbers unset that their model needs."""
    needed = {"head_dim": 16, "vocab_size": 128, "pad_token_id": 0, "num_key_value_heads": 4, "num_experts_per_tok": 2}
    needed |= {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts": 4, "moe_intermediate_size": 48}
    if settings.get("layer_types", ()) is None and "num_hidden_layers" in settings:
        needed["layer_types"] = ["full_attention"] * settings["num_hidden_layers"]
    return {
        key: completed(value) if isinstance(value, dict) else needed.get(key) if value is None else value
        for key, value in settings.items()
    }


def classes_of(family):
    tables = [f"MODEL_FOR_{head}_MAPPING_NAMES" for head in HEADS] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if re.fullmatch(r"MODEL_FOR_\w+_MAPPING_NAMES", name)]
    names = [getattr(modeling_auto, name, {}).get(family) for name in tables]
    return list(dict.fromkeys(name if isinstance(name, str) else name[0] for name in names if name))


def save_tiny(family):
    """Leaves a random model in "source", if transformers can build, save and load one. Returns its class."""
    reason = "no class"
    for name in classes_of(family)[:2]:
        ways = (DEPTHS | COUNTS | WIDTHS, COUNTS | WIDTHS, DEPTHS | COUNTS, DEPTHS | WIDTHS, DEPTHS, {})
        for limits, complete in itertools.product(ways, (dict, completed)):
            try:
                cls = getattr(transformers, name)
                config = cls.config_class.from_dict(shrunk(complete(default_settings(cls.config_class)), limits))
                with torch.device("meta"):
                    size = cls(copy.deepcopy(config)).num_parameters()
                if size > PARAMETERS:
                    raise MemoryError(f"{size / 1e6:.0f} million parameters")
                scramble(model := cls(config))
                model.save_pretrained("source")
                cls.from_pretrained("source").save_pretrained("expected")
                return cls, model
            except Exception as error:
                reason = f"{type(error).__name__}: {error}" if reason == "no class" else reason
    raise NotBuilt(reason)


@torch.no_grad()
def scramble(model, only_trainable=False):
    """Constant tensors would hide a wrong permutation, or one that was not read at all."""
    for param in model.parameters():
        if param.is_floating_point() and (param.requires_grad or not only_trainable):
            param.add_(torch.rand_like(param), alpha=0.1)
    for module in model.modules():  # Training leaves this row zero, and some models clear it when they are loaded.
        if isinstance(module, torch.nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0


class Holder(L.LightningModule):
    def __init__(self, build, device):
        super().__init__()
        self.build, self.place, self.model = build, device, None

    def configure_model(self):
        if self.model is None:
            with torch.device(self.place):
                self.model = self.build()

    def predict_step(self, batch, index):
        return self.model(**batch).logits if batch else None


def set_up(build, device, batch=(), **options):
    trainer = L.Trainer(accelerator="cpu", devices=1, strategy=HSDPStrategy(**options), inference_mode=False, **QUIET)
    module = Holder(build, device)
    try:
        logits = trainer.predict(module, torch.utils.data.DataLoader([dict(batch)], batch_size=None))[0]
    except (ValueError, RuntimeError) as error:
        if re.search("`pretrained`|Nothing initializes|changed in place during a forward", str(error)):
            raise Refused(error) from error
        raise
    return trainer, module.model, logits


def export(trainer, folder):
    trainer.save_checkpoint("kept.ckpt")
    with contextlib.redirect_stderr(said := io.StringIO()):
        if command(["export", "kept.ckpt", folder]):
            raise Refused(said.getvalue())


def assert_same(what, found, expected):
    assert found.keys() == expected.keys(), f"{what}: names differ: {sorted(found.keys() ^ expected.keys())[:4]}"
    for name, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close(
                found[name], value, rtol=0, atol=0, equal_nan=True, msg=f"{what}: {name} differs"
            )
        elif isinstance(value, dict) and isinstance(found[name], dict):
            assert_same(f"{what}, {name}", found[name], value)
        elif (
            name == "dtype" and value is None
        ):  # `from_pretrained` leaves it unset two levels down. A constructor sets it.
            assert found[name] in (None, "float32"), f"{what}: {name} is {found[name]!r}"
        else:
            assert found[name] == value, f"{what}: {name} is {found[name]!r}, not {value!r}"


def assert_same_folder(what, found, expected):
    def tensors(folder):
        return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}

    def settings(file):
        return {
            k: sorted(v) if "modules" in k and isinstance(v, list) else v
            for k, v in json.loads(file.read_text()).items()
        }

    assert_same(what, tensors(found), tensors(expected))
    for file in Path(expected).glob("*config.json"):
        assert_same(f"{what}, {file.name}", settings(Path(found, file.name)), settings(file))


def tensors_of(model):
    found = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    return {name: whole(tensor).detach() for name, tensor in found.items() if isinstance(tensor, torch.Tensor)}


def ties_of(model):
    first = {}
    return {name: first.setdefault(id(param), name) for name, param in model.named_parameters(remove_duplicate=False)}


def check_family(family):
    cls, original = save_tiny(family)
    expected, again = tensors_of(reference := cls.from_pretrained("source")), tensors_of(cls.from_pretrained("source"))
    # What is in no file may be drawn at random at each load.
    steady = {name: tensor for name, tensor in expected.items() if tensor.equal(again[name])}

    trainer, model, _ = set_up(lambda: cls(cls.config_class.from_pretrained("source")), "meta", pretrained="source")
    assert_same("pretrained", {name: tensor for name, tensor in tensors_of(model).items() if name in steady}, steady)
    assert_same("ties", ties_of(model), ties_of(reference))
    export(trainer, "found")
    assert_same_folder("export after pretrained", "found", "expected")
    export(set_up(lambda: original, "cpu", state_dict_type="sharded")[0], "fresh")
    assert_same_folder("export of a new model", "fresh", "source")


def methods():
    """Each of PEFT's methods with its defaults, and the ways in which LoRA and prompts can start."""
    found = {}
    sizes = {"r": 4, "num_virtual_tokens": 4, "n_frequency": 8, "block_size": 4, "vector_length": 4, "group_size": 4}
    sizes |= {
        "total_step": 10,
        "adapter_len": 2,
        "adapter_layers": 1,
        "token_indices": [1, 2],
        "encoder_hidden_size": 8,
    }
    for kind, cls in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items():
        settings = {key: value for key, value in sizes.items() if key in cls.__dataclass_fields__}
        found[kind.value.lower()] = partial(cls, task_type="CAUSAL_LM", **settings)
    for name, settings in {
        "oft": {"r": 0, "oft_block_size": 4},
        "cpt": {"cpt_token_ids": [1, 2, 3, 4], "cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]},
    }.items():
        found[name] = partial(found[name], **settings)
    lora = {
        start: {"init_lora_weights": start} for start in ("gaussian", "pissa", "pissa_niter_4", "olora", "orthogonal")
    }
    lora |= {
        "dora": {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]},
        "biases": {"bias": "all"},
        "head": {"modules_to_save": ["lm_head"]},
        "tokens": {"trainable_token_indices": [1, 2]},
    }
    found |= {f"lora-{name}": partial(found["lora"], **settings) for name, settings in lora.items()}
    found["prompt_tuning-vocabulary"] = partial(found["prompt_tuning"], prompt_tuning_init="SAMPLE_VOCAB")
    found["prefix_tuning-projected"] = partial(found["prefix_tuning"], prefix_projection=True)
    return found


def check_method(name):
    """Tensors that PEFT starts alike under any seed must be equal, and so must the logits if those are alike."""
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=64, attention_bias=True, tie_word_embeddings=True)
    scramble(base := transformers.LlamaForCausalLM(config))
    base.save_pretrained("source")
    batch = {"input_ids": torch.arange(1, 6)[None]}
    batch |= {"task_ids": torch.tensor([0])} if name.startswith(("multitask", "poly")) else {}
    make_config = methods()[name]
    try:
        pair = [peft.get_peft_model(type(base).from_pretrained("source"), make_config()).eval() for _ in range(2)]
        logits = [model(**batch).logits for model in pair]
    except Exception as error:
        raise NotBuilt(f"{type(error).__name__}: {error}") from error
    reference, (expected, again) = pair[0], map(tensors_of, pair)
    steady = {key: tensor for key, tensor in expected.items() if tensor.equal(again[key])}

    def build():
        return peft.get_peft_model(type(base)(type(config).from_pretrained("source")), make_config())

    devices = ["cpu"]
    with contextlib.suppress(RuntimeError), torch.device("meta"):  # PEFT cannot build every method there.
        build()
        devices.append("meta")
    for device in devices:
        _, model, found = set_up(build, device, batch, pretrained="source")
        assert_same(f"pretrained on {device}", {k: v for k, v in tensors_of(model).items() if k in steady}, steady)
        if torch.allclose(*logits, atol=1e-4):
            assert torch.allclose(found, logits[0], atol=1e-4), f"pretrained on {device}: the logits differ"
    scramble(reference, only_trainable=True)
    reference.save_pretrained("expected")
    export(set_up(lambda: reference, "cpu")[0], "found")
    assert_same_folder("export", "found", "expected")


def _attempt(name, folder):
    os.chdir(folder)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    torch.manual_seed(0)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            check_method(name.removeprefix("peft:")) if name.startswith("peft:") else check_family(name)
        outcome = EQUAL, ""
    except Exception as error:
        kind = {NotBuilt: NOT_BUILT, Refused: REFUSED}.get(type(error), FAILED)
        cause = re.sub("^(NotBuilt|Refused|AssertionError): ", "", f"{type(error).__name__}: {error}")
        outcome = kind, " ".join(cause.split())[:300]
        if kind != NOT_BUILT and os.environ.get("TRACE"):
            traceback.print_exc()
    Path("outcome.json").write_text(json.dumps(outcome))
    os._exit(0)


def attempt(name):
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=_attempt, args=(name, folder), daemon=True)
        process.start()
        deadline, cause = time.monotonic() + SECONDS, "the process died"
        while process.join(0.05) or process.is_alive():
            with contextlib.suppress(psutil.NoSuchProcess):
                if time.monotonic() > deadline or psutil.Process(process.pid).memory_info().rss > BYTES:
                    cause = f"more than {SECONDS} s or {BYTES / 1e9:.0f} GB"
                    process.kill()
        if Path(folder, "outcome.json").exists():
            return json.loads(Path(folder, "outcome.json").read_text())
        return FAILED if Path(folder, "expected", "config.json").exists() or "peft:" in name else NOT_BUILT, cause


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--results", type=Path)
    arguments = parser.parse_args()
    hush()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    # Some default configs name a backbone on the hub.
    os.environ["HF_HUB_OFFLINE"], huggingface_hub.constants.HF_HUB_OFFLINE = "1", True
    torch.set_num_threads(1)
    get_checkpoint_conversion_mapping("legacy")  # Its table is slow to build.
    gc.freeze()

    results = json.loads(arguments.results.read_text()) if arguments.results and arguments.results.exists() else {}
    adapters = [f"peft:{name}" for name in methods()]
    everything = [*adapters, *filter(classes_of, sorted(transformers.CONFIG_MAPPING.keys()))]
    names = [name for given in arguments.names for name in (adapters if given == "peft" else [given])]
    for name in names or [name for name in everything if results.get(name, [FAILED])[0] in (FAILED, REFUSED)]:
        results[name] = attempt(name)
        print(name, *results[name], flush=True)
        if arguments.results:
            arguments.results.write_text(json.dumps(results, indent=1))

    counts = Counter((name.startswith("peft:"), kind) for name, (kind, _) in results.items())
    kinds = (EQUAL, REFUSED, FAILED, NOT_BUILT)
    rows = [
        [title, *(counts[is_peft, kind] for kind in kinds)] for is_peft, title in enumerate(("Families", "Adapters"))
    ]
    table(f"transformers {transformers.__version__}, PEFT {peft.__version__}", ["", *kinds], rows)
    rest = [[name, kind, cause] for name, (kind, cause) in sorted(results.items()) if kind in (REFUSED, FAILED)]
    table("Refused or failed", ["Name", "Outcome", "Cause"], rest)
    raise SystemExit(any(kind == FAILED for _, kind, _ in rest))


if __name__ == "__main__":
    main()
