"""The private names and the signatures of Lightning that the adapter and the table of patches rely on."""

from lightning.fabric import __name__ as fabric
from lightning.pytorch import __name__ as pl
from lightning.pytorch import __version__

from lightning_hsdp.lightning_check import check_lightning
from lightning_hsdp.support.libraries import check_names

_CONNECTORS = f"{pl}.trainer.connectors"
NAMES = {
    f"{fabric}.utilities.data": "_auto_add_worker_init_fn _set_sampler_epoch",
    f"{fabric}.utilities.device_dtype_mixin:_DeviceDtypeModuleMixin": "_device",
    f"{fabric}.utilities.distributed:_DatasetSamplerWrapper": "_sampler reset",
    f"{fabric}.utilities.seed": "_collect_rng_states _set_rng_states",
    f"{pl}:LightningModule": "_trainer _device_mesh",
    f"{pl}:Trainer": "_checkpoint_connector _signal_connector _teardown",
    f"{pl}.callbacks:ModelCheckpoint": "_link_checkpoint _every_n_train_steps _last_global_step_saved _last_checkpoint_saved _ModelCheckpoint__resolve_ckpt_dir",
    f"{pl}.callbacks:WeightAveraging": "_average_model?",
    f"{pl}.callbacks.throughput_monitor": "_plugin_to_compute_dtype",
    f"{pl}.core.saving": "_load_state",
    f"{pl}.loggers:WandbLogger": "_log_model",
    f"{pl}.loops:_EvaluationLoop": "_store_dataloader_outputs on_run_start",
    f"{pl}.loops:_FitLoop": "_combined_loader _data_fetcher _should_accumulate _load_combined_loader_states _last_train_dl_reload_epoch _should_reload_train_dl",
    f"{pl}.loops:_PredictionLoop": "_predictions",
    f"{pl}.loops:_TrainingEpochLoop": "_broadcast_sigterm_tensor _num_ready_batches_reached _should_check_val_fx",
    f"{pl}.loops.fetchers": "_DataFetcher",
    f"{pl}.plugins:Precision": "_after_closure",
    f"{pl}.strategies:FSDPStrategy": "_configure_launcher _launcher _layer_sync _precision_plugin _process_group_backend _get_process_group_backend",
    f"{pl}.strategies.launchers.multiprocessing": "_WorkerOutput",
    f"{pl}.strategies.launchers.multiprocessing:_MultiProcessingLauncher": "_recover_results_in_main_process",
    f"{pl}.trainer.call": "_call_and_handle_interrupt _call_configure_model _interrupt",
    f"{pl}.utilities.combined_loader:CombinedLoader": "_flattened",
    f"{_CONNECTORS}.accelerator_connector:_AcceleratorConnector": "_check_and_init_precision _precision_flag _precision_plugin_flag",
    f"{_CONNECTORS}.callback_connector:_CallbackConnector": "on_trainer_init",
    f"{_CONNECTORS}.checkpoint_connector:_CheckpointConnector": "_parse_ckpt_path _hpc_resume_path resume_start dump_checkpoint",
    f"{_CONNECTORS}.signal_connector:_SignalConnector": "_sigterm_notifier_fn",
}
# The parameters of what we override, wrap, replace or call by position. After "...", there may be more.
SIGNATURES = {
    f"{fabric}.utilities.data": {
        "_auto_add_worker_init_fn": "dataloader rank",
        "_set_sampler_epoch": "dataloader epoch",
    },
    f"{pl}.callbacks:ModelCheckpoint": {
        "_link_checkpoint": "trainer filepath linkpath",
        "file_exists": "filepath trainer",
    },
    f"{pl}.callbacks.throughput_monitor": {"_plugin_to_compute_dtype": "plugin"},
    f"{pl}.core.saving": {"_load_state": "cls checkpoint strict ..."},
    f"{pl}.loops:_FitLoop": {"setup_data": "", "on_advance_end": ""},
    f"{pl}.loops:_TrainingEpochLoop": {
        "on_run_start": "data_fetcher",
        "_broadcast_sigterm_tensor": "",
        "_should_check_val_fx": "data_fetcher",
    },
    f"{pl}.plugins:Precision": {
        "_after_closure": "model optimizer",
        "pre_backward": "tensor module",
        "backward": "tensor model optimizer args kwargs",
        "post_backward": "tensor module",
        "optimizer_step": "optimizer model closure kwargs",
    },
    f"{pl}.strategies:FSDPStrategy": {
        "__init__": "accelerator parallel_devices cluster_environment checkpoint_io precision_plugin process_group_backend timeout cpu_offload ...",
        "_configure_launcher": "",
        "tensor_init_context": "empty_init",
        "setup_environment": "",
        "load_checkpoint": "checkpoint_path weights_only",
        "load_model_state_dict": "checkpoint strict",
        "setup": "trainer",
        "setup_optimizers": "trainer",
        "load_optimizer_state_dict": "checkpoint",
        "process_dataloader": "dataloader",
        "on_train_batch_start": "batch batch_idx",
        "block_backward_sync": "",
        "optimizer_step": "optimizer closure model kwargs",
        "backward": "closure_loss optimizer args kwargs",
        "reduce": "tensor group reduce_op",
        "reduce_boolean_decision": "decision all",
        "all_gather": "tensor group sync_grads",
        "broadcast": "obj src",
        "barrier": "name",
        "save_checkpoint": "checkpoint filepath storage_options",
        "remove_checkpoint": "filepath",
        "on_exception": "exception",
    },
    f"{pl}.strategies.launchers.multiprocessing:_MultiProcessingLauncher": {
        "__init__": "strategy start_method",
        "launch": "function args trainer kwargs",
        "get_extra_results": "trainer",
        "_recover_results_in_main_process": "worker_output trainer",
    },
    f"{pl}.trainer.call": {
        "_interrupt": "trainer exception",
        "_call_and_handle_interrupt": "trainer trainer_fn args kwargs",
    },
    f"{_CONNECTORS}.accelerator_connector:_AcceleratorConnector": {"_check_and_init_precision": ""},
    f"{_CONNECTORS}.callback_connector:_CallbackConnector": {"on_trainer_init": "callbacks ..."},
    f"{_CONNECTORS}.checkpoint_connector:_CheckpointConnector": {
        "_parse_ckpt_path": "state_fn ckpt_path ...",
        "resume_start": "checkpoint_path ...",
    },
}
_TESTED = ("2.6",)


def check_version() -> None:
    """At set-up: on an untested version, run the checks in `assumptions.py`."""
    check_lightning(__version__, _TESTED, f"{__package__}.assumptions")


check_names("Lightning", __version__, _TESTED, NAMES)
