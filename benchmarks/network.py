"""Two hosts on one machine: network namespaces, joined by a link whose rate and latency can be set.

It needs root and iproute2.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import torch.distributed as dist

DEVICE = "link0"
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # Reserved for examples, and routed nowhere outside the namespaces.
# Like CUDA's caching allocator, glibc then reuses freed memory and does not fault it in anew on every step.
_KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_ARENA_MAX": "1"}


def _run(*arguments):
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout


@contextmanager
def two_hosts():
    if os.geteuid() != 0 or not shutil.which("tc"):
        raise SystemExit("This benchmark makes network namespaces, which needs root and iproute2.")
    names = [f"hsdp-bench-{os.getpid()}-{host}" for host in range(2)]
    try:
        for name in names:
            _run("ip", "netns", "add", name)
        _run("ip", "link", "add", DEVICE, "netns", names[0], "type", "veth", "peer", "name", DEVICE, "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", DEVICE)
            _run("ip", "-n", name, "link", "set", DEVICE, "mtu", "9000", "up")
            _run("ip", "-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True, check=False)


def run_on_two_hosts(module, arguments, per_host=2, deadline=3600):
    """Run ``python -m module`` as ranks on both hosts."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with two_hosts() as names:
        ranks = []
        try:
            for rank in range(2 * per_host):
                place = {
                    "RANK": rank,
                    "LOCAL_RANK": rank % per_host,
                    "NODE_RANK": rank // per_host,
                    "WORLD_SIZE": 2 * per_host,
                    "LOCAL_WORLD_SIZE": per_host,
                }
                link = {
                    "MASTER_ADDR": ADDRESSES[0],
                    "MASTER_PORT": 29500,
                    "GLOO_SOCKET_IFNAME": DEVICE,
                    "HSDP_BENCH_LINK": DEVICE,
                }
                env = {
                    **os.environ,
                    "OMP_NUM_THREADS": "1",
                    "TORCH_CPP_LOG_LEVEL": "ERROR",
                    **_KEEP_MEMORY,
                    **{key: str(value) for key, value in (place | link).items()},
                }
                ranks.append(
                    subprocess.Popen(
                        ["ip", "netns", "exec", names[rank // per_host], sys.executable, "-m", module, *arguments],
                        env=env,
                    )
                )
            end = time.monotonic() + deadline
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < end:
                time.sleep(0.5)
        finally:
            for rank in ranks:
                with suppress(ProcessLookupError):
                    rank.kill()
                rank.wait()
    if set(codes) != {0}:
        raise SystemExit(f"The ranks ended with {codes}.")


def is_ours():
    """Whether this process is inside the namespaces. Nothing else's link is ever touched."""
    return os.environ.get("HSDP_BENCH_LINK") == DEVICE


def set_rate(bytes_per_second):
    """Limit what this host sends. None lifts the limit."""
    if is_ours() and os.environ["LOCAL_RANK"] == "0":
        limit = ["tbf", "rate", f"{int(8 * (bytes_per_second or 0))}bit", "burst", "32kb", "limit", "64mb"]
        _run(
            "tc",
            "qdisc",
            "replace",
            "dev",
            DEVICE,
            "root",
            *(limit if bytes_per_second else ["pfifo", "limit", "10000"]),
        )


@contextmanager
def round_trip(seconds):
    """On all ranks, inside the namespaces: make a message and its answer take that long."""
    with ExitStack() as relaying:
        if os.environ["LOCAL_RANK"] == "0":
            peer = ADDRESSES[1 - int(os.environ["NODE_RANK"])]
            command = [sys.executable, "-m", "benchmarks.relay", DEVICE, peer, str(seconds / 2)]
            relay = relaying.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            relay.stdout.readline()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(4):
            dist.barrier()
        if time.perf_counter() - start < seconds:
            raise RuntimeError("The relay does not hold packets back.")
        yield
        time.sleep(seconds)  # The relay would drop what it still holds.
    dist.barrier()


def bytes_sent():
    """By this host, headers and acknowledgements included. None on a real cluster."""
    if not is_ours():
        return None
    with open(f"/sys/class/net/{DEVICE}/statistics/tx_bytes") as file:
        return json.load(file)
