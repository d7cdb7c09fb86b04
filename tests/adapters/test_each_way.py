"""Parity, resume and a kill, through each way in."""

import itertools
import os
import signal

import pytest

from lightning_hsdp import DiLoCo
from lightning_hsdp.checkpoint.storage import integrity
from lightning_hsdp.cli.main import main
from tests.adapters.ways import WAYS, train
from tests.health.patience import impatient
from tests.ranks import launch, run
from tests.support import Net, alone, assert_close, assert_equal, rank
from tests.test_parity import CASES

NOISY = {"scalar": True, "dropout": 0.3, "optimizer": "adamw"}


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.mark.quick
@pytest.mark.parametrize("way", WAYS[1:])  # `test_parity.py` has the first.
def test_weights_match_one_process(device, way):
    def body():
        return {
            name: train(way, device, 2, {"seed": rank(), **model}, options, arguments)
            for name, (model, options, arguments) in CASES.items()
        }

    expected = {name: alone(device, Net(**model), 5, **arguments) for name, (model, _, arguments) in CASES.items()}
    for result in run(body):
        assert_close(result, expected)


@pytest.mark.slow
def test_every_precision_and_mode_gives_the_same_through_each_way(device):
    cases = [({}, {"precision": name}) for name in ("16-mixed", "bf16-mixed", "bf16-true", "16-true")]
    cases += [({"replica_sync": mode}, {"accumulate_grad_batches": 2}) for mode in ("bf16", "int8", DiLoCo(2))]

    def body():
        for options, arguments in cases:
            first, *others = (
                train(way, device, 2, {}, options, {"gradient_clip_val": 0.3, **arguments}) for way in WAYS
            )
            assert_equal(others[0], first)
            # In half precision, Fabric takes the loss of float32 outputs.
            assert_close(others[1], first, atol=0.02 if "precision" in arguments else 1e-6)

    run(body)


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one(device, way, kind):
    def body():
        for mode, arguments in (("int8", {"precision": "16-mixed"}), (DiLoCo(2), {})):
            options = {"state_dict_type": kind, "async_save": kind == "sharded", "replica_sync": mode}
            unbroken = train(way, device, 2, {"seed": rank(), **NOISY}, options, arguments, 2, 3)
            steps = [None] * 3  # A finished run would have ended its round.
            with pytest.raises(IndexError):
                model = {"seed": rank(), **NOISY}
                train(way, device, 2, model, options, arguments, 2, 3, save="saved.ckpt", on_step=steps.pop)
            resumed = train(way, device, 2, {"seed": 9, **NOISY}, options, arguments, 2, 3, resume="saved.ckpt")
            assert_equal(resumed, unbroken)

    run(body)


def test_a_kill_in_a_save_loses_nothing_and_the_run_resumes_on_another_mesh(device, way, kind):
    def killed():
        impatient()
        seal, steps, seen = integrity.ChecksumWriter.write_footer, itertools.count(1), [0]

        def seal_or_die(*args, **kwargs):
            if seen[-1] > 3:
                os.kill(os.getpid(), signal.SIGKILL)
            seal(*args, **kwargs)

        integrity.ChecksumWriter.write_footer = seal_or_die
        options, step = {"state_dict_type": kind}, lambda: seen.append(next(steps))
        train(way, device, 2, {}, options, {}, 2, 3, save="saved.ckpt", on_step=step)

    job = launch(killed, 2)
    assert job.codes[0] == -signal.SIGKILL and job.codes[1] != 0, job
    assert main(["verify", "saved.ckpt"]) == 0
    expected = alone(device, Net(), 3, max_epochs=2)
    for result in run(lambda: train(way, device, 1, {"seed": 9}, {}, {}, 2, 3, resume="saved.ckpt"), 2):
        assert_close(result, expected)
