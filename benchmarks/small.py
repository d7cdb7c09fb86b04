"""Two costs that only a small model shows: a step with many tiny blocks, and a token of `generate`.

python -m benchmarks.small
"""

import copy
import statistics
import time
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
import transformers
from torch import nn

from benchmarks import measure
from benchmarks.turns import WARM_UP, Run
from lightning_hsdp import HSDPStrategy

TURNS, TOKENS, AT_MOST = 30, 20, 1.1


class Tower(L.LightningModule):
    """39 blocks and 73,000 parameters, as a forecasting model may have."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(42, 42), nn.LayerNorm(42)) for _ in range(39)))

    def training_step(self, batch, index):
        return self.blocks(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def step_times():
    def train(policy, after_step):
        strategy = HSDPStrategy(2, auto_wrap_policy=policy)
        trainer = measure.quiet_trainer("cpu", strategy, max_epochs=1, callbacks=[measure.AfterStep(after_step)])
        trainer.fit(Tower(), iter(torch.randn(WARM_UP + TURNS, 32, 42)))

    runs = [Run("cpu", partial(train, policy)) for policy in (None, "auto")]
    for turn in range(TURNS):
        for run in runs[:: -1 if turn % 2 else 1]:
            run.measure(1)
    for run in runs:
        run.advance()
    return [run.seconds for run in runs]


class Generating(L.LightningModule):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 8, "num_attention_heads": 4}
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
        self.plain = [copy.deepcopy(self.model).eval()]  # In a list, which keeps it from being sharded.

    def predict_step(self, prompt):
        models = self.plain[0], self.model
        seconds = {model: [] for model in models}
        with self.trainer.strategy.unsharded():
            for turn in range(TURNS):
                for model in models[:: -1 if turn % 2 else 1]:
                    dist.barrier()
                    start = time.perf_counter()
                    model.generate(prompt, min_new_tokens=TOKENS, max_new_tokens=TOKENS, pad_token_id=0)
                    seconds[model].append((time.perf_counter() - start) / TOKENS)
        return list(seconds.values())


def token_times():
    trainer = measure.quiet_trainer("cpu", HSDPStrategy(2, auto_wrap_policy="LlamaDecoderLayer"))
    return trainer.predict(Generating(), iter([torch.ones(1, 4, dtype=torch.long)]))[0]


def main():
    measure.run_ranks("benchmarks.small", 2)
    measure.start("cpu")
    cases = {
        'A step with `"auto"`, over one with a single unit': step_times,
        "A token inside `unsharded()`, over the plain model's": token_times,
    }
    rows = []
    for name, case in cases.items():
        theirs, mine = case()
        ratio = statistics.median(a / b for a, b in zip(mine, theirs, strict=True))
        rows.append([name, f"{1000 * statistics.median(mine):.1f}", measure.verdict(ratio, AT_MOST)])
    measure.table(f"Small models, medians of {TURNS} turns", ["", "ms", "Ratio"], rows)


if __name__ == "__main__":
    main()
