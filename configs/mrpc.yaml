# python -m examples.mrpc fit --config configs/mrpc.yaml --data.folder path/to/MRPC
seed_everything: 42
model:
  name: google-bert/bert-base-cased  # also becomes the strategy's `pretrained`
  lr: 2.0e-5
data:
  batch_size: 8  # for each rank
trainer:
  devices: 4
  precision: bf16-mixed
  max_epochs: 3
  gradient_clip_val: 1.0
  default_root_dir: runs/mrpc
  strategy:
    class_path: lightning_hsdp.HSDPStrategy
    init_args:
      shard_size: 2
      sharding_strategy: HYBRID_SHARD_ZERO2
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/mrpc, filename: best, monitor: accuracy, mode: max, save_weights_only: true}
