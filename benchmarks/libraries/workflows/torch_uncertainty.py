"""A packed ensemble in the classification routine, with its calibration metrics."""

import torch
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty import TUTrainer
from torch_uncertainty.models.classification import packed_lenet
from torch_uncertainty.routines import ClassificationRoutine
from torch_uncertainty.transforms import RepeatTarget

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def images(count):
    return DataLoader(TensorDataset(torch.randn(count, 1, 28, 28), torch.randint(3, (count,))), batch_size=8)


def arguments():
    model = packed_lenet(in_channels=1, num_classes=3, num_estimators=2, alpha=2)
    return {
        "model": model,
        "num_classes": 3,
        "loss": torch.nn.CrossEntropyLoss(),
        "is_ensemble": True,
        "format_batch_fn": RepeatTarget(2),
        "optim_recipe": torch.optim.Adam(model.parameters()),
    }


def run(strategy):
    routine = ClassificationRoutine(**arguments())
    trainer = TUTrainer(**TWO_CPUS, strategy=strategy(), max_epochs=2)
    trainer.fit(routine, images(48), images(16))

    loaded = ClassificationRoutine.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, **arguments())
    batch = torch.randn(4, 1, 28, 28)
    predictions = [trainer.test(routine, images(32)), routine(batch), loaded(batch)]
    return Result(routine.state_dict(), loaded.state_dict(), predictions)
