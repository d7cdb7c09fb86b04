# python -m examples.instruct fit --config configs/instruct.yaml
# For LoRA, add: --model.lora_rank 16 --model.lr 2e-4
seed_everything: 0
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct  # also becomes the strategy's `pretrained`
  lr: 2.0e-5
data:
  file: examples/instructions.jsonl  # a few model-written pairs; use your own
  batch_size: 2  # for each rank
trainer:
  precision: bf16-mixed
  max_epochs: 3
  gradient_clip_val: 1.0
  default_root_dir: runs/instruct  # the result is in export/ here
  strategy:
    class_path: lightning_hsdp.HSDPStrategy
    init_args:
      state_dict_type: sharded
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/instruct, save_last: link}
