"""SchNet on energies and forces. Its checkpoint callback pickles the best model on rank 0, during the run."""

from typing import TypeVar

import numpy as np
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from ase import Atoms
from torchmetrics import MeanAbsoluteError

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

# schnetpack 2.1 imports this name, which torch has dropped. Its next release needs Python 3.12.
torch.utils.data.dataloader.T_co = TypeVar("T_co", covariant=True)

import schnetpack as spk  # noqa: E402
from schnetpack import transform  # noqa: E402

DDP = "ddp"
HSDP = "lightning_hsdp.pytorch_lightning.HSDPStrategy"
CUTOFF = 5.0


def data_module(molecules):
    path = f"molecules{rank()}.db"
    units = {"energy": "eV", "forces": "eV/Ang"}
    properties = [{"energy": np.random.rand(1), "forces": np.random.randn(3, 3)} for _ in molecules]
    spk.data.ASEAtomsData.create(path, distance_unit="Ang", property_unit_dict=units).add_systems(properties, molecules)
    transforms = [transform.ASENeighborList(CUTOFF), transform.CastTo32()]
    return spk.data.AtomsDataModule(path, batch_size=4, num_train=24, num_val=8, transforms=transforms, num_workers=0)


def potential():
    basis = spk.nn.GaussianRBF(n_rbf=8, cutoff=CUTOFF)
    schnet = spk.representation.SchNet(16, n_interactions=2, radial_basis=basis, cutoff_fn=spk.nn.CosineCutoff(CUTOFF))
    heads = [spk.atomistic.Atomwise(n_in=16, output_key="energy"), spk.atomistic.Forces()]
    return spk.model.NeuralNetworkPotential(schnet, [spk.atomistic.PairwiseDistances()], heads)


def run(strategy):
    molecules = [Atoms("H2O", positions=2 * np.random.rand(3, 3)) for _ in range(36)]
    outputs = [
        spk.task.ModelOutput(name, torch.nn.MSELoss(), metrics={"MAE": MeanAbsoluteError()})
        for name in ("energy", "forces")
    ]
    task = spk.task.AtomisticTask(potential(), outputs, optimizer_cls=torch.optim.AdamW, optimizer_args={"lr": 1e-3})
    best = spk.train.ModelCheckpoint(model_path="best_model", monitor="val_loss")
    trainer = pl.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=2, callbacks=[best])
    trainer.fit(task, datamodule=data_module(molecules))

    dist.barrier()
    loaded = spk.utils.load_model("best_model", weights_only=False)
    convert = spk.interfaces.AtomsConverter(transform.ASENeighborList(CUTOFF))
    predictions = [each(convert(molecules[:4])) for each in (task.model, loaded)]
    return Result(task.model.state_dict(), loaded.state_dict(), predictions)
