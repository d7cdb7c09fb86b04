# Four CPU processes as one shard group.
# python -m examples.muon fit --config configs/muon.yaml
seed_everything: 0
trainer:
  accelerator: cpu
  devices: 4
  max_epochs: 2
  default_root_dir: runs/muon
  strategy:
    class_path: lightning_hsdp.HSDPStrategy
    init_args: {shard_size: 4}
