"""How much more of the host's memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

# By the controller's name, which is empty in cgroup v2: the file with the limit, and the statistics of what counts
# against it. Those leave out the page cache, which the kernel gives up when it has to.
_CGROUP_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def free_host_memory(root: Path = Path("/")) -> int:
    """The bytes that are free. A container or a SLURM job may have far less than the machine, which psutil does not show."""
    return min([psutil.virtual_memory().available, *_free_in_cgroups(root)])


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """The bytes that are free under each limit on this process's cgroup, and on those above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # Only Linux has cgroups.
        return
    for line in memberships:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_file, counted = _CGROUP_FILES[controller]
        cgroup = PurePosixPath(path.lstrip("/"))
        for each in (cgroup, *cgroup.parents):
            folder = root / "sys/fs/cgroup" / controller / each
            # A container sees only some of the folders, and "max" stands for no limit.
            with suppress(OSError, ValueError):
                limit = int((folder / limit_file).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(limit - sum(int(statistics.get(name, 0)) for name in counted), 0)
