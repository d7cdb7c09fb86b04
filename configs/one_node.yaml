# Every GPU of one node holds a shard.
# python -m examples.gpt fit --config configs/one_node.yaml
seed_everything: 0
model: {layers: 12, width: 768, heads: 12, context: 256, lr: 3.0e-4}
trainer:
  accelerator: cuda
  devices: auto
  precision: bf16-mixed
  max_epochs: 10
  gradient_clip_val: 1.0
  default_root_dir: runs/one_node
  strategy: hsdp
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/one_node, save_last: true}
