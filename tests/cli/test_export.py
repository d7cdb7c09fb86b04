"""`export` writes what `save_pretrained` writes, and destroys nothing else."""

import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import lightning as L
import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file

from lightning_hsdp.cli.main import main
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.pretrained import Pretrained
from tests.ranks import run
from tests.sharding.test_transformers import Wrapper, build, data, logits, on_meta
from tests.support import assert_close, assert_equal, hsdp, weights


def contents(folder):
    """Each subfolder's tensors, and each config."""

    def settings(file):
        found = json.loads(file.read_text())
        return {key: sorted(v) if "modules" in key and isinstance(v, list) else v for key, v in found.items()}

    files = Path(folder).rglob("*.safetensors")
    tensors = {(f.parent.relative_to(folder), key): value for f in files for key, value in load_file(f).items()}
    return tensors, {file.relative_to(folder): settings(file) for file in Path(folder).rglob("*config.json")}


def assert_same_folder(found, expected):
    (tensors, configs), (expected_tensors, expected_configs) = contents(found), contents(expected)
    assert_equal(tensors, expected_tensors)
    assert configs == expected_configs


def save(model, path, keep=lambda key: True, fields=None):
    """A checkpoint of a model in one process. With ``fields``, its description has only those."""
    module = L.LightningModule()
    module.model = model
    entry = {key: value for key, value in huggingface.describe(module)["model."].items() if not fields or key in fields}
    state = {key: value for key, value in module.state_dict().items() if keep(key)}
    torch.save({"state_dict": state, "hsdp": {"models": {"model.": entry}}}, path)


def adapted(config, name="llama"):
    return peft.get_peft_model(build(name), config)


def resized():
    model = T.LlamaForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(40, mean_resizing=False)
    return peft.get_peft_model(model, peft.LoraConfig(r=2))


def injected():
    model = build("llama")
    model.add_adapter(peft.LoraConfig(r=2))
    return model


def two_adapters():
    model = adapted(peft.LoraConfig(r=2))
    model.add_adapter("mlp", peft.LoraConfig(r=3, target_modules=["up_proj"]))
    model.set_adapter("mlp")
    return model


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
MODELS = {
    "experts": lambda: build("mixtral"),
    "renamed": lambda: build("vit"),
    "tied": lambda: build("bert"),
    "biases": lambda: adapted(peft.LoraConfig(r=2, bias="all"), "bert"),
    "dora": lambda: adapted(peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"])),
    "vera": lambda: adapted(peft.VeraConfig(r=2)),
    "prompt": lambda: adapted(peft.PromptTuningConfig(**PROMPT)),
    "encoded prompt": lambda: adapted(peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=8)),
    "context prompt": lambda: adapted(
        peft.CPTConfig(task_type="CAUSAL_LM", cpt_token_ids=[1, 2], cpt_tokens_type_mask=[4, 4])
    ),
    "resized": resized,
    "injected": injected,
    "two adapters": two_adapters,
}


def test_an_export_of_a_trained_model_is_what_save_pretrained_writes():
    build("llama").save_pretrained("base")

    def body():
        found = {}
        for (name, make), kind in zip(MODELS.items(), itertools.cycle(("sharded", "full"))):
            trainer = hsdp("cpu", 2, {"state_dict_type": kind}, max_steps=2)
            trainer.fit(model := Wrapper(make), data("vit" if name == "renamed" else "llama"))
            trainer.save_checkpoint(f"{name}.ckpt")
            found[name] = weights(model.model)
        return found

    for name, trained in run(body, 2)[0].items():
        (plain := MODELS[name]()).load_state_dict(trained)
        plain(**next(iter(data("vit" if name == "renamed" else "llama"))))  # A classifier notes its kind of labels.
        plain.save_pretrained(f"{name} expected")
        assert main(["export", f"{name}.ckpt", name, "--max-shard-size=2kB"]) == 0
        assert_same_folder(name, f"{name} expected")


def test_an_export_keeps_the_names_and_generation_settings_of_its_source_and_has_the_true_dtype():
    build("mixtral").bfloat16().save_pretrained("base")
    T.GenerationConfig(eos_token_id=[2, 7], do_sample=True, top_k=5).save_pretrained("base")

    def body():
        model = Wrapper(on_meta(lambda: T.MixtralForCausalLM(T.AutoConfig.from_pretrained("base"))))
        (trainer := hsdp("cpu", 2, {"pretrained": "base"})).predict(model, data("llama"))
        trainer.save_checkpoint("kept.ckpt")

    run(body, 2)
    for name, dtype in (("float32", []), ("float16", ["--dtype=fp16"])):
        T.MixtralForCausalLM.from_pretrained("base", dtype=name).save_pretrained(f"{name} expected")
        assert main(["export", "kept.ckpt", name, *dtype]) == 0
        assert_same_folder(name, f"{name} expected")


@pytest.mark.parametrize("name", ["experts", "tied", "biases", "prompt", "encoded prompt"])
def test_checkpoints_with_only_the_first_releases_description_export(name):
    model = MODELS[name]()
    with torch.no_grad():
        for param in filter(lambda param: param.requires_grad, model.parameters()):
            param.normal_(std=0.1)
    save(model, "old.ckpt", fields=("config.json", "generation_config.json", "tied", "adapter", "adapter_config.json"))
    assert main(["export", "old.ckpt", "out"]) == 0
    if isinstance(model, peft.PeftModel):
        model.save_pretrained("expected")
        assert_equal(contents("out")[0], contents("expected")[0])
    else:
        assert_close(logits(type(model).from_pretrained("out"), "llama"), logits(model, "llama"))


@pytest.mark.parametrize(
    ("make", "keep", "message"),
    [
        (MODELS["biases"], lambda key: "lora_" in key, "all that the adapter 'default' needs, but lacks: base_model"),
        (MODELS["tied"], lambda key: "layer.1" in key, "must hold the whole model, but lacks: bert.embeddings"),
        (
            lambda: adapted(peft.VBLoRAConfig(vector_length=4, save_only_topk_weights=True)),
            lambda key: True,
            "PEFT computes these from the live model",
        ),
    ],
)
def test_what_would_not_load_as_it_was_trained_is_refused(make, keep, message, capsys):
    save(make(), "kept.ckpt", keep)
    assert main(["export", "kept.ckpt", "out"]) == 1
    assert message in capsys.readouterr().err and not os.path.exists("out")


@pytest.mark.parametrize("name", ["dora", "encoded prompt", "injected"])
def test_saving_does_not_change_the_model(name):
    model = MODELS[name]()
    before = model.peft_config["default"].to_dict(), logits(model, "llama")
    save(model, "kept.ckpt")
    assert model.peft_config["default"].to_dict() == before[0]
    assert_equal(logits(model, "llama"), before[1])


@pytest.mark.parametrize("others", [[], ["reference"]])
def test_trained_weights_that_peft_leaves_out_are_named(others, capsys):
    model = adapted(peft.LoraConfig(r=2))
    for name in others:
        model.add_adapter(name, peft.LoraConfig(r=2))
    model.get_base_model().model.norm.requires_grad_(True)
    save(model, "kept.ckpt")
    assert main(["export", "kept.ckpt", "out"]) == 0
    assert "does not save them with an adapter: base_model.model.model.norm.weight." in capsys.readouterr().err


def test_an_only_adapter_is_in_the_folder_itself_whatever_its_name():
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, init_lora_weights=False), "mine")
    save(model, "kept.ckpt")
    assert main(["export", "kept.ckpt", "out"]) == 0
    for folder in ("out", "out/mine"):
        assert_close(logits(peft.PeftModel.from_pretrained(build("llama"), folder), "llama"), logits(model, "llama"))


def test_a_checkpoint_can_name_only_conversions(capsys):
    save(build("mixtral"), "kept.ckpt")
    checkpoint = torch.load("kept.ckpt")
    checkpoint["hsdp"]["models"]["model."]["transforms"][0]["class"] = "ThreadPoolExecutor"
    torch.save(checkpoint, "kept.ckpt")
    assert main(["export", "kept.ckpt", "out"]) == 1
    assert "need the conversion `ThreadPoolExecutor`" in capsys.readouterr().err


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_a_model_and_an_adapter_leave_each_others_files_alone(capsys):
    build("llama").save_pretrained("base", max_shard_size="5KB")
    Path("base/tokenizer.json").write_text("{}")
    before = files_in("base")
    save(adapted(peft.LoraConfig(r=2)), "adapter.ckpt")
    save(build("llama", 1), "model.ckpt")
    umask = os.umask(0o027)
    try:
        assert main(["export", "adapter.ckpt", "base"]) == 0
    finally:
        os.umask(umask)
    assert stat.S_IMODE(os.stat("base/adapter_model.safetensors").st_mode) == 0o640
    both = files_in("base")
    assert before.items() < both.items()

    assert main(["export", "model.ckpt", "base"]) == 0
    assert "also holds an adapter" in capsys.readouterr().err
    assert {name: text for name, text in both.items() if "adapter" in name or "token" in name}.items() < files_in(
        "base"
    ).items()
    assert not list(Path("base").glob("model-*"))

    os.makedirs("odd/model.safetensors/mine")
    assert main(["export", "model.ckpt", "odd"]) == main(["export", "model.ckpt", "adapter.ckpt"]) == 1
    assert os.listdir("odd") == ["model.safetensors"] and os.listdir("odd/model.safetensors") == ["mine"]


def test_an_interrupted_export_never_leaves_a_mix(monkeypatch):
    """A kill leaves the folder as it is between two renames. An error undoes them."""
    models = [build("llama", seed) for seed in (0, 1)]
    for number, model in enumerate(models):
        model.config = T.LlamaConfig.from_dict(model.config.to_dict() | {"number": number})
        save(model, f"{number}.ckpt")
    arguments = ["out", "--max-shard-size=8kB"]
    assert main(["export", "0.ckpt", *arguments]) == 0
    before, replace = files_in("out"), os.replace

    for failing in itertools.count():
        calls = itertools.count()

        def interrupted(source, target, calls=calls, failing=failing):
            if next(calls) == failing:
                shutil.copytree("out", f"killed {failing}")
                raise OSError("No space left on device")
            replace(source, target)

        monkeypatch.setattr(os, "replace", interrupted)
        if main(["export", "1.ckpt", *arguments]) == 0:
            break
        assert files_in("out") == before and len(os.listdir("out")) == len(before)

    assert failing == 2 * len(before)
    for folder in Path().glob("killed *"):
        if not (folder / "model.safetensors.index.json").exists():
            try:
                Pretrained(build("llama"), {"": str(folder)}, HostGroup())
            except FileNotFoundError:
                continue
        found = {key: value for (where, key), value in contents(folder)[0].items() if where == Path()}
        number = int(found["lm_head.weight"].equal(models[1].lm_head.weight))
        assert_equal(found, weights(models[number]))
        config = folder / "config.json"
        assert not config.exists() or json.loads(config.read_text())["number"] == number
