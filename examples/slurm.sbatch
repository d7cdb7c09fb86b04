#!/usr/bin/env bash
# sbatch examples/slurm.sbatch [more LightningCLI arguments]
# Five minutes before the time limit, the job saves a checkpoint and requeues itself. Its log then goes on.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=SIGUSR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
# Some versions of srun do not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_PER_TASK" \
    python -m examples.gpt fit --config configs/multi_node.yaml \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" --ckpt_path last "$@"
