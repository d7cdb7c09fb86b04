import os

import pytest
import torch

torch.set_num_threads(1)
if hasattr(os, "SCHED_BATCH"):
    # Ranks inherit this. With fewer cores than ranks, gloo's threads otherwise keep interrupting the ones they wait for.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = pytest.param("cuda", marks=[pytest.mark.cuda, _NO_GPU])


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(params=[CUDA])
def gpu(request):
    return request.param


@pytest.fixture(params=["full", "sharded"])
def kind(request):
    return request.param


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
