"""A message-passing network for molecules, with scaled targets and chemprop's own model file."""

import lightning as L
import numpy as np
from chemprop import data, models, nn

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def molecules(lengths):
    smiles = ["C" * length + group for length in lengths for group in ("O", "N", "F", "C(=O)O")]
    return data.MoleculeDataset([data.MoleculeDatapoint.from_smi(each, np.random.rand(1)) for each in smiles])


def run(strategy):
    training = molecules(range(1, 9))
    validation = molecules(range(9, 11))
    scaler = training.normalize_targets()
    validation.normalize_targets(scaler)
    unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
    head = nn.RegressionFFN(input_dim=16, hidden_dim=16, n_layers=2, output_transform=unscale)
    model = models.MPNN(nn.BondMessagePassing(d_h=16), nn.MeanAggregation(), head, batch_norm=True, max_lr=0.02)
    held_out = data.build_dataloader(validation, batch_size=4, shuffle=False)
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=3)
    trainer.fit(model, data.build_dataloader(training, batch_size=4), held_out)

    models.save_model(f"model{rank()}.pt", model)
    loaded = [
        models.load_model(f"model{rank()}.pt"),
        models.MPNN.load_from_checkpoint(trainer.checkpoint_callback.best_model_path),
    ]
    predictions = trainer.predict(model, held_out)
    return Result(model.state_dict(), [each.state_dict() for each in loaded], predictions)
