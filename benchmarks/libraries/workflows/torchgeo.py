"""Semantic segmentation of four-band images with a U-Net."""

import lightning as L
import torch
from torch.utils.data import DataLoader
from torchgeo.trainers import SemanticSegmentationTask

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def tiles(count):
    samples = [{"image": torch.rand(4, 32, 32), "mask": torch.randint(3, (32, 32))} for _ in range(count)]
    return DataLoader(samples, batch_size=4)


def run(strategy):
    task = SemanticSegmentationTask(model="unet", backbone="resnet18", in_channels=4, num_classes=3)
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=1)
    trainer.fit(task, tiles(24), tiles(8))

    loaded = SemanticSegmentationTask.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    predictions = [trainer.test(task, tiles(8), ckpt_path="best"), trainer.predict(task, tiles(8))]
    return Result(task.state_dict(), loaded.state_dict(), predictions)
