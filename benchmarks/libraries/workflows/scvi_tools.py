"""scVI. The library chooses its sampler by whether the strategy is a `DDPStrategy` or has "ddp" in its name."""

from lightning.pytorch.strategies import StrategyRegistry
from scvi import settings
from scvi.data import synthetic_iid
from scvi.model import SCVI

from benchmarks.libraries.workflows import TWO_CPUS, Result, rank

DDP = "ddp_find_unused_parameters_true"
HSDP = "lightning_hsdp.HSDPStrategy"


def run(strategy):
    settings.seed = 0
    cells = synthetic_iid(batch_size=40, n_genes=20)
    SCVI.setup_anndata(cells, batch_key="batch")
    model = SCVI(cells, n_hidden=16, n_latent=4, n_layers=2)
    model.train(max_epochs=2, batch_size=8, train_size=0.8, check_val_every_n_epoch=1, **TWO_CPUS, strategy=strategy())

    model.save(f"saved{rank()}")
    loaded = SCVI.load(f"saved{rank()}", cells)
    predictions = [each.get_latent_representation() for each in (model, loaded)]
    return Result(model.module.state_dict(), loaded.module.state_dict(), predictions)


def run_as_advised(strategy):
    if isinstance(chosen := strategy(), str):
        return run(strategy)
    StrategyRegistry.register("hsdp_as_ddp", type(chosen))
    return run(lambda: "hsdp_as_ddp")
