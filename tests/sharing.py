"""Sharing the cases of the tests that take a ``device`` between the CPU and the simulator.

The simulator computes the CPU's bits, and checks streams besides. So it runs every value of every option, and the CPU
runs enough for its own branches of the code. Every case runs on at least one of the two.
"""

from collections import defaultdict


def _positions(cases):
    """For each case, the position of its value along each of the test's options that have several."""
    labels = [case.callspec._idlist for case in cases]
    options = [list(dict.fromkeys(values)) for values in zip(*labels, strict=True)]
    return [
        [values.index(label) for values, label in zip(options, own, strict=True) if len(values) > 1] for own in labels
    ]


def _runs_on(device, case, position):
    """With two options or more, the cases alternate like the squares of a chessboard."""
    if case.get_closest_marker("slow"):
        return device == "sim"
    is_even = sum(position) % 2 == 0
    return is_even if device == "cpu" else len(position) < 2 or not is_even


def share_of(device, items):
    by_test = defaultdict(list)
    for item in (item for item in items if "device" in item.fixturenames):
        by_test[item.function].append(item)
    left_out = {
        case
        for cases in by_test.values()
        for case, position in zip(cases, _positions(cases), strict=True)
        if not _runs_on(device, case, position)
    }
    return [item for item in items if item not in left_out and not item.get_closest_marker("sweep")]
