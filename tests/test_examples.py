"""Every config and recipe runs, scaled down."""

import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks import measure
from examples import gpt, instruct, mrpc, muon
from lightning_hsdp import read_checkpoint
from tests.devices import cli_flags
from tests.ranks import ROOT, command, free_port, launch, run, run_fresh

TINY_GPT = ["--model.layers=2", "--model.width=16", "--model.heads=2", "--model.context=8"]
SHORT = ["--trainer.accelerator=cpu", "--trainer.limit_train_batches=4", "--trainer.limit_val_batches=1"]


def config(name):
    return f"--config={ROOT / 'configs' / name}.yaml"


def run_cli(cli, model, data, arguments, ranks=2):
    def body():
        sys.argv = ["train"]
        return dict(cli(model, data, args=arguments, save_config_kwargs={"overwrite": True}).trainer.callback_metrics)

    return run(body, ranks)[0]


def test_every_config_is_covered_here():
    assert {path.stem for path in (ROOT / "configs").iterdir()} == {
        "laptop",
        "one_node",
        "multi_node",
        "mrpc",
        "instruct",
        "muon",
    }


@pytest.mark.slow
def test_laptop_trains_under_lightnings_launcher_and_resumes_on_another_mesh():
    arguments = [config("laptop"), *TINY_GPT, *SHORT, "--trainer.limit_val_batches=4"]
    output = command("-m", "examples.gpt", "fit", *arguments, "--trainer.max_epochs=1")
    assert "HSDP mesh: 2 x 2" in output
    resumed = run_cli(gpt.CLI, gpt.GPT, gpt.Text, ["fit", *arguments, "--trainer.devices=2", "--ckpt_path=last"])
    assert resumed["val_loss"] < float(re.search(r"step 4: validation loss ([\d.]+)", output)[1])
    saved = read_checkpoint("runs/laptop/last.ckpt")
    assert (saved["global_step"], saved["hsdp"]["mesh"]) == (8, [1, 2])


@pytest.mark.essential
@pytest.mark.quick
def test_the_demo_trains_resumes_on_another_mesh_and_samples(accelerator):
    def arguments(stage, ranks, *others):
        short = ["--trainer.limit_train_batches=10", "--trainer.limit_val_batches=1", "--trainer.logger=false"]
        return [stage, config("laptop"), *cli_flags(accelerator, ranks), *short, *others]

    first = run_cli(gpt.CLI, gpt.GPT, gpt.Text, arguments("fit", 4, "--trainer.max_epochs=1"), ranks=4)
    assert read_checkpoint("runs/laptop/last.ckpt")["hsdp"]["mesh"] == [2, 2]
    second = run_cli(gpt.CLI, gpt.GPT, gpt.Text, arguments("fit", 2, "--ckpt_path=last", "--data.batch_size=16"))
    saved = read_checkpoint("runs/laptop/last.ckpt")
    assert (saved["global_step"], saved["hsdp"]["mesh"]) == (20, [1, 2])
    assert second["val_loss"] < first["val_loss"] < math.log(256) - 1

    def sample():
        sys.argv, given = ["train"], arguments("predict", 1, "--ckpt_path=last", "--trainer.strategy.shard_size=1")
        gpt.CLI(gpt.GPT, gpt.Text, args=given, save_config_callback=None)

    job = launch(sample, 1)
    text = job.logs[0].partition("Sample: The ")[2][:300]
    # Three in ten of all bytes are letters or spaces, and three in four of the text's.
    assert job.codes == [0] and len(re.findall("[a-zA-Z ]", text)) > 200, job


def test_one_node():
    run_cli(
        gpt.CLI,
        gpt.GPT,
        gpt.Text,
        ["fit", config("one_node"), *TINY_GPT, *SHORT, "--trainer.devices=2", "--trainer.max_epochs=1"],
    )
    assert read_checkpoint("runs/one_node/last.ckpt")["hsdp"]["mesh"] == [1, 2]


@pytest.mark.slow
def test_muon_and_adamw_learn_the_text_together():
    arguments = ["fit", config("muon"), *SHORT, "--trainer.limit_train_batches=10", "--trainer.max_epochs=1"]
    assert run_cli(gpt.CLI, muon.MuonGPT, gpt.Text, arguments, ranks=4)["val_loss"] < math.log(256) - 1


@pytest.mark.slow
def test_multi_node_through_the_torchrun_script():
    Path("configs").symlink_to(ROOT / "configs")
    script = f'"{ROOT}/examples/torchrun.sh" "$@"'
    both_nodes = ["bash", "-c", f"{script} & {script} && wait $!", "-", *TINY_GPT, *SHORT, "--trainer.max_epochs=1"]
    cluster = {"HOST": "127.0.0.1", "PORT": str(free_port()), "NODES": "2", "GPUS": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    command("-c", f"import os; os.execvp('bash', {both_nodes})", PYTHON=sys.executable, **cluster)
    saved = read_checkpoint("runs/multi_node/last.ckpt")
    assert (saved["global_step"], saved["hsdp"]["mesh"]) == (2, [2, 1])


def tiny(name, cls, **sizes):
    """A small random model with a real tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.save_pretrained("tiny")
    cls.from_config(transformers.AutoConfig.from_pretrained(name, **sizes)).save_pretrained("tiny")
    return tokenizer


def test_mrpc_recipe():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    tiny("google-bert/bert-base-cased", transformers.AutoModelForMaskedLM, **sizes)
    rows = "".join(f'{n % 2}\t1\t2\tHe said "yes .\tHe {["agreed", "left"][n % 2]} .\r\n' for n in range(8))
    for part in ("train", "dev"):
        Path(f"{part}.tsv").write_text(f"\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n{rows}")
    assert mrpc.read_pairs(Path("dev.tsv"))[1] == (1, 'He said "yes .', "He left .")
    arguments = [
        "fit",
        config("mrpc"),
        "--model.name=tiny",
        "--data.folder=.",
        "--trainer.accelerator=cpu",
        "--trainer.devices=2",
    ]
    assert "accuracy" in run_cli(
        mrpc.CLI, mrpc.Paraphrases, mrpc.MRPC, [*arguments, "--trainer.max_epochs=1", "--model.lr=0"]
    )
    saved = read_checkpoint("runs/mrpc/best.ckpt")["state_dict"]["model.bert.embeddings.word_embeddings.weight"]
    assert saved.equal(transformers.AutoModel.from_pretrained("tiny").embeddings.word_embeddings.weight)
    Path("dev.tsv").write_text(rows + "yes\t1\t2\ta\tb\n")
    with pytest.raises(ValueError, match="dev.tsv, line 9"):
        mrpc.read_pairs(Path("dev.tsv"))


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.slow
def test_instruction_recipe_ends_in_a_folder_that_from_pretrained_loads(lora_rank):
    tiny("distilbert/distilgpt2", transformers.AutoModelForCausalLM, n_embd=8, n_layer=2, n_head=1)
    file = ROOT / "examples/instructions.jsonl"
    arguments = ["--model.name=tiny", "--model.lr=0.02", f"--model.lora_rank={lora_rank}", f"--data.file={file}"]
    run_cli(
        instruct.CLI,
        instruct.Instruct,
        instruct.Conversations,
        ["fit", config("instruct"), *arguments, "--trainer.accelerator=cpu", "--trainer.devices=2"],
    )
    batch = next(
        iter(instruct.Conversations(file, "runs/instruct/export" if not lora_rank else "tiny", 8).train_dataloader())
    )
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(**batch).loss
        for name in ("tiny", "runs/instruct/export")
    )
    assert after < before - 0.02


CHAT = "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<|endoftext|>\n{% endfor %}{{ '<assistant>\n' if add_generation_prompt }}"


@pytest.mark.parametrize("template", [None, CHAT], ids=["plain", "chat template"])
def test_only_responses_are_learned(template):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.chat_template = template
    line = (ROOT / "examples/instructions.jsonl").read_bytes().splitlines()[-1]
    _, labels = instruct.encode(tokenizer, instruct.parse_messages(line), 100)
    assert tokenizer.decode(labels[labels != instruct.IGNORED]) == "Six.<|endoftext|>Eight.<|endoftext|>"


@pytest.mark.parametrize(
    "line",
    [
        "{not json",
        "[1]",
        '{"prompt": "a"}',
        '{"prompt": "a", "response": " "}',
        json.dumps({"prompt": "a " * 99, "response": "b"}),
    ],
)
def test_a_bad_data_line_is_reported_with_its_number(line):
    Path("data.jsonl").write_text('\ufeff{"prompt": "a", "response": "b"}\r\n\r\n' + line)
    with pytest.raises(ValueError, match="data.jsonl, line 3: "):
        instruct.Conversations("data.jsonl", "distilbert/distilgpt2", max_length=50)


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (b'"' + b"word " * 4_000_000 + b'"', "at most 4,000,000 bytes"),
        (b"[" * 100_000 + b"]" * 100_000, "nested too deeply"),
        (rb'"so \ud83d"', "half of a character"),
        (b'"so ' + "😀".encode()[:2] + b'"', "byte 33 is not UTF-8"),
    ],
    ids=["20 MB", "deep", "lone surrogate", "cut UTF-8"],
)
def test_a_line_that_no_tokenizer_should_see_is_refused_with_its_number(response, message):
    whole_emoji = rb'{"prompt": "a", "response": "\ud83d\ude00"}'
    Path("data.jsonl").write_bytes(whole_emoji + b'\n{"prompt": "a", "response": ' + response + b"}")
    with pytest.raises(ValueError, match=f"data.jsonl, line 2: .*{message}"):
        instruct.Conversations("data.jsonl", "distilbert/distilgpt2")


def test_the_recipes_train_float32_weights_when_the_source_is_bfloat16():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaConfig(**sizes, vocab_size=8, dtype="bfloat16").save_pretrained("source")
    for model in (mrpc.Paraphrases("source"), instruct.Instruct("source"), instruct.Instruct("source", lora_rank=2)):
        model.configure_model()
        assert {param.dtype for param in model.parameters() if param.requires_grad} == {torch.float32}


@pytest.mark.slow
def test_the_host_time_benchmark_runs_on_its_fake_mesh():
    rows = re.findall(r"\| 32-true \| (\d) \| \d+ \| \d+ \| \d\.\d\d ", command("-m", "benchmarks.host", "--steps=1"))
    assert rows == ["1", "4"]


def test_the_memory_benchmarks_count_the_peak_of_the_fullest_rank():
    def body():
        measure.start("cpu")

        def work():
            for _ in range(3):
                torch.empty(2**20 * (1 + torch.distributed.get_rank()), dtype=torch.uint8)

        return measure.peak_tensor_bytes("cpu", work)

    assert run_fresh(body, world=2) == [2**21] * 2
