"""Real architectures, pretrained weights, adapters and generation."""

import copy
import warnings

import lightning as L
import peft
import pytest
import torch
import transformers as T
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from lightning_hsdp.cli.main import main
from tests.ranks import run
from tests.support import assert_close, assert_equal, ddp, hsdp, loader, rank, single, weights, world

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 37}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ARCHITECTURES = {
    "llama": (T.LlamaForCausalLM, T.LlamaConfig(**SMALL, num_key_value_heads=1)),
    "gpt2": (
        T.GPT2LMHeadModel,
        T.GPT2Config(**SMALL, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0),
    ),
    "bert": (T.BertForMaskedLM, T.BertConfig(**SMALL, **STILL)),
    "vit": (T.ViTForImageClassification, T.ViTConfig(**SMALL, **STILL, image_size=32, patch_size=16)),
    "t5": (
        T.T5ForConditionalGeneration,
        T.T5Config(
            vocab_size=37,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        ),
    ),
    "mixtral": (
        T.MixtralForCausalLM,
        T.MixtralConfig(**SMALL, num_key_value_heads=1, num_local_experts=8, num_experts_per_tok=1),
    ),
    "resnet": (
        T.ResNetForImageClassification,
        T.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"),
    ),
}


class Wrapper(L.LightningModule):
    def __init__(self, build):
        super().__init__()
        self.build, self.model = build, None

    def configure_model(self):
        if self.model is None:
            with torch.device("cpu"):  # One plain process would build on its GPU, and draw other random numbers there.
                self.model = self.build()

    def training_step(self, batch, index):
        return self.model(**batch).loss

    def predict_step(self, batch, index):
        return self.model(**batch).logits.cpu()

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], 0.05, 0.9)


def build(name, seed=0):
    torch.manual_seed(seed)
    cls, config = ARCHITECTURES[name]
    return cls(copy.deepcopy(config))


def on_meta(make):
    def built():
        with torch.device("meta"):
            return make()

    return built


def data(name, part=None, parts=None):
    part, parts = (rank(), world()) if part is None else (part, parts)
    generator = torch.Generator().manual_seed(0)
    tokens, pixels = (
        torch.randint(1, 37, (3, 8, 5), generator=generator),
        torch.randn(3, 8, 3, 32, 32, generator=generator),
    )
    if name in ("vit", "resnet"):
        whole = [{"pixel_values": x, "labels": y[:, 0] % 2} for x, y in zip(pixels, tokens, strict=True)]
    else:
        whole = [{"input_ids": x, "labels": x} for x in tokens]
    return loader([{key: value.chunk(parts)[part] for key, value in batch.items()} for batch in whole])


def train(trainer, make, batches, **arguments):
    trainer.fit(model := Wrapper(make), batches, **arguments)
    return weights(model)


@pytest.mark.slow
def test_architectures_match_one_process_with_no_policy(device):
    def with_own_checkpointing(reentrant):
        model = build("llama")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def body():
        found = {name: train(hsdp(device), lambda name=name: build(name, rank()), data(name)) for name in ARCHITECTURES}
        variants = [train(hsdp(device), lambda r=r: with_own_checkpointing(r), data("llama")) for r in (False, True)]
        variants.append(
            train(hsdp(device, 2, {"activation_checkpointing_policy": "auto"}), lambda: build("llama"), data("llama"))
        )
        return found, variants, train(ddp(device), lambda: build("resnet"), data("resnet"))

    found, variants, resnet = run(body)[0]
    expected = {name: train(single(device), lambda name=name: build(name), data(name, 0, 1)) for name in ARCHITECTURES}
    assert_close(found, {**expected, "resnet": resnet})
    assert_close(variants, [expected["llama"]] * 3)


def logits(model, name):
    return [model.eval()(**batch).logits for batch in data(name, 0, 1)]


@pytest.mark.slow
def test_every_architecture_loads_by_slices_trains_and_exports(device):
    for name in ARCHITECTURES:
        build(name).save_pretrained(name, max_shard_size="10KB")

    def body():
        found = {}
        for name in ARCHITECTURES:
            trainer = hsdp(device, 2, {"pretrained": name, "state_dict_type": "sharded"})
            model = Wrapper(on_meta(lambda name=name: build(name)))
            before = trainer.predict(model, data(name, 0, 1))
            trainer.fit(model, data(name))
            trainer.save_checkpoint(f"{name}.ckpt")
            found[name] = before, trainer.predict(model, data(name, 0, 1))
        return found

    for name, (before, after) in run(body, 2)[1].items():
        cls = ARCHITECTURES[name][0]
        assert_close({name: before}, {name: logits(cls.from_pretrained(name), name)})
        assert main(["export", f"{name}.ckpt", f"{name} out", "--max-shard-size=10kB"]) == 0
        exported, report = cls.from_pretrained(f"{name} out", output_loading_info=True)
        assert not any(report.values()), name
        assert_close({name: after}, {name: logits(exported, name)})


def test_a_meta_model_gets_its_own_init_scheme(device):
    def body():
        found = {}
        for name in ("gpt2", "llama", "t5", "vit", "bert"):
            hsdp(device).predict(model := Wrapper(on_meta(lambda name=name: build(name))), data(name))
            found[name] = weights(model.model), {key: buffer.cpu() for key, buffer in model.model.named_buffers()}
        return found

    for name, (found, buffers) in run(body, 2)[0].items():
        plain = build(name)
        assert_close(buffers, dict(plain.named_buffers()))
        for key, expected in plain.state_dict().items():
            if expected.unique().numel() == 1:
                assert_equal({key: found[key]}, {key: expected})
            elif expected.numel() >= 256:
                assert 0.75 < found[key].std() / expected.std() < 1.33, key


@pytest.mark.slow
def test_a_hub_model_gives_the_logits_of_from_pretrained():
    name = "distilbert/distilgpt2"
    expected = logits(T.AutoModelForCausalLM.from_pretrained(name), name)

    def body():
        model = Wrapper(on_meta(lambda: T.AutoModelForCausalLM.from_config(T.AutoConfig.from_pretrained(name))))
        return hsdp("cpu", 2, {"pretrained": name}).predict(model, data(name, 0, 1))

    assert_close(run(body, 2, deadline=300)[0], expected, atol=1e-4)  # Its logits are near -100.


def test_differences_from_the_files_are_listed_and_a_new_head_is_initialized():
    build("bert").save_pretrained("bert")

    def body():
        def load(source, **changes):
            model = Wrapper(on_meta(lambda: T.BertForSequenceClassification(T.BertConfig(**{**SMALL, **changes}))))
            hsdp("cpu", 2, {"pretrained": source}).predict(
                model, loader([{"input_ids": torch.ones(1, 2, dtype=torch.long)}])
            )
            return weights(model.model)

        with pytest.raises(
            ValueError, match=r"Misshapen: bert.embeddings.word_embeddings.weight \(\(37, 16\) in the files, \(40, 16\)"
        ):
            load("bert", vocab_size=40)
        with pytest.raises(FileNotFoundError, match="`pretrained` must be a folder"):
            load("./no/such/folder")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return load({"model": "bert"}), "".join(str(warning.message) for warning in caught)

    found, told = run(body, 2)[0]
    assert "classifier.weight, classifier.bias\n  Extra: cls.predictions.bias" in told
    assert 0.01 < found["classifier.weight"].std() < 0.03 and not found["classifier.bias"].any()
    assert_equal(
        found["bert.encoder.layer.1.output.dense.weight"], build("bert").bert.encoder.layer[1].output.dense.weight
    )


class Lora(Wrapper):
    def __init__(self):
        super().__init__(
            on_meta(lambda: peft.get_peft_model(build("llama").bfloat16(), peft.LoraConfig(r=3, task_type="CAUSAL_LM")))
        )
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {key: value for key, value in checkpoint["state_dict"].items() if "lora_" in key}


def test_lora_on_a_frozen_bf16_base_resumes_and_exports_to_peft(device, kind):
    build("llama").bfloat16().save_pretrained("base")

    def body():
        def train(epochs, path):
            callbacks = [ModelCheckpoint("run", "{epoch}", save_top_k=-1, enable_version_counter=False)]
            trainer = hsdp(
                device, 2, {"pretrained": "base", "state_dict_type": kind}, max_epochs=epochs, callbacks=callbacks
            )
            trainer.fit(model := Lora(), data("llama"), ckpt_path=path)
            return weights(model), trainer.predict(model, data("llama", 0, 1))

        untrained = hsdp(device, 2, {"pretrained": "base"}).predict(Lora(), data("llama", 0, 1))
        unbroken = train(2, None)
        assert_equal(train(2, "run/epoch=0.ckpt"), unbroken)
        return untrained, *unbroken

    untrained, trained, predicted = run(body, 2)[0]
    assert all(value.dtype == (torch.float32 if "lora_" in key else torch.bfloat16) for key, value in trained.items())
    assert all("lora_" in key for key in read_checkpoint("run/epoch=1.ckpt")["state_dict"])
    base = T.LlamaForCausalLM.from_pretrained("base")
    assert_close(untrained, logits(base, "llama"), atol=2**-8)
    assert main(["export", "run/epoch=1.ckpt", "adapter"]) == 0
    adapted = peft.PeftModel.from_pretrained(base, "adapter", torch_device="cpu")
    assert_equal({f"model.{key}": value for key, value in adapted.state_dict().items()}, trained)
    assert_close(predicted, logits(adapted, "llama"), atol=2**-8)
    assert not predicted[0].equal(untrained[0])


class Generating(Wrapper):
    def sample(self, length):
        prompt = torch.tensor([[1, 2]], device=self.device)
        self.samples.append(
            self.model.generate(prompt, min_new_tokens=length, max_new_tokens=length, do_sample=False).cpu()
        )

    def training_step(self, batch, index):
        self.sample(self.length)
        return super().training_step(batch, index)

    def validation_step(self, batch, index):
        self.sample(self.length)
        self.log("length", float(self.length), sync_dist=True, on_step=True, batch_size=1)

    def on_train_epoch_end(self):
        self.sample(self.length)


@pytest.mark.parametrize("sharding", ["HYBRID_SHARD", "HYBRID_SHARD_ZERO2"])
def test_ranks_generate_different_lengths_anywhere(device, sharding):
    def story(trainer, length, batches):
        model = Generating(lambda: build("llama"))
        model.samples, model.length = [], length
        trainer.fit(model, batches, batches)
        return model

    def body():
        model = story(trainer := hsdp(device, 2, {"sharding_strategy": sharding}), 1 + 2 * rank(), data("llama"))
        with trainer.strategy.unsharded():
            model.sample(model.length)
        return model.samples

    for length, samples in zip((1, 3), run(body, 2), strict=True):
        plain = story(single(device), length, data("llama", 0, 1))
        plain.sample(length)
        assert_equal(samples, plain.samples)


def test_one_rank_generates_alone_in_a_hook():
    class Alone(Generating):
        def on_train_batch_end(self, *_):
            if rank() == 0:
                self.sample(2)

    def story(trainer, batches):
        model = Alone(lambda: build("llama"))
        model.samples, model.length = [], 1
        trainer.fit(model, batches)
        return model.samples

    assert_equal(run(lambda: story(hsdp("cpu"), data("llama")), 2)[0], story(single("cpu"), data("llama", 0, 1)))


def test_ranks_generate_different_lengths_after_a_run_that_leaves_the_model_sharded():
    def story(trainer, length, batches):
        model = Generating(lambda: build("llama"))
        model.samples, model.length = [], length
        trainer.fit(model, batches)
        model.sample(length)
        return model.samples

    found = run(lambda: story(hsdp("cpu", 2, {"unshard_after_run": False}), 1 + 2 * rank(), data("llama")), 2)
    assert_equal(found[1], story(single("cpu"), 3, data("llama", 0, 1)))
