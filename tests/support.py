"""A small model, its data, and one plain process to compare with."""

import logging
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning_utilities.core import rank_zero
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_hsdp import HSDPStrategy
from lightning_hsdp._torch.autograd import next_number, skip_number
from lightning_hsdp.mesh.placement import whole
from tests.devices import accelerator_class, backend

# Neither size is a multiple of 2 or 4, so shards are uneven.
VOCAB, WIDTH, BATCH = 11, 7, 12
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
STAY_SHARDED = {"unshard_after_run": False}


def rank():
    return int(os.environ.get("RANK", 0))


def world():
    return int(os.environ.get("TEST_WORLD", 1))


class Block(nn.Module):
    def __init__(self, width=WIDTH, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.drop(self.down(torch.tanh(self.up(self.norm(x)))))


class AnyNet:
    """`Net` without its base class, which differs between the Lightning packages."""

    def __init__(
        self, seed=0, tied=False, scalar=False, unused=False, dropout=0.0, width=WIDTH, optimizer="sgd", **settings
    ):
        super().__init__()
        if seed is not None:
            torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCAB, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(3))
        self.head = nn.Linear(width, VOCAB)
        if tied:
            self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.tensor(0.8)) if scalar else 1.0
        self.spare = nn.Linear(width, 3) if unused else None
        self.optimizer_name, self.settings = optimizer, settings

    def features(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, x):
        return self.head(self.features(x)) * self.temperature

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(batch), sync_dist=True, batch_size=len(batch[0]))

    test_step = validation_step

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        if self.optimizer_name == "sgd":
            return torch.optim.SGD(
                self.parameters(), **{"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, **self.settings}
            )
        matrices, rest = ([p for p in self.parameters() if (p.ndim > 1) == big] for big in (True, False))
        optimizer = torch.optim.AdamW(
            [{"params": matrices}, {"params": rest, "weight_decay": 0}], 0.01, **self.settings
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Net(AnyNet, L.LightningModule):
    pass


def batches(count=4, part=None, parts=None):
    """This rank's rows of the same global batches, whatever the number of ranks."""
    part, parts = (rank(), world()) if part is None else (part, parts)
    tokens = torch.randint(VOCAB, (count, 2, BATCH), generator=torch.Generator().manual_seed(1))
    return [(x.chunk(parts)[part], y.chunk(parts)[part]) for x, y in tokens]


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)


def stateful_loader(*args, **kwargs):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **kwargs)


def placement(device):
    """Arguments for a strategy. Ranks that play different nodes still get different devices."""
    per_node, accelerator = world() // int(os.environ.get("TEST_NODES", 1)), accelerator_class(device)()
    devices = accelerator.get_parallel_devices(world())[rank() - rank() % per_node :][:per_node]
    if device == "sim":  # Lightning infers its own accelerators from the devices.
        return {"parallel_devices": devices, "accelerator": accelerator}
    return {"parallel_devices": devices, "process_group_backend": backend(device, world())}


def trainer_for(strategy, **arguments):
    defaults = {
        **QUIET,
        "max_epochs": 1,
        "enable_checkpointing": "callbacks" in arguments,
        "use_distributed_sampler": False,
    }
    return L.Trainer(strategy=strategy, num_nodes=int(os.environ.get("TEST_NODES", 1)), **{**defaults, **arguments})


def hsdp(device, shard_size=None, options=None, **arguments):
    shard_size = shard_size or min(2, world())
    return trainer_for(HSDPStrategy(shard_size, **placement(device), **(options or {})), **arguments)


def staying_sharded(device, shard_size=None, options=None, **arguments):
    """Like `hsdp`, for a test that looks at the shards after a run, or saves them then."""
    return hsdp(device, shard_size, STAY_SHARDED | (options or {}), **arguments)


def ddp(device, **arguments):
    strategy = DDPStrategy(find_unused_parameters=True, **placement(device))
    if device == "sim":  # Given device ids, Lightning makes a CUDA stream.
        strategy.determine_ddp_device_ids = lambda: None
    if device == "cuda":  # Lightning broadcasts the weights on a side stream, for which nothing waits.
        wrap = strategy.configure_ddp
        strategy.configure_ddp = lambda: (wrap(), torch.cuda.synchronize())
    if "mixed" in arguments.get("precision", ""):  # Lightning takes the simulator for CUDA, and 16 for bf16 on a CPU.
        arguments["plugins"] = [MixedPrecision(arguments.pop("precision"), device)]
    return trainer_for(strategy, **arguments)


def single(device, **arguments):
    accelerator = accelerator_class(device)()
    strategy = SingleDeviceStrategy(accelerator.get_parallel_devices(1)[0], accelerator)
    return L.Trainer(strategy=strategy, **{**QUIET, "max_epochs": 1, "enable_checkpointing": False, **arguments})


def weights(model):
    return {name: whole(tensor).detach().cpu().clone() for name, tensor in model.state_dict().items()}


def moments(trainer):
    state = trainer.optimizers[0].state_dict()["state"]
    return {f"{i}.{key}": whole(value).cpu().clone() for i in sorted(state) for key, value in state[i].items()}


def fit(trainer, model, count=4, **arguments):
    trainer.fit(model, loader(batches(count)), **arguments)
    return weights(model)


def alone(device, model, count=4, ckpt_path=None, **arguments):
    """What one plain process makes of the global batches."""
    single(device, **arguments).fit(model, loader(batches(count, 0, 1)), ckpt_path=ckpt_path)
    return weights(model)


def assert_close(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0)


@contextmanager
def logged():
    """Lightning's info lines. Its packages share one function for them, which logs under the one imported last."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    rank_zero.log.addHandler(handler)
    try:
        yield lines
    finally:
        rank_zero.log.removeHandler(handler)


def count_up_to(number):
    """Bring this thread's count of autograd's nodes there, as earlier work would."""
    while next_number() < number:
        skip_number()


def beside(function, *args, first_number=0):
    """Call it on a new thread, whose first node in autograd gets that number."""
    with ThreadPoolExecutor(1, initializer=count_up_to, initargs=[first_number]) as pool:
        return pool.submit(function, *args).result()


class Traffic(TorchDispatchMode):
    """Watches the real collectives go by, as (kind, ranks of the group, bytes, dtype)."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kind = next(
            (k for k in ("allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast") if k in str(func)), None
        )
        if func.namespace == "c10d" and kind:
            group = next(dist.ProcessGroup.unbox(a) for a in args if isinstance(a, torch.ScriptObject))
            tensor = next(t for t in torch.utils._pytree.tree_leaves(args) if isinstance(t, torch.Tensor))
            self.log.append((kind, tuple(dist.get_process_group_ranks(group)), tensor.nbytes, tensor.dtype))
        return func(*args, **(kwargs or {}))

    def counts(self):
        """Collectives on model data, which leaves out the norm's single number."""
        return Counter(kind for kind, _, size, _ in self.log if size > 8)


@contextmanager
def traffic_of_steps(trainer):
    traffic = Traffic()

    class Watch(L.Callback):
        def on_train_start(self, *_):
            traffic.__enter__()

        def on_train_epoch_end(self, *_):
            traffic.__exit__(None, None, None)

    trainer.callbacks.insert(0, Watch())
    yield traffic
