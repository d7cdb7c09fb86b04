import copy
import threading
import warnings

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import DiLoCo, read_checkpoint
from lightning_hsdp.callbacks import Monitor
from lightning_hsdp.replica_sync.wire import WIRES, Averager, Int4
from tests.ranks import run, run_fresh
from tests.support import (
    Net,
    Traffic,
    alone,
    assert_close,
    assert_equal,
    batches,
    fit,
    hsdp,
    logged,
    moments,
    rank,
    stateful_loader,
    weights,
)
from tests.test_parity import Adversarial, Normed, Thawing


@pytest.mark.parametrize(("world", "shard_size"), [(4, 2), (3, 1)])
def test_lossy_modes_track_the_exact_run_with_identical_replicas(device, world, shard_size):
    # The model, the strategy's options and the Trainer's.
    cases = [
        (
            lambda: Net(rank(), tied=True, scalar=True, unused=True),
            {"cpu_offload": True},
            {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
        ),
        (Thawing, {"sharding_strategy": "HYBRID_SHARD_ZERO2"}, {}),
        (lambda: Adversarial("accumulated"), {}, {}),
    ]

    def body():
        def train(mode, model, options, arguments):
            checks = {"callbacks": [Monitor(check_every=1)], "enable_checkpointing": False}
            return fit(hsdp(device, shard_size, {"replica_sync": mode, **options}, **checks, **arguments), model())

        return [[train(mode, *case) for case in cases] for mode in ("bf16", "int8")]

    results = run(body, world)
    assert_equal(results, [results[0]] * world)
    exact = [alone(device, model(), **arguments) for model, _, arguments in cases]
    assert_close(results[0], [exact, exact], atol=5e-3)
    assert not any(found[1]["head.weight"].equal(exact[1]["head.weight"]) for found in results[0])


@pytest.mark.parametrize(("world", "shard_size"), [(4, 2), (3, 1)])
@pytest.mark.essential
def test_int4_stays_near_the_exact_run_by_feeding_its_error_back(device, world, shard_size):
    def body():
        def train():
            checks = {"callbacks": [Monitor(check_every=1)], "enable_checkpointing": False}
            return fit(hsdp(device, shard_size, {"replica_sync": "int4"}, **checks), Net(lr=0.01, momentum=0), 16)

        fed_back, Int4.carries = train(), 0
        return fed_back, train()

    def distance(one, other):
        return torch.cat([(one[name] - other[name]).flatten() for name in one]).norm()

    results, exact = run(body, world), alone(device, Net(lr=0.01, momentum=0), 16)
    assert_equal(results, [results[0]] * world)
    fed_back, dropped = (distance(found, exact) / distance(weights(Net()), exact) for found in results[0])
    assert 0 < fed_back < min(0.05, dropped / 2)


def test_every_mode_runs_in_every_precision(device):
    def body():
        for precision in ("64-true", "bf16-mixed", "bf16-true", "16-true"):
            exact = fit(hsdp(device, 1, precision=precision), Net(), 2)
            for mode in ("fp32", "int8", DiLoCo(1, 1.0, 0.0, "bf16")):
                assert_close(
                    fit(hsdp(device, 1, {"replica_sync": mode}, precision=precision), Net(), 2), exact, atol=2**-6
                )

    run(body, 2)


def test_bytes_sent_do_not_grow_with_the_replicas():
    def body():
        torch.distributed.init_process_group("gloo")
        found = {}
        for name in ("bf16", "int8", "int4"):
            averager = Averager(WIRES[name], torch.distributed.group.WORLD, torch.device("cpu"))
            with Traffic() as traffic:
                averager.average({"x": torch.ones(4096)})
            found[name] = [(kind, size) for kind, _, size, _ in traffic.log]
        return found

    # A rank hands over its values once, in four chunks, and then one averaged chunk.
    assert run_fresh(body)[0] == {
        "bf16": [("alltoall", 8192), ("allgather", 2048)],
        "int8": [("alltoall", 4160), ("allgather", 1040)],
        "int4": [("alltoall", 2176), ("allgather", 544)],
    }


def test_the_exchange_runs_beside_backward():
    def body():
        model, average, began, passed = Net(), Averager.average, threading.Event(), threading.Event()

        def slow_average(*args):
            began.set()
            assert passed.wait(30), "backward waited for the exchange"
            average(*args)

        def first_block_reached(_):
            assert began.wait(30), "the exchange waited for backward"
            passed.set()

        Averager.average = slow_average
        model.embed.register_forward_hook(lambda _, __, output: output.register_hook(first_block_reached) and None)
        return fit(hsdp("cpu", 1, {"replica_sync": "fp32"}), model, 1)

    assert_close(run(body, 2)[0], alone("cpu", Net(), 1))


def test_with_one_replica_it_does_nothing_and_says_so():
    def body():
        with logged() as lines:
            results = [fit(hsdp("cpu", 2, {"replica_sync": mode}), Net()) for mode in (None, "int8", DiLoCo(2))]
        return results, sum("does nothing with one replica" in line for line in lines)

    results, told = run(body, 2)[0]
    assert_equal(results, [results[0]] * 3)
    assert told == 2


def simulate_diloco(replicas, steps, settings):
    """In one process, with torch's own Nesterov SGD as the outer optimizer."""
    shared = Net(scalar=True, unused=True)
    outer = torch.optim.SGD(shared.parameters(), settings.outer_lr, settings.outer_momentum, nesterov=True)
    models = [copy.deepcopy(shared) for _ in range(replicas)]
    inner = [model.configure_optimizers() for model in models]
    for step in range(steps):
        for index, (model, optimizer) in enumerate(zip(models, inner, strict=True)):
            optimizer.zero_grad()
            model.loss(batches(steps, index, replicas)[step]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        whole_round = (step + 1) % settings.every == 0
        if whole_round or step + 1 == steps:
            for param, *copies in zip(shared.parameters(), *(model.parameters() for model in models), strict=True):
                mean = torch.stack(copies).mean(0).detach()
                param.grad, param.data = param.detach() - mean, param.data if whole_round else mean
            outer.step() if whole_round else None
            for model in models:
                model.load_state_dict(shared.state_dict())
    return weights(shared)


@pytest.mark.quick
@pytest.mark.parametrize(("world", "shard_size"), [(4, 2), (3, 1)])
def test_diloco_matches_a_simulation_and_ends_in_agreement(device, world, shard_size):
    def body():
        def train(wire):
            arguments = {"gradient_clip_val": 0.5, "callbacks": [Monitor(check_every=1)], "enable_checkpointing": False}
            return fit(
                hsdp(device, shard_size, {"replica_sync": DiLoCo(3, 0.7, 0.9, wire)}, **arguments),
                Net(rank(), scalar=True, unused=True),
                8,
            )

        return train("fp32"), train("int8"), fit(hsdp(device, shard_size, {"replica_sync": DiLoCo(3)}), Normed())

    results = run(body, world)
    assert_equal(results, [results[0]] * world)
    expected = simulate_diloco(world // shard_size, 8, DiLoCo(3, 0.7, 0.9))
    assert_close(results[0][0], expected)
    assert_close(results[0][1], expected, atol=5e-3)


@pytest.mark.parametrize(
    ("mode", "kind"), [("int8", "sharded"), (DiLoCo(3, wire="int8"), "full"), (DiLoCo(3), "sharded")], ids=str
)
def test_resuming_is_bit_equal_and_another_mesh_says_what_it_reset(device, kind, mode):
    class Own(L.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            self.at_four = weights(module) if trainer.global_step == 4 else getattr(self, "at_four", None)

    def body():
        def train(shard_size, path, callbacks=()):
            options = {"replica_sync": mode, "state_dict_type": kind, "async_save": True}
            trainer = hsdp(device, shard_size, options, callbacks=list(callbacks), enable_checkpointing=not path)
            model = Net(bool(path), scalar=True, optimizer="adamw")
            model.blocks[1].norm = torch.nn.BatchNorm1d(7)
            trainer.fit(model, stateful_loader(batches(7), batch_size=None), ckpt_path=path)
            return weights(model), moments(trainer)

        unbroken = train(2, None, [own := Own(), ModelCheckpoint(".", "saved", every_n_train_steps=4)])
        assert_equal(train(2, "saved.ckpt"), unbroken)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            moved = train(1, "saved.ckpt")[0]
        return own.at_four, moved, [str(warning.message) for warning in caught if "2 x 2 mesh" in str(warning.message)]

    results = run(body)
    assert_equal(dict(read_checkpoint("saved.ckpt")["state_dict"]), results[0][0])
    # As under DDP, each rank ends with statistics of its own.
    assert_equal(*({key: value for key, value in results[r][1].items() if "running" not in key} for r in (3, 0)))
    assert "reset" in results[0][2][0]


def test_residuals_do_not_outlast_a_run_whose_wire_has_no_use_for_them():
    def body():
        fit(first := hsdp("cpu", 1, {"replica_sync": "int8"}), Net(), 2)
        first.save_checkpoint("int8.ckpt")
        fit(second := hsdp("cpu", 1, {"replica_sync": "bf16"}, max_epochs=2), Net(), 2, ckpt_path="int8.ckpt")
        second.save_checkpoint("bf16.ckpt")

    def residuals(path):
        return read_checkpoint(path)["hsdp"]["ranks"][0]["replica_sync"]["residuals"]

    run(body, 2)
    assert residuals("int8.ckpt") and not residuals("bf16.ckpt")
