"""Running a function on real ranks, forked from a server that has already imported torch."""

import faulthandler
import io
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import cloudpickle
import pytest
import torch

from tests import devices

ROOT = Path(__file__).parent.parent
_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(payload, rank, world, nodes, port, environment, cwd, folder, deadline):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.dump_traceback_later(deadline - 3)
    os.chdir(cwd)
    per_node = world // nodes
    os.environ.clear()
    os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(LOCAL_RANK=str(rank % per_node), NODE_RANK=str(rank // per_node), RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world), TEST_NODES=str(nodes), TEST_WORLD=str(world))
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # For loader workers, which would start a server of their own.
    code = 0
    try:
        buffer = io.BytesIO()
        with devices.checked(rank):
            torch.save(cloudpickle.loads(payload)(), buffer)
        Path(f"{folder}/{rank}.result").write_bytes(buffer.getvalue())
    except pytest.skip.Exception as skipped:
        Path(f"{folder}/{rank}.skipped").write_text(skipped.msg)
    except BaseException:
        traceback.print_exc()
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


class Job:
    def __init__(self, codes, logs, results):
        self.codes, self.logs, self.results = codes, logs, results

    def __repr__(self):
        return "\n".join(
            f"--- rank {rank}, exit {self.codes[rank]} ---\n{log[-5000:]}" for rank, log in enumerate(self.logs)
        )


def launch(body, world=4, nodes=1, deadline=240):
    """Run ``body()`` on each rank, and return however they ended. Missing the deadline fails the test."""
    # The server gets no `sys.path` from us, and skips a preload that it cannot import.
    # If an import there started CUDA to look for a GPU, no forked rank could use one.
    with mock.patch.dict(os.environ, PYTHONPATH=_PATH, PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        multiprocessing.forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        common = (world, nodes, free_port(), dict(os.environ), os.getcwd(), folder, deadline)
        processes = [_context.Process(target=_main, args=(cloudpickle.dumps(body), r, *common)) for r in range(world)]
        for process in processes:
            process.start()
        end = time.monotonic() + deadline
        while (alive := [p for p in processes if p.is_alive()]) and time.monotonic() < end:
            wait([process.sentinel for process in alive], end - time.monotonic())
        for process in alive:
            process.kill()
            process.join()
        for skipped in Path(folder).glob("*.skipped"):
            pytest.skip(skipped.read_text())
        files = [Path(f"{folder}/{rank}.result") for rank in range(world)]
        job = Job(
            [process.exitcode for process in processes],
            [file.with_suffix(".log").read_text() for file in files],
            [torch.load(file, "cpu", weights_only=False) if file.exists() else None for file in files],
        )
    assert not alive, f"Ranks were still running after {deadline} s.\n{job}"
    return job


def run(body, world=4, nodes=1, deadline=240):
    """Each rank's result. All ranks must succeed."""
    job = launch(body, world, nodes, deadline)
    assert not any(job.codes), str(job)
    return job.results


def command(*args, deadline=300, check=True, cwd=None, **environment):
    """Run Python with the arguments, as a user would, and end everything that it started."""
    env = {**os.environ, "PYTHONPATH": _PATH, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **environment}
    arguments = [sys.executable, *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments, env=env, cwd=cwd, text=True, start_new_session=True, **pipes) as process:
        try:
            output, _ = process.communicate(timeout=deadline)
        finally:
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                # Lets torchrun end its workers, which have sessions of their own.
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(40)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    assert not check or process.returncode == 0, output[-6000:]
    return output
