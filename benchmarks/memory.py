"""Peak tensor memory per rank: BERT beside DDP, loading pretrained weights, and against `lightning-hsdp plan`.

python -m benchmarks.memory [bert] [loading] [plan]
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout

import huggingface_hub
import lightning as L
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.strategies import DDPStrategy

from benchmarks import measure, network
from benchmarks.link import ZERO2
from examples.gpt import GPT
from examples.mrpc import Paraphrases
from lightning_hsdp import HSDPStrategy
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.cli.main import main as lightning_hsdp_command
from lightning_hsdp.engine.model import ShardedModel

BERT = "google-bert/bert-base-cased"


def fit(model, strategy, batches, **arguments):
    trainer = measure.quiet_trainer(
        "cpu", strategy, max_epochs=1, use_distributed_sampler=False, limit_val_batches=0, **arguments
    )
    trainer.fit(model, torch.utils.data.DataLoader(batches, batch_size=None))


def staying_sharded(*arguments, **options):
    """The whole model that a run ends with lies on the host, which on CPU would count as the device's memory."""
    return HSDPStrategy(*arguments, unshard_after_run=False, **options)


def bert():
    """Two steps, so that the second runs beside Adam's state."""
    batches = [{"input_ids": torch.randint(1000, (8, 96)), "labels": torch.zeros(8, dtype=torch.long)}] * 2

    mapped = os.path.getsize(huggingface_hub.hf_hub_download(BERT, "model.safetensors"))

    def with_ddp():
        model = Paraphrases()
        model.model = transformers.AutoModelForSequenceClassification.from_pretrained(BERT).train()
        for param in model.parameters():  # Mapped from the file, they would not be counted.
            param.data = param.data.clone()
        fit(model, DDPStrategy(), batches, precision="bf16-mixed")

    base = measure.peak_tensor_bytes("cpu", with_ddp, mapped)
    rows = [["DDP", f"{base / 1e6:.0f}", "1.00"]]
    for name, bound, options in [
        ("`shard_size=2`", 0.59, {"shard_size": 2}),
        ("`shard_size=2`, ZERO2", 0.62, {"shard_size": 2, "sharding_strategy": ZERO2}),
        (
            "`shard_size=2`, activation checkpointing",
            None,
            {"shard_size": 2, "activation_checkpointing_policy": "auto"},
        ),
        ("`shard_size=4`", None, {"shard_size": 4}),
    ]:
        peak = measure.peak_tensor_bytes(
            "cpu",
            lambda o=options: fit(
                Paraphrases(), staying_sharded(pretrained=BERT, **o), batches, precision="bf16-mixed"
            ),
            mapped,
        )
        rows.append([name, f"{peak / 1e6:.0f}", measure.verdict(peak / base, bound)])
    measure.table("BERT-base, bf16-mixed, AdamW, 8 x 96 tokens a rank", ["", "Peak MB", "Over DDP"], rows)


class Loaded(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        with torch.device("meta"):
            self.model = transformers.LlamaForCausalLM(config)

    def predict_step(self, batch, index):
        pass


def loading():
    rows = []
    for layers in (4, 42):
        config = transformers.LlamaConfig(
            vocab_size=2000, hidden_size=512, intermediate_size=1536, num_hidden_layers=layers, num_attention_heads=8
        )
        with tempfile.TemporaryDirectory() as own:
            if dist.get_rank() == 0:
                transformers.LlamaForCausalLM(config).save_pretrained(own)
            folder = measure.from_all_ranks(own)[0]
            model, strategy = Loaded(config), staying_sharded(4, pretrained=folder)
            trainer = measure.quiet_trainer("cpu", strategy, limit_predict_batches=0)
            peak = measure.peak_tensor_bytes(
                "cpu", lambda: trainer.predict(model, [0]), os.path.getsize(f"{folder}/model.safetensors")
            )
        share = sum(local(param).nbytes for param in model.parameters())
        unit = max(sum(4 * param.shard.numel() for param in unit.params) for unit in ShardedModel.of(model).units)
        sizes = (4 * sum(param.numel() for param in model.parameters()), share, unit, peak)
        rows.append([*(f"{size / 1e6:.0f}" for size in sizes), measure.verdict((peak - share) / unit, 2)])
    measure.table(
        "Loading a Llama with `pretrained`, shard_size=4",
        ["Model MB", "Share", "Unit", "Peak", "Units over the share"],
        rows,
    )


def planned(*arguments):
    with redirect_stdout(io.StringIO()) as text:
        assert not lightning_hsdp_command(["plan", *arguments, "--json"])
    return {row["shard_size"]: row for row in json.loads(text.getvalue())["options"]}


def plan():
    deep, wide = {"layers": 12, "width": 256, "context": 64}, {"layers": 3, "width": 768, "context": 64}
    rows = []
    for sizes, batch, shards, precision, micro_batches, options, flags in [
        (deep, 8, 2, "32-true", 1, {}, []),
        (deep, 8, 1, "32-true", 1, {}, []),
        (deep, 8, 4, "bf16-mixed", 1, {}, []),
        (deep, 8, 2, "32-true", 1, {"activation_checkpointing_policy": "auto"}, ["--activation-checkpointing"]),
        (wide, 1, 2, "32-true", 2, {}, []),
        (wide, 4, 2, "bf16-mixed", 1, {"sharding_strategy": ZERO2}, ["--zero2"]),
        (wide, 4, 2, "32-true", 1, {"replica_sync": "int8"}, ["--replica-sync=int8"]),
    ]:
        batches, marks = [(torch.randint(256, (batch, 65)),)] * 3 * micro_batches, []
        counter = measure.AfterStep(lambda: marks.append(network.bytes_sent()))
        arguments = {"precision": precision, "accumulate_grad_batches": micro_batches, "callbacks": [counter]}
        # Now and then one rank peaks a unit or two higher, most likely as gloo's threads free a buffer late.
        least, peak, most = sorted(
            measure.peak_tensor_bytes(
                "cpu", lambda: fit(GPT(**sizes), staying_sharded(shards, **options), batches, **arguments)
            )
            for _ in range(3)
        )
        sent = (marks[-1] - marks[-3]) / 2
        cluster = [
            "--nodes=2",
            "--devices=2",
            "--memory=1GB",
            "--backend=gloo",
            f"--precision={precision}",
            f"--accumulate={micro_batches}",
        ]
        row = planned("examples.gpt.GPT", f"--init-args={sizes}", f"--batch-shape={batch},65", *cluster, *flags)[shards]
        errors = (100 * abs(row["memory"]["peak"] / peak - 1), 100 * abs(row["traffic"]["between_nodes"] / sent - 1))
        name = f"GPT {sizes['layers']} x {sizes['width']}, `shard_size={shards}`, {' '.join([precision, *flags])}"
        rows.append(
            [
                name,
                f"{peak / 1e6:.0f} ({least / 1e6:.0f}-{most / 1e6:.0f})",
                f"{row['memory']['peak'] / 1e6:.0f}",
                measure.verdict(errors[0], 10, digits=1),
                measure.verdict(errors[1], 2, digits=1),
            ]
        )
    measure.table("`plan` against a run", ["", "Measured MB", "Planned MB", "Memory error, %", "Link error, %"], rows)


def plan_70b():
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
        transformers.LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256).save_pretrained(folder)
        cluster = ["--nodes=64", "--devices=8", "--memory=80GB", "--link=100Gbit", "--precision=bf16-mixed"]
        start = time.monotonic()
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "lightning_hsdp",
                "plan",
                folder,
                *cluster,
                "--batch-shape=1,4096",
                "--activation-checkpointing",
            ]
        )
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    row = [measure.verdict(time.monotonic() - start, 60, digits=0), measure.verdict(usage.ru_maxrss * 1024 / 1e9, 2)]
    measure.table("`plan` for a 70B Llama on 64 nodes of 8", ["Seconds", "GB"], [row])


def main():
    parts = {"bert": bert, "loading": loading, "plan": plan}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    chosen = parser.parse_args().parts
    if "RANK" not in os.environ:
        if "bert" in chosen:  # The namespaces reach no network, so the files are fetched first.
            transformers.AutoConfig.from_pretrained(BERT)
            huggingface_hub.snapshot_download(BERT, allow_patterns="model*.safetensors")
        if "plan" in chosen:
            plan_70b()
        os.environ["HF_HUB_OFFLINE"] = "1"
        return network.run_on_two_hosts("benchmarks.memory", chosen)
    measure.start("cpu")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
