"""The time of `export`, and of reading `pretrained`, at 1,000 and at 10,000 tensors."""

import contextlib
import gc
import io
import tempfile
import time
from pathlib import Path

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
import transformers

from benchmarks.measure import hush, table, verdict
from lightning_hsdp.checkpoint.layout import SECTION
from lightning_hsdp.cli.main import main as command
from lightning_hsdp.ranks import Ranks
from lightning_hsdp.sharding import huggingface
from lightning_hsdp.sharding.pretrained import Pretrained
from lightning_hsdp.sharding.slots import slots_of

COUNTS, REPEATS = (1_000, 10_000), 3
# Each has nine tensors in a layer. A Mixtral's are renamed and its experts are split, on their way to the files.
MODELS = {"Llama": transformers.LlamaForCausalLM, "Mixtral": transformers.MixtralForCausalLM}


def build(cls, count):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    module = L.LightningModule()
    module.model = cls(cls.config_class(**sizes, vocab_size=8, num_hidden_layers=count // 9, num_local_experts=2))
    return module


def processor_seconds(work, prepare=lambda: None):
    """The least of some tries. Processor time leaves out other processes and the disk.

    As in `timeit`, the garbage collector is off: whether a full collection falls into a short run is chance.
    """
    times = []
    for _ in range(REPEATS):
        prepared = prepare()
        gc.collect()
        gc.disable()
        started = time.process_time()
        work(prepared)
        times.append(time.process_time() - started)
        gc.enable()
    return min(times)


def measure(cls, count, folder):
    module = build(cls, count)
    state = module.state_dict()
    torch.save({"state_dict": state, SECTION: {"models": huggingface.describe(module)}}, folder / "full")

    def export(kind):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as said:
            assert not command(["export", str(folder / kind), str(folder / f"{kind} out")]), said.getvalue()

    def build_empty():
        with torch.device("meta"):
            return build(cls, count)

    def read(empty):
        pretrained = Pretrained(empty, {"": str(folder / "full out")}, Ranks())
        for slot in filter(pretrained.__contains__, slots_of(empty)):
            pretrained.fill(slot, None, torch.device("cpu"))
        assert not any(param.is_meta for param in empty.parameters())

    seconds = {"`export` of a full checkpoint": processor_seconds(lambda _: export("full"))}
    if cls is transformers.LlamaForCausalLM:  # As `FSDPStrategy` lays it out, with nothing to convert.
        dcp.save({"model": state}, checkpoint_id=folder / "sharded")
        torch.save({}, folder / "sharded" / "meta.pt")
        seconds["`export` of a sharded checkpoint"] = processor_seconds(lambda _: export("sharded"))
    return seconds | {"Reading `pretrained`": processor_seconds(read, build_empty)}


def main():
    hush()
    rows = []
    for name, cls in MODELS.items():
        results = []
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(cls, count, Path(folder)))
        few, many = results
        rows += [
            [what, name, f"{few[what]:.2f}", f"{many[what]:.2f}", verdict(many[what] / few[what], at_most=12, digits=1)]
            for what in few
        ]
    table("Seconds of processor time", ["", "Model", *(f"{count:,} tensors" for count in COUNTS), "Ratio"], rows)
