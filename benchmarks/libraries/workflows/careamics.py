"""Noise2Void. The Trainer's arguments are part of a configuration that goes into each checkpoint."""

import numpy as np
from careamics import CAREamist
from careamics.config.factories import create_advanced_n2v_config

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "hsdp"


def run(strategy):
    images = np.random.rand(8, 32, 32).astype(np.float32)
    config = create_advanced_n2v_config(
        experiment_name="noise",
        data_type="array",
        axes="SYX",
        patch_size=(16, 16),
        batch_size=4,
        num_epochs=2,
        masked_pixel_percentage=2,
        num_workers=0,
        model_params={"num_channels_init": 8},
        optimizer_params={"lr": 1e-3},
        trainer_params={**TWO_CPUS, "strategy": strategy()},
        seed=1,
    )
    careamist = CAREamist(config, work_dir=".")
    careamist.train(train_data=images[:6], val_data=images[6:])

    loaded = CAREamist(checkpoint_path=careamist.get_checkpoints()[-1], work_dir=".")
    predictions = [each.predict([images[6:7], images[7:]])[0] for each in (careamist, loaded)]
    return Result(careamist.model.state_dict(), loaded.model.state_dict(), predictions)
