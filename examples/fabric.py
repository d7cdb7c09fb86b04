"""A Fabric loop that goes on from its last checkpoint: four CPU processes, as two replicas of two shards."""

import os

import lightning as L
import torch
from torch import nn

from lightning_hsdp.fabric import HSDPStrategy

if __name__ == "__main__":
    fabric = L.Fabric(accelerator="cpu", devices=4, strategy=HSDPStrategy(shard_size=2))
    fabric.launch()
    fabric.seed_everything(0)
    with fabric.init_module(empty_init=True):
        model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)))
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters()))
    loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(256, 32), batch_size=8))

    state = {"model": model, "optimizer": optimizer, "epoch": 0}
    if os.path.exists("fabric.ckpt"):
        fabric.load("fabric.ckpt", state)
    for _ in range(2):
        for batch in loader:
            loss = nn.functional.mse_loss(model(batch), batch)
            fabric.backward(loss)
            fabric.clip_gradients(model, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
        state["epoch"] += 1
        fabric.save("fabric.ckpt", state)
        fabric.print(f"Epoch {state['epoch']}: loss {loss.item():.3f}")
