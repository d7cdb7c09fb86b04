"""A small GPT that learns a text one byte at a time.

python -m examples.gpt fit --config configs/laptop.yaml
python -m examples.gpt predict --config configs/laptop.yaml --ckpt_path last
"""

from pathlib import Path
from pydoc_data.topics import topics

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import lightning_hsdp  # noqa: F401  (for `strategy: hsdp`)


class Block(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(L.LightningModule):
    def __init__(self, layers: int = 3, width: int = 96, heads: int = 4, context: int = 64, lr: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))

    def loss(self, batch):
        tokens = batch[0].long()
        return F.cross_entropy(self(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True, prog_bar=True)

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.print(f"step {self.global_step}: validation loss {self.trainer.callback_metrics['val_loss']:.3f}")

    def predict_step(self, batch, index):
        tokens = batch[0]
        for _ in range(300):
            logits = self(tokens[:, -self.hparams.context :])[:, -1].float()
            tokens = torch.cat([tokens, torch.multinomial((logits / 0.6).softmax(-1), 1)], dim=1)
        print("Sample:", bytes(tokens[0].tolist()).decode(errors="replace"))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr, fused=True)


class Text(L.LightningDataModule):
    """Any file, or by default Python's own reference manual. The last twentieth is for validation."""

    def __init__(self, file: str | None = None, context: int = 64, batch_size: int = 8, prompt: str = "The "):
        super().__init__()
        text = Path(file).expanduser().read_bytes() if file else " ".join(" ".join(topics.values()).split()).encode()
        if len(text) < 20 * (context + 1):
            raise ValueError(f"`file` must have at least {20 * (context + 1)} bytes, but {file} has {len(text)}.")
        self.windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context)
        self.split, self.batch_size, self.prompt = len(self.windows) * 19 // 20, batch_size, prompt

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.windows[: self.split]), self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.windows[self.split :]), 4 * self.batch_size)

    def predict_dataloader(self):
        return DataLoader(TensorDataset(torch.tensor([list(self.prompt.encode())])))


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.context", "data.context")


if __name__ == "__main__":
    CLI(GPT, Text, save_config_kwargs={"overwrite": True})
