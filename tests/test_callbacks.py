import os
import random
import time
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, ThroughputMonitor, throughput_monitor
from lightning.pytorch.loggers import Logger

from lightning_hsdp import read_checkpoint
from lightning_hsdp._torch.dtensor import local
from lightning_hsdp.callbacks import EMA, Monitor
from lightning_hsdp.engine.model import ShardedModel
from lightning_hsdp.support.stopwatch import covered
from tests.ranks import run
from tests.support import Net, alone, assert_close, batches, fit, hsdp, loader, rank, weights


def test_ema_is_used_in_validation_and_resumes_on_another_mesh(device, kind):
    class History(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            history.append(weights(module))

    def body():
        def train(shard_size, epochs, path):
            callbacks = [EMA(0.75), ModelCheckpoint(".", "{epoch}", save_top_k=-1)]
            trainer, model = (
                hsdp(device, shard_size, {"state_dict_type": kind}, max_epochs=epochs, callbacks=callbacks),
                Net(scalar=True),
            )
            trainer.fit(model, loader(batches(3)), loader(batches(1)), ckpt_path=path)
            return weights(model), trainer.callback_metrics["loss"].cpu()

        train(2, 1, None)
        return train(4, 2, "epoch=0.ckpt")

    history = []
    trained = alone(device, Net(scalar=True), 3, max_epochs=2, callbacks=[History()])
    average = history[0]
    for later in history[1:]:
        average = {name: 0.75 * average[name] + 0.25 * later[name] for name in average}
    model = Net(scalar=True)
    model.load_state_dict(average)
    assert_close(run(body)[0], (average, model.loss(batches(1, 0, 1)[0])))
    assert_close(dict(read_checkpoint("epoch=1.ckpt")["state_dict"]), trained)


def test_ema_is_swapped_in_while_a_window_holds_gathered_weights():
    def body():
        def train(options):
            trainer = hsdp("cpu", 2, options, accumulate_grad_batches=2, val_check_interval=3, callbacks=[EMA(0.5)])
            trainer.fit(model := Net(), loader(batches(4)), loader(batches(1)))
            return weights(model), trainer.callback_metrics["loss"]

        return train({"sharding_strategy": "_HYBRID_SHARD_ZERO2", "accumulate_unsharded": True}), train({})

    for gathered, sharded in run(body):
        assert_close(gathered, sharded)


class Memory(Logger):
    name = version = "memory"

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.rows.append({**metrics, "step": step})


@pytest.mark.parametrize("mode", [None, "bf16"])
def test_the_monitor_logs_and_finds_the_slow_rank(device, mode):
    class Slow(Net):
        def training_step(self, batch, index):
            time.sleep(0.5 * (rank() == 3))
            return self.loss(batch)

    def body():
        trainer = hsdp(
            device,
            2,
            {"replica_sync": mode},
            logger=Memory(),
            callbacks=[Monitor(log_every=2)],
            enable_checkpointing=False,
        )
        fit(trainer, Slow())
        return trainer.logger.rows, trainer.strategy.grad_norm.item()

    (first, last), norm = run(body)[0]
    assert (first["step"], last["step"], last["hsdp/slowest_rank"], last["hsdp/grad_norm"]) == (2, 4, 3, norm)
    assert last["hsdp/step_time"] > max(0.5, last["hsdp/replica_wait"]) and last["hsdp/replica_wait"] > 0
    assert last["hsdp/peak_memory"] > 0


def test_the_monitor_names_a_parameter_that_differs_by_one_bit(device):
    class Drifting(Net):
        def on_train_batch_start(self, batch, index):
            if index == 2 and rank() == 3:
                local(self.spare.weight).data.view(torch.int32)[0, 0] ^= 1

    def body():
        trainer = hsdp(device, callbacks=[Monitor(check_every=2), OnExceptionCheckpoint(".")])
        with pytest.raises(RuntimeError, match=r"agree: `spare.weight` on rank 3 differs from rank 1's\. "):
            fit(trainer, Drifting(unused=True, scalar=True), 6)
        return trainer.global_step

    assert run(body) == [4] * 4
    assert not os.path.exists("on_exception.ckpt")


def test_overlapping_laps_count_once():
    generator = random.Random(0)
    for _ in range(200):
        laps = [sorted(generator.choices(range(30), k=2)) for _ in range(generator.randrange(6))]
        assert covered(laps) == len({tick for start, end in laps for tick in range(start, end)})


def test_the_monitor_counts_the_wait_for_the_last_reduction(sim):
    class Stalling:
        """Holds up the stream of the root's reduce-scatter on rank 0, as waiting for a slow rank 1 would."""

        def allocate(self, size, **arguments):
            return torch.empty(*size, **arguments)

        def __call__(self, output_tensor, input_tensor, group, op, async_op=False):
            torch.sim.stall(100.0 * (rank() == 0))
            torch.distributed.reduce_scatter_tensor(output_tensor, input_tensor, op, group)

    class Model(Net):
        def on_train_start(self):
            ShardedModel.of(self).units[0].methods.set_custom_reduce_scatter(Stalling())

    def body():
        trainer = hsdp(sim, logger=Memory(), callbacks=[Monitor(log_every=2)], enable_checkpointing=False)
        model = Model(tied=True)
        model.head.bias = None  # So that the whole root is reduced last.
        fit(trainer, model, 6)
        return trainer.logger.rows

    last = run(body, 2)[0][-1]
    assert last["hsdp/slowest_rank"] == 1 and 90 < last["hsdp/slowest_rank_lag"] < 110


@pytest.mark.parametrize(
    ("precision", "options", "dtype"),
    [
        ("bf16-mixed", {}, torch.bfloat16),
        ("16-true", {}, torch.float16),
        ("64-true", {}, torch.float64),
        ("32-true", {}, torch.float32),
        ("32-true", {"mixed_precision": {"param_dtype": "bf16"}}, torch.bfloat16),
    ],
)
def test_the_throughput_monitor_looks_up_the_dtype_that_is_computed_in(precision, options, dtype):
    def body():
        asked = []
        monitor = ThroughputMonitor(lambda batch: len(batch[0]))
        trainer = hsdp("cpu", 1, options, precision=precision, callbacks=[monitor], enable_checkpointing=False)
        with mock.patch.object(throughput_monitor, "get_available_flops", lambda device, dtype: asked.append(dtype)):
            fit(trainer, Net(), 1)
        return asked

    assert run(body, 1) == [[dtype]]
