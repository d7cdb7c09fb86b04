# Four CPU processes as two replicas of two shards.
# python -m examples.gpt fit --config configs/laptop.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4
  max_epochs: 2
  gradient_clip_val: 1.0
  default_root_dir: runs/laptop
  strategy:
    class_path: lightning_hsdp.HSDPStrategy
    init_args:
      shard_size: 2
      auto_wrap_policy: [Block]  # The default would leave such small blocks in one unit.
      state_dict_type: sharded
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/laptop, save_last: link}
