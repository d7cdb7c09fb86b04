"""The time of `export`, and of reading `pretrained`, at 1,000 and at 10,000 tensors."""

import contextlib
import io
import tempfile
from pathlib import Path

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
import transformers

from benchmarks.measure import hush, table
from benchmarks.scale._growth import cpu_seconds, growth
from lightning_hsdp.checkpoint.schema import SECTION, Section
from lightning_hsdp.cli.main import main as command
from lightning_hsdp.mesh.host import HostGroup
from lightning_hsdp.weights import huggingface
from lightning_hsdp.weights.init.pretrained import Pretrained
from lightning_hsdp.weights.slots import slots_of

COUNTS = (1_000, 10_000)
# Each has nine tensors in a layer. A Mixtral's are renamed and its experts are split, on their way to the files.
MODELS = {"Llama": transformers.LlamaForCausalLM, "Mixtral": transformers.MixtralForCausalLM}


def build(cls, count):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    module = L.LightningModule()
    module.model = cls(cls.config_class(**sizes, vocab_size=8, num_hidden_layers=count // 9, num_local_experts=2))
    return module


def prepare(cls, count, folder):
    """Functions that each do one piece of work, and return its seconds."""
    folder.mkdir()
    module = build(cls, count)
    state = module.state_dict()
    torch.save({"state_dict": state, SECTION: Section(models=huggingface.describe(module)).to_dict()}, folder / "full")

    def export(kind):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
            assert not command(["export", str(folder / kind), str(folder / f"{kind} out")]), said.getvalue()

    def read(empty):
        pretrained = Pretrained(empty, {"": str(folder / "full out")}, HostGroup())
        for slot in filter(pretrained.__contains__, slots_of(empty)):
            pretrained.fill(slot, None, torch.device("cpu"))
        assert not any(param.is_meta for param in empty.parameters())

    def time_reading():
        with torch.device("meta"):
            empty = build(cls, count)
        return cpu_seconds(lambda: read(empty))

    works = {"`export` of a full checkpoint": lambda: cpu_seconds(lambda: export("full"))}
    if cls is transformers.LlamaForCausalLM:  # As `FSDPStrategy` lays it out, with nothing to convert.
        dcp.save({"model": state}, checkpoint_id=folder / "sharded")
        torch.save({}, folder / "sharded" / "meta.pt")
        works["`export` of a sharded checkpoint"] = lambda: cpu_seconds(lambda: export("sharded"))
    return works | {"Reading `pretrained`": time_reading}


def main():
    hush()
    rows = []
    for name, cls in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            few, many = (prepare(cls, count, Path(folder) / str(count)) for count in COUNTS)
            rows += [[what, name, *growth(few[what], many[what])] for what in few]
    table("Seconds of processor time", ["", "Model", *(f"{count:,} tensors" for count in COUNTS), "Ratio"], rows)
