# Each node holds one copy of the model. Start it with examples/torchrun.sh or examples/slurm.sbatch.
seed_everything: 0
model: {layers: 24, width: 2048, heads: 16, context: 256, lr: 2.0e-4}
trainer:
  accelerator: cuda
  num_nodes: 2
  devices: 8
  precision: bf16-mixed
  max_epochs: 10
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  default_root_dir: runs/multi_node  # on storage that all nodes share
  strategy:
    class_path: lightning_hsdp.HSDPStrategy
    init_args:
      replica_sync: null  # bf16, int8 or int4 on a slow link
      state_dict_type: sharded
      async_save: true
      timeout: 600  # seconds
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: runs/multi_node, save_last: link}
    - class_path: ModelCheckpoint  # within an epoch, and on SIGTERM
      init_args: {dirpath: runs/multi_node/steps, save_last: link, every_n_train_steps: 500, save_on_exception: true}
    - class_path: lightning_hsdp.callbacks.Monitor
