#!/usr/bin/env bash
# sbatch examples/slurm.sbatch [more LightningCLI arguments]
# Five minutes before the time limit, the job saves a checkpoint and requeues itself.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=SIGUSR1@300
#SBATCH --requeue
set -euo pipefail
srun --kill-on-bad-exit python -m examples.gpt fit --config configs/multi_node.yaml \
    --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE" --ckpt_path last "$@"
