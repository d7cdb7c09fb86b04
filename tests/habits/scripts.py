"""A training script made of habits and options, drawn from a seed, and run under both strategies."""

import random
import tempfile
import warnings
from dataclasses import dataclass, field
from functools import partial

import lightning as L
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from tests.habits.catalog import HABITS
from tests.support import VOCAB, WIDTH, batches, ddp, hsdp, loader, weights, world

STEPS = 4  # In each of two epochs.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.side = nn.Linear(WIDTH, 14), nn.Linear(14, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.shift = nn.Parameter(torch.rand(WIDTH)), nn.Parameter(torch.randn(WIDTH) / 4)
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x, notes):
        for habit in Habitual.now:
            x = habit.inside(self, x, notes)
        x = x + 0.5 * self.down(self.up(x).tanh()) * self.scale.clone()
        return x + 0.01 * (self.side(x) + self.gate + self.shift)


class Habitual(L.LightningModule):
    # The habits that have begun.
    now = ()

    def __init__(self, habits):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.blocks = nn.Embedding(VOCAB, WIDTH), nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCAB)
        self.register_buffer("offset", torch.zeros(WIDTH), persistent=False)
        self.habits, self.seen, self.notes = [HABITS[name](start) for name, start in habits.items()], [], {}
        for habit in self.habits:
            habit.build(self)

    @property
    def batches_done(self):
        return self.trainer.fit_loop.epoch_loop.batch_progress.total.completed

    def see(self, *values):
        self.seen += [float(value.detach() if isinstance(value, torch.Tensor) else value) for value in values]

    def look(self):
        """A forward without habits."""
        now, Habitual.now = Habitual.now, ()
        with torch.no_grad(), self.trainer.precision_plugin.forward_context():
            self.see(self(torch.arange(3, device=self.device)).float().mean())
        Habitual.now = now

    def forward(self, x):
        x, self.notes = self.embed(x) + self.offset, {}
        for block in self.blocks:
            run = partial(block, notes=self.notes)
            for habit in Habitual.now:
                run = partial(habit.call, self, block, inner=run)
            x = run(x)
        return self.head(x)

    def _each(self, hook, *args):
        return [getattr(habit, hook)(self, *args) for habit in Habitual.now]

    def on_train_batch_start(self, *_):
        Habitual.now = [habit for habit in self.habits if self.global_step >= habit.start]
        self._each("batch_start")

    def training_step(self, batch, index):
        self._each("in_step")
        return F.cross_entropy(self(batch[0]), batch[1]) + sum(self._each("more_loss", batch[0]))

    def on_before_optimizer_step(self, optimizer):
        self._each("before_update")

    def on_train_batch_end(self, *_):
        self._each("batch_end")

    def configure_optimizers(self):
        return torch.optim.SGD([param for param in self.parameters() if param.requires_grad], 0.05, momentum=0.5)


class AveragingByHand(L.pytorch.strategies.DDPStrategy):
    """What DDP is meant to give, for graphs that its reducer refuses, such as a weight used in two nested backwards."""

    def configure_ddp(self):
        pass

    def training_step(self, *args):
        if not getattr(self, "in_window", False):
            for buffer in self.model.buffers():
                dist.broadcast(buffer, 0)
        return super().training_step(*args)

    def post_backward(self, loss):
        self.in_window = self.lightning_module.trainer.fit_loop._should_accumulate()
        params = [] if self.in_window else [param for param in self.model.parameters() if param.requires_grad]
        used = torch.tensor([0.0, *(param.grad is not None for param in params)], device=self.root_device)
        dist.all_reduce(used)
        for param in (param for param, count in zip(params, used[1:].tolist(), strict=True) if count):
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad / world()
            dist.all_reduce(param.grad)


@dataclass
class Script:
    habits: dict
    shard_size: int = 2
    options: dict = field(default_factory=dict)
    accumulate: int = 1
    precision: str = "32-true"
    resume: str | None = None

    @classmethod
    def draw(cls, seed):
        chance = random.Random(seed)
        habits = {name: chance.randrange(2 * STEPS - 1) for name in chance.sample(sorted(HABITS), chance.randint(1, 4))}
        # A rank that skips a block would miss its edit, and DDP's own ranks would drift apart.
        if any(name.startswith("EditInForward") for name in habits):
            habits.pop("LayerDrop", None)
        options = {
            "sharding_strategy": chance.choice(["HYBRID_SHARD", "HYBRID_SHARD_ZERO2"]),
            "forward_prefetch": chance.random() < 0.2,
            "accumulate_unsharded": chance.random() < 0.2,
            "replica_sync": "fp32" if chance.random() < 0.2 else None,
            "auto_wrap_policy": None if chance.random() < 0.1 else [Block],
        }
        # Recomputation runs a forward again, which must then do the same.
        if chance.random() < 0.3 and not any(hasattr(HABITS[name], "stateful") for name in habits):
            options["activation_checkpointing_policy"] = [Block]
        precision = chance.choice(["32-true", "32-true", "64-true", "bf16-mixed"])
        resume = chance.choice([None, None, "full", "sharded"])
        return cls(habits, chance.choice([1, 2, 2, 4]), options, chance.choice([1, 1, 2]), precision, resume)

    def _train(self, make_trainer):
        data, folder, seen = loader(batches(STEPS * self.accumulate)), [tempfile.mkdtemp(dir=".")], []
        path = None
        for epochs in (1, 2) if self.resume else (2,):
            model = Habitual(self.habits)
            if self.precision == "64-true":  # Or DDP would resume into float32 weights, and only then convert them.
                model.double()
            trainer = make_trainer(max_epochs=epochs, accumulate_grad_batches=self.accumulate, precision=self.precision)
            trainer.fit(model, data, ckpt_path=path)
            seen += model.seen
            if epochs == 1:
                trainer.save_checkpoint(path := f"{trainer.strategy.broadcast(folder[0])}/first.ckpt")
        Habitual.now = ()
        buffers = dict(model.named_buffers())
        return {
            **{key: value for key, value in weights(model).items() if key not in buffers},
            "seen": torch.tensor(seen, dtype=torch.float64),
        }

    def _reference(self, device, **arguments):
        trainer = ddp(device, **arguments)
        if any(HABITS[name].beyond_ddp for name in self.habits):
            trainer.strategy.__class__ = AveragingByHand
        return trainer

    def difference(self, device):
        """On every rank: the largest one from DDP, as a share of what the precision allows, and where it is."""
        unused = any(HABITS[name].unused for name in self.habits)
        options = {**self.options, "find_unused_parameters": unused, "state_dict_type": self.resume or "full"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ours = self._train(partial(hsdp, device, self.shard_size, options))
            theirs = self._train(partial(self._reference, device))
        assert {key: value.shape for key, value in ours.items()} == {key: value.shape for key, value in theirs.items()}
        allowed = TOLERANCES[self.precision]
        gaps = {key: (ours[key] - value).abs() / (1 + value.abs()) for key, value in theirs.items() if value.numel()}
        return max((gap.max().nan_to_num(torch.inf).item() / allowed, key) for key, gap in gaps.items())


TOLERANCES = {"32-true": 2e-5, "64-true": 2e-7, "bf16-mixed": 2e-5}
