"""The smallest complete program: four CPU processes, as two replicas of two shards."""

import lightning as L
import torch
from torch import nn

from lightning_hsdp import HSDPStrategy


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.layers(batch), batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    trainer = L.Trainer(accelerator="cpu", devices=4, strategy=HSDPStrategy(shard_size=2), max_epochs=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(256, 32), batch_size=8))
