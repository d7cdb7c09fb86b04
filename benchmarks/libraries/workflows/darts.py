"""N-BEATS. A saved model holds the Trainer's arguments, and loads only if the strategy is a name, for DDP too."""

import numpy as np
import torch.distributed as dist
from darts import TimeSeries
from darts.models import NBEATSModel

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp_find_unused_parameters_true"
HSDP = "hsdp_find_unused_parameters_true"


def run(strategy):
    series = TimeSeries.from_values((np.sin(np.arange(80)) + np.random.rand(80)).astype(np.float32))
    model = NBEATSModel(
        input_chunk_length=8,
        output_chunk_length=4,
        num_stacks=2,
        num_layers=2,
        layer_widths=16,
        n_epochs=2,
        batch_size=8,
        random_state=0,
        model_name="nbeats",
        # Ranks would race to make one folder. The checkpoints go to that of rank 0.
        work_dir=f"work{rank()}",
        save_checkpoints=True,
        pl_trainer_kwargs={**TWO_CPUS, "strategy": strategy()},
    )
    model.fit(series[:59], val_series=series[59:])

    model.save(f"model{rank()}.pt")
    dist.barrier()
    loaded = [NBEATSModel.load("model0.pt"), NBEATSModel.load_from_checkpoint("nbeats", work_dir="work0")]
    histories = [series[:70], series]
    predictions = [forecast.values() for each in (model, *loaded) for forecast in each.predict(4, histories)]
    return Result(model.model.state_dict(), [each.model.state_dict() for each in loaded], predictions)
