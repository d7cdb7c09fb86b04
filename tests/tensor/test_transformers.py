"""Transformers models with their own plans."""

import importlib
from functools import partial, wraps
from unittest import mock

import peft
import pytest
import torch
import transformers as T

from lightning_hsdp.cli.main import main
from lightning_hsdp.engine.model import ShardedModel
from tests.ranks import run
from tests.sharding.test_transformers import Wrapper, on_meta
from tests.support import assert_close, loader, rank, single, weights
from tests.tensor.support import split

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 37, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 2, "qk_nope_head_dim": 2, "v_head_dim": 4}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 4},
    "gemma3_text": {"head_dim": 4},
    "phi3": {"eos_token_id": 1},
    "mixtral": {"num_local_experts": 4, "experts_implementation": "eager"},
    "deepseek_v3": {**LATENT, "num_key_value_heads": 4},
}


def build(family, **changes):
    torch.manual_seed(0)
    config = T.AutoConfig.for_model(family, **(SMALL | HEADS | FAMILIES[family] | changes))
    return T.AutoModelForCausalLM.from_config(config)


def data(is_alone=False):
    tokens = torch.randint(1, 37, (3, 4, 6), generator=torch.Generator().manual_seed(1))
    return loader([{"input_ids": x, "labels": x} for x in (tokens if is_alone else tokens.chunk(2, 1)[rank() // 2])])


def trained(trainer, make, is_alone=False):
    trainer.fit(module := Wrapper(make), data(is_alone))
    return weights(module)


@pytest.mark.slow
def test_each_family_matches_one_process(device):
    found = run(lambda: {name: trained(split(device, plan="auto"), partial(build, name)) for name in FAMILIES})[0]
    assert_close(found, {name: trained(single(device), partial(build, name), True) for name in FAMILIES})


def with_a_hook():
    model = build("qwen3")
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, args, out: out / out.norm(dim=-1, keepdim=True))
    return model


def with_a_norm_over_features():
    model = build("qwen3")
    model.model.layers[1].mlp.act_fn = torch.nn.Softmax(-1)
    return model


class Probing(Wrapper):
    def training_step(self, batch, index):
        output = self.model(**batch, output_attentions=index > 0)
        features = self.model.model.layers[0].mlp.up_proj(self.model.model.embed_tokens(batch["input_ids"]))
        return (
            output.loss + features.softmax(-1).square().mean() + sum(a.amax(1).mean() for a in output.attentions or ())
        )


def test_slices_are_plain_only_while_all_the_code_around_them_is_the_familys(device):
    cases = {
        "untouched": (Wrapper, partial(build, "qwen3")),
        "hooked": (Wrapper, with_a_hook),
        "changed": (Wrapper, with_a_norm_over_features),
        "probed": (Probing, partial(build, "qwen3", attn_implementation="eager")),
    }

    def body():
        found, has_split_tensors = {}, []
        for name, (cls, make) in cases.items():
            options = {"unshard_after_run": False, "activation_checkpointing_policy": "auto"}
            split(device, 2, options, "auto").fit(module := cls(make), data())
            found[name] = weights(module)
            has_split_tensors.append(ShardedModel.of(module).parallel_layers.axis.has_split_tensors)
        return found, has_split_tensors

    found, has_split_tensors = run(body)[0]
    assert has_split_tensors == [False, True, True, True]
    for name, (cls, make) in cases.items():
        single(device).fit(module := cls(make), data(is_alone=True))
        assert_close(found[name], weights(module))


def centered(function):
    """Over the heads or the features."""

    @wraps(function)
    def patched(*args, **kwargs):
        first, *rest = result if isinstance(result := function(*args, **kwargs), tuple) else (result,)
        first = first - first.mean((1, 2), keepdim=True) / 2
        return (first, *rest) if rest else first

    return patched


def with_a_function():
    mlp = (model := build("llama")).model.layers[1].mlp
    del mlp.act_fn
    mlp.act_fn = centered(torch.tanh)
    return model


class Masking(Wrapper):
    def training_step(self, batch, index):
        slopes = torch.arange(4.0)[:, None, None] * torch.arange(6.0) / 5
        mask = (torch.full((6, 6), -1e9).triu(1) - slopes).expand(len(batch["labels"]), -1, -1, -1)
        return self.model(**batch, attention_mask=mask).loss


def test_patched_functions_and_masks_for_each_head_get_split_activations():
    def results(trainer, is_alone):
        llama = importlib.import_module("transformers.models.llama.modeling_llama")
        registry = importlib.import_module("transformers.modeling_utils").ALL_ATTENTION_FUNCTIONS
        patches = [
            mock.patch.object(llama, "rotate_half", centered(llama.rotate_half)),
            mock.patch.object(torch.nn.Linear, "forward", centered(torch.nn.Linear.forward)),
            mock.patch.object(torch.nn.functional, "silu", centered(torch.nn.functional.silu)),
            mock.patch.dict(registry._global_mapping, sdpa=centered(registry["sdpa"])),
        ]
        for patch in patches:
            with patch:
                yield trained(trainer(), partial(build, "llama"), is_alone)
        yield trained(trainer(), with_a_function, is_alone)
        trainer().fit(module := Masking(partial(build, "llama")), data(is_alone))
        yield weights(module)

    found = run(lambda: list(results(partial(split, "cpu", plan="auto"), False)))[0]
    assert_close(found, list(results(partial(single, "cpu"), True)))


class Seeded(Wrapper):
    def on_train_batch_start(self, batch, index):
        torch.manual_seed(index)


def with_lora_dropout(chance=0.3):
    config = peft.LoraConfig(r=3, target_modules="all-linear", lora_dropout=chance, init_lora_weights=False)
    return peft.get_peft_model(build("llama"), config)


def with_a_dropout_layer():
    model = build("llama")
    model.model.layers[1].mlp.act_fn = torch.nn.Dropout(0.3)
    return model


class DroppingLater(Seeded):
    """One layer for all adapters, in place of the ``nn.Identity``s that the plan has seen."""

    def on_train_batch_end(self, *_):
        dropout = torch.nn.Dropout(0.3)
        for layer in [each for each in self.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]:
            layer.lora_dropout["default"] = dropout


class Scheduled(Seeded):
    def on_train_batch_end(self, *_):
        self.model.model.layers[1].self_attn.attention_dropout = torch.tensor(0.25)


def assert_recomputed_like_one_process(device, modules):
    """Returns, for each module, whether all of it has stayed on plain slices."""

    def body():
        found = []
        for make in modules:
            options = {"unshard_after_run": False, "activation_checkpointing_policy": "auto"}
            split(device, 1, options, "auto").fit(module := make(), data(is_alone=True))
            found.append(
                (weights(module), all(region.is_trusted for region in ShardedModel.of(module).parallel_layers.regions))
            )
        return found

    found, are_plain = zip(*run(body, 2)[1], strict=True)
    for actual, make in zip(found, modules, strict=True):
        single(device).fit(module := make(), data(is_alone=True))
        assert_close(actual, weights(module))
    return list(are_plain)


def test_dropout_draws_one_processs_masks(device):
    modules = [
        partial(Seeded, with_lora_dropout),
        partial(DroppingLater, partial(with_lora_dropout, 0.0)),
        partial(Seeded, with_a_dropout_layer),
        partial(Seeded, partial(build, "llama", attention_dropout=0.3)),
        partial(Scheduled, partial(build, "llama")),
    ]
    assert assert_recomputed_like_one_process(device, modules) == [True, True, False, False, False]


class Prefilling(Seeded):
    def training_step(self, batch, index):
        start, rest = batch["input_ids"].chunk(2, 1)
        with torch.no_grad():
            cache = self.model.eval()(start, use_cache=True).past_key_values
        return self.model.train()(rest, past_key_values=cache, labels=rest.contiguous()).loss


def test_a_cache_from_eval_mode_serves_a_forward_with_dropout(device):
    make = partial(Prefilling, partial(build, "llama", attention_dropout=0.3))

    def result(trainer):
        trainer.fit(module := make(), data(is_alone=True))
        return weights(module)

    assert_close(run(lambda: result(split(device, 1, plan="auto")), 2)[1], result(single(device)))


class LookingAgain(Wrapper):
    def training_step(self, batch, index):
        loss = self.model(**batch).loss
        return loss + self.model(**batch, output_hidden_states=True).hidden_states[1].square().mean()


def test_a_forward_on_plain_slices_is_recomputed_on_them_after_a_hook_has_come(device):
    assert assert_recomputed_like_one_process(device, [partial(LookingAgain, partial(build, "llama"))]) == [False]


class HookingLater(Wrapper):
    def on_train_batch_start(self, batch, index):
        if index == 1:
            self.model.gradient_checkpointing_enable({"use_reentrant": True})
            layer = self.model.model.layers[0].mlp.up_proj
            layer.register_forward_hook(lambda _, args, out: out / out.norm(dim=-1, keepdim=True))


def test_a_reentrant_recomputation_gives_a_new_hook_the_whole_tensor(device):
    def result(trainer):
        trainer.fit(module := HookingLater(partial(build, "llama")), data(is_alone=True))
        return weights(module)

    assert_close(run(lambda: result(split(device, 1, plan="auto")), 2)[1], result(single(device)))


def test_a_hook_that_only_one_rank_has_sees_the_whole_shape(device):
    def make():
        model = build("qwen3")
        if rank() == 1:
            model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, args, out: shapes.append(out.shape[-1]))
        return model

    shapes = []
    found, seen = run(lambda: (trained(split(device, plan="auto"), make), shapes))[1]
    assert seen == [24] * 3
    assert_close(found, trained(single(device), make, True))


class Generating(Wrapper):
    def predict_step(self, batch, index):
        return self.model.generate(batch["input_ids"], max_new_tokens=2 + 2 * (rank() // 2), do_sample=False).cpu()


def test_lora_on_pretrained_weights_trains_generates_and_exports(device):
    build("llama").save_pretrained("base")

    def adapted(base):
        config = peft.LoraConfig(r=3, target_modules="all-linear", modules_to_save=["model.norm"], lora_alpha=6)
        return peft.get_peft_model(base, config)

    def body():
        module = Generating(on_meta(lambda: adapted(build("llama"))))
        options = {"pretrained": "base", "state_dict_type": "sharded", "activation_checkpointing_policy": "auto"}
        trainer = split(device, 2, options, "auto")
        trainer.predict(module, data())
        start = weights(module)
        trainer.fit(module, data())
        trainer.save_checkpoint("lora.ckpt")
        return start, weights(module), trainer.predict(module, data())

    start, found, texts = run(body)[0]
    module = Generating(lambda: adapted(T.AutoModelForCausalLM.from_pretrained("base")).train())
    module.configure_model()
    module.load_state_dict({key: value for key, value in start.items() if "lora_" in key}, strict=False)
    single("cpu").fit(module, data(is_alone=True))
    assert_close(found, weights(module))
    assert_close(texts, single("cpu").predict(module, data()))
    assert main(["export", "lora.ckpt", "adapter"]) == 0
    loaded = peft.PeftModel.from_pretrained(
        T.AutoModelForCausalLM.from_pretrained("base"), "adapter", torch_device="cpu"
    )
    assert_close({f"model.{key}": value for key, value in loaded.state_dict().items()}, found, 0)


def test_what_a_plan_cannot_serve_is_refused_by_name():
    def body():
        dora = peft.LoraConfig(use_dora=True, target_modules=["q_proj"])
        for make, message in (
            (partial(build, "llama", num_key_value_heads=1), r"heads in `model.model.layers.0.self_attn.k_proj` \(1\)"),
            (lambda: peft.get_peft_model(build("llama"), dora), "only plain LoRA can adapt"),
        ):
            with pytest.raises(ValueError, match=message):
                trained(split("cpu", 1, plan="auto"), make)

    run(body, 2)
