"""Small scripts that are run under both strategies, several to a launch."""

import sys
import traceback

import pytest
import torch
from torch import nn

from tests.ranks import run
from tests.support import VOCAB, Block, Net, assert_close, batches, ddp, hsdp, loader, rank, weights

STEPS = 6


class Case(Net):
    """What it passes to `see` is compared, as well as its state, apart from names with "own_" in them."""

    block, options, arguments, atol = Block, {}, {}, 1e-5

    def __init__(self):
        super().__init__()
        self.blocks, self.seen = nn.ModuleList(self.block() for _ in range(3)), []

    def see(self, *values):
        self.seen += [torch.tensor(value.tolist()) for value in values]

    def tokens(self):
        return torch.arange(VOCAB, device=self.device)

    def afterwards(self, trainer):
        pass

    def outcome(self, trainer):
        trainer.fit(self, loader(batches(STEPS)))
        self.afterwards(trainer)
        return {"weights": {k: v for k, v in weights(self).items() if "own_" not in k}, "seen": self.seen}


def _failure(case, device):
    """Returned and not raised, so that one case does not hide the others of its launch."""
    ours, theirs = case(), case()
    try:
        found = ours.outcome(hsdp(device, 2, case.options, **case.arguments))
        assert_close(found, theirs.outcome(ddp(device, **case.arguments)), case.atol)
    except Exception:
        return f"{case.__name__}, on rank {rank()}:\n{traceback.format_exc(-8)}"


def check(module, part, device):
    """Run a slice of the cases that a module defines."""
    classes = [each for each in vars(sys.modules[module]).values() if isinstance(each, type)]
    cases = [each for each in classes if issubclass(each, Case) and each is not Case][part]
    assert cases
    for found in run(lambda: [_failure(case, device) for case in cases], 2, deadline=120):
        if any(found):
            pytest.fail("\n".join(filter(None, found)), pytrace=False)
