"""Checkpoints on S3, against a server on loopback that the test starts."""

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from tests.checkpoint.storages import s3_on_loopback
from tests.ranks import run_fresh
from tests.support import Net, assert_equal, fit, hsdp


@pytest.fixture
def s3():
    with s3_on_loopback() as (bucket, _):
        yield bucket


def test_training_resumes_from_the_last_checkpoint_on_s3(s3, kind):
    def body():
        def train(epochs, seed, folder, path=None):
            options = {"state_dict_type": kind, "async_save": kind == "sharded"}
            callbacks = [ModelCheckpoint(folder, "{epoch}", save_last=True)]
            return fit(hsdp("cpu", 2, options, max_epochs=epochs, callbacks=callbacks), Net(seed), 2, ckpt_path=path)

        train(2, 0, f"{s3}/run")
        resumed = train(3, 1, f"{s3}/run", "last")
        assert_equal(resumed, train(3, 0, "local"))
        return resumed

    trained = run_fresh(body, 2)[0]
    assert_equal(dict(read_checkpoint(f"{s3}/run/last.ckpt/")["state_dict"]), trained)
    assert [path.split("/")[-1] for path in fsspec.filesystem("s3").ls(f"{s3}/run", refresh=True)] == [
        "epoch=2.ckpt",
        "last.ckpt",
    ]
