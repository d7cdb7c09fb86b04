"""A job that is started again goes on from its last checkpoint."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from tests.health.restartable import restartable
from tests.ranks import ROOT, command, free_port, run
from tests.support import Net, alone, assert_close, assert_equal, fit, hsdp


@pytest.mark.slow
def test_torchrun_restarts_a_killed_job_from_its_last_checkpoint():
    def torchrun(ranks, folder, *arguments):
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--max-restarts=1",
            "--monitor-interval=0.1",
        ]
        meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
        return command(*launcher, *meeting, ROOT / "tests/health/restartable.py", folder, *arguments)

    assert "Restored all states" in torchrun(2, "broken", "die")
    unbroken = run(lambda: restartable("unbroken"), 2)[0]
    assert_equal(dict(read_checkpoint("broken/last.ckpt")["state_dict"]), unbroken)


def test_a_restart_on_fewer_nodes_goes_on_from_the_last_checkpoint():
    def train(epochs):
        callbacks = [ModelCheckpoint("run", save_last=True)]
        return fit(
            hsdp("cpu", 2, {"state_dict_type": "sharded"}, max_epochs=epochs, callbacks=callbacks),
            Net(),
            ckpt_path="last",
        )

    run(lambda: train(1), 4, nodes=2)
    assert_close(run(lambda: train(2), 2)[0], alone("cpu", Net(), max_epochs=2))
