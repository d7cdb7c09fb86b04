"""DeepAR. The estimator loads its best checkpoint into a predictor, which is serialized."""

from pathlib import Path

import numpy as np
from gluonts.dataset.common import ListDataset
from gluonts.model.predictor import Predictor
from gluonts.torch import DeepAREstimator

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def run(strategy):
    series = [{"start": "2020-01-01", "target": np.sin(np.arange(60)) + np.random.rand(60)} for _ in range(4)]
    dataset = ListDataset(series, freq="D")
    # GluonTS has no distributed sampler.
    own_series = ListDataset(series[rank() :: 2], freq="D")
    estimator = DeepAREstimator(
        freq="D",
        prediction_length=4,
        hidden_size=8,
        batch_size=8,
        num_batches_per_epoch=3,
        trainer_kwargs={**TWO_CPUS, "strategy": strategy(), "max_epochs": 2},
    )
    predictor = estimator.train(own_series, validation_data=dataset)

    folder = Path(f"predictor{rank()}")
    folder.mkdir()
    predictor.serialize(folder)
    loaded = Predictor.deserialize(folder)
    predictions = [forecast.samples for each in (predictor, loaded) for forecast in each.predict(dataset)]
    return Result(predictor.prediction_net.state_dict(), loaded.prediction_net.state_dict(), predictions)
