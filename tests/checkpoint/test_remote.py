"""Checkpoints on S3, against a server on loopback that the test starts."""

import itertools

import fsspec
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_hsdp import read_checkpoint
from tests.checkpoint.test_safety import last_step, save
from tests.ranks import free_port, run
from tests.support import Net, assert_equal, fit, hsdp

s3fs, moto = pytest.importorskip("s3fs"), pytest.importorskip("moto.server")


@pytest.fixture
def s3(monkeypatch):
    port = free_port()
    server = moto.ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    files = fsspec.filesystem("s3")
    bucket = f"bucket-{port}"
    files.mkdir(bucket)
    yield f"s3://{bucket}"
    server.stop()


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

    trained = run(body, 2)[0]
    assert_equal(dict(read_checkpoint(f"{s3}/run/last.ckpt/")["state_dict"]), trained)
    assert [path.split("/")[-1] for path in fsspec.filesystem("s3").ls(f"{s3}/run", refresh=True)] == [
        "epoch=2.ckpt",
        "last.ckpt",
    ]


@pytest.mark.parametrize("second", ["last.ckpt", "last-v1.ckpt"])
def test_dying_before_any_request_leaves_the_old_or_the_new_checkpoint(s3, kind, second, monkeypatch):
    request, outcomes = s3fs.S3FileSystem._call_s3, []
    for stage in itertools.count():
        folder, writes = f"{s3}/{stage}", []
        save(1, f"{folder}/last.ckpt", kind)

        async def dying(self, method, *args, writes=writes, stage=stage, **kwargs):
            if not method.startswith(("list", "head", "get")):
                writes.append(method)
            if len(writes) > stage:
                raise ConnectionAbortedError("the job is dead")
            return await request(self, method, *args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(s3fs.S3FileSystem, "_call_s3", dying)
            patch.setattr(
                fsspec.filesystem("s3"),
                "call_s3",
                fsspec.asyn.sync_wrapper(dying.__get__(fsspec.filesystem("s3")), fsspec.filesystem("s3")),
            )
            try:
                save(2, f"{folder}/{second}", kind)
            except ConnectionAbortedError:
                outcomes.append(last_step_after(patch, folder))
                continue
        break
    assert outcomes[0] == 1
    assert read_checkpoint(f"{folder}/{second}")["global_step"] == 2


def last_step_after(patch, folder):
    patch.undo()
    return last_step(folder)
