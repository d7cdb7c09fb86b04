"""FastFlow on a frozen backbone, through anomalib's `Engine`, with thresholds from validation and a torch export."""

from pathlib import Path

import numpy as np
import torch
from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import Fastflow
from PIL import Image

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def write_images(folder, count, brightness):
    folder.mkdir(parents=True)
    for index in range(count):
        Image.fromarray(np.random.randint(brightness, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"{index}.png")


def run(strategy):
    root = Path(f"images{rank()}").resolve()
    write_images(root / "good", 20, brightness=128)
    write_images(root / "bad", 4, brightness=256)
    write_images(root / "masks", 4, brightness=2)
    data = Folder("parts", "good", root, "bad", mask_dir="masks", train_batch_size=4, num_workers=0, seed=1)
    resize = Fastflow.configure_pre_processor((32, 32))
    model = Fastflow(pre_trained=False, flow_steps=2, hidden_ratio=0.1, pre_processor=resize, visualizer=False)
    engine = Engine(**TWO_CPUS, strategy=strategy(), max_epochs=2)
    engine.fit(model, datamodule=data)

    exported = engine.export(model, "torch", export_root=f"exported{rank()}")
    loaded = [
        torch.load(exported, weights_only=False)["model"],
        Fastflow.load_from_checkpoint(engine.best_model_path, pre_processor=resize, weights_only=False),
    ]
    predictions = [batch.anomaly_map for batch in engine.predict(model, datamodule=data)]
    return Result(model.state_dict(), [each.state_dict() for each in loaded], predictions)
