"""NHITS. Each call makes a new Trainer from the same arguments, so the strategy must be a name, for DDP too."""

import torch.distributed as dist
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS
from neuralforecast.utils import generate_series

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "hsdp"


def run(strategy):
    frame = generate_series(n_series=8, min_length=40, max_length=40)
    model = NHITS(
        h=4,
        input_size=8,
        mlp_units=3 * [[16, 16]],
        max_steps=6,
        val_check_steps=3,
        batch_size=2,
        windows_batch_size=16,
        **TWO_CPUS,
        strategy=strategy(),
    )
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(frame, val_size=4)

    forecaster.save("saved")
    dist.barrier()
    loaded = NeuralForecast.load("saved")
    # Each rank forecasts half of the series, and the other rows are empty.
    predictions = [each.predict()["NHITS"].dropna().to_numpy() for each in (forecaster, loaded)]
    return Result(forecaster.models[0].state_dict(), loaded.models[0].state_dict(), predictions)
