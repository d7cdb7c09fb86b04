"""Running a function on two ranks that are forked from this process, with the environment that torchrun gives."""

import multiprocessing
import os
import pickle
import shutil
import socket
import time
import traceback
from multiprocessing.connection import wait

from lightning_utilities.core.rank_zero import rank_zero_only

WORLD_SIZE = 2


class RankError(Exception):
    """A rank has raised an exception or died."""


def run(body, folder, deadline):
    """What each rank returns. They work in `folder`, which is emptied first, and write their output there."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=_as_rank, args=(body, rank, port, folder)) for rank in range(WORLD_SIZE)]
    for process in ranks:
        process.start()
    try:
        _join(ranks, folder, time.monotonic() + deadline)
    finally:
        for process in ranks:
            process.kill()
            process.join()
    return [pickle.loads((folder / f"rank{rank}.result").read_bytes()) for rank in range(WORLD_SIZE)]


def _join(ranks, folder, end):
    running = {process.sentinel: rank for rank, process in enumerate(ranks)}
    while running:
        ended = wait(running, timeout=max(end - time.monotonic(), 0))
        if not ended:
            raise TimeoutError(f"ranks {sorted(running.values())} had not ended at the deadline")
        for rank in map(running.pop, ended):
            ranks[rank].join()
            if code := ranks[rank].exitcode:
                # The first error is the cause, and a later one is only a lost connection.
                errors = sorted(folder.glob("rank*.error"), key=os.path.getmtime)
                raise RankError(errors[0].read_text() if errors else f"rank {rank} ended with code {code}")


def _as_rank(body, rank, port, folder):
    os.chdir(folder)
    with open(f"rank{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_RUN_ID="libraries")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(WORLD_SIZE), LOCAL_WORLD_SIZE=str(WORLD_SIZE))
    # Lightning has read the rank on import, before the fork.
    rank_zero_only.rank = rank
    try:
        result = body()
    except Exception as error:
        message = " ".join(traceback.format_exception_only(error)[0].split())
        (folder / f"rank{rank}.error").write_text(message[:300])
        raise
    (folder / f"rank{rank}.result").write_bytes(pickle.dumps(result))
