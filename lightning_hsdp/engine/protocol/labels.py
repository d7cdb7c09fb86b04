"""The labels that say which barrier a rank is at, and what to tell the user when they differ."""

import zlib
from typing import NamedTuple

from lightning_hsdp.support.messages import who_says_what

SAVING = "`save_checkpoint`"
LOADING = "loading a checkpoint"
EPOCH_END = "the end of the epoch"
TRAINED = "the end of training"
ENDING = "the end of the run"
EVALUATING = "the start of evaluation"
EVALUATED = "the end of an evaluation loader"
REDUCING = "a reduction"
GATHERING = "an all-gather"
BROADCASTING = "a broadcast"
BARRIER = "a barrier"
SAVE_ON_ALL = "Each rank holds a part of the model, so call `save_checkpoint` on every rank, not under `is_global_zero`. The same holds for `fabric.save`."
SAME_BATCHES = "Every rank must run the same number of training batches and the same collective calls. Even out the data, or set `limit_train_batches` or `max_steps`."
SAME_EDITS = "Inside an accumulation window, all replicas must begin such edits in the same micro-batch. Or make one in the run's first forward, if only `weight.mul_(1)` under `no_grad`, and replicas wait for each other in every micro-batch."
# When ranks are at different barriers, the advice for the first of these that any is at.
_ADVICE = {
    SAVING: SAVE_ON_ALL,
    LOADING: "Every rank must find the checkpoint, so keep it on storage that all nodes share.",
    **dict.fromkeys(
        (EVALUATING, EVALUATED),
        "Evaluation may be uneven if each loader gives every rank a batch and no step talks to other ranks. Log with `on_step=False`.",
    ),
}


class Label(NamedTuple):
    """Replicas that share no barrier in a step also compare how many training calls and optimizer steps lie behind them."""

    name: str
    advice: str = SAME_BATCHES
    calls: int = 0
    optimizer_steps: int = 0
    # What its replica has done since the last barrier of all ranks.
    way: str = ""

    @property
    def code(self) -> int:
        return zlib.crc32(f"{self.name} {self.calls} {self.optimizer_steps} {self.way}".encode())


def mismatch_error(by_rank: dict[int, Label]) -> RuntimeError:
    labels = list(by_rank.values())
    names = {label.name for label in labels}
    first = min(label.calls for label in labels)

    def text(label: Label) -> str:
        if lead := label.calls - first:
            return f"{label.name}, {lead} training call{'s' * (lead > 1)} later"
        if len({each._replace(optimizer_steps=0) for each in labels}) == 1:
            return f"{label.name}, after {label.optimizer_steps} optimizer steps"
        return f"{label.name} {label.way}".strip() if len(names) == 1 else label.name

    own = next((label.advice for label in labels if label.advice != SAME_BATCHES), SAME_BATCHES)
    advice = next((advice for name, advice in _ADVICE.items() if name in names), own)
    return RuntimeError(
        f"The ranks are at different points ({who_says_what(list(map(text, labels)), by_rank)}). {advice}"
    )
