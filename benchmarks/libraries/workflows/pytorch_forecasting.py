"""A Temporal Fusion Transformer, with clipping, the best checkpoint and the model's own `predict`."""

import lightning as L
import numpy as np
import pandas as pd
from lightning.pytorch.callbacks import ModelCheckpoint
from pytorch_forecasting import QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp_find_unused_parameters_true"
HSDP = "lightning_hsdp.HSDPStrategy"


def run(strategy):
    frame = pd.DataFrame({"shop": np.repeat(list("abcd"), 24), "day": np.tile(np.arange(24), 4)})
    frame["sales"] = np.sin(frame["day"]) + np.random.rand(len(frame))
    training = TimeSeriesDataSet(
        frame[frame["day"] < 21],
        time_idx="day",
        target="sales",
        group_ids=["shop"],
        max_encoder_length=8,
        max_prediction_length=3,
        static_categoricals=["shop"],
        time_varying_known_reals=["day"],
        time_varying_unknown_reals=["sales"],
    )
    validation = TimeSeriesDataSet.from_dataset(training, frame, predict=True).to_dataloader(train=False)
    model = TemporalFusionTransformer.from_dataset(training, hidden_size=8, learning_rate=0.01, loss=QuantileLoss())
    best = ModelCheckpoint(monitor="val_loss")
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=2, gradient_clip_val=0.1, callbacks=[best])
    trainer.fit(model, training.to_dataloader(batch_size=8), validation)

    loaded = TemporalFusionTransformer.load_from_checkpoint(best.best_model_path, weights_only=False)
    predictions = [each.predict(validation, trainer_kwargs={"devices": 1}) for each in (model, loaded)]
    return Result(model.state_dict(), loaded.state_dict(), predictions)
