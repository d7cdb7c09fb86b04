"""`pretrained` gives the model that `from_pretrained` gives, or says why not."""

import json
import os
import shutil
import warnings
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from lightning_hsdp import load_from_checkpoint
from lightning_hsdp.cli.main import main
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.weights.init.lazy_tensors import LazyTensors
from lightning_hsdp.weights.init.pretrained import Pretrained
from tests.ranks import run, run_fresh
from tests.sharding.test_transformers import Wrapper, build, data, logits, on_meta
from tests.support import assert_close, assert_equal, hsdp, rank, single, weights


@contextmanager
def told():
    """The warnings of the block, once it has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught]


def about(messages, words):
    return [message for message in messages if words in message]


def predict(trainer, model, **arguments):
    return trainer.predict(model, data("llama", 0, 1), **arguments)


def empty(name="llama"):
    return Wrapper(on_meta(lambda: build(name)))


def edit_files(folder, change):
    path = f"{folder}/model.safetensors"
    save_file(change({key: tensor.clone() for key, tensor in load_file(path).items()}), path, {"format": "pt"})


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class T5(Wrapper):
    def __init__(self):
        super().__init__(on_meta(lambda: build("t5")))


def test_weights_that_the_files_hold_apart_are_untied_and_stay_so(device, kind):
    for folder, head in (("apart", lambda t: torch.randn(37, 16)), ("alike", lambda t: t["shared.weight"].clone())):
        build("t5").save_pretrained(folder)
        edit_files(folder, lambda tensors, head=head: tensors | {"lm_head.weight": head(tensors)})
        T.GenerationConfig(eos_token_id=[2, 7]).save_pretrained(folder)

    def body():
        predict(hsdp(device, 2, {"pretrained": "alike"}), model := T5())
        assert model.model.lm_head.weight is model.model.shared.weight
        (trainer := hsdp(device, 2, {"pretrained": "apart", "state_dict_type": kind})).fit(model := T5(), data("t5"))
        trainer.save_checkpoint("kept.ckpt")
        return weights(model)

    trained = run(body, 2)[1]
    plain = Wrapper(lambda: T.T5ForConditionalGeneration.from_pretrained("apart").train())
    single(device).fit(plain, data("t5", 0, 1))
    assert_close(trained, weights(plain))
    reloaded = load_from_checkpoint(T5, "kept.ckpt")
    assert_equal(weights(reloaded), trained)
    assert reloaded.model.generation_config.eos_token_id == [2, 7]
    assert main(["export", "kept.ckpt", "out"]) == 0
    assert_equal(weights(T.T5ForConditionalGeneration.from_pretrained("out")), weights(reloaded.model))


def replacing_projections(make):
    def change(tensors):
        for key in [key for key in tensors if "proj" in key]:
            layer = key.removesuffix("weight")
            tensors |= {layer + name: tensor for name, tensor in make(tensors.pop(key)).items()}
        return tensors

    return change


QUANTIZED = {
    "float8": lambda w: {"weight": w.to(torch.float8_e4m3fn), "weight_scale_inv": torch.ones(1, 1)},
    "int8": lambda w: {"weight": w.to(torch.int8), "SCB": torch.ones(len(w))},
    "gptq": lambda w: {"qweight": torch.ones(2, len(w), dtype=torch.int32), "scales": torch.ones(1, len(w))},
    "nf4": lambda w: {"weight": torch.ones(w.numel() // 2, 1, dtype=torch.uint8), "weight.absmax": torch.ones(4)},
    "packed": lambda w: {"weight_packed": torch.ones(len(w), 2, dtype=torch.uint8), "weight_scale": torch.ones(1)},
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("scheme", QUANTIZED)
def test_quantized_files_are_refused(scheme, declared):
    build("llama").save_pretrained("base")
    edit_files("base", replacing_projections(QUANTIZED[scheme]))
    if declared:
        edit_config("base", quantization_config={"quant_method": scheme})
    with pytest.raises(ValueError, match="'base' is quantized"):
        Pretrained(build("llama"), {"": "base"}, HostGroup())


def test_files_that_cannot_be_the_model_are_refused():
    def refuses(kind, message):
        with pytest.raises(kind, match=message):
            Pretrained(build("llama"), {"": "base"}, HostGroup())
        shutil.rmtree("base")

    build("llama").save_pretrained("base", max_shard_size="5KB")
    os.remove("base/model.safetensors.index.json")
    os.remove(min(Path("base").glob("*.safetensors")))
    refuses(FileNotFoundError, "must hold all . files of the model")
    peft.get_peft_model(build("llama"), peft.LoraConfig(r=2)).save_pretrained("base")
    refuses(ValueError, "holds only an adapter")
    build("llama").save_pretrained("base")
    os.truncate("base/model.safetensors", 5000)
    refuses(ValueError, "model.safetensors, which is not a whole safetensors file")
    build("llama").save_pretrained("base")
    shutil.copy(shutil.move("base/model.safetensors", "base/a.safetensors"), "base/b.safetensors")
    refuses(ValueError, "several files of 'base' have these keys")


def test_every_rank_reads_what_from_pretrained_would():
    """A stale index is passed over, half precision keeps its float32 layers, and generation settings come along."""
    build("llama", 1).save_pretrained("base", max_shard_size="5KB")
    build("llama", 2).save_pretrained("new")
    shutil.copy("new/model.safetensors", "base")
    T.GenerationConfig(eos_token_id=[2, 7], do_sample=True, top_k=5).save_pretrained("base")
    build("t5").save_pretrained("t5")
    for node, layers in enumerate((2, 1)):
        build("llama").save_pretrained(f"node {node}/base")
        edit_files(f"node {node}/base", lambda found, n=layers: {k: v for k, v in found.items() if f".{n}." not in k})

    def with_own_setting():
        model = build("llama")
        model.generation_config.top_k = 9
        return model

    def body():
        found = predict(hsdp("cpu", 2, {"pretrained": "base"}), model := Wrapper(on_meta(with_own_setting)))
        predict(hsdp("cpu", 2, {"pretrained": "t5"}), half := Wrapper(on_meta(lambda: build("t5").half())))
        os.chdir(f"node {rank()}")
        with pytest.raises(ValueError, match="has other tensors on rank 1 than on rank 0"):
            predict(hsdp("cpu", 2, {"pretrained": "base"}), empty())
        os.chdir(".." if rank() == 0 else ".")
        with pytest.raises(FileNotFoundError, match="rank 1 has no 't5'"):
            predict(hsdp("cpu", 2, {"pretrained": "t5"}), empty("t5"))
        return found, model.model.generation_config, weights(half.model)

    found, settings, half = run(body, 2)[1]
    assert_close(found, logits(T.LlamaForCausalLM.from_pretrained("base"), "llama"))
    assert (settings.eos_token_id, settings.top_k) == ([2, 7], 9)
    assert_equal(half, weights(T.T5ForConditionalGeneration.from_pretrained("t5", dtype=torch.float16)))


def test_a_name_means_one_revision_on_all_nodes():
    """Two nodes without the hub, whose caches disagree on what `main` is."""
    commits = ["a" * 40, "b" * 40]
    for node, commit in enumerate(commits):
        repository = Path(f"cache {node}/models--some--llama")
        for seed, each in enumerate(commits):
            build("llama", seed).save_pretrained(repository / "snapshots" / each)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        (repository / "refs/next").write_text(commits[1 - node])

    def body():
        huggingface_hub.constants.HF_HUB_CACHE, huggingface_hub.constants.HF_HUB_OFFLINE = f"cache {rank()}", True
        names = ("some/llama", "some/llama@next", f"some/llama@{commits[1]}")
        found = [predict(hsdp("cpu", 2, {"pretrained": name}), empty()) for name in names]
        shutil.rmtree(f"cache 1/models--some--llama/snapshots/{commits[0]}", ignore_errors=True)
        with pytest.raises(FileNotFoundError, match=f"at revision {commits[0]}"):
            predict(hsdp("cpu", 2, {"pretrained": "some/llama"}), empty())
        return found

    assert_close(run_fresh(body, 2, nodes=2)[1], [logits(build("llama", seed), "llama") for seed in (0, 1, 1)])


ADAPTERS = {
    "dora": lambda: peft.LoraConfig(r=2, use_dora=True, target_modules=["q_proj", "embed_tokens"]),
    "pissa": lambda: peft.LoraConfig(r=2, init_lora_weights="pissa"),
    "olora": lambda: peft.LoraConfig(r=2, init_lora_weights="olora"),
    "tokens": lambda: peft.LoraConfig(r=2, trainable_token_indices=[1, 2], modules_to_save=["lm_head"]),
    "ia3": peft.IA3Config,
    "norms": peft.LNTuningConfig,
    "delora": lambda: peft.DeloraConfig(r=2),
}


def test_adapters_start_from_the_pretrained_weights(device):
    base = build("llama", 1)
    with torch.no_grad():
        base.model.norm.weight.uniform_()
    base.save_pretrained("base")

    def adapted(name):
        return peft.get_peft_model(build("llama"), ADAPTERS[name]())

    def injected():
        model = build("llama")
        model.add_adapter(ADAPTERS["dora"]())
        return model

    def body():
        def start(make):
            found = predict(hsdp(device, 2, {"pretrained": "base"}), model := Wrapper(make))
            return found, weights(model.model)

        with pytest.raises(ValueError, match="`layer_replication` has renumbered"):
            start(lambda: peft.get_peft_model(build("llama"), peft.LoraConfig(layer_replication=[(0, 2), (0, 1)])))
        with told() as messages:
            found = {name: start(on_meta(lambda name=name: adapted(name))) for name in ADAPTERS}
        assert not about(messages, "does not cover")
        return found, [start(make)[0] for make in (lambda: adapted("dora"), on_meta(injected))]

    found, others = run(body, 2)[1]
    expected = logits(base, "llama")
    assert_close(others, [expected] * 2)
    for name, (predicted, state) in found.items():
        assert_close({name: predicted}, {name: expected})
        one, other = (
            weights(peft.get_peft_model(T.LlamaForCausalLM.from_pretrained("base"), ADAPTERS[name]())) for _ in range(2)
        )
        not_random = [key for key in one if one[key].equal(other[key])]
        assert_close({key: state[key] for key in not_random}, {key: one[key] for key in not_random})


def test_a_saved_adapter_on_a_meta_model_is_never_dropped_in_silence():
    build("llama", 1).save_pretrained("base")
    for name, dora in (("lora", False), ("dora", True)):
        config = peft.LoraConfig(r=2, use_dora=dora, init_lora_weights=False)
        peft.get_peft_model(build("llama", 1), config).save_pretrained(name)

    class Adapted(Wrapper):
        def __init__(self, adapt):
            super().__init__(lambda: None)
            self.adapt = adapt

        def configure_model(self):
            self.model = self.adapt(on_meta(lambda: build("llama"))())

    def with_peft(name):
        return lambda model: peft.PeftModel.from_pretrained(model, name, low_cpu_mem_usage=True)

    def body():
        def start(adapt):
            return predict(hsdp("cpu", 2, {"pretrained": "base"}), Adapted(adapt))

        with pytest.raises(ValueError, match="keep no values.*lora"):
            start(lambda model: model.load_adapter("lora") and model)
        with told() as messages:
            start(lambda model: with_peft("lora")(model).merge_and_unload())
        assert rank() or about(messages, "replaces what was copied or merged")
        return {name: start(with_peft(name)) for name in ("lora", "dora")}

    for name, found in run(body, 2)[1].items():
        assert_close(found, logits(peft.PeftModel.from_pretrained(build("llama", 1), name), "llama"))


def test_a_start_that_rewrites_the_base_at_random_is_repeated_on_resume():
    build("llama", 1).save_pretrained("base")

    def adapted():
        return peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, init_lora_weights="pissa_niter_0"))

    class AdapterOnly(Wrapper):
        def __init__(self):
            super().__init__(on_meta(adapted))
            self.strict_loading = False

        def setup(self, stage):
            self.configure_model()
            torch.seed()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "lora" in key}

    def body():
        predict(trainer := hsdp("cpu", 1, {"pretrained": "base"}), first := AdapterOnly())
        trainer.save_checkpoint("adapter.ckpt")
        predict(hsdp("cpu", 1, {"pretrained": "base"}), second := AdapterOnly(), ckpt_path="adapter.ckpt")
        assert_equal(weights(second), weights(first))

    run(body, 1)


def test_weights_on_demand_are_read_again_once_others_took_their_memory():
    reads, source = [], LazyTensors()
    values = torch.arange(3 * 4096.0).view(3, 4096)
    first, second, third = (
        source.tensor(row, lambda n=n: reads.append(n) or values[n]) for n, row in enumerate(values)
    )
    with source.loading():
        torch.zeros_like(first), first[:5]
        assert not source.was_read
        results = [first * 1, second.add_(1), first * 1, third.numpy(), first * 1, second * 1]
    assert reads == [0, 1, 0, 2, 0]
    assert_equal(list(map(torch.as_tensor, results)), [values[n] + (n == 1) for n in (0, 1, 0, 2, 0, 1)])


def test_loaded_weights_are_kept_and_a_random_start_is_replaced():
    for seed, folder in enumerate(("base", "mine"), start=1):
        build("llama", seed).save_pretrained(folder)

    def by_state_dict(make, **arguments):
        model = Wrapper(make)
        model.configure_model()
        model.model.load_state_dict(build("llama", 2).state_dict(), **arguments)
        return model

    def body():
        trainer = hsdp("cpu", 2, {"pretrained": "base"})

        def outcome(model):
            with told() as messages:
                found = predict(trainer, model)
            return found, about(messages, "`pretrained`")

        on_first = Wrapper(lambda: T.LlamaForCausalLM.from_pretrained("mine")) if rank() == 0 else empty()
        loaded = [on_first, by_state_dict(lambda: build("llama")), by_state_dict(empty().build, assign=True)]
        with pytest.raises(ValueError, match="Weights were loaded into tensors on the meta device"):
            predict(hsdp("cpu", 2, {"pretrained": "base"}), by_state_dict(empty().build))
        return list(map(outcome, loaded)), outcome(Wrapper(lambda: build("llama"))), outcome(empty())

    loaded, random, meta = run(body, 2)[0]
    for found, messages in loaded:
        assert_close(found, logits(build("llama", 2), "llama"))
        assert about(messages, "is not applied to weights that have already been loaded")
    assert_close([random[0], meta[0]], [logits(build("llama", 1), "llama")] * 2)
    assert about(random[1], "replaces values") and not meta[1]


def test_a_reshard_keeps_trained_weights_and_the_next_model_is_still_filled():
    for seed, folder in enumerate(("base", "other"), start=1):
        build("llama", seed).save_pretrained(folder)

    def body():
        hsdp("cpu", 2, {"pretrained": "base"}).fit(model := empty(), data("llama"))
        trained, trainer = weights(model), hsdp("cpu", 1, {"pretrained": "base"})
        with told() as same:
            predict(trainer, model)
        with told() as other:
            predict(hsdp("cpu", 1, {"pretrained": "other"}), model)
        assert_equal(weights(model), trained)
        model.model = None
        return predict(trainer, empty()), predict(trainer, model), about(same, "`pretrained`"), other

    fresh, rebuilt, same, other = run(body, 2)[0]
    assert_close([fresh, rebuilt], [logits(build("llama", 1), "llama")] * 2)
    assert not same and about(other, "To start from 'other'")


class Tuned(Wrapper):
    """With an adapter, its checkpoints hold only that."""

    def __init__(self, adapter=None):
        def make():
            return peft.get_peft_model(build("llama"), ADAPTERS[adapter]()) if adapter else build("llama")

        super().__init__(on_meta(make))
        self.strict_loading = adapter is None

    def on_save_checkpoint(self, checkpoint):
        if not self.strict_loading:
            checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "lora_" in key}


def test_load_from_checkpoint_makes_a_meta_model_whole(kind):
    build("llama", 1).save_pretrained("base")

    def body():
        found = {}
        for adapter, source in ((None, "base"), ("pissa", "base"), ("olora", None)):
            trainer = hsdp("cpu", 2, {"pretrained": source, "state_dict_type": kind})
            trainer.fit(model := Tuned(adapter), data("llama"))
            trainer.save_checkpoint(f"{adapter}.ckpt")
            found[adapter] = predict(trainer, model)
        again = predict(hsdp("cpu", 2, {"pretrained": "base"}), load_from_checkpoint(Tuned, "None.ckpt"))
        assert_close(again, found[None])
        return found

    found = run(body, 2)[0]
    for adapter in (None, "pissa"):
        model = load_from_checkpoint(Tuned, f"{adapter}.ckpt", adapter=adapter)
        assert_close(logits(model.model, "llama"), found[adapter])
    with pytest.raises(ValueError, match="has no values for these frozen weights"):
        load_from_checkpoint(Tuned, "olora.ckpt", adapter="olora")
    shutil.rmtree("base")
    with pytest.raises(FileNotFoundError, match="leaves weights to the `pretrained` that it was trained from"):
        load_from_checkpoint(Tuned, "pissa.ckpt", adapter="pissa")
    load_from_checkpoint(Tuned, "None.ckpt")


def test_half_precision_master_weights_are_warned_of():
    def body():
        def warns(make, precision):
            with told() as messages:
                hsdp("cpu", 2, precision=precision, max_steps=1).fit(Wrapper(make), data("llama"))
            return bool(about(messages, "meant to update float32 weights"))

        def half():
            return build("llama").bfloat16()

        def frozen_half():
            return peft.get_peft_model(half(), peft.LoraConfig(r=2))

        cases = (half, "bf16-mixed"), (half, "bf16-true"), (frozen_half, "bf16-mixed")
        return [warns(*case) for case in cases]

    assert run(body, 2)[0] == [True, False, False]
