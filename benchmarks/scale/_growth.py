"""Comparing the time for an input with the time for ten times as much."""

import gc
import time

from benchmarks.measure import verdict

AT_MOST, TURNS = 12, 2


def cpu_seconds(work):
    """Processor time leaves out other processes and the disk."""
    gc.collect()
    gc.disable()  # As in `timeit`. A full collection goes over all of torch, and would fall on either size by chance.
    try:
        started = time.process_time()
        work()
        return time.process_time() - started
    finally:
        gc.enable()


def growth(small, large):
    """Cells for the mean of what each function returns, and for their ratio.

    Each large run lies between ten small ones, so that both sizes take about as long and see the same machine.
    """
    few = many = 0.0
    for _ in range(TURNS):
        few += sum(small() for _ in range(5))
        many += large()
        few += sum(small() for _ in range(5))
    few, many = few / (10 * TURNS), many / TURNS
    return [f"{few:.2f}", f"{many:.2f}", verdict(many / few, AT_MOST, digits=1)]
