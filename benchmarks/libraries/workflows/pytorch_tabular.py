"""An FT-Transformer. The configuration takes only a name for the strategy, and `fit` loads the best checkpoint."""

import numpy as np
import pandas as pd
import torch.distributed as dist
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
from pytorch_tabular.models import FTTransformerConfig

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp_find_unused_parameters_true"
HSDP = "hsdp_find_unused_parameters_true"


def run(strategy):
    frame = pd.DataFrame(np.random.randn(80, 3), columns=["a", "b", "target"])
    frame["kind"] = np.random.choice(list("xyz"), 80)
    model = TabularModel(
        data_config=DataConfig(target=["target"], continuous_cols=["a", "b"], categorical_cols=["kind"]),
        model_config=FTTransformerConfig(task="regression", input_embed_dim=8, num_heads=2, num_attn_blocks=2),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(**TWO_CPUS, batch_size=8, max_epochs=2, trainer_kwargs={"strategy": strategy()}),
    )
    model.fit(frame[:64], validation=frame[64:])

    # Every rank must save, but only the folder of rank 0 gets the checkpoint.
    model.save_model(f"saved{rank()}")
    dist.barrier()
    loaded = TabularModel.load_model("saved0")
    predictions = [each.predict(frame[64:]).to_numpy() for each in (model, loaded)]
    return Result(model.model.state_dict(), loaded.model.state_dict(), predictions)
