"""SASRec. RecTools copies the Trainer for each fit, and saves a model by pickling it with a checkpoint inside."""

import os

import numpy as np
import pandas as pd
import torch.distributed as dist
from pytorch_lightning import Trainer
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel, load_model

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp"
HSDP = "lightning_hsdp.pytorch_lightning.HSDPStrategy"

# A saved model names `get_trainer` by its import path, so that cannot be a closure.
_arguments = {}


def get_trainer():
    return Trainer(**TWO_CPUS, strategy=_arguments["strategy"](), max_epochs=2)


def run(strategy):
    _arguments["strategy"] = strategy
    # RecTools loads by resuming from a checkpoint that holds its own classes.
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    interactions = {
        Columns.User: np.repeat(np.arange(32), 6),
        Columns.Item: np.random.randint(20, size=192),
        Columns.Weight: 1.0,
        Columns.Datetime: pd.date_range("2020-01-01", periods=192),
    }
    dataset = Dataset.construct(pd.DataFrame(interactions))
    model = SASRecModel(n_factors=16, n_heads=2, session_max_len=5, batch_size=8, get_trainer_func=get_trainer)
    model.fit(dataset)

    # Every rank must save, but only the file of rank 0 gets the checkpoint.
    model.save(f"model{rank()}.pkl")
    dist.barrier()
    loaded = load_model("model0.pkl")
    tables = [each.recommend(np.arange(4), dataset, k=3, filter_viewed=True) for each in (model, loaded)]
    predictions = [table[Columns.Score].to_numpy() for table in tables]
    return Result(model.torch_model.state_dict(), loaded.torch_model.state_dict(), predictions)
