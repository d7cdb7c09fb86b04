"""A small transformer with a plan, and runs of it on meshes with a tensor axis."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from tests.support import VOCAB, hsdp, loader, rank, single, weights, world

WIDTH, HEAD, LENGTH, ROWS = 8, 2, 5, 12
PLAN = {
    "embed": "embedding_rowwise",
    "blocks.*.query": "colwise",
    "blocks.*.key": "colwise",
    "blocks.*.value": "colwise",
    "blocks.*.head_norm": "replicated_with_grad_allreduce",
    "blocks.*.out": "rowwise",
    "blocks.*.up": "colwise",
    "blocks.*.down": "rowwise",
    "head": "colwise_gather_output",
}


class Block(nn.Module):
    def __init__(self, dropout=0.0, hidden=13):
        super().__init__()
        self.head_dim, self.norm, self.head_norm = HEAD, nn.LayerNorm(WIDTH), nn.RMSNorm(HEAD, eps=0.1)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down, self.drop = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH), nn.Dropout(dropout)

    def heads(self, x):
        return x.unflatten(-1, (-1, HEAD)).transpose(1, 2)

    def forward(self, x):
        query, key, value = (self.heads(layer(self.norm(x))) for layer in (self.query, self.key, self.value))
        mixed = (self.head_norm(query) @ key.mT).softmax(-1) @ value
        x = x + self.drop(self.out(mixed.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(torch.tanh(self.up(x))))


class AnyTransformer:
    def __init__(self, seed=0, tied=False, dropout=0.0, optimizer=None, block=Block):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=7)
        self.blocks = nn.ModuleList(block(dropout) for _ in range(2))
        self.head, self.temperature = nn.Linear(WIDTH, VOCAB), nn.Parameter(torch.tensor(0.8))
        if tied:
            self.head.weight = self.embed.weight
        self.optimizer = optimizer or (lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, weight_decay=0.01))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) * self.temperature

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        return self.optimizer(self.parameters())


class Transformer(AnyTransformer, L.LightningModule):
    pass


def tokens(count=4):
    return torch.randint(VOCAB, (count, 2, ROWS, LENGTH), generator=torch.Generator().manual_seed(1))


def batches(count=4, tensor_size=2, is_alone=False):
    """The tensor group's rows of the same global batches."""
    part, parts = (0, 1) if is_alone else (rank() // tensor_size, world() // tensor_size)
    return [(x.chunk(parts)[part], y.chunk(parts)[part]) for x, y in tokens(count)]


def split(device, shard_size=2, options=None, plan=PLAN, tensor_size=2, **arguments):
    options = {"tensor_parallel_size": tensor_size, "tensor_parallel_plan": plan, "timeout": 60, **(options or {})}
    return hsdp(device, shard_size, options, **arguments)


def fit(trainer, model, count=4, **arguments):
    trainer.fit(model, loader(batches(count, trainer.strategy.settings.mesh.tensor_size)), **arguments)
    return weights(model)


def alone(device, model, count=4, **arguments):
    single(device, **arguments).fit(model, loader(batches(count, is_alone=True)))
    return weights(model)
