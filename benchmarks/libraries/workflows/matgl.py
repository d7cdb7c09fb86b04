"""MEGNet on a property of crystals, with matgl's own model folder."""

import lightning as L
import matgl
import numpy as np
from matgl.ext.pymatgen import Structure2Graph
from matgl.graph.data import MGLDataLoader, MGLDataset, collate_fn_graph, split_dataset
from matgl.models import MEGNet
from matgl.utils.training import ModelLightningModule
from pymatgen.core import Lattice, Structure

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"
ELEMENTS = ("Cl", "Cs")


def run(strategy):
    crystals = [
        Structure(Lattice.cubic(size), ELEMENTS, [[0, 0, 0], [0.5, 0.5, 0.5]]) for size in np.linspace(3, 4, 32)
    ]
    labels = {"energy": np.random.rand(32).tolist()}
    converter = Structure2Graph(ELEMENTS, cutoff=4.0)
    dataset = MGLDataset(structures=crystals, labels=labels, converter=converter, root=f"graphs{rank()}")
    training, validation, _ = split_dataset(dataset, [0.75, 0.25, 0], shuffle=True)
    loaders = MGLDataLoader(training, validation, collate_fn_graph, batch_size=4, num_workers=0)
    model = MEGNet(nblocks=2, hidden_layer_sizes_input=(16, 8), hidden_layer_sizes_conv=(16, 8), element_types=ELEMENTS)
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=2)
    trainer.fit(ModelLightningModule(model), *loaders)

    model.save(f"saved{rank()}")
    loaded = matgl.load_model(f"saved{rank()}")
    predictions = [np.array([each.predict_structure(crystal) for crystal in crystals]) for each in (model, loaded)]
    return Result(model.state_dict(), loaded.state_dict(), predictions)
