"""A Bayesian network that is trained by variational inference, and draws its weights in each forward."""

from functools import partial

import lightning as L
import torch
from lightning_uq_box.datamodules import ToyHeteroscedasticDatamodule
from lightning_uq_box.models import MLP
from lightning_uq_box.uq_methods import NLL, BNN_VI_ELBO_Regression

from benchmarks.libraries.workflows import TWO_CPUS, Result

DDP = "ddp"
HSDP = "lightning_hsdp.HSDPStrategy"


def arguments():
    network = MLP(n_inputs=1, n_hidden=[16, 16], n_outputs=2)
    return {"model": network, "criterion": NLL(), "optimizer": partial(torch.optim.Adam, lr=0.01)}


def run(strategy):
    data = ToyHeteroscedasticDatamodule(n_points=100, batch_size=16)
    model = BNN_VI_ELBO_Regression(**arguments(), burnin_epochs=1, num_mc_samples_train=2, num_mc_samples_test=4)
    trainer = L.Trainer(**TWO_CPUS, strategy=strategy(), max_epochs=3)
    trainer.fit(model, data)

    loaded = BNN_VI_ELBO_Regression.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, **arguments())
    predictions = [each.predict_step(data.X_test) for each in (model, loaded)]
    return Result(model.state_dict(), loaded.state_dict(), predictions)
