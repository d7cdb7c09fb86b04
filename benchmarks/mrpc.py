"""Dev accuracy of the MRPC recipe after each epoch, on a 2x2 mesh.

python -m benchmarks.mrpc path/to/MRPC [more LightningCLI arguments]
"""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TARGET = 0.82

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        recipe = [
            sys.executable,
            "-m",
            "examples.mrpc",
            "fit",
            "--config=configs/mrpc.yaml",
            f"--data.folder={sys.argv[1]}",
        ]
        logger = ["--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={folder}"]
        no_checkpoints = ["--trainer.callbacks=[]", "--trainer.enable_checkpointing=false"]
        start = time.monotonic()
        subprocess.run([*recipe, *logger, *no_checkpoints, *sys.argv[2:]], check=True)
        with next(Path(folder).rglob("metrics.csv")).open() as file:
            scores = [float(row["accuracy"]) for row in csv.DictReader(file) if row["accuracy"]]
    print(
        f"Dev accuracy by epoch: {', '.join(f'{score:.3f}' for score in scores)} ({(time.monotonic() - start) / 60:.0f} min)"
    )
    print(f"Best {max(scores):.3f}, target {TARGET}: {'met' if max(scores) >= TARGET else 'MISSED'}")
