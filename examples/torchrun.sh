#!/usr/bin/env bash
# Run on every node:  HOST=first-node NODES=2 GPUS=8 examples/torchrun.sh [more LightningCLI arguments]
# After a failure, torchrun starts all workers again, and they resume from the last checkpoint.
set -euo pipefail
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes "${NODES:=2}" --nproc-per-node "${GPUS:=8}" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "${HOST:?name the first node}:${PORT:-29400}" --rdzv-id gpt \
    -m examples.gpt fit --config configs/multi_node.yaml \
    --trainer.num_nodes "$NODES" --trainer.devices "$GPUS" --ckpt_path last "$@"
