"""Seeded scripts that combine unusual habits with meshes, options and a resume, each against DDP on four ranks.

python -m benchmarks.habits [--device sim] [--seeds 0 500]
"""

import argparse
import os
import tempfile
from collections import defaultdict

SCRIPTS_IN_A_JOB = 10


def gaps(seeds, device):
    """For each seed, the largest difference on any rank as a share of the tolerance, or else the job's log."""
    from tests.habits.scripts import Script
    from tests.ranks import launch

    job = launch(lambda: [Script.draw(seed).difference(device)[0] for seed in seeds])
    if not any(job.codes):
        return dict(zip(seeds, map(max, zip(*job.results, strict=True)), strict=True))
    return (
        {seeds[0]: str(job)} if len(seeds) == 1 else {k: v for seed in seeds for k, v in gaps([seed], device).items()}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "sim", "cuda"])
    parser.add_argument("--seeds", type=int, nargs=2, default=[0, 500], metavar=("FIRST", "END"))
    arguments = parser.parse_args()
    os.environ["TEST_DEVICE"] = arguments.device
    import tests.conftest  # noqa: F401  (makes ranks share few cores well)
    from tests import devices
    from tests.habits.scripts import TOLERANCES, Script

    devices.prepare()
    seeds, largest, failed = range(*arguments.seeds), defaultdict(float), 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for start in range(0, len(seeds), SCRIPTS_IN_A_JOB):
            for seed, gap in gaps(seeds[start : start + SCRIPTS_IN_A_JOB], arguments.device).items():
                script = Script.draw(seed)
                if isinstance(gap, str) or gap > 1:
                    failed += 1
                    print(f"Seed {seed}: {script}\n{gap}", flush=True)
                else:
                    largest[script.precision] = max(largest[script.precision], gap * TOLERANCES[script.precision])
    print(f"{len(seeds) - failed} of {len(seeds)} scripts match DDP on {arguments.device}.")
    print("Largest differences among them:", ", ".join(f"{name} {gap:.1e}" for name, gap in sorted(largest.items())))
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
