"""A Deep-TDA collective variable, which is traced to TorchScript for PLUMED."""

import lightning as L
import torch
from mlcolvar.cvs import DeepTDA
from mlcolvar.data import DictDataset, DictModule

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def run(strategy):
    states = torch.arange(160.0) % 2
    descriptors = torch.randn(160, 4) + states[:, None]
    # Lightning cannot give mlcolvar's loader a distributed sampler.
    own_half = {"data": descriptors.chunk(2)[rank()], "labels": states.chunk(2)[rank()]}
    data = DictModule(DictDataset(own_half), lengths=[0.8, 0.2], batch_size=16)
    model = DeepTDA(n_states=2, n_cvs=1, target_centers=[-1, 1], target_sigmas=[0.2, 0.2], layers=[4, 16, 8, 1])
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=2)
    trainer.fit(model, data)

    model.to_torchscript(f"model{rank()}.ptc", method="trace")
    loaded = [
        torch.jit.load(f"model{rank()}.ptc"),
        DeepTDA.load_from_checkpoint(trainer.checkpoint_callback.best_model_path),
    ]
    predictions = [each(descriptors) for each in (model, *loaded)]
    return Result(model.state_dict(), [each.state_dict() for each in loaded], predictions)
